"""RGB frames of the legged robots."""

import mujoco
import numpy as np

from surefoot.tasks.rendering import GRID_COLOR, ROBOT_COLOR, Canvas, Frame

SIDE_VIEW_ELEVATION = 0.35  # of the camera, in radians
GRID_EXTENT, GRID_LINE_RADIUS = 3, 0.004  # the floor's grid has one line per meter
OUTLINE_COLOR, OUTLINE_WIDTH = "#5a2015", 0.008


def render_robot(model: mujoco.MjModel, data: mujoco.MjData, *, top_view: bool) -> Frame:
    """Render a robot of capsules and spheres with an orthographic camera that tracks it."""
    elevation = np.pi / 2 if top_view else SIDE_VIEW_ELEVATION
    projection = np.array([[1, 0, 0], [0, np.sin(elevation), np.cos(elevation)]]).T
    center = data.geom_xpos[1:].mean(axis=0) * (1, 1, 0)  # geom 0 is the floor
    canvas = Canvas(
        half_width=2.2 if top_view else 1.4, center=center @ projection + (0, 0 if top_view else 0.7)
    )
    grid_offsets = np.arange(-GRID_EXTENT, GRID_EXTENT + 1)
    for x in np.round(center[0]) + grid_offsets:
        line = np.array([(x, center[1] - GRID_EXTENT, 0), (x, center[1] + GRID_EXTENT, 0)])
        shear = [(-0.4, 0), (0.4, 0)]  # suggests depth
        canvas.draw_capsule(line @ projection + shear, GRID_LINE_RADIUS, GRID_COLOR)
    for y in np.round(center[1]) + grid_offsets:
        line = np.array([(center[0] - GRID_EXTENT, y, 0), (center[0] + GRID_EXTENT, y, 0)])
        canvas.draw_capsule(line @ projection, GRID_LINE_RADIUS, GRID_COLOR)
    # The painter's algorithm: the farthest geom is drawn first.
    for geom_id in sorted(range(1, model.ngeom), key=lambda index: -data.geom_xpos[index, 1]):
        radius, half_length, _ = model.geom_size[geom_id]
        axis = data.geom_xmat[geom_id, 2::3]
        endpoints = (data.geom_xpos[geom_id] + np.outer((-half_length, half_length), axis)) @ projection
        canvas.draw_capsule(endpoints, radius + OUTLINE_WIDTH, OUTLINE_COLOR)
        canvas.draw_capsule(endpoints, radius, ROBOT_COLOR)
    return canvas.to_array()
