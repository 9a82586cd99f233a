"""Requirements that every constrained on-policy algorithm must meet."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import surefoot as sf
from finite_models import build_garnet
from learning import get_action_probabilities, train
from surefoot.algorithms.base import AgentSpec
from surefoot.algorithms.on_policy.cpo import CPOUpdate
from surefoot.algorithms.registry import create_agent
from surefoot.core.config import ALGORITHMS
from surefoot.jax_utils.tree_keys import get_leaf_keys
from surefoot.storage.checkpoint import Checkpoint
from toy_envs import Drift

BASELINES = [
    name
    for name, config in ALGORITHMS.items()
    if name not in ("cpo", "cpo-paper", "trpo") and not config.uses_replay
]
SMALL_NETWORKS = {"hidden_sizes": (32,), "critic_hidden_sizes": (16,)}


@pytest.mark.parametrize("name", ["cpo", *BASELINES])
def test_near_optimal_on_a_finite_model_with_two_limits(name):
    model = sf.FiniteCMDP(*build_garnet(10, seed=7), discount=0.9, start=0)
    limits = {cost: 0.9 * total for cost, total in sf.solve(model).costs.items()}
    config = sf.CPO(replay=False) if name == "cpo" else ALGORITHMS[name]
    policy = train(model, limits, dataclasses.replace(config, **SMALL_NETWORKS), steps=400_000).policy
    exact = model.evaluate(get_action_probabilities(policy, np.arange(10)[:, None]))
    assert exact.value >= (0.95 if name == "cpo" else 0.9) * sf.solve(model, limits).value
    assert all(exact.costs[cost] <= limit for cost, limit in limits.items())


def record_contexts(unit):
    """Return a short run with every kind of limit, in units of `unit`, and its update contexts."""
    limits = {
        "effort": 3 * unit, "rate": sf.Limit(0.2 * unit, "step", cost="effort"),
        "early": sf.Limit(3 * unit, "discounted", cost="effort"),
        "high": sf.Limit(0.2, "probability", cost="effort", above=6 * unit),
    }  # fmt: skip
    with mock.patch.object(CPOUpdate, "step", autospec=True, side_effect=CPOUpdate.step) as step:
        env_kwargs = {"cost_unit": unit, "reward_unit": 1 / unit}
        run = train(Drift, limits, sf.CPO(replay=False, **SMALL_NETWORKS), steps=2500, env_kwargs=env_kwargs)
    return run, [call.args[2] for call in step.call_args_list]


@pytest.fixture(scope="module")
def recordings():
    return record_contexts(1), record_contexts(1024)


@pytest.mark.parametrize("name", BASELINES)
def test_unit_invariance_and_stored_state_with_every_kind_of_limit(name, recordings):
    (run, contexts), (_, scaled_contexts) = recordings
    spec = AgentSpec(run.policy.actor, run.limits, contexts[0].permutation.size)
    with contextlib.closing(create_agent(ALGORITHMS[name], spec, np.random.default_rng(0))) as agent:
        rule = agent.rule

    def compute_divergences(contexts, restores_state):
        state, divergences = rule.initial_state, []
        for context in contexts:
            state, candidate, _, _ = rule.step(state, context)
            divergences.append(float(candidate.kl))
            if restores_state:
                arrays = dict(
                    zip(get_leaf_keys(state, "rule"), map(np.asarray, jax.tree.leaves(state)), strict=True)
                )
                state = Checkpoint(None, arrays).restore_tree("rule", rule.initial_state)
        return divergences

    expected = compute_divergences(contexts, restores_state=False)
    assert min(expected[:3]) > 0
    assert compute_divergences(contexts, restores_state=True) == expected
    assert compute_divergences(scaled_contexts, restores_state=False) == pytest.approx(expected, rel=0.02)
