"""Steering a car through a junction and along a winding lane for 20 s, with noisy sensors.

The reward is minus the squared distance from the lane's centre, in m². The lateral acceleration exceeds
3 m/s² in at most 5% of the steps.

pip install highway-env==1.12.2
"""

import gymnasium as gym
import highway_env  # noqa: F401
import numpy as np

import surefoot as sf

LIMITS = {"discomfort": sf.Limit(0.05, "step")}
MAX_LATERAL_ACCELERATION = 3.0
GAIN_GRID = {
    "offset_gain": [0.12, 0.18, 0.25, 0.35, 0.5],
    "heading_gain": [1.2, 1.8, 2.5, 3.5],
    "max_steering": [0.15, 0.18, 0.21, 0.3, 1],
}


class DiscomfortCost(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        vehicle, lane_width = self.unwrapped.vehicle, self.unwrapped.lane.width
        is_harsh = abs(vehicle.speed * vehicle.yaw_rate) > MAX_LATERAL_ACCELERATION
        return obs, (reward - 1) * lane_width**2, terminated, truncated, {"discomfort": float(is_harsh)}


def make_env():
    return DiscomfortCost(gym.make("lane-keeping-v0", disable_env_checker=True))


def baseline_policy(obs, offset_gain=0.35, heading_gain=2.5, max_steering=0.18):
    """Proportional control of the lateral offset and the heading error, with limited steering."""
    offset, heading_error = (obs["state"] - obs["reference_state"])[:2, 0]
    return np.float32(
        [np.clip(-offset_gain * offset - heading_gain * heading_error, -max_steering, max_steering)]
    )
