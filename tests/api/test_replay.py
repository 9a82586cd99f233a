"""`sf.replay` and the `replay` command."""

import errno
import os

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import surefoot as sf
from command_line import run_in_process
from small_runs import SMALL_RUN
from toy_envs import Bandit, CompiledBandit


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sf.train(Bandit, {"cost": 0.5}, out=tmp_path_factory.mktemp("run"), **SMALL_RUN)


@pytest.mark.parametrize("failing_function", ["os.fsync", "PIL.Image.Image.save"])
def test_full_disk_is_reported_and_leaves_no_file(failing_function, run, tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(failing_function, raise_disk_full)
    with pytest.raises(sf.SurefootError, match=r"episode\.gif.*No space left"):
        sf.replay(run, tmp_path / "episode.gif", env=Bandit)
    assert not list(tmp_path.iterdir())


class ExclusiveBandit(Bandit):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    is_open = False

    def __init__(self, render_mode=None):
        if ExclusiveBandit.is_open:
            raise RuntimeError("An instance is already open.")
        super().__init__()
        ExclusiveBandit.is_open, self.render_mode = True, render_mode

    def render(self):
        return np.full((40, 40, 3), [0, 0, 255], np.uint8)

    def close(self):
        ExclusiveBandit.is_open = False


def test_simulator_that_allows_one_instance_is_rendered(run, tmp_path):
    with Image.open(sf.replay(run, tmp_path / "episode.gif", env=ExclusiveBandit)) as image:
        assert image.convert("RGB").getpixel((200, 200)) == (0, 0, 255)


def test_factory_need_not_accept_render_mode(run, tmp_path):
    class RenderableBandit(Bandit):
        metadata = {"render_modes": ["rgb_array"], "render_fps": None}  # noqa: RUF012

    with Image.open(
        sf.replay(run, tmp_path / "episode.gif", env=lambda: RenderableBandit(length=3), steps=3)
    ) as video:
        assert video.n_frames == 3


def test_frames_with_a_cost_have_a_red_border(run, tmp_path):
    policy = sf.load(run.folder, seed=0)
    expected = [policy.act([0.0]) == 1 for _ in range(60)]  # action 1 has a cost
    actual = []
    with Image.open(sf.replay(run, tmp_path / "episode.gif", env=CompiledBandit(60), steps=60)) as video:
        for frame in ImageSequence.Iterator(video):
            red, green, _ = frame.convert("RGB").getpixel((1, 1))
            actual.append(red > 150 > green)
    assert actual == expected and 0 < sum(expected) < 60


def test_command_writes_mp4_of_built_in_task(tmp_path, capfd):
    options = SMALL_RUN | {"max_episode_steps": 150, "evaluation_steps": 1}
    run, path = sf.train("SafetyPointCircle1-v0", out=tmp_path / "run", **options), tmp_path / "episode.mp4"
    assert run_in_process(capfd, "replay", run.folder, "--out", path, "--steps", 40).returncode == 0
    assert imageio_ffmpeg.count_frames_and_secs(path)[0] == 21  # every second step, and the last
