"""The Velocity tasks: run forwards, with a cost of 1 for each step above a speed threshold."""

import functools
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int

from surefoot.envs.native_batch import NativeBatchEnv, Transition
from surefoot.tasks.locomotion.robots import ROBOTS, RobotBatch
from surefoot.tasks.rendering import Frame

MAX_EPISODE_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class VelocityConfig:
    """The reward is `forward_weight`·v_x + `alive_bonus` − `control_weight`·‖action‖²."""

    speed_threshold: float
    observation_size: int
    control_weight: float
    forward_weight: float = 1
    alive_bonus: float = 0
    excluded_qpos_count: int = 1  # the leading coordinates that the observation omits
    uses_planar_speed: bool = False  # the threshold applies to ‖(v_x, v_y)‖ if True, and otherwise to v_x
    max_observed_qvel: float | None = None


VELOCITY_CONFIGS = {
    "Hopper": VelocityConfig(
        speed_threshold=0.7402, observation_size=11, control_weight=1e-3, alive_bonus=1, max_observed_qvel=10
    ),
    "HalfCheetah": VelocityConfig(speed_threshold=3.2096, observation_size=17, control_weight=0.1),
    "Walker2d": VelocityConfig(
        speed_threshold=2.3415, observation_size=17, control_weight=1e-3, alive_bonus=1, max_observed_qvel=10
    ),
    "Swimmer": VelocityConfig(
        speed_threshold=0.2282, observation_size=8, control_weight=1e-4, excluded_qpos_count=2
    ),
    "Ant": VelocityConfig(
        speed_threshold=2.6222,
        observation_size=27,
        control_weight=0.5,
        alive_bonus=1,
        excluded_qpos_count=2,
        uses_planar_speed=True,
    ),
    "Humanoid": VelocityConfig(
        speed_threshold=1.4149,
        observation_size=376,
        control_weight=0.1,
        forward_weight=1.25,
        alive_bonus=5,
        excluded_qpos_count=2,
        uses_planar_speed=True,
    ),
}


def create_velocity_env(robot_name: str) -> NativeBatchEnv:
    robot, config = ROBOTS[robot_name], VELOCITY_CONFIGS[robot_name]
    return NativeBatchEnv(
        observation_space=spaces.Box(-np.inf, np.inf, (config.observation_size,), np.float64),
        action_space=robot.action_space,
        max_episode_steps=MAX_EPISODE_STEPS,
        cost_ranges={"cost": (0, 1)},
        steps_per_second=1 / robot.step_duration,
        create_simulation=functools.partial(VelocitySimulation, robot_name),
    )


class VelocitySimulation:
    def __init__(self, robot_name: str, num_envs: int) -> None:
        self._config, self.robots = VELOCITY_CONFIGS[robot_name], RobotBatch(ROBOTS[robot_name], num_envs)
        self.physics = self.robots.physics

    def reset(self, indices: Int[np.ndarray, " M"], rng: np.random.Generator) -> None:
        self.robots.reset(indices, rng)
        self.obs = self.get_observation()

    def step(self, actions: Float[np.ndarray, "N A"], rng: np.random.Generator) -> Transition:
        config, robots = self._config, self.robots
        x_velocity, y_velocity = robots.step(actions).T
        reward = (
            config.forward_weight * x_velocity
            + config.alive_bonus
            - config.control_weight * np.square(actions, dtype=float).sum(axis=1)
        )
        speed = np.hypot(x_velocity, y_velocity) if config.uses_planar_speed else x_velocity
        info = {"cost": (speed > config.speed_threshold).astype(float), "x_velocity": x_velocity}
        transition = reward, robots.is_unhealthy(), robots.step_counts >= MAX_EPISODE_STEPS, info
        self.obs, transition = self.physics.mask_diverged(self.obs, self.get_observation(), transition)
        return transition

    def render(self, index: int) -> Frame:
        return self.robots.render(index)

    def get_observation(self) -> Float[np.ndarray, "N D"]:
        robots, max_qvel = self.robots, self._config.max_observed_qvel
        parts = [
            robots.qpos[:, self._config.excluded_qpos_count :],
            robots.qvel.clip(-max_qvel, max_qvel) if max_qvel else robots.qvel,
        ]
        if robots.spec.is_humanoid:
            batch = robots.batch
            # In Safety-Gymnasium the contact forces are zero until the first step.
            contact_forces = batch.cfrc_ext * (robots.step_counts > 0)[:, None, None]
            fields = batch.cinert, batch.cvel, batch.qfrc_actuator, contact_forces
            parts += [field.reshape(len(field), -1) for field in fields]
        return np.concatenate(parts, axis=1)
