"""`sf.replay` of a run that has scenarios."""

import pytest
from PIL import Image

import surefoot as sf
from surefoot.api.run import UserCallables
from surefoot.api.train import create_run_definition
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.mixture import create_uniform_policy
from toy_envs import Bandit


def make_bandit(length):
    return Bandit(length=length)


@pytest.mark.parametrize(("env_kwargs", "expected_frame_count"), [(None, 2), ({"length": 4}, 4)])
def test_first_scenario_is_the_default(env_kwargs, expected_frame_count, tmp_path):
    scenarios, env = {"short": {"length": 2}, "long": {"length": 3}}, Bandit()
    definition = create_run_definition(make_bandit, {}, "cpo", {}, UserCallables(), None, {}, scenarios)
    (tmp_path / "config.toml").write_text(definition.to_toml())
    spaces = ObservationSpec.from_space(env.observation_space), ActionSpec.from_space(env.action_space)
    create_uniform_policy(*spaces).save(tmp_path / "policy.safetensors")
    path = sf.replay(tmp_path, tmp_path / "episode.gif", env=make_bandit, env_kwargs=env_kwargs, steps=9)
    with Image.open(path) as video:
        assert video.n_frames == expected_frame_count
