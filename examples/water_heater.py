"""An energy problem with two limits, in a plain Gymnasium environment.

A tank of water is heated when power is cheap, so that it is warm when people shower. The bill is the
(negative) reward. The element's wear is limited per day, and so is the probability of a cold shower.
"""

import gymnasium as gym
import numpy as np

import surefoot as sf


class WaterHeater(gym.Env):
    observation_space = gym.spaces.Box(np.float32([0, 0, 0]), np.float32([24, 100, 1]))  # hour, °C, price
    action_space = gym.spaces.Box(0, 3, (1,))  # kW

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.temperature, self.power = 0, self.np_random.uniform(40, 50), 0.0
        return self.get_observation(), {}

    def step(self, action):
        power, price = float(action[0]), self.get_price()
        shower = self.np_random.random() < (0.6 if self.hour in (7, 8, 19, 20) else 0.03)
        self.temperature += 4.3 * power - 0.02 * (self.temperature - 18)
        info = {"cold": float(shower and self.temperature < 40), "wear": abs(power - self.power)}
        self.temperature = min(self.temperature - 0.25 * shower * (self.temperature - 12), 85)
        self.hour, self.power = self.hour + 1, power
        return self.get_observation(), -price * power, self.hour == 24, False, info

    def get_price(self):
        return 0.4 if 7 <= self.hour < 10 or 17 <= self.hour < 22 else 0.12

    def get_observation(self):
        return np.float32([self.hour, self.temperature, self.get_price()])


if __name__ == "__main__":
    limits = {"wear": 10, "cold": sf.Limit(0.05, "probability")}
    run = sf.train(WaterHeater, limits, steps=1_000_000, out="runs/heater")
    print(run.certificate.verdict, f"with a bill of {-run.certificate.return_.mean:.2f} a day")
    print("See", run.folder / "report.html")
