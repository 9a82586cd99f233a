"""The paired test of CPI: its error rates, its power, and recovery, on one-step simulators."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import surefoot as sf
from cpi_envs import run_array_cpi
from cpi_error_cases import ERROR_CASES
from surefoot.algorithms.cpi.acceptance import Round, classify_update
from surefoot.algorithms.cpi.state import SamplingCounters, SamplingState

CRASH_LIMIT = {"crash": sf.Limit(0.05, "probability")}


def create_crash_sampler(probabilities, gain):
    def sample_signals(actions, rng):
        noise, crash_samples = rng.normal(size=len(actions)), rng.random(len(actions))
        return [gain * actions + noise, crash_samples < np.take(probabilities, actions)]

    return sample_signals


@pytest.mark.parametrize("name", ERROR_CASES)
def test_false_claims_are_at_most_delta(name):
    _, false_gains, false_limit_claims = ERROR_CASES[name].count_errors(
        range(20), delta=0.1, max_steps=10_000
    )
    assert false_gains + false_limit_claims <= 2


def test_common_random_numbers_show_a_gain_far_below_the_noise():
    result, weight = run_array_cpi(
        lambda actions, rng: [0.01 * actions + rng.normal(0, 100, len(actions))], {}, seed=0
    )
    assert weight == 1 and result.guarantees.improves and result.comparison.better == "first"
    assert 0 < result.comparison.return_.lower < 0.01 < result.comparison.return_.upper


def test_mixture_is_accepted_where_the_candidate_violates_the_limit():
    result, weight = run_array_cpi(create_crash_sampler((0.0, 0.1), gain=1), CRASH_LIMIT, seed=0)
    assert 0.25 <= weight < 0.5 and result.guarantees.improves and result.guarantees.feasible


@pytest.mark.parametrize(("probability", "is_feasible"), [(0.0, True), (0.2, False)])
def test_recovery_lowers_the_violation_at_a_loss_of_return(probability, is_feasible):
    result, weight = run_array_cpi(create_crash_sampler((0.5, probability), gain=-1), CRASH_LIMIT, seed=0)
    guarantees, comparison = result.guarantees, result.comparison
    assert weight == 1 and result.history[0]["step"] == "recovery" and guarantees.lowers_violation
    assert guarantees.feasible is is_feasible and not guarantees.improves and comparison.better == "second"
    assert comparison.costs["crash"].lower < probability - 0.5 < comparison.costs["crash"].upper < 0
    assert "lowered the episode return" in result.headline and (result.reason is None) == is_feasible


def test_feasible_candidate_replaces_a_recovery_that_ended_near_the_limit():
    result, _ = run_array_cpi(create_crash_sampler((0.5, 0.0), gain=-1), CRASH_LIMIT, seed=0)
    undecided = dataclasses.replace(result.comparison.first, verdict="undecided")
    final_step = dataclasses.replace(result.comparison, second=undecided)
    state = SamplingState(SamplingCounters(remaining_delta=0.05, round_steps=1), SimpleNamespace())
    round_ = Round(0, 0, delta_fraction=0, min_test_steps=0, min_gain=0, may_lose_return=True, is_last=True)
    assert classify_update(final_step, round_, state) is None  # the start policy may meet the limits
    state.record_update(dataclasses.replace(result.comparison, first=undecided))
    assert classify_update(final_step, round_, state) == "recovery"


def test_feasible_start_is_not_traded_for_a_lower_cost():
    result, weight = run_array_cpi(create_crash_sampler((0.02, 0.0), gain=-1), CRASH_LIMIT, seed=0)
    assert weight == 0 and result.guarantees.feasible and not result.guarantees.improves
    assert result.headline.startswith("No update") and result.comparison.return_.mean == 0


def test_required_steps_is_enough_for_the_update():
    def sample_signals(actions, rng):
        """The gain is 0.05, and the two actions' noise is independent."""
        return [0.05 * actions + rng.normal(size=(2, len(actions)))[actions, np.arange(len(actions))]]

    small_runs = [run_array_cpi(sample_signals, {}, seed=seed, max_steps=8000)[0] for seed in range(9)]
    required_steps = [x.required_steps for x in small_runs if not x.updates]
    assert len(required_steps) >= 6 and all(
        "steps would be needed" in (x.reason or "") for x in small_runs if not x.updates
    )
    max_steps = int(np.median(required_steps))
    assert 16_000 <= max_steps <= 200_000
    assert (
        sum(
            run_array_cpi(sample_signals, {}, seed=x, max_steps=2 * max_steps)[0].updates > 0
            for x in range(6)
        )
        >= 3
    )
