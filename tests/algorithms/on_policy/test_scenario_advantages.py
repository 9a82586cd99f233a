"""Advantages in a batch of several scenarios."""

import numpy as np

from surefoot.algorithms.on_policy.scenario_advantages import ScenarioLayout


def test_each_column_is_centered_in_its_scenario_and_zero_elsewhere():
    advantages = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)  # 2 limits, 2 scenarios
    expected = np.zeros_like(advantages)
    for column, envs in enumerate([slice(3), slice(1), slice(1), slice(1, 3), slice(1, 3)]):
        expected[:, envs, column] = advantages[:, envs, column] - advantages[:, envs, column].mean()
    masked = ScenarioLayout((1, 2)).mask_advantages(advantages.reshape(12, 5), np.full(12, 1 / 12))
    np.testing.assert_allclose(masked, expected.reshape(12, 5), atol=1e-6)
