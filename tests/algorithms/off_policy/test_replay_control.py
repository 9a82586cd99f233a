"""The feedback controller of CPO with replay, the choice of discounts, and the bound on the entropy."""

import jax.numpy as jnp
import numpy as np
import pytest

import surefoot as sf
from surefoot.algorithms.off_policy.cost_control import CostHistory, OffsetController, compute_relative_errors
from surefoot.algorithms.off_policy.horizons import blend_horizons, choose_discounts, measure_reliability
from surefoot.statistics.estimators import MeanEstimate

CONTROLLER = OffsetController(max_proportional=0.6)


def make_estimate(samples, episode_steps=10):
    count = len(samples)
    fields = np.mean(samples) if count else np.nan, np.var(samples, ddof=1) if count > 1 else np.nan
    return MeanEstimate(*np.array([*fields, count, count * episode_steps, 1.0])[:, None])


def make_history(rollouts, length=64):
    history = CostHistory.create(length, 1)
    for samples in rollouts:
        history = history.append(make_estimate(samples))
    return history


def test_cost_history_pools_rollouts_with_zero_one_or_many_episodes():
    samples = np.random.default_rng(0).normal(-3, 2, 20)
    statistics = make_history(np.split(samples, [0, 1, 1, 2, 9, 10]), length=5).compute_statistics(np.inf)
    np.testing.assert_allclose(np.ravel(statistics), [20, samples.mean(), samples.var(), 10])


def test_cost_history_weights_linearly_and_forgets_completely():
    statistics = make_history([[1e9], [6.0], [0.0], [0.0]]).compute_statistics(window_steps=30)
    assert statistics.mean == pytest.approx(np.average([6, 0, 0], weights=[1, 2, 3]))
    assert statistics.variance == pytest.approx(5)


def test_relative_error_of_a_zero_limit_does_not_depend_on_the_unit():
    def compute_error(rollouts):
        statistics = make_history(rollouts).compute_statistics(80)
        return compute_relative_errors(statistics, np.zeros(1), statistics.variance, np.zeros(1))

    assert compute_error([[-1e-6, 3e-6]]) == pytest.approx(0.5) == compute_error([[-1e6, 3e6]])
    assert compute_error([]) == 0


@pytest.mark.parametrize("bias", [-0.3, 0.0, 0.4])
def test_controller_removes_the_error_of_a_biased_critic(bias):
    """Each step changes the cost by 0.02·(bias − u), and the measurement lags by 20 steps."""
    error = measured = np.ones(1)
    integral = np.zeros(1)
    for _ in range(3000):
        output, integral = CONTROLLER.compute_output(integral, measured, feedback_steps=20, enforcement=1)
        error = error + 0.02 * (bias - output)
        measured = measured + (error - measured) / 20
    assert error == pytest.approx(0, abs=1e-3) and integral == pytest.approx(bias, abs=1e-3)


def test_controller_does_not_wind_up():
    integral = np.zeros(1)
    for _ in range(10_000):
        output, integral = CONTROLLER.compute_output(integral, np.array([50.0]), 20, enforcement=1)
    assert output == CONTROLLER.max_output
    assert CONTROLLER.compute_output(integral, np.array([-0.6]), 20, enforcement=1)[0] < 0


def test_controller_allows_an_increase_before_the_phase_in_and_runs_on_jax_arrays():
    output, integral = CONTROLLER.compute_output(jnp.zeros(1), jnp.ones(1), 20, enforcement=0, xp=jnp)
    assert output < 0 and integral == 0


def test_discounts_follow_the_episode_length_unless_they_are_fixed():
    is_discounted = np.array([False, False, True])
    np.testing.assert_allclose(
        choose_discounts(sf.CPO(), is_discounted, 1000), [[0.9, 0.9, 0.99], [0.99] * 3]
    )
    np.testing.assert_allclose(choose_discounts(sf.CPO(), is_discounted, 0)[-1], 0.99)
    np.testing.assert_allclose(choose_discounts(sf.CPO(), is_discounted, 10)[-1], [0.9999, 0.9999, 0.99])
    fixed = choose_discounts(sf.CPO(discount=0.5), is_discounted, 1000)
    np.testing.assert_allclose(fixed, [[0.5, 0.9, 0.5], [0.5, 0.99, 0.5]])


@pytest.mark.parametrize(("late_effect", "expected_weight"), [(0, 0), (3, 1)])
def test_the_long_horizon_counts_only_if_the_twins_agree_on_it(late_effect, expected_weight):
    rng = np.random.default_rng(0)
    short, late = rng.normal(size=(2, 4000, 2))
    long = short + late_effect * late + rng.normal(size=(2, 4000, 2))
    reliabilities = measure_reliability(np.stack([np.stack([short, short]), long], axis=2))
    np.testing.assert_allclose(reliabilities, late_effect**2 / (late_effect**2 + 1), atol=0.04)
    reward, cost = blend_horizons(np.array([[0.0, 0.0], [1.0, 1.0]]), reliabilities)
    assert reward == pytest.approx(expected_weight, abs=0.1) and cost == 1
