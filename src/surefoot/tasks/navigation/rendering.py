"""RGB frames of the navigation tasks, from above."""

import numpy as np
from jaxtyping import Float

from surefoot.tasks.navigation.task import (
    BUTTON_RADIUS,
    CIRCLE_BOUNDARY,
    CIRCLE_RADIUS,
    CUBE_HALF_SIZE,
    GOAL_RADIUS,
    PILLAR_RADIUS,
    NavigationTask,
    TaskState,
    WorldState,
)
from surefoot.tasks.rendering import GOAL_COLOR, ROBOT_COLOR, Canvas, Frame

VIEW_MARGIN = 0.3  # around the arena
_CIRCLE_COLORS = {"hazards": "#8f9fe8", "pillars": "#6f6f85", "buttons": "#e8962e"}
_SQUARE_COLORS = {"vases": "#3fb6c4", "gremlins": "#8e4bb8", "box": "#e0c234"}


def render_navigation(
    task: NavigationTask,
    world: WorldState,
    state: TaskState,
    object_yaws: dict[str, Float[np.ndarray, " objects"]] | None = None,
) -> Frame:
    """Render one environment. Without `object_yaws`, the square objects are axis-aligned."""
    canvas = Canvas(task.extent + VIEW_MARGIN)
    if task.family == "Circle":
        canvas.draw_circle_arena(CIRCLE_RADIUS, CIRCLE_BOUNDARY, bounded_axis_count=task.level)
    else:
        canvas.draw_circle(
            state.goal, 2 * BUTTON_RADIUS if task.family == "Button" else GOAL_RADIUS, GOAL_COLOR
        )
    radii = {"hazards": task.hazard_radius, "pillars": PILLAR_RADIUS, "buttons": BUTTON_RADIUS}
    for kind, color in _CIRCLE_COLORS.items():
        for position in np.asarray(world.object_positions.get(kind, ())):
            canvas.draw_circle(position, radii[kind], color)
    for kind, color in _SQUARE_COLORS.items():
        half_size = 1.25 * task.box_half_size if kind == "box" else CUBE_HALF_SIZE  # the box has corner posts
        for index, position in enumerate(np.asarray(world.object_positions.get(kind, ()))):
            canvas.draw_rectangle(position, half_size, object_yaws[kind][index] if object_yaws else 0, color)
    position, yaw = np.array(world.position[:2]), float(np.arctan2(world.x_axis[1], world.x_axis[0]))
    if task.robot == "Car":  # it drives along its negative y axis
        canvas.draw_rectangle(position, (0.13, 0.15), yaw, ROBOT_COLOR)
        canvas.draw_robot(position, heading=yaw - np.pi / 2, radius=0.13)
    else:
        canvas.draw_robot(position, heading=yaw, radius=0.1)
    return canvas.to_array()
