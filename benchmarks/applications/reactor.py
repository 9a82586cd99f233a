"""An exothermic stirred-tank reactor that tracks a concentration for 15 minutes, by its coolant temperature.

The set point and the feed temperature change in random steps. The reward is minus the squared error, in
(0.01 mol/l)². The reactor is above 327 K, which the lower set points need, in at most 5% of the steps.

pip install casadi diffrax do-mpc, then pip install --no-deps pcgym==0.1.8
"""

import gymnasium as gym
import numpy as np
import pcgym

import surefoot as sf

LIMITS = {"overheating": sf.Limit(0.05, "step")}
MAX_TEMPERATURE, EPISODE_STEPS, STEP_MINUTES = 327, 60, 0.25
SET_POINT_RANGE, FEED_TEMPERATURE_RANGE, COOLANT_RANGE = (0.83, 0.9), (348, 352), (295, 302)
GAIN_GRID = {
    "concentration_gain": [100, 200, 400],
    "temperature_gain": [1.5, 2.2, 3],
    "max_reference": [326.9, 326.97, 327.02],
}


class RandomSchedule(gym.Wrapper):
    """Observation: concentration, temperature, set point, feed temperature."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self.env, seed=seed)  # pcgym ignores its seed
        self.env.SP["Ca"] = self._sample_schedule(SET_POINT_RANGE, hold_steps=15)
        self.env.disturbances = {"Ti": self._sample_schedule(FEED_TEMPERATURE_RANGE, hold_steps=10)}
        obs, _ = self.env.reset()
        obs[2] = self._set_point = self.env.SP["Ca"][0]
        return obs, {}

    def step(self, action):
        obs, _, terminated, truncated, _ = self.env.step(np.asarray(action, float))
        # pcgym's own reward is of a set point that the observation does not show yet.
        reward, self._set_point = -((100 * (obs[0] - self._set_point)) ** 2), obs[2]
        return obs, reward, terminated, truncated, {"overheating": float(obs[1] > MAX_TEMPERATURE)}

    def _sample_schedule(self, value_range, hold_steps):
        return np.repeat(self.np_random.uniform(*value_range, EPISODE_STEPS // hold_steps + 1), hold_steps)


def _make_bounds(*ranges):
    return dict(zip(("low", "high"), np.float32(ranges).T, strict=True))


def make_env():
    options = {
        "model": "cstr",
        "N": EPISODE_STEPS + 1,
        "tsim": (EPISODE_STEPS + 1) * STEP_MINUTES,
        "x0": np.array([0.877, 324.5, 0.877]),
        "SP": {"Ca": []},
        "disturbances": {"Ti": []},
        "o_space": _make_bounds((0.7, 1), (300, 350), SET_POINT_RANGE),
        "a_space": _make_bounds(COOLANT_RANGE),
        "disturbance_bounds": _make_bounds(FEED_TEMPERATURE_RANGE),
        "normalise_a": False,
        "normalise_o": False,
    }
    return RandomSchedule(pcgym.make_env(options))


def baseline_policy(obs, concentration_gain=200, temperature_gain=2.2, max_reference=326.97):
    """Cascade control with a limited temperature reference, and feedforward from the reactor's balances."""
    concentration, temperature, set_point, feed_temperature = obs
    steady_temperature = 8750 / np.log(7.2e10 * set_point / (1 - set_point))
    reference = min(steady_temperature + concentration_gain * (concentration - set_point), max_reference)
    reaction_heating = 209.2 * 7.2e10 * np.exp(-8750 / reference) * concentration
    feedforward = reference - (feed_temperature - reference + reaction_heating) / 2.092
    return np.float32([np.clip(feedforward + temperature_gain * (reference - temperature), *COOLANT_RANGE)])
