"""An episode as a GIF or an MP4: its frames, above a timeline of each cost."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np
from jaxtyping import Float, Shaped
from PIL import Image, ImageDraw, ImageFont

from surefoot.core.errors import RunFailed

VIDEO_FORMATS = (".gif", ".mp4")
MAX_COST_COUNT, MAX_OBSERVATION_BARS = 6, 40
GIF_COLOR_COUNT = 64
# In pixels. The yuv420p format needs an even width and height.
WIDTH, MARGIN, STATUS_HEIGHT, TIMELINE_HEIGHT, BAR_CHART_HEIGHT = 400, 10, 26, 34, 160
BACKGROUND_COLOR, TEXT_COLOR, TIMELINE_COLOR = "#ffffff", "#1c2128", "#dde1e6"
COST_COLOR, BAR_COLOR = "#d1242f", "#2a6fdb"


class _RecordedFrame(NamedTuple):
    step_count: int
    image: Image.Image | None
    obs: Float[np.ndarray, " D"]


class VideoRecorder:
    """Buffers an episode, as the timelines and bar charts are scaled to the whole of it.

    Args:
        cost_names: The costs to show; those after the first `MAX_COST_COUNT` are omitted.
        limits: The limits on costs' episode totals, by cost name.
        frames_per_second: The playback rate.
    """

    def __init__(
        self, cost_names: tuple[str, ...], limits: dict[str, float], frames_per_second: float
    ) -> None:
        self._cost_names, self._limits = cost_names[:MAX_COST_COUNT], limits
        self._frames_per_second = frames_per_second
        self._signals: list[list[float]] = []
        self._frames: list[_RecordedFrame] = []
        self._font = ImageFont.load_default(13)

    def add_step(self, signals: list[float]) -> None:
        """Record a step's reward, followed by its costs."""
        self._signals.append(signals)

    def add_frame(self, pixels: np.ndarray | None, obs: Shaped[np.ndarray, " D"]) -> None:
        """Record a frame at the current step. Without `pixels`, it is a bar chart of `obs`."""
        image = None
        if pixels is not None:
            image = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
            image = image.resize((WIDTH, 2 * max(round(WIDTH / 2 * image.height / image.width), 1)))
        self._frames.append(
            _RecordedFrame(len(self._signals), image, obs[:MAX_OBSERVATION_BARS].astype(float))
        )

    def save(self, path: Path) -> None:
        """Write the video in the format of `path`'s suffix, one of `VIDEO_FORMATS`."""
        write_video = _write_gif if path.suffix == ".gif" else _write_mp4
        write_video(path, self._render_frames(), self._frames_per_second)

    def _render_frames(self) -> Iterator[Image.Image]:
        signals, previous_step_count = np.array(self._signals), 0
        observations = np.array([frame.obs for frame in self._frames])
        obs_min, obs_range = observations.min(axis=0), np.ptp(observations, axis=0)
        for step_count, image, obs in self._frames:
            image = image or self._render_bar_chart((obs - obs_min) / np.where(obs_range > 0, obs_range, 1))
            height = image.height + STATUS_HEIGHT + TIMELINE_HEIGHT * len(self._cost_names)
            frame = Image.new("RGB", (WIDTH, height), BACKGROUND_COLOR)
            frame.paste(image)
            draw, top, totals = ImageDraw.Draw(frame), image.height + 5, signals[:step_count].sum(axis=0)
            if (signals[previous_step_count:step_count, 1:] > 0).any():
                draw.rectangle((0, 0, WIDTH - 1, image.height - 1), outline=COST_COLOR, width=5)
            draw.text((MARGIN, top), f"step {step_count}    return {totals[0]:.4g}", TEXT_COLOR, self._font)
            for index, name in enumerate(self._cost_names):
                y = top + 20 + TIMELINE_HEIGHT * index
                limit = f" (limit on the mean: {self._limits[name]:g})" if name in self._limits else ""
                draw.text((MARGIN, y), f"{name} {totals[index + 1]:.4g}{limit}", TEXT_COLOR, self._font)
                _draw_timeline(draw, signals[:, index + 1], step_count, top=y + 18, height=9)
            previous_step_count = step_count
            yield frame

    def _render_bar_chart(self, normalized_obs: Float[np.ndarray, " D"]) -> Image.Image:
        image = Image.new("RGB", (WIDTH, BAR_CHART_HEIGHT), BACKGROUND_COLOR)
        draw, edges = ImageDraw.Draw(image), np.linspace(MARGIN, WIDTH - MARGIN, len(normalized_obs) + 1)
        draw.text((MARGIN, 8), "observation, each within its range in this episode", TEXT_COLOR, self._font)
        bottom, max_height = BAR_CHART_HEIGHT - MARGIN, 118
        for (left, right), value in zip(itertools.pairwise(edges), normalized_obs, strict=True):
            draw.rectangle((left + 2, bottom - 1 - max_height * value, right - 2, bottom), BAR_COLOR)
        return image


def _draw_timeline(
    draw: ImageDraw.ImageDraw, costs: Float[np.ndarray, " T"], step_count: int, *, top: int, height: int
) -> None:
    """Draw a progress bar up to `step_count`, with a mark in proportion to each positive cost."""
    edges, bottom = np.linspace(MARGIN, WIDTH - MARGIN, len(costs) + 1), top + height
    draw.rectangle((MARGIN, top, edges[step_count], bottom), TIMELINE_COLOR)
    for step in np.flatnonzero(costs[:step_count] > 0):
        mark_top = bottom - height * costs[step] / costs.max()
        draw.rectangle((edges[step], mark_top, edges[step + 1], bottom), COST_COLOR)


def _write_gif(path: Path, frames: Iterator[Image.Image], frames_per_second: float) -> None:
    first_frame = next(frames)
    other_frames = (
        frame.quantize(GIF_COLOR_COUNT, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
        for frame in frames
    )
    first_frame.save(
        path, save_all=True, append_images=other_frames, duration=1000 / frames_per_second, loop=0
    )


def _write_mp4(path: Path, frames: Iterator[Image.Image], frames_per_second: float) -> None:
    first_frame = next(frames)
    writer = imageio_ffmpeg.write_frames(
        path,
        first_frame.size,
        fps=frames_per_second,
        quality=None,
        macro_block_size=1,
        ffmpeg_log_level="error",
    )
    try:
        with _disable_preexec_function(), contextlib.closing(writer):
            writer.send(None)  # starts ffmpeg
            for frame in itertools.chain([first_frame], frames):
                writer.send(frame.tobytes())
        # `write_frames` ignores ffmpeg's exit status. Reading the file back raises if it is incomplete.
        imageio_ffmpeg.count_frames_and_secs(path)
    except (OSError, RuntimeError) as error:
        raise RunFailed(f"ffmpeg could not write the video: {str(error).splitlines()[0]}") from error


@contextlib.contextmanager
def _disable_preexec_function() -> Iterator[None]:
    """Stop imageio-ffmpeg from running Python code after `fork`, which can deadlock with JAX's threads."""
    name = "IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"
    previous_value, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous_value
