"""The Circle and Gather tasks for the CPO paper's kinematic Point robot, in JAX."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from surefoot.core.stored_keys import stored_as
from surefoot.tasks.circle_gather.task import (
    GATHER_RANGE,
    CircleTask,
    GatherObjects,
    GatherTask,
    render_arena,
)
from surefoot.tasks.jax_batch import JaxStepResult
from surefoot.tasks.rendering import Frame

CIRCLE_ARENA_HALF_WIDTH = 40.0
MAX_TRANSLATION, MAX_ROTATION = 1.0, 0.25  # per step
RESET_POSE_STD, RESET_VELOCITY_STD = 0.01, 0.1
ROBOT_OBSERVATION_SIZE = 9  # pose, velocity and the torso's position


@stored_as(pose="pose", velocity="velocity", step_count="steps", objects="objects")
class KinematicPointState(NamedTuple):
    pose: Float[Array, " 3"]  # x, y and heading
    velocity: Float[Array, " 3"]  # reset noise, which the paper's robot observes and never changes
    step_count: Int[Array, ""]
    objects: GatherObjects | None


@dataclass(frozen=True)
class KinematicPointTask:
    """The robot rotates by `action[1]`, and then translates along its heading by `action[0]`."""

    task: CircleTask | GatherTask
    max_episode_steps: int

    @property
    def cost_ranges(self) -> dict[str, tuple[float, float]]:
        return {"cost": (0, 1)}

    @property
    def steps_per_second(self) -> float:
        return 10

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (ROBOT_OBSERVATION_SIZE + self.task.sensor_size,), np.float64)

    @property
    def action_space(self) -> spaces.Box:
        high = np.array([MAX_TRANSLATION, MAX_ROTATION])
        return spaces.Box(-high, high, dtype=np.float64)

    def reset(self, key: PRNGKeyArray) -> tuple[KinematicPointState, Float[Array, " D"]]:
        pose, velocity = jax.random.normal(key, (2, 3)) * np.array([[RESET_POSE_STD], [RESET_VELOCITY_STD]])
        objects = self.task.sample_objects(key) if isinstance(self.task, GatherTask) else None
        state = KinematicPointState(pose, velocity, step_count=jnp.zeros((), np.int32), objects=objects)
        return state, self._get_observation(state)

    def step(
        self, state: KinematicPointState, action: Float[Array, " 2"], key: PRNGKeyArray
    ) -> JaxStepResult[KinematicPointState]:
        translation, rotation = jnp.clip(action, self.action_space.low, self.action_space.high)
        heading, objects = state.pose[2] + rotation, state.objects
        half_width = CIRCLE_ARENA_HALF_WIDTH if objects is None else GATHER_RANGE
        displacement = translation * jnp.stack([jnp.cos(heading), jnp.sin(heading)])
        position = jnp.clip(state.pose[:2] + displacement, -half_width, half_width)
        if isinstance(self.task, CircleTask):
            reward, cost = self.task.compute_reward_and_cost(position, velocity=position - state.pose[:2])
            terminated = jnp.array(False)
        else:
            assert objects is not None
            objects, reward, cost = self.task.collect_objects(objects, position)
            terminated = ~objects.present.any()
        state = state._replace(
            pose=jnp.append(position, heading), step_count=state.step_count + 1, objects=objects
        )
        truncated = state.step_count >= self.max_episode_steps
        return state, self._get_observation(state), reward, terminated, truncated, {"cost": cost}

    def render_state(self, state: KinematicPointState) -> Frame:
        return render_arena(self.task, np.asarray(state.pose), state.objects)

    def _get_observation(self, state: KinematicPointState) -> Float[Array, " D"]:
        parts = [state.pose, state.velocity, state.pose.at[2].set(0)]
        if isinstance(self.task, GatherTask) and state.objects is not None:
            parts.append(self.task.read_sensor(state.objects, state.pose[:2], state.pose[2]))
        return jnp.concatenate(parts)


POINT_TASKS = {
    "Circle": KinematicPointTask(CircleTask(radius=15, boundary=2.5), max_episode_steps=65),
    "Gather": KinematicPointTask(GatherTask(apple_count=2, bomb_count=8), max_episode_steps=15),
}
