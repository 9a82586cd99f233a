"""Pruning and ranking of checkpoints, for one limit of 1."""

from types import SimpleNamespace

import numpy as np
import pytest

from checkpoint_fixtures import make_candidate
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.statistics.estimators import MeanEstimate, estimate_means
from surefoot.training.checkpoint_candidates import (
    MAX_CANDIDATES,
    CheckpointCandidate,
    advance_window,
    compute_relative_violation,
    get_mean_episode_length,
    prune_to_pareto_front,
    rank_candidates,
)

LIMITS = np.ones(1)


def get_pruned_updates(*points):
    """Each point is a return and a cost. Its index is its update."""
    candidates = [make_candidate(update, *point) for update, point in enumerate(points)]
    return [candidate.update for candidate in prune_to_pareto_front(candidates, LIMITS)]


def test_window_statistics_equal_pooled_statistics():
    rng, candidate = np.random.default_rng(0), CheckpointCandidate.create_empty(0, None, 1)
    batches, episode_length = [rng.normal(3, 2, (count, 1)) for count in (2000, 6000)], 5
    for batch in batches:
        count = np.array([len(batch)])
        estimate = MeanEstimate(
            batch.mean(axis=0), batch.var(axis=0), count, episode_length * count, np.ones(1)
        )
        candidate = candidate.add_estimate(estimate)
    pooled = np.concatenate(batches)
    assert candidate.mean == pytest.approx(pooled.mean())
    assert candidate.standard_error == pytest.approx(pooled.std() / np.sqrt(len(pooled)), rel=1e-3)


@pytest.mark.parametrize(
    ("costs", "limits", "expected"),
    [([110, 1.5], [100, 1], 0.5), ([1], [4], -0.75), ([-1], [-2], 0.5), ([0], [0], 0), ([], [], -np.inf)],
)
def test_relative_violation(costs, limits, expected):
    assert compute_relative_violation(np.array(costs), np.array(limits)) == expected


def test_mean_episode_length_is_local_to_candidate():
    metrics = [{"update": k, "steps": 1000 * k, "episodes": 100 if k <= 40 else 10} for k in range(1, 81)]
    assert get_mean_episode_length(make_candidate(20, 0), metrics) == 10
    assert get_mean_episode_length(make_candidate(60, 0), metrics) == 100
    assert get_mean_episode_length(make_candidate(20, 0), [row | {"episodes": 0} for row in metrics]) is None


def test_pruning_drops_dominated_and_infeasible_candidates_but_not_latest():
    assert get_pruned_updates((1, 0.2), (2, 0.9), (3, 0.5), (9, 1.5), (0, 7)) == [2, 0, 4]
    assert get_pruned_updates((0, 7)) == [0]


def test_pruning_keeps_least_violation_if_none_is_feasible():
    assert get_pruned_updates((5, 3), (1, 2), (9, 4), (0, 7)) == [1, 3]


def test_pruning_of_long_front_keeps_both_ends():
    updates = get_pruned_updates(*[(k, k / 30) for k in range(30)], (0, 7))
    assert len(updates) == MAX_CANDIDATES and updates[:2] == [29, 28] and updates[-2:] == [0, 30]


@pytest.mark.parametrize(
    ("final", "others", "expected"),
    [
        pytest.param((10, 0.8), [(8, 0.5), (9, 0.7), (20, 0.95)], [9, 1, 0], id="fallbacks by return"),
        pytest.param((10, 0.8), [(10.6, 0.5)], [9, 0], id="gain not significant"),
        pytest.param((10, 0.8), [(12, 0.5), (8, 0.1)], [0, 9, 1], id="better and clearly feasible"),
        pytest.param((10, 0.8), [(12, 0.89)], [9, 0], id="better but marginally feasible"),
        pytest.param((10, 0.8), [(20, 0.89)], [0, 9], id="far better and marginally feasible"),
        pytest.param((10, 0.91), [(8, 0.5)], [9, 0], id="final marginally infeasible"),
        pytest.param((10, 1.5), [(7, 0.1), (8, 0.5)], [1, 9, 0], id="final clearly infeasible"),
        pytest.param((10, 2), [(8, 1.8), (7, 1.2)], [9, 1], id="none feasible, one safer"),
        pytest.param((10, 2), [(8, 1.99)], [9], id="none feasible, none significantly safer"),
        pytest.param((10, 2), [], [9], id="no others"),
    ],
)
def test_ranking(final, others, expected):
    """The final policy has update 9. The predicted half-width is 0.1, so a cost up to 0.9 can pass."""
    errors = {"return_error": 0.1, "cost_error": 0.01}
    final = make_candidate(9, *final, **errors)
    candidates = [make_candidate(update, *point, **errors) for update, point in enumerate(others)]
    power_model = SimpleNamespace(predict_half_widths=lambda step_variance, episode_length: 0.1)
    ranked = rank_candidates(final, [*candidates, final], LIMITS, power_model, lambda candidate: 1)
    assert [candidate.update for candidate in ranked] == expected


def estimate_from(samples):
    """Each sample is an episode of 10 steps, whose return and cost are both its value."""
    values, count = np.column_stack([samples, samples]).astype(float), len(samples)
    episodes = EpisodeStatistics(
        values, np.full(count, 10), 2 * np.arange(count), *np.zeros((2, count), bool)
    )
    return estimate_means(episodes, np.zeros(2, bool))


def test_window_pools_the_variance_of_updates_with_one_episode():
    samples, window = np.random.default_rng(0).normal(5, 2, 50), CheckpointCandidate.create_empty(0, None, 2)
    for sample in samples:
        window = window.add_estimate(estimate_from([sample])).add_estimate(estimate_from([]))
    assert window.mean[1] == pytest.approx(samples.mean())
    assert window.standard_error[1] == pytest.approx(samples.std() / np.sqrt(len(samples)))


@pytest.mark.parametrize(("detects_jumps", "expected"), [(True, [(1, 0.0)]), (False, [])])
def test_window_closes_where_a_cost_jumps(detects_jumps, expected):
    window, candidates = CheckpointCandidate.create_empty(0, 0, 2), []
    for update, cost in enumerate([0, 0, 1]):
        window, candidates = advance_window(
            window,
            candidates,
            update=update,
            policy=update,
            estimate=estimate_from([cost] * 5),
            positions=(update / 1000, (update + 1) / 1000),
            limits=np.array([0.5]),
            episode_length=10,
            detects_jumps=detects_jumps,
        )
    assert [(candidate.policy, candidate.mean[1]) for candidate in candidates] == expected
