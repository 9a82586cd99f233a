"""The objective of CPI from samples: the expected return of an episode, or the expected discounted return."""

import math
from dataclasses import dataclass

#: A chooser that plans for episode returns uses the discount 1 − 1/(this many episode lengths).
PLANNING_HORIZON_RATIO = 20


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """The value is E Σₜ γᵗ·rₜ, with γ = 1 if `discount` is None. η is the value divided by `horizon`.

    Attributes:
        discount: γ of the reward, or None for the undiscounted return of an episode.
        limit_discount: γ of discounted limits.
        episode_length: The time limit, or else the longest episode of the start policy.
        max_rollout_steps: The length at which a rollout is truncated if its episode has not ended.
        has_time_limit: Whether every episode ends within `max_rollout_steps`.
    """

    discount: float | None
    limit_discount: float
    episode_length: int
    max_rollout_steps: int
    has_time_limit: bool

    @property
    def step_discount(self) -> float:
        return 1.0 if self.discount is None else self.discount

    @property
    def horizon(self) -> float:
        """The effective horizon: 1/(1 − γ), or the episode length."""
        return self.episode_length if self.discount is None else 1 / (1 - self.discount)

    @property
    def planning_discount(self) -> float:
        """A discount below 1 whose optimal policy is close to that of the criterion."""
        if self.discount is None:
            return 1 - 1 / (PLANNING_HORIZON_RATIO * self.episode_length)
        return self.discount

    @property
    def max_total_weight(self) -> float:
        """The largest Σₜ γᵗ of a return."""
        if self.discount is None:
            return self.max_rollout_steps
        return self.horizon * (1 - self.has_time_limit * self.discount**self.max_rollout_steps)

    @property
    def description(self) -> str:
        return "episode return" if self.discount is None else f"return discounted by {self.discount:g}"

    def get_tail_weight(self, discount: float) -> float:
        """Return Σₜ γᵗ over the steps after `max_rollout_steps`, or 0 for an undiscounted sum."""
        return discount**self.max_rollout_steps / (1 - discount) if discount < 1 else 0.0


def get_truncation_steps(discount: float, tail_weight: float) -> int:
    """Return the smallest T ≥ 1 with γᵀ ≤ `tail_weight`."""
    return max(math.ceil(math.log(tail_weight) / math.log(discount)), 1) if discount else 1
