"""Certificates of continuing tasks."""

import pytest

import surefoot as sf
from cost_laws import CostProcess, choose_first_action


def certify_rate(get_cost, limit, length=None, bounds=None, **options):
    limits = {"cost": sf.Limit(limit, "step", bounds=bounds)}
    return sf.certify(
        choose_first_action, lambda: CostProcess(get_cost, length), limits, workers=0, **options
    )


def test_continuing_task_samples_resets():
    """One reset in five draws a faulty machine: the true rate is 0.208."""

    def get_cost(env, t):
        return 1.0 if env.draw < 0.2 else 0.01

    verdicts = [certify_rate(get_cost, 0.1, steps=2000, seed=seed).verdict for seed in range(4)]
    assert "met" not in verdicts
    certificate = certify_rate(get_cost, 0.9, steps=2000)
    first, last = certificate.step_range
    assert certificate.verdict == "met" and certificate.resets >= 30 and certificate.episodes == 0
    assert certificate.steps == certificate.resets * (last - first + 1)
    assert f"over steps {first:,} to {last:,} after a reset" in certificate.headline


def test_continuing_task_takes_more_resets_for_wide_range():
    certificate = certify_rate(lambda env, t: 0.01, 0.05, bounds=(0, 1), steps=20_000)
    assert certificate.verdict == "met" and certificate.resets > 100


def test_rising_cost_is_not_met():
    certificate = certify_rate(lambda env, t: 0.02 + 1e-5 * t, 0.05, steps=2000)
    assert certificate.costs["cost"].upper < 0.05
    assert certificate.verdict == "undecided" and "still rising" in certificate.reason


def test_pilot_extends_horizon_past_late_change():
    """30 equal parts of the budget would each end before the change."""
    certificate = certify_rate(lambda env, t: 0.1 if t <= 800 else 1.0, 0.5, steps=20_000)
    assert certificate.verdict != "met" and certificate.step_range[1] > 2000
    assert certificate.costs["cost"].mean > 0.7


def test_undeclared_long_episodes_are_measured_whole():
    certificate = certify_rate(lambda env, t: 0.1 if t <= 1500 else 1.0, 0.5, 5000, steps=48_000, episodes=20)
    assert certificate.verdict != "met" and certificate.costs["cost"].mean == pytest.approx(0.73, abs=0.01)
