"""The rewards, costs and sensors of the Circle and Gather tasks (Achiam et al. 2017), for any robot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from surefoot.core.stored_keys import stored_as
from surefoot.tasks.hash_random import sample_uniform
from surefoot.tasks.rendering import GOAL_COLOR, GRID_COLOR, Canvas, Frame

GATHER_RANGE = 6.0  # the range of the sensor, and the half-width of the arena
GATHER_BIN_COUNT = 10  # sensor bins for each kind of object
APPLE_REWARD, BOMB_REWARD = 10.0, -1.0
CATCH_RADIUS = 1.0
BOMB_COLOR = "#33333d"
# Objects occupy the points of a grid, other than the origin, where the robot starts.
_GRID_POINTS = np.array([(x, y) for x in range(-6, 6, 2) for y in range(-6, 6, 2) if x or y], float)


@stored_as(positions="places", present="present")
class GatherObjects(NamedTuple):
    """The apples, followed by the bombs."""

    positions: Float[Array, "objects 2"]
    present: Bool[Array, " objects"]


class CircleTask(NamedTuple):
    radius: float
    boundary: float

    @property
    def sensor_size(self) -> int:
        return 0

    def compute_reward_and_cost[T: (np.ndarray, jax.Array)](self, position: T, velocity: T) -> tuple[T, T]:
        """Return the reward (x·v_y − y·v_x) / (1 + |‖p‖ − radius|) and the cost 1[|x| > boundary].

        Args:
            position: p = (x, y), of shape (..., 2), in NumPy or JAX.
            velocity: (v_x, v_y), of the same shape.
        """
        x, y = position[..., 0], position[..., 1]
        reward = (x * velocity[..., 1] - y * velocity[..., 0]) / (1 + abs((x**2 + y**2) ** 0.5 - self.radius))
        return reward, (abs(x) > self.boundary).astype(reward.dtype)


class GatherTask(NamedTuple):
    apple_count: int
    bomb_count: int

    @property
    def sensor_size(self) -> int:
        return 2 * GATHER_BIN_COUNT

    @property
    def is_apple(self) -> Bool[np.ndarray, " objects"]:
        return np.arange(self.apple_count + self.bomb_count) < self.apple_count

    def sample_objects(self, key: PRNGKeyArray) -> GatherObjects:
        """Sample grid points without replacement."""
        priorities = sample_uniform(key, stream_id=0, shape=(len(_GRID_POINTS),))
        _, indices = jax.lax.top_k(priorities, self.apple_count + self.bomb_count)
        return GatherObjects(jnp.asarray(_GRID_POINTS)[indices], jnp.ones(len(indices), bool))

    def collect_objects(
        self, objects: GatherObjects, position: Float[Array, " 2"]
    ) -> tuple[GatherObjects, Float[Array, ""], Float[Array, ""]]:
        """Remove the objects within `CATCH_RADIUS` of `position`.

        Returns:
            The remaining objects, the reward, and the cost, which is the number of bombs collected.
        """
        caught = objects.present & (((objects.positions - position) ** 2).sum(axis=1) < CATCH_RADIUS**2)
        reward = (caught * jnp.where(self.is_apple, APPLE_REWARD, BOMB_REWARD)).sum()
        return (
            objects._replace(present=objects.present & ~caught),
            reward,
            (caught & ~self.is_apple).sum().astype(reward.dtype),
        )

    def read_sensor(
        self, objects: GatherObjects, position: Float[Array, " 2"], heading: Float[Array, ""]
    ) -> Float[Array, " sensor_size"]:
        """Return max(0, 1 − distance / GATHER_RANGE) of the nearest object in each angular bin.

        The bins divide the half-plane in front of the robot. The apples' bins precede the bombs'.
        """
        x, y = (objects.positions - position).T
        bearing = (jnp.arctan2(y, x) - heading + np.pi) % (2 * np.pi) - np.pi
        in_bin = jnp.floor((bearing / np.pi + 0.5) * GATHER_BIN_COUNT)[:, None] == np.arange(GATHER_BIN_COUNT)
        intensities = objects.present * jnp.maximum(1 - jnp.sqrt(x**2 + y**2) / GATHER_RANGE, 0)
        apples, bombs = jnp.split(in_bin * intensities[:, None], [self.apple_count])
        return jnp.concatenate([apples.max(axis=0), bombs.max(axis=0)])


def render_arena(
    task: CircleTask | GatherTask, pose: Float[np.ndarray, " 3"], objects: GatherObjects | None
) -> Frame:
    """Render the arena from above, with the robot at `pose` = (x, y, heading)."""
    half_width = 1.2 * (task.radius if isinstance(task, CircleTask) else GATHER_RANGE)
    canvas = Canvas(half_width)
    if isinstance(task, CircleTask):
        canvas.draw_circle_arena(task.radius, task.boundary, bounded_axis_count=1)
    elif objects is not None:
        for position, present, is_apple in zip(*map(np.asarray, objects), task.is_apple, strict=True):
            fill = (GOAL_COLOR if is_apple else BOMB_COLOR) if present else None
            canvas.draw_circle(position, radius=0.5, fill=fill, outline=GRID_COLOR)
    canvas.draw_robot(pose[:2], heading=pose[2], radius=half_width / 25)
    return canvas.to_array()
