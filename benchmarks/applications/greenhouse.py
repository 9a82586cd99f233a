"""The climate of a greenhouse with half-grown lettuce, over 3 random days of measured weather in late winter.

The actions are CO2 supply, ventilation and heating, and the reward is the profit in cents per m². The
humidity is above 80% in at most 10% of the half hours, and the temperature is outside 10 to 20 °C in at
most 10%. The package has both bands as penalties.

pip install lettuce-greenhouse-gym==0.1.3
"""

import gymnasium as gym
import lettuce_greenhouse_gym as lettuce
import numpy as np

import surefoot as sf

LIMITS = {"humidity": sf.Limit(0.1, "step"), "temperature": sf.Limit(0.1, "step")}
MAX_HUMIDITY, MIN_TEMPERATURE, MAX_TEMPERATURE = 80, 10, 20
HEATING_SET_POINT = MIN_TEMPERATURE + 0.1
ACTUATOR_RANGES = np.array([1.2, 7.5, 150])  # mg/m²/s, mm/s, W/m²
GAIN_GRID = {
    "humidity_set_point": [55, 60, 64],
    "humidity_gain": [0.13, 0.17, 0.22],
    "co2_set_point": [1000, 1500, 2000],
    "cooling_set_point": [17, 18.5, 19.5],
}


class ClimateCost(gym.Wrapper):
    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        profit = 100 * (info["revenue"] - info["energy_cost"] - info["co2_cost"])
        costs = {
            "humidity": float(obs[3] > MAX_HUMIDITY),
            "temperature": float(not MIN_TEMPERATURE <= obs[2] <= MAX_TEMPERATURE),
        }
        return obs, profit, terminated, truncated, costs


def make_env():
    config = lettuce.EnvConfig(
        episode_days=3,
        action_mode=lettuce.ActionMode.ABSOLUTE,
        initial_state=(lettuce.InitialState("dry_weight", 0.1),),
    )
    weather_sampler = lettuce.RandomWeatherSampler(lettuce.BLEISWIJK_2014, start_days=range(20, 80))
    return ClimateCost(lettuce.LettuceGreenhouseEnv(config, weather_sampler=weather_sampler))


def baseline_policy(
    obs, humidity_set_point=60, humidity_gain=0.22, cooling_set_point=18.5, co2_set_point=1500
):
    """A climate computer: proportional ventilation and daytime CO2, and heating with weather feedforward."""
    (_, co2, temperature, humidity), (radiation, _, outdoor_temperature, _) = obs[:4], obs[8:]
    co2_supply = 0.002 * (co2_set_point - co2) * (radiation > 20)
    ventilation = max(humidity_gain * (humidity - humidity_set_point), temperature - cooling_set_point, 0)
    heat_loss = (6.1 + 1.29 * ventilation) * (HEATING_SET_POINT - outdoor_temperature) - 0.2 * radiation
    heating = heat_loss + 13 * (HEATING_SET_POINT - temperature)
    return np.float32(np.clip(2 * np.array([co2_supply, ventilation, heating]) / ACTUATOR_RANGES - 1, -1, 1))
