"""CPI with limits on known models, against independently computed exact values."""

import numpy as np
import pytest

import surefoot as sf
from cpi_envs import record_policies
from finite_models import DenseReference, build_garnet, build_grid_world


@pytest.mark.parametrize("seed", range(24))
def test_iterates_are_feasible_and_converge_to_the_optimum(seed):
    parts = build_grid_world(36, seed) if seed % 3 == 0 else build_garnet(20, seed, successors=1 + seed % 4)
    model = sf.FiniteCMDP(*parts, discount=[0.9, 0.99][seed % 2], start=0 if seed % 4 < 2 else None)
    # A deterministic start leaves states unvisited.
    start = sum(model.costs.values()).argmin(axis=1)
    limits = {name: 1.3 * cost for name, cost in model.evaluate(start).costs.items()}
    result, policies = record_policies(model, limits=limits, start_policy=start if seed % 5 else None)
    for name, limit in limits.items():
        assert max(map(DenseReference(model, name).total, policies)) <= limit * (1 + 1e-9)
    assert (np.diff([*map(DenseReference(model).eta, policies)]) > 0).all()
    assert result.value == pytest.approx(sf.solve(model, limits, method="highs").value, abs=1e-6)
    assert result.guarantees.feasible


def test_local_step_gain_equals_its_prediction():
    model = sf.FiniteCMDP(*build_garnet(12, 3, successors=2), discount=0.9, start=0)
    exact, start = DenseReference(model), model.rewards.argmin(axis=1)
    greedy = np.eye(4)[model.rewards.argmax(axis=1)]
    assert exact.states(np.eye(4)[start]).min() < 1e-15
    result, policies = record_policies(
        model, start_policy=start, limits={"a": 100}, chooser=lambda _: greedy, max_updates=1
    )
    predicted = result.history[0]["alpha"] * exact.advantage(policies[0], greedy) / 0.1
    assert exact.eta(policies[1]) - exact.eta(policies[0]) == pytest.approx(predicted, abs=1e-12)
