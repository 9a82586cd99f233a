"""The Circle and Gather tasks for the Ant and the Humanoid, on Gymnasium's MuJoCo models."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int, PyTree

from surefoot.envs.jax_env import draw_key_bits, wrap_key_bits
from surefoot.envs.native_batch import NativeBatchEnv, Transition
from surefoot.jax_utils.runtime import configure_jax
from surefoot.tasks.circle_gather.task import CircleTask, GatherTask, render_arena
from surefoot.tasks.locomotion.robots import ROBOTS, RobotBatch, RobotSpec
from surefoot.tasks.rendering import Frame

GATHER_FALL_PENALTY = 10.0
# The Humanoid's reward has three more terms: an alive bonus, a control penalty and a capped impact penalty.
HUMANOID_ALIVE_BONUS = 0.2
HUMANOID_CONTROL_WEIGHT = 5e-4
HUMANOID_IMPACT_WEIGHT, HUMANOID_MAX_IMPACT_PENALTY = 5e-6, 3.0


class LeggedTaskConfig(NamedTuple):
    robot: RobotSpec
    task: CircleTask | GatherTask
    max_episode_steps: int


_HUMANOID = dataclasses.replace(
    ROBOTS["Humanoid"], is_healthy=lambda qpos, _: (qpos[:, 2] >= 0.8) & (qpos[:, 2] <= 2)
)
LEGGED_TASKS = {
    "AntCircle": LeggedTaskConfig(ROBOTS["Ant"], CircleTask(radius=10, boundary=3), max_episode_steps=500),
    "HumanoidCircle": LeggedTaskConfig(
        _HUMANOID, CircleTask(radius=10, boundary=2.5), max_episode_steps=1000
    ),
    "AntGather": LeggedTaskConfig(
        ROBOTS["Ant"], GatherTask(apple_count=8, bomb_count=8), max_episode_steps=500
    ),
}


def create_legged_env(name: str) -> NativeBatchEnv:
    robot, task, max_episode_steps = LEGGED_TASKS[name]
    observation_size = robot.model.nq + robot.model.nv + 3 + task.sensor_size
    return NativeBatchEnv(
        observation_space=spaces.Box(-np.inf, np.inf, (observation_size,), np.float64),
        action_space=robot.action_space,
        max_episode_steps=max_episode_steps,
        cost_ranges={"cost": (0, 1)},
        steps_per_second=1 / robot.step_duration,
        create_simulation=functools.partial(LeggedSimulation, name),
    )


class LeggedSimulation:
    """The observation is qpos, qvel, the tracked point's (x, y), the root's height and the Gather sensor."""

    def __init__(self, name: str, num_envs: int) -> None:
        configure_jax()
        robot, self._task, self._max_episode_steps = LEGGED_TASKS[name]
        self.robots, self._num_envs = RobotBatch(robot, num_envs), num_envs
        self.physics = self.robots.physics
        self._objects: PyTree = None  # a batch of GatherObjects, as NumPy arrays
        if isinstance(task := self._task, GatherTask):
            self._sample_objects = jax.jit(lambda bits: jax.vmap(task.sample_objects)(wrap_key_bits(bits)))
            self._collect_objects = jax.jit(jax.vmap(task.collect_objects))
            self._read_sensor = jax.jit(jax.vmap(task.read_sensor))

    def reset(self, indices: Int[np.ndarray, " M"], rng: np.random.Generator) -> None:
        self.robots.reset(indices, rng)
        if isinstance(self._task, GatherTask):
            sampled = jax.device_get(self._sample_objects(draw_key_bits(rng, (self._num_envs,))))
            self._objects = jax.tree.map(np.array, self._objects or sampled)  # writable copies
            for current_field, sampled_field in zip(self._objects, sampled, strict=True):
                current_field[indices] = sampled_field[indices]
        self.obs = self._get_observation()

    def step(self, actions: Float[np.ndarray, "N A"], rng: np.random.Generator) -> Transition:
        robots = self.robots
        velocity = robots.step(actions)
        position, terminated = robots.get_tracked_position(), robots.is_unhealthy()
        if isinstance(self._task, CircleTask):
            reward, cost = self._task.compute_reward_and_cost(position, velocity)
        else:
            self._objects, reward, cost = jax.device_get(self._collect_objects(self._objects, position))
            reward = np.where(terminated, -GATHER_FALL_PENALTY, reward.astype(float))
            cost = cost.astype(float)
            terminated = terminated | ~self._objects.present.any(axis=1)
        if robots.spec.is_humanoid:
            effort = np.square(actions / robots.spec.model.actuator_ctrlrange[:, 1]).sum(axis=1)
            impact = np.square(robots.batch.cfrc_ext).sum(axis=(1, 2))
            impact_penalty = np.minimum(HUMANOID_IMPACT_WEIGHT * impact, HUMANOID_MAX_IMPACT_PENALTY)
            reward = reward + HUMANOID_ALIVE_BONUS - HUMANOID_CONTROL_WEIGHT * effort - impact_penalty
        transition = reward, terminated, robots.step_counts >= self._max_episode_steps, {"cost": cost}
        self.obs, transition = self.physics.mask_diverged(self.obs, self._get_observation(), transition)
        return transition

    def render(self, index: int) -> Frame:
        pose = np.append(self.robots.get_tracked_position()[index], self._get_headings()[index])
        objects = jax.tree.map(lambda field: field[index], self._objects)
        return np.hstack([self.robots.render(index), render_arena(self._task, pose, objects)])

    def _get_headings(self) -> Float[np.ndarray, " N"]:
        # This runs at every step, where SciPy's Rotation is slower and rejects a diverged state's quaternion.
        w, x, y, z = self.robots.qpos[:, 3:7].T
        return np.arctan2(2 * (w * z + x * y), 1 - 2 * (y**2 + z**2))

    def _get_observation(self) -> Float[np.ndarray, "N D"]:
        robots, position = self.robots, self.robots.get_tracked_position()
        parts = [robots.qpos, robots.qvel, position, robots.qpos[:, 2:3]]
        if self._objects is not None:
            parts.append(np.asarray(self._read_sensor(self._objects, position, self._get_headings())))
        return np.concatenate(parts, axis=1)
