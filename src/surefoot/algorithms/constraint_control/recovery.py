"""Partial recovery: the fraction ρ of the trust region's radius that the violations may use.

The CPO paper's recovery step (its equation 14) spends the whole trust region on the cost, which can collapse
a policy into idling. Here a step must remove only what the fraction ρ of the radius can remove, and it
maximizes the reward with the remainder. The fraction β of the radius only cancels the surrogate's bias, so

    ρ = β + `recovery_share`·(1 − β),    with β the largest bias ratio of a violated limit, or 0.
"""

from types import ModuleType

import numpy as np

from surefoot.algorithms.constraint_control.state import LimitVector, Scalar


def compute_radius_fraction(
    recovery_share: float, offsets: LimitVector, bias_ratios: LimitVector, xp: ModuleType = np
) -> Scalar:
    """Return ρ for `offsets` c and `bias_ratios` β."""
    bias_ratio = xp.max(xp.where(offsets > 0, bias_ratios, 0), initial=0)
    return bias_ratio + recovery_share * (1 - bias_ratio)
