"""The built-in kinds of limit."""

from typing import override

from surefoot.constraints.base import Constraint
from surefoot.core.errors import BadInput


class EpisodeConstraint(Constraint):
    """E[sum_t c_t] <= d, over one episode. On a finite model it bounds the model's own criterion."""

    kind = "episode"
    description = "the total of an episode"
    unit_label = "per episode"
    needs_episodes = True

    @override
    def is_model_criterion(self, criterion: str) -> bool:
        return True

    @override
    def get_simulated_kind(self, criterion: str) -> str:
        return StepConstraint.kind if criterion == "average" else self.kind

    @override
    def has_exact_value(self, criterion: str) -> bool:
        return criterion != "average"

    @property
    @override
    def suffix(self) -> str:
        return ""


class StepConstraint(Constraint):
    """E[sum_t c_t] / E[T] <= d: the long-run mean cost per step."""

    kind = "step"
    description = "the mean per step"
    unit_label = "per step"
    is_per_step = True

    @override
    def is_model_criterion(self, criterion: str) -> bool:
        return criterion == "average"

    @override
    def has_exact_value(self, criterion: str) -> bool:
        return criterion == "average"


class DiscountedConstraint(Constraint):
    """E[sum_t gamma^t c_t] <= d, from the start state (Achiam et al., 2017)."""

    kind = "discounted"
    description = "a discounted sum"
    unit_label = "discounted"
    is_discounted = True
    needs_fresh_starts = True

    @override
    def is_model_criterion(self, criterion: str) -> bool:
        return criterion == "discounted"

    @override
    def get_simulated_kind(self, criterion: str) -> str:
        # The episodes of a model's simulator already carry the model's discount.
        return self.kind if criterion == "average" else EpisodeConstraint.kind


class ProbabilityConstraint(Constraint):
    """P(sum_t c_t > above) <= d: a chance constraint on an episode's total."""

    kind = "probability"
    description = "a probability"
    unit_label = "probability"
    is_indicator = True
    needs_episodes = True

    @override
    def validate(self) -> None:
        if not 0 <= self.value <= 1:
            raise BadInput(f"A limit on a probability must lie between 0 and 1, not {self.value:g}.")
        super().validate()
