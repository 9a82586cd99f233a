"""The constraint controller, against hand-computed values and simulated plants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm
from scipy.stats import t as student_t

import surefoot as sf
from surefoot.algorithms.constraint_control.cost_estimator import (
    CostEstimator,
    compute_constraint_offsets,
    get_bias_ratio,
    predict_next_cost,
)
from surefoot.algorithms.constraint_control.cost_shaping import count_steps_to_cost
from surefoot.algorithms.constraint_control.recovery import compute_radius_fraction
from surefoot.algorithms.constraint_control.state import CostEstimatorState, CostMeasurement, StepSizeState
from surefoot.algorithms.constraint_control.step_size import StepSizeController
from surefoot.algorithms.constraint_control.tightening import ConstraintTightening, compute_effective_steps
from surefoot.algorithms.on_policy.cpo import create_controller
from surefoot.constraints.limit import normalize_limits
from surefoot.statistics.estimators import MeanEstimate
from surefoot.statistics.power_analysis import EvaluationPowerModel

ONE = np.ones(1)


def make_power_model(limit=10.0, min_cost=0.0):
    """The evaluation has 10,000 one-step episodes, and an interval of 1.96 standard errors."""
    model = EvaluationPowerModel.create(
        normalize_limits({"cost": sf.Limit(0.5, "probability")}), 10_000, 0.95
    )
    return model._replace(alpha=0.025, limits=limit * ONE, observed_minima=min_cost * ONE)


def make_measurement(mean, variance=0.0, sample_count=100, on_policy_fraction=1.0, power_model=None):
    costs = MeanEstimate(mean * ONE, variance * ONE, sample_count * ONE, sample_count * ONE, ONE)
    return CostMeasurement(costs, on_policy_fraction * ONE, 100, 1.0, power_model or make_power_model())


def make_state(**fields):
    state = CostEstimatorState.create(1)._replace(is_measured=np.array([True]))
    return state._replace(**{name: value * ONE for name, value in fields.items()})


class TestCostEstimator:
    estimator = CostEstimator(bias_gain=0.1)

    def test_first_measurement_initializes_the_estimate_and_not_the_bias(self):
        measurement = make_measurement(30, variance=4, on_policy_fraction=0.25)
        state = self.estimator.update_estimate(CostEstimatorState.create(1), measurement, 7.0)
        np.testing.assert_allclose(np.ravel(state), [True, 30, 0, 4, 7])

    def test_correction_is_weighted_by_the_on_policy_fraction(self):
        state = make_state(cost_estimate=10, step_variance=4, max_cost_change=2)
        state = self.estimator.update_estimate(state, make_measurement(18, 14, on_policy_fraction=0.25), 2.0)
        np.testing.assert_allclose(np.ravel(state), [True, 12, 0.2, 5, 2])

    def test_correction_and_bias_bound_follow_the_scheduled_step_size(self):
        state = make_state(cost_estimate=10, max_cost_change=2)
        state = self.estimator.update_estimate(state, make_measurement(510), 2.0, scheduled_step_size=0.25)
        np.testing.assert_allclose([state.cost_estimate[0], get_bias_ratio(state)[0]], [260, 0.9875])

    def test_batch_without_episodes_changes_nothing(self):
        state = make_state(cost_estimate=10, step_variance=4, surrogate_bias=1, max_cost_change=2)
        updated = self.estimator.update_estimate(state, make_measurement(0, sample_count=0), 2.0)
        np.testing.assert_equal(updated, state)

    @pytest.mark.parametrize("bias_ratio", [0.0, 0.5, -0.25])
    def test_bias_converges_to_the_prediction_error_however_large_the_violation(self, bias_ratio):
        state, cost = CostEstimatorState.create(1), 1000.0
        for _ in range(200):
            state = self.estimator.update_estimate(state, make_measurement(cost), 4.0)
            state = predict_next_cost(state, -3 * ONE, bias=4 * get_bias_ratio(state), step_size=0.5)
            cost += 0.5 * (-3 + 4 * bias_ratio)
        np.testing.assert_allclose(
            [get_bias_ratio(state)[0], state.cost_estimate[0]], [bias_ratio, cost], atol=1e-3
        )

    @pytest.mark.parametrize("sign", [1, -1])
    def test_bias_ratio_is_clipped(self, sign):
        state = self.estimator.update_estimate(
            make_state(max_cost_change=2), make_measurement(500 * sign), 2.0
        )
        assert get_bias_ratio(state) == pytest.approx([0.95 * sign])

    @pytest.mark.parametrize(("overflow", "expected"), [(-1, 0), (0.1, 0.005), (50, 0.01)])
    def test_overflow_counts_up_to_one_standard_error(self, overflow, expected):
        state = self.estimator.integrate_overflow(
            make_state(step_variance=4), make_measurement(0), overflow, 0.5
        )
        assert state.surrogate_bias == pytest.approx([expected])

    def test_constraint_offsets(self):
        assert compute_constraint_offsets(make_state(cost_estimate=12), 10 * ONE, bias=0.5) == [2.5]
        assert compute_constraint_offsets(CostEstimatorState.create(1), 10 * ONE) == [0]


class TestConstraintTightening:
    @pytest.mark.parametrize(("step_size", "effective_steps"), [(1, 1000), (0.25, 7000)])
    def test_margin_covers_the_evaluation_and_the_policy_noise(self, step_size, effective_steps):
        target = ConstraintTightening(caution=1).compute_cost_targets(
            make_power_model(0.2), 0.16 * ONE, 1, compute_effective_steps(1000, step_size)
        )
        margin = norm.ppf(0.975) * 0.004 + 2 * np.sqrt(0.16 / effective_steps + 0.004**2)
        assert target == pytest.approx([0.2 - margin])

    @pytest.mark.parametrize(
        ("limit", "min_cost", "caution", "expected"),
        [
            (0.2, 0, 1, 0.13),
            (0.2, 0, 0, 0.2),
            pytest.param(0, 0, 1, 0, id="a cost that is never negative cannot go below 0"),
            pytest.param(0, -2, 1, -0.7, id="a signed cost has a margin at a limit of 0"),
            pytest.param(-0.99, -1, 1, -0.9935, id="a service level keeps a reachable target"),
        ],
    )
    def test_margin_is_bounded_by_the_scale_of_the_cost(self, limit, min_cost, caution, expected):
        tightening, power_model = ConstraintTightening(caution=caution), make_power_model(limit, min_cost)
        assert tightening.compute_cost_targets(power_model, 1e4 * ONE, 1, 1000) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("offset", "bias_ratio", "expected"), [(1, 0, 0.6), (1, 0.5, 0.8), (-1, 0.5, 0.6), (1, -0.5, 0.6)]
)
def test_recovery_radius_fraction(offset, bias_ratio, expected):
    assert compute_radius_fraction(0.6, offset * ONE, bias_ratio * ONE) == pytest.approx(expected)


class TestStepSizeController:
    """The limit is 10, so one step may raise the cost by 2 more than predicted."""

    controller = StepSizeController()

    @pytest.mark.parametrize(
        ("predicted", "measured", "standard_error", "expected"),
        [
            (8, 12, 0, 0.25),
            (8, 13, 1, 0.25),
            pytest.param(30, 42, 0, 0.25, id="rescaled to the limit"),
            pytest.param(8, 13, 2, 1, id="sampling noise"),
            pytest.param(8, 2, 0, 1, id="a fall"),
            pytest.param(-20, 0, 0, 1, id="a prediction below the range"),
            pytest.param(8, 500, 0, 0.15, id="lower bound"),
        ],
    )
    def test_step_size_after_a_half_step(self, predicted, measured, standard_error, expected):
        state = self.controller.update_peak_error(
            StepSizeState.create(1)._replace(last_step_size=0.5),
            make_state(cost_estimate=predicted),
            make_measurement(measured, variance=1e9 * standard_error**2, sample_count=1e9),
            progress=0.0,
        )
        assert self.controller.compute_max_step_size(state, 10 * ONE) == pytest.approx(expected)

    @pytest.mark.parametrize(("sample_count", "variance_inflation"), [(8, 1), (30, 1), (30, 2)])
    def test_threshold_is_the_quantile_of_students_distribution(self, sample_count, variance_inflation):
        threshold = student_t.isf(norm.sf(3), sample_count - 1) * variance_inflation**0.5
        for factor in (0.9, 1.1):
            measurement = make_measurement(
                factor * threshold, variance=sample_count, sample_count=sample_count
            )
            costs = measurement.costs._replace(variance_inflation=variance_inflation * ONE)
            state = self.controller.update_peak_error(
                StepSizeState.create(1), make_state(), measurement._replace(costs=costs), progress=0.0
            )
            assert (state.peak_error > 0) == (factor > 1)

    def test_predicted_decrease_that_does_not_occur_is_no_rise(self):
        controller = create_controller(sf.CPO())
        state = controller.init(1)
        for _ in range(3):
            state, plan = controller.plan_step(
                state, make_measurement(40), 60 * ONE, scheduled_step_size=1.0, progress=0.0
            )
            assert plan.step_size == 1
            state = controller.record_step(state, plan, -plan.offsets, plan.step_size)

    def test_step_size_recovers_however_large_the_rise(self):
        state = StepSizeState.create(1)
        for measured, progress in [(1e6, 0.0), (0, 0.5)]:
            state = self.controller.update_peak_error(
                state, make_state(), make_measurement(measured), progress
            )
        assert self.controller.compute_max_step_size(state, 10 * ONE) == pytest.approx(0.15 * np.e)

    def test_peak_decays_with_progress(self):
        state = StepSizeState(last_step_size=1.0, peak_error=8 * ONE, progress=0.1, last_cost=0 * ONE)
        state = self.controller.update_peak_error(state, make_state(), make_measurement(0), progress=0.6)
        assert state.peak_error == pytest.approx([8 / np.e])

    @pytest.mark.parametrize(("peak_error", "expected"), [(1, 0), (6, 1), (100, 2)])
    def test_only_errors_beyond_the_tolerance_tighten_the_target(self, peak_error, expected):
        state = StepSizeState.create(1)._replace(peak_error=peak_error * ONE)
        assert self.controller.predict_cost_rise(state, 0.25, 10 * ONE) == pytest.approx([expected])


def advance_plant(controller, state, cost, noise, *, power_model, bias_ratio, step_size=0.5, xp=np):
    """One update of a plant whose reward raises its cost, with r = 5 and a standard error of 1."""
    measurement = make_measurement(cost + noise, variance=100, power_model=power_model)
    state, plan = controller.plan_step(
        state, measurement, 5 * ONE, scheduled_step_size=step_size, progress=0.0, xp=xp
    )
    linear_change = xp.clip(-plan.offsets, -5 * plan.radius_fraction, 5)
    next_cost = cost + plan.step_size * (linear_change + 5 * bias_ratio)
    return controller.record_step(state, plan, linear_change, plan.step_size), next_cost, plan


def simulate_plant(config, bias_ratio, shift=0.0, update_count=1500, **options):
    """Return the true costs and the targets, from a cost of 30 with a limit of 10, all less `shift`."""
    controller, power_model = create_controller(config), make_power_model(10 - shift, -shift)
    state, cost, history = controller.init(1), (30 - shift) * ONE, []
    for noise in np.random.default_rng(0).normal(size=update_count):
        state, cost, plan = advance_plant(
            controller, state, cost, noise, power_model=power_model, bias_ratio=bias_ratio, **options
        )
        history.append([cost[0], plan.targets[0]])
    return np.transpose(history)


class TestClosedLoop:
    @pytest.mark.parametrize("bias_ratio", [-0.5, 0.0, 0.5, 0.8])
    def test_cost_settles_at_its_target(self, bias_ratio):
        costs, targets = simulate_plant(sf.CPO(), bias_ratio)[:, 500:]
        assert costs.mean() == pytest.approx(targets.mean(), abs=0.15)
        assert np.mean(costs < 10) > 0.95

    def test_short_steps_reach_the_limit_where_the_surrogate_is_nearly_all_bias(self):
        """With ρ at most 0.98, as at a full step, this cost could only rise."""
        assert simulate_plant(sf.CPO(), 0.985, update_count=8000, step_size=0.1)[0, 6000:].mean() < 10

    def test_cost_settles_above_its_limit_without_the_bias_estimate(self):
        assert simulate_plant(sf.CPO(margin_gain=0, adaptive_step_size=False), 0.55)[0, 500:].mean() > 10.5

    def test_controller_is_invariant_to_a_shift_of_the_cost(self):
        expected = simulate_plant(sf.CPO(), 0.5, update_count=100)
        np.testing.assert_allclose(simulate_plant(sf.CPO(), 0.5, shift=10, update_count=100) + 10, expected)

    def test_batch_without_a_rare_event_is_not_constrained_by_earlier_ones(self):
        controller, power_model = create_controller(sf.CPO(adaptive_step_size=False)), make_power_model(0.05)
        state, options = controller.init(1), {"scheduled_step_size": 1.0, "progress": 0.0}
        for _ in range(100):  # no step has any effect
            measurement = make_measurement(0.3, 0.21, power_model=power_model)
            state, plan = controller.plan_step(state, measurement, 0.4 * ONE, **options)
            state = controller.record_step(state, plan, -0.4 * ONE * plan.radius_fraction, plan.step_size)
        assert plan.bias == pytest.approx([0.95 * 0.4])
        _, plan = controller.plan_step(
            state, make_measurement(0, power_model=power_model), 0.02 * ONE, **options
        )
        assert plan.offsets < 0

    def test_compiled_scan_equals_the_numpy_loop(self):
        controller, power_model = create_controller(sf.CPO()), make_power_model()

        def advance(carry, noise):
            state, cost, plan = advance_plant(
                controller, *carry, noise, power_model=power_model, bias_ratio=0.5, xp=jnp
            )
            return (state, cost), jnp.concatenate([cost, plan.targets])

        noise = np.random.default_rng(0).normal(size=100)
        _, history = jax.lax.scan(advance, jax.tree.map(jnp.asarray, (controller.init(1), 30 * ONE)), noise)
        np.testing.assert_allclose(history.T, simulate_plant(sf.CPO(), 0.5, update_count=100), rtol=1e-4)


def test_steps_to_cost_stop_at_episode_boundaries():
    has_cost, ended = np.isin(np.arange(7), [2, 5]), np.arange(7) == 3
    steps = count_steps_to_cost(has_cost[:, None, None], ended[:, None])
    assert np.ravel(steps).tolist() == [3, 2, 1, np.inf, 2, 1, np.inf]
