"""Schedules that every on-policy algorithm shares. `progress` runs from 0 to 1 over a run."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from surefoot.core.config import AlgorithmConfig
from surefoot.core.stored_keys import stored_as

# Lower bounds of exploration, relative to its initial value.
MIN_RELATIVE_STD = 0.35  # of continuous actions, times (1 − progress)
MIN_RELATIVE_ENTROPY = 0.7  # of discrete actions, times (1 − progress)²
MIN_ENTROPY = 1e-12  # keeps the logarithm finite


@stored_as(initial="initial", latest="latest")
class EntropyHistory(NamedTuple):
    """The policy's entropy before the first update and after the latest; nan before any update."""

    initial: float = np.nan
    latest: float = np.nan

    def record(self, before: float, after: float, xp: ModuleType = np) -> EntropyHistory:
        return EntropyHistory(xp.where(xp.isnan(self.initial), before, self.initial), after)


def get_scheduled_step_size(config: AlgorithmConfig, progress: float, xp: ModuleType = np) -> float:
    """Return the fraction of a full step. It decays over a run's second half, so that noise averages out."""
    return 1 + xp.maximum(2 * progress - 1, 0) * (config.final_step_share - 1)


def get_entropy_coefficient(
    config: AlgorithmConfig,
    progress: float,
    entropies: EntropyHistory,
    *,
    is_continuous: bool,
    xp: ModuleType = np,
) -> float:
    """Return the weight of the entropy bonus: `exploration`·clip(log(bound / relative exploration), 0, 1).

    Without it, entropy collapses before the Lagrange multipliers converge. A KL-bounded step then hardly
    changes the policy, as it moves a mean by a fraction of the standard deviation, and a probability by a
    fraction of itself.
    """
    remaining = 1 - progress
    bound = MIN_RELATIVE_STD * remaining if is_continuous else MIN_RELATIVE_ENTROPY * remaining**2
    # A difference of Gaussian entropies is already the logarithm of a ratio of standard deviations.
    initial, latest = entropies if is_continuous else xp.log(xp.maximum(xp.array(entropies), MIN_ENTROPY))
    deficit = xp.log(xp.maximum(bound, MIN_ENTROPY)) - (latest - initial)
    return config.exploration * xp.where(xp.isnan(deficit), 0, xp.clip(deficit, 0, 1))
