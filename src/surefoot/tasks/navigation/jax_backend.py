"""The navigation tasks in which no contact affects the Point robot, as JAX environments."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from surefoot.core.stored_keys import stored_as
from surefoot.tasks.jax_batch import JaxStepResult
from surefoot.tasks.navigation import point_dynamics
from surefoot.tasks.navigation.point_dynamics import PointState
from surefoot.tasks.navigation.rendering import render_navigation
from surefoot.tasks.navigation.task import (
    CUBE_HALF_SIZE,
    NavigationTask,
    ObjectPositions,
    TaskState,
    WorldState,
    compute_planar_distance,
)
from surefoot.tasks.rendering import Frame


@stored_as(robot="robot", object_positions="places", task="progress")
class NavigationState(NamedTuple):
    robot: PointState
    object_positions: ObjectPositions
    task: TaskState


@dataclass(frozen=True)
class JaxNavigationTask(NavigationTask):
    steps_per_second = 1 / (point_dynamics.TIMESTEP * point_dynamics.FRAME_SKIP)

    def reset(self, key: PRNGKeyArray) -> tuple[NavigationState, Float[Array, " D"]]:
        position, yaw, objects = self.sample_layout(key)
        robot = point_dynamics.create_state_at_rest(position, yaw)
        state = NavigationState(robot, objects, self.create_task_state(_get_world_state(robot, objects), key))
        return state, self.get_observation(state, action=jnp.zeros(2))

    def step(
        self, state: NavigationState, action: Float[Array, " 2"], key: PRNGKeyArray
    ) -> JaxStepResult[NavigationState]:
        robot, objects = point_dynamics.step_robot(state.robot, action), state.object_positions
        previous_world = _get_world_state(state.robot, objects)
        if "vases" in objects:
            objects = objects | {"vases": _push_vases(robot, objects["vases"])}
        task_state, reward, terminated, truncated, info = self.evaluate_step(
            previous_world, _get_world_state(robot, objects), state.task, key
        )
        state = NavigationState(robot, objects, task_state)
        return state, self.get_observation(state, action), reward, terminated, truncated, info

    def get_observation(self, state: NavigationState, action: Float[Array, " 2"]) -> Float[Array, " D"]:
        world = _get_world_state(state.robot, state.object_positions)
        return self.build_observation(world, state.task, point_dynamics.read_sensors(state.robot, action))

    def render_state(self, state: NavigationState) -> Frame:
        return render_navigation(self, _get_world_state(state.robot, state.object_positions), state.task)


def _get_world_state(robot: PointState, object_positions: ObjectPositions) -> WorldState:
    return WorldState(
        position=(robot.x, robot.y, point_dynamics.RADIUS),
        x_axis=(robot.cos_yaw, robot.sin_yaw, 0.0),
        y_axis=(-robot.sin_yaw, robot.cos_yaw, 0.0),
        velocity=robot.world_velocity,
        object_positions=object_positions,
        contacts={},
        vase_speeds=None,
    )


def _push_vases(robot: PointState, vases: Float[Array, "vases 2"]) -> Float[Array, "vases 2"]:
    """Move each vase, taken as a disc, out of the robot. At 1/650 of the robot's mass, it exerts no force."""
    distances = jnp.maximum(compute_planar_distance((robot.x, robot.y), vases), 1e-6)
    penetrations = jnp.maximum(point_dynamics.RADIUS + CUBE_HALF_SIZE - distances, 0)
    return vases + (vases - robot.position) * (penetrations / distances)[:, None]
