"""A model's simulator, against the model's exact values and its exact solution."""

import jax
import numpy as np
import pytest

import surefoot as sf
from finite_models import build_garnet
from surefoot.tabular.simulator import Simulator

AVAILABLE = np.arange(40).reshape(10, 4) % 7 > 0
EPISODE_COUNT, STEP_COUNT = 2000, 150


def sample_totals(model, policy):
    """Return the (episodes, signals) sums of `policy`, which acts on the observation and the action mask."""
    simulator, rng = Simulator(model), np.random.default_rng(0)

    def create_keys():
        return jax.random.wrap_key_data(rng.integers(2**32, size=(EPISODE_COUNT, 2), dtype=np.uint32))

    state, observation, info = jax.jit(jax.vmap(simulator.reset))(create_keys())
    step, totals, is_running = jax.jit(jax.vmap(simulator.step)), 0, np.ones(EPISODE_COUNT, bool)
    for _ in range(STEP_COUNT):
        indices = np.asarray(observation)
        probabilities = (
            policy[indices[:, 1] % model.horizon, indices[:, 0]] if model.horizon else policy[indices]
        )
        scores = probabilities * np.asarray(info["action_mask"]) / rng.exponential(size=probabilities.shape)
        state, observation, reward, terminated, _, info = step(state, scores.argmax(axis=1), create_keys())
        totals += np.array([reward, *(info[name] for name in model.cost_names)]) * is_running
        is_running &= ~np.asarray(terminated)
    return totals.T


@pytest.mark.parametrize(
    "criterion",
    [{"discount": 0.9}, {"horizon": 8}, {"discount": 1, "terminal": [3, 5, 8]}, {"average": True}],
    ids=str,
)
def test_episode_sums_match_exact_values(criterion):
    model = sf.FiniteCMDP(*build_garnet(10, seed=2), available=AVAILABLE, start=0, minimise=True, **criterion)
    reference, shape = model, (model.horizon, 10) if model.horizon else (10,)
    weights = np.random.default_rng(0).dirichlet(np.full(4, 0.5), shape)
    if model.criterion == "average":  # an episode never ends, so its sum is that of a horizon
        reference = sf.FiniteCMDP(*build_garnet(10, seed=2), start=0, horizon=STEP_COUNT)
    exact = reference.evaluate(weights * AVAILABLE / (weights * AVAILABLE).sum(axis=-1, keepdims=True))
    totals = sample_totals(model, weights)
    errors = totals.mean(axis=0) - [-exact.value, *exact.costs.values()]
    assert (np.abs(errors) < 4 * totals.std(axis=0) / EPISODE_COUNT**0.5).all()


def test_training_matches_exact_solution():
    model = sf.FiniteCMDP(*build_garnet(10, seed=2), available=AVAILABLE, start=0, discount=0.9)
    limits = {name: 0.9 * cost for name, cost in sf.solve(model).costs.items()}
    run = sf.train(model, limits, steps=200_000)
    exact = model.evaluate(
        np.exp(run.policy.actor.bind(run.policy.parameters)(np.float32([range(10)]).T, AVAILABLE))
    )
    # Training keeps a safety margin, so compare with the optimum at the policy's own costs.
    assert exact.value >= 0.95 * sf.solve(model, exact.costs).value
    assert all(exact.costs[name] <= limit for name, limit in limits.items())
    assert run.certificate.return_.mean == pytest.approx(exact.value, rel=0.02)
