"""Task-dependent defaults."""

import tomllib

import pytest
from gymnasium import spaces

import surefoot as sf
from learning import train
from surefoot.algorithms.base import AgentSpec
from surefoot.algorithms.defaults import get_resolved_settings, resolve_defaults
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.policies.neural import Actor, PolicySpec
from toy_envs import Aim


def make_spec(observation_size=2, action_size=1, hidden_sizes=(8,), **fields):
    observation_spec = ObservationSpec.from_space(spaces.Box(-1, 1, (observation_size,)))
    action_spec = ActionSpec.from_space(spaces.Box(-1, 1, (action_size,)))
    actor = Actor(PolicySpec(observation_spec, action_spec, hidden_sizes, 0.5, 0))
    return AgentSpec(actor, limits={}, batch_size=256, **fields)


@pytest.mark.parametrize(
    ("task", "name", "expected"),
    [
        ({"action_size": 8}, "max_kl", 0.025),
        ({"action_size": 10}, "max_kl", 0.0625),
        ({"action_size": 20}, "max_kl", 0.1),
        ({"observation_size": 8}, "damping", 0.005),
        ({"observation_size": 60}, "damping", 0.2),
        ({"hidden_sizes": (64, 32)}, "cg_iterations", 20),
        ({"hidden_sizes": (64, 64)}, "cg_iterations", 10),
        ({"is_compiled": False, "max_episode_steps": 1000}, "critic_passes", 3),
        ({"is_compiled": True, "max_episode_steps": 1000}, "critic_passes", 1),
        ({"is_compiled": False, "max_episode_steps": 500}, "critic_passes", 1),
        ({"is_compiled": False, "max_episode_steps": None}, "critic_passes", 1),
    ],
)
def test_default_depends_on_the_task(task, name, expected):
    assert getattr(resolve_defaults(sf.CPO(), make_spec(**task)), name) == pytest.approx(expected)


def test_explicit_settings_are_kept_and_not_reported_as_resolved():
    config = sf.CPO(max_kl=0.01, critic_passes=2)
    resolved = resolve_defaults(config, make_spec(action_size=20, is_compiled=False, max_episode_steps=1000))
    assert (resolved.max_kl, resolved.critic_passes, resolved.discount) == (0.01, 2, None)
    assert get_resolved_settings(config, resolved) == {"damping": 0.005, "cg_iterations": 20}


def test_first_order_config_resolves_only_its_own_settings():
    assert get_resolved_settings(sf.P3O(), resolve_defaults(sf.P3O(), make_spec())) == {"critic_passes": 1}


def test_resolved_max_kl_is_used_and_recorded(tmp_path):
    env_kwargs = {"action_space": spaces.Box(-1, 1, (20,)), "target": 0.5}
    run = train(Aim, {}, "trpo", steps=2000, env_kwargs=env_kwargs, out=tmp_path)
    assert 0.06 < max(update["kl"] for update in run.metrics) <= 0.1
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert stored["chosen"]["max_kl"] == 0.1 and "max_kl" not in stored["algorithm"]
