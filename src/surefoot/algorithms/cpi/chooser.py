"""The interface of a policy chooser, which proposes candidates for CPI from samples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from surefoot.algorithms.cpi.restart_sampler import Transitions
from surefoot.constraints.limit import Limits, get_constraints
from surefoot.policies.mixture import Component, Mixture, to_mixture

#: The largest S·A for which a tabular model is built, and OPT is bounded directly.
MAX_TABLE_ENTRIES = 4_000_000


class CostTargets(NamedTuple):
    """The limits, less their safety margins, as bounds on sums of the costs of `compute_increments`."""

    bounds: Float[np.ndarray, " C"]
    measured: Float[np.ndarray, " C"]  # the current policy's estimates
    has_other_discount: Bool[np.ndarray, " C"]  # whether the limit's discount is not that of the reward

    @staticmethod
    def create(
        limits: Limits,
        targets: Float[np.ndarray, " C"],
        measured: Float[np.ndarray, " C"],
        *,
        mean_length: float,
        is_reward_discounted: bool,
    ) -> CostTargets:
        """`targets` and `measured` are in the upper form of each limit's own unit."""
        constraints = get_constraints(limits)
        offsets = np.array([x.upper_value if x.is_per_step else x.to_upper_form(0.0) for x in constraints])
        scales = np.array([mean_length if x.is_per_step else 1.0 for x in constraints])
        return CostTargets(
            bounds=scales * (targets - offsets),
            measured=scales * (measured - offsets),
            has_other_discount=np.array([x.is_discounted != is_reward_discounted for x in constraints], bool),
        )


class Chooser:
    """The base class of the choosers. By default a chooser uses no data and has no value function.

    Attributes:
        budget_fraction: The fraction of the run's steps that `collect_and_fit` is given.
        converges_to_greedy: Whether the first candidate tends to the greedy policy as the data grow.
        improves_gradually: Whether early candidates are much worse than later ones.
        has_candidates: False while its candidates are known to be untrained, and not worth a test.
    """

    budget_fraction = 0.0
    converges_to_greedy = improves_gradually = False
    has_candidates = True

    def collect_and_fit(self, policy: Mixture, steps: int) -> None:
        """Take about `steps` environment steps, and fit to the data. `policy` is the current one."""

    def propose_candidates(self, policy: Mixture, targets: CostTargets) -> dict[str, Mixture]:
        """Return candidates by name. The first is π′ of Theorem 4.4, whose policy advantage is estimated."""
        raise NotImplementedError

    def predict_values(self, obs: np.ndarray) -> Float[np.ndarray, " N"] | None:
        """Estimate V for the policy last passed to `propose_candidates`, as a baseline."""
        return None


class FunctionChooser(Chooser):
    """A user's function from the current policy to a candidate."""

    def __init__(self, function: Callable[[Mixture], object]) -> None:
        self._function = function

    def propose_candidates(self, policy: Mixture, targets: CostTargets) -> dict[str, Mixture]:
        return {
            "chooser's policy": to_mixture("The return value of chooser=", self._function(policy), policy)
        }


def is_tabular(policy: Mixture) -> bool:
    """Return whether the spaces of `policy` are discrete, with at most `MAX_TABLE_ENTRIES` pairs."""
    state_count = policy.observations.state_count
    return bool(
        state_count
        and not policy.actions.is_continuous
        and state_count * policy.noise_size <= MAX_TABLE_ENTRIES
    )


def add_exploration(policy: Mixture, exploration_rate: float) -> Mixture:
    """Return the policy that takes a uniformly random valid action with probability `exploration_rate`."""
    return policy.mix_with(policy.with_component(Component("uniform")), exploration_rate, masked=True)


def remove_exploration(transitions: Transitions, exploration_rate: float) -> Float[np.ndarray, "N A"]:
    """Invert `add_exploration`: return the original policy's probabilities at each transition."""
    masks = transitions.action_masks
    uniform = masks / masks.sum(axis=1, keepdims=True)
    return (transitions.probabilities - exploration_rate * uniform) / (1 - exploration_rate)


def compute_increments(transitions: Transitions, limits: Limits) -> Float[np.ndarray, "N K"]:
    """Return the reward, and for each limit a cost whose expected sum is bounded from above.

    For a limit d per step it is cost − d, and for a probability it is the change in the indicator.
    """
    increments, rows = transitions.signals.copy(), np.arange(len(transitions.signals))
    for column, constraint in enumerate(get_constraints(limits), start=1):
        costs = transitions.signals[:, column]
        if constraint.is_indicator:
            totals = costs.cumsum()
            totals -= (totals - costs)[rows - transitions.time_steps]
            is_above = (totals > constraint.exceedance_threshold).astype(float)
            costs = is_above - np.roll(is_above, 1) * (transitions.time_steps > 0)
        increments[:, column] = constraint.sign * (costs - constraint.is_per_step * constraint.value)
    return increments
