"""Certificates in a finite model, against values that are known in closed form."""

import numpy as np
import pytest

import surefoot as sf
from small_runs import SMALL_ALGORITHM, SMALL_SHAPE
from surefoot.api import exact_evaluation
from surefoot.api.builder import build_training
from surefoot.api.run import UserCallables
from surefoot.api.train import create_run_definition


def make_model(**criterion):
    """One state. Action 0 pays 0 and costs 0, action 1 pays 1 and costs 2, and action 2 is unavailable."""
    return sf.FiniteCMDP(
        np.ones((1, 3, 1)), [[0, 1, 9]], {"cost": [[0, 2, 9]]}, available=[[True, True, False]], **criterion
    )


def make_spike_model():
    """One step that costs 1, or 10,000 with probability 0.0005."""
    transitions, costs = np.zeros((3, 1, 3)), np.zeros((3, 1, 3))
    transitions[:, 0, 1:], costs[0, 0, 1:] = (0.9995, 0.0005), (1, 10_000)
    return sf.FiniteCMDP(transitions, np.zeros((3, 1)), {"cost": costs}, discount=1, start=0, terminal=[1, 2])


@pytest.mark.parametrize("policy", [[0, 0, 0], lambda state: 0])
@pytest.mark.parametrize(("limit", "expected"), [(3, "violated"), (5.9995, "met")])
def test_rare_spike_is_evaluated_exactly(policy, limit, expected):
    certificate = sf.certify(policy, make_spike_model(), {"cost": limit})
    cost = certificate.costs["cost"]
    assert (certificate.verdict, certificate.method, cost.cap) == (expected, "exact", None)
    assert cost.lower == cost.upper == pytest.approx(5.9995)


@pytest.mark.parametrize(("criterion", "steps"), [({"discount": 0.9}, 10), ({"average": True}, 1)])
def test_table_respects_masks_and_deterministic(criterion, steps):
    model, table = make_model(**criterion), [[0.1, 0.3, 0.6]]
    for deterministic, probability in ((False, 0.75), (True, 1)):
        certificate = sf.certify(table, model, {"cost": 100}, deterministic=deterministic)
        assert certificate.costs["cost"].upper == pytest.approx(2 * probability * steps)
        assert certificate.return_.lower == pytest.approx(probability * steps)


def test_function_of_step_with_horizon():
    certificate = sf.certify(lambda obs: int(obs[1] < 3), make_model(horizon=5), {"cost": 6})
    assert (certificate.verdict, certificate.method, certificate.costs["cost"].upper) == ("met", "exact", 6)


def test_random_function_is_sampled_with_model_range():
    rng = np.random.default_rng(0)
    certificate = sf.certify(lambda obs: int(rng.random() < 0.01), make_model(horizon=5), {"cost": 1})
    cost = certificate.costs["cost"]
    assert certificate.episodes and cost.cap is None and cost.lower < 0.1 < cost.upper <= 1


def test_probability_is_sampled_beside_exact_limit():
    limits = {"cost": 6, "any": sf.Limit(0.5, "probability", cost="cost", above=2)}
    certificate = sf.certify([0, 0, 0], make_spike_model(), limits)
    assert certificate.verdict == "met" and certificate.episodes
    assert (
        certificate.costs["cost"].upper == pytest.approx(5.9995) and certificate.costs["any"].upper > 0.0005
    )


def test_exact_comparison():
    comparison = sf.compare([0], [1], make_model(discount=0.9), {"cost": 5})
    assert (comparison.better, comparison.method) == ("second", "exact")
    assert comparison.costs["cost"].lower == comparison.costs["cost"].upper == pytest.approx(-20)


def test_trained_network_is_evaluated_exactly(tmp_path):
    run = sf.train(make_model(discount=0.5), {"cost": 1}, steps=10_000, out=tmp_path, **SMALL_SHAPE)
    cost = run.certificate.costs["cost"]
    assert (run.certificate.verdict, run.certificate.method) == ("met", "exact")
    actions = run.policy.act(np.zeros(40_000, int), mask=[True, True, False])
    assert cost.lower == cost.upper == pytest.approx(4 * actions.mean(), abs=0.04)
    assert "exact evaluation of the model" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "max_table_entries", "is_sampled"),
    [({}, 3, False), ({"history": 2}, 3, True), ({}, 2, True)],
)
def test_training_plans_the_evaluation_that_its_policy_gets(
    monkeypatch, settings, max_table_entries, is_sampled
):
    monkeypatch.setattr(exact_evaluation, "_MAX_TABLE_ENTRIES", max_table_entries)
    model, limits, callables = make_model(discount=0.5), {"cost": 1}, UserCallables()
    settings = settings | {"batch_size": 400, "num_envs": 4, "steps": 10_000}
    definition = create_run_definition(model, limits, SMALL_ALGORITHM, None, callables, None, settings)
    with build_training(definition, callables, start=None, progress=False) as setup:
        assert setup.power_model.uses_betting.tolist() == [is_sampled]
        assert bool(sf.certify(setup.get_current_policy(), model, limits, episodes=10).episodes) == is_sampled
