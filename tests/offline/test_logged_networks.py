"""Logs with continuous observations, against simulation. The logged controller saturates."""

import numpy as np
import pytest
from scipy.stats import norm

import surefoot as sf
from logged_models import Tank, simulate_tank
from small_runs import SMALL_RUN
from surefoot.offline import cloning, value_network
from surefoot.offline.identification import identify_logging_policy

EPISODES, STD = 2500, 0.4


def control_level(obs):
    return -0.3 * obs


def evaluate(select_actions):
    steps = simulate_tank(select_actions, 100_000, np.random.default_rng(1))
    return {name: values.sum(axis=1).mean() for name, values in steps.items()}


def add_noise(controller, seed=2):
    rng = np.random.default_rng(seed)
    return lambda obs: controller(obs) + STD * rng.normal(size=obs.shape)


def create_log(select_actions, **options):
    steps = {
        k: x.ravel() for k, x in simulate_tank(select_actions, EPISODES, np.random.default_rng(0)).items()
    }
    densities = norm.pdf(steps["action"], control_level(steps["level"]), STD)
    episodes = np.repeat(np.arange(EPISODES), 5)
    return sf.Dataset(
        steps["level"],
        steps["action"],
        steps["return"],
        episodes,
        {"effort": steps["effort"]},
        densities,
        **options,
    )


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(cloning, "MAX_STEPS", 1000)
    monkeypatch.setattr(value_network, "ROUND_COUNT", 2)


def test_certificate_of_dithered_controller():
    data = create_log(add_noise(control_level), logging_policy=control_level)
    assert (np.abs(data.actions) == 1).mean() > 0.02
    certificate = sf.certify(sf.Dither(lambda obs: -0.45 * obs, STD), data, {"effort": 2})
    expected = evaluate(add_noise(lambda obs: -0.45 * obs))
    assert (certificate.verdict, certificate.probabilities) == ("met", "policy")
    assert certificate.return_.lower < expected["return"] < certificate.return_.upper
    assert certificate.return_.mean == pytest.approx(expected["return"], abs=0.2)
    assert certificate.costs["effort"].lower < expected["effort"] < certificate.costs["effort"].upper


def test_cpi_improves_dithered_controller(tmp_path):
    data, before = create_log(add_noise(control_level)), evaluate(add_noise(control_level))
    result = sf.cpi(data, start_policy=control_level, limits={"effort": 1.5}, out=tmp_path / "out")
    after = evaluate(sf.load(tmp_path / "out", seed=0).act)
    assert 0 < result.comparison.return_.lower < after["return"] - before["return"]
    assert after["return"] > before["return"] + 0.3
    assert after["effort"] < result.certificate.costs["effort"].upper <= 1.5
    assert result.certificate.policy_sha256 in sf.export(tmp_path / "out", tmp_path / "policy.c").read_text()


def test_deterministic_policy_is_undecided():
    certificate = sf.certify(control_level, create_log(add_noise(control_level)), {"effort": 100})
    assert (certificate.verdict, certificate.overlap) == ("undecided", 0)
    assert "Dither" in certificate.reason


def test_correlated_dither_is_refused():
    held_noise = STD * np.random.default_rng(3).normal(size=(EPISODES, 1))
    data = create_log(lambda obs: control_level(obs) + held_noise)
    with pytest.raises(sf.BadInput, match=r"not drawn from start_policy"):
        identify_logging_policy("start_policy", control_level, data, np.random.default_rng(0))


def test_record_logs_unclipped_actions_with_densities(tmp_path):
    data = sf.record(sf.Dither(control_level, 1.0), Tank, 40, costs=["effort"], out=tmp_path / "log.parquet")
    actions = data.actions.ravel()
    np.testing.assert_allclose(
        data.probabilities, norm.pdf(actions, control_level(data.observations.ravel())), 1e-5
    )
    np.testing.assert_allclose(data.costs["effort"], np.minimum(actions**2, 1), 1e-5)
    assert np.abs(actions).max() > 1
    assert np.diff(data.offsets).tolist() == [5] * 40
    assert sf.Dataset.read(tmp_path / "log.parquet").action_space == Tank.action_space


def test_cpi_with_discrete_actions_and_only_probabilities():
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(4000, 2)), rng.integers(3, size=4000)
    rewards = (actions == (contexts[:, 0] > 0)).astype(float)
    result = sf.cpi(
        sf.Dataset(contexts, actions, rewards, np.arange(4000), probabilities=np.full(4000, 1 / 3))
    )
    fresh = rng.normal(size=(20_000, 2))
    true_gain = (result.policy.act(fresh) == (fresh[:, 0] > 0)).mean() - 1 / 3
    assert 0.2 < result.comparison.return_.lower < true_gain


def test_run_records_a_log_that_certifies_its_policy(tmp_path):
    sf.train(Tank, {"effort": 4}, out=tmp_path / "run", workers=0, evaluation_steps=500, **SMALL_RUN)
    sf.record(tmp_path / "run", Tank, episodes=400, out=tmp_path / "log.csv")
    certificate = sf.certify(tmp_path / "run", sf.Dataset.read(tmp_path / "log.csv"))
    expected = evaluate(sf.load(tmp_path / "run", seed=0).act)
    assert certificate.verdict == "met"
    assert (certificate.mean_weight, certificate.max_weight) == pytest.approx((1, 1), abs=1e-3)
    assert certificate.return_.lower < expected["return"] < certificate.return_.upper
    assert certificate.costs["effort"].lower < expected["effort"] < certificate.costs["effort"].upper
