"""Current control of a synchronous motor at 10 kHz for 20 ms; an over-current trip in at most 2% of episodes.

pip install gym-electric-motor==3.0.3
"""

import gym_electric_motor as gem
import gymnasium as gym
import numpy as np
from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor
from gym_electric_motor.physical_systems.solvers import EulerSolver

import surefoot as sf

LIMITS = {"trip": sf.Limit(0.02, "probability")}


class TripCost(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(np.asarray(action, float))
        return obs, reward, terminated, truncated, {"trip": float(terminated)}


def make_env(q_inductance=1.2e-3):
    env = gem.make(
        "Cont-CC-PMSM-v0",
        ode_solver=EulerSolver(),
        visualization=(),
        state_filter=["i_sd", "i_sq"],
        motor={"motor_parameter": {"l_q": q_inductance}},
        disable_env_checker=True,
        physical_system_wrappers=(DqToAbcActionProcessor.make("PMSM"),),
    )
    return gym.wrappers.TimeLimit(TripCost(env), 200)


def baseline_policy(obs):
    """Field-oriented proportional control. Currents are fractions of 400 A, and voltages of 150 V."""
    current, reference = 400 * np.asarray(obs[0]), 400 * np.asarray(obs[1])
    reference = reference * min(1, 370 / max(np.hypot(*reference), 1e-9))
    inductance, speed = np.array([0.37e-3, 1.2e-3]), 300
    decoupling = speed * np.array([-inductance[1] * current[1], inductance[0] * current[0] + 0.066])
    voltage = 0.7 * inductance / 1e-4 * (reference - current) + 0.018 * current + decoupling
    return voltage / 150 / max(1, np.hypot(*voltage) / 150)
