"""Constraint tightening: the target d̃ below each limit d, at which the final evaluation can certify it.

    d̃ = d − min(κ·(w + z·√(σ²/n + s²)), ρ_max·h)

κ is `caution`, and h is the limit's scale. w and s are the predicted half-width and standard error of the
evaluation. σ²/n is the variance of the policy's own cost, which follows the noise of the last n steps.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from surefoot.algorithms.constraint_control.state import LimitVector, Scalar
from surefoot.statistics.power_analysis import EvaluationPowerModel


@dataclass(frozen=True, kw_only=True)
class ConstraintTightening:
    """The constants of the equation above.

    Attributes:
        caution: κ. 0 targets the limit itself.
        z_score: z, the standard errors between the target and the highest mean that would be certified.
        max_relative_margin: ρ_max, which keeps the target within the range of the cost.
    """

    caution: float
    z_score: float = 2.0
    max_relative_margin: float = 0.35

    def compute_cost_targets(
        self,
        power_model: EvaluationPowerModel,
        step_variance: LimitVector,
        episode_length: Scalar,
        effective_steps: Scalar,
        xp: ModuleType = np,
    ) -> LimitVector:
        """Return d̃ for `step_variance` σ² and `effective_steps` n. `episode_length` is 0 if none ends."""
        evaluation_errors = power_model.predict_standard_errors(step_variance, episode_length, xp)
        standard_errors = xp.sqrt(step_variance / effective_steps + evaluation_errors**2)
        half_widths = power_model.predict_half_widths(step_variance, episode_length, xp)
        return power_model.limits - xp.minimum(
            self.caution * (half_widths + self.z_score * standard_errors),
            self.max_relative_margin * power_model.compute_limit_scales(xp),
        )


def compute_effective_steps(batch_size: float, step_size: Scalar) -> Scalar:
    """Return n = `batch_size`·(2/α − 1), the span of a moving average whose rate is `step_size` α."""
    return batch_size * (2 / step_size - 1)
