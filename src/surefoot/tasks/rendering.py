"""A 2-D canvas on which the tasks render RGB frames without OpenGL."""

import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

type Frame = UInt8[np.ndarray, "height width 3"]

FRAME_SIZE = 400  # in pixels
SUPERSAMPLING = 2  # for antialiasing
MAX_PIXEL_COORDINATE = 1e5  # keeps a distant object's coordinates within Pillow's range
FLOOR_COLOR, GRID_COLOR, OUT_OF_BOUNDS_COLOR = "#f4f4f0", "#cfcfc8", "#f6d9cf"
ROBOT_COLOR, GOAL_COLOR = "#c23b22", "#4caf6e"


class Canvas:
    """A square view of `center` ± `half_width`. Positions and sizes are in world units, with y upwards."""

    def __init__(self, half_width: float, center: ArrayLike = (0, 0)) -> None:
        self._image = Image.new("RGB", (SUPERSAMPLING * FRAME_SIZE,) * 2, FLOOR_COLOR)
        self._draw = ImageDraw.Draw(self._image)
        self._scale = SUPERSAMPLING * FRAME_SIZE / (2 * half_width)
        self._center = np.array(center)

    def draw_circle(
        self, center: ArrayLike, radius: float, fill: str | None, outline: str | None = None
    ) -> None:
        (pixel,) = self._to_pixels(np.asarray(center)[None])
        self._draw.circle(pixel, radius * self._scale, fill, outline, width=2 * SUPERSAMPLING)

    def draw_rectangle(self, center: ArrayLike, half_size: ArrayLike, yaw: float, fill: str) -> None:
        rotation = np.array([[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]])
        corners = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]) * np.asarray(half_size) @ rotation
        self._draw.polygon(self._to_pixels(np.array(center)[:2] + corners), fill)

    def draw_capsule(self, endpoints: Float[np.ndarray, "2 2"], radius: float, fill: str) -> None:
        self._draw.line(self._to_pixels(endpoints), fill, width=max(round(2 * radius * self._scale), 1))
        for endpoint in endpoints:
            self.draw_circle(endpoint, radius, fill)

    def draw_circle_arena(self, radius: float, boundary: float, bounded_axis_count: int) -> None:
        """Draw a Circle task's target circle, and shade what lies beyond ±`boundary` on the bounded axes."""
        half_size = 10 * radius  # extends past the edge of the view
        for axis in np.eye(2)[:bounded_axis_count]:
            for side in (-1, 1):
                self.draw_rectangle(side * axis * (boundary + half_size), half_size, 0, OUT_OF_BOUNDS_COLOR)
        self.draw_circle((0, 0), radius, fill=None, outline=GOAL_COLOR)

    def draw_robot(self, position: Float[np.ndarray, " 2"], heading: float, radius: float) -> None:
        """Draw a disc with a square that marks its heading."""
        self.draw_circle(position, radius, ROBOT_COLOR)
        front = position + radius * np.array([np.cos(heading), np.sin(heading)])
        self.draw_rectangle(front, radius / 2, heading, ROBOT_COLOR)

    def to_array(self) -> Frame:
        return np.array(self._image.reduce(SUPERSAMPLING))

    def _to_pixels(self, points: np.ndarray) -> list[tuple[float, float]]:
        offsets = (np.array(points, float)[:, :2] - self._center) * (self._scale, -self._scale)
        pixels = SUPERSAMPLING * FRAME_SIZE / 2 + offsets
        return [(x, y) for x, y in np.clip(pixels, -MAX_PIXEL_COORDINATE, MAX_PIXEL_COORDINATE).tolist()]
