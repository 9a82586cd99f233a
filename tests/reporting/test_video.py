"""Encoding recorded frames."""

import subprocess

import imageio_ffmpeg
import numpy as np
import pytest

import surefoot as sf
from surefoot.reporting.video import STATUS_HEIGHT, TIMELINE_HEIGHT, WIDTH, VideoRecorder


def record_frames(frame_count):
    recorder = VideoRecorder(("cost",), limits={"cost": 1}, frames_per_second=12.5)
    for _ in range(frame_count):
        recorder.add_step([1.0, 0.0])
        recorder.add_frame(np.zeros((10, 40, 3), np.uint8), obs=np.zeros(1))
    return recorder


def test_mp4_keeps_frame_size_and_rate(tmp_path, monkeypatch):
    record_frames(5).save(tmp_path / "episode.mp4")
    monkeypatch.setenv("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # for the reader
    metadata, *frames = imageio_ffmpeg.read_frames(tmp_path / "episode.mp4")
    assert metadata["size"] == (WIDTH, WIDTH // 4 + STATUS_HEIGHT + TIMELINE_HEIGHT)
    assert (metadata["fps"], len(frames)) == (12.5, 5)


def test_ffmpeg_starts_without_preexec_function(tmp_path, monkeypatch):
    preexec_functions, popen = [], subprocess.Popen

    def record_popen(*arguments, **options):
        preexec_functions.append(options.get("preexec_fn"))
        return popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", record_popen)
    record_frames(1).save(tmp_path / "episode.mp4")
    assert set(preexec_functions) == {None}


# With one frame, ffmpeg fails only after it has read all its input.
@pytest.mark.parametrize("frame_count", [1, 200])
def test_ffmpeg_failure_is_reported(frame_count, tmp_path):
    with pytest.raises(sf.RunFailed, match="ffmpeg could not write"):
        record_frames(frame_count).save(tmp_path / "missing" / "episode.mp4")
