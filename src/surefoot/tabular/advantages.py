"""Exact advantages and discounted state distributions of policies in a discounted model."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.linalg import lapack

from surefoot.core.errors import BadInput
from surefoot.tabular import markov_chain
from surefoot.tabular.base import Signals, SignalVector, StateSignals, StateVector, TabularPolicy
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.policy_evaluation import compute_state_values

if TYPE_CHECKING:
    from jaxtyping import Float

#: A model within both limits is evaluated by dense LU, which takes some tens of microseconds.
MAX_DENSE_STATES = 200
MAX_DENSE_ENTRIES = 2**21
#: If the mean Bellman residual exceeds these fractions of the signal and of the values, the evaluation is
#: repeated with proven error bounds.
MAX_RELATIVE_RESIDUAL = 1e-10
ROUNDING_RESIDUAL = 1e-14


class PolicyEvaluation(NamedTuple):
    """The evaluation of a policy π for K signals, in discounted sums without the factor 1 − γ."""

    totals: SignalVector  # J(π), from the start distribution
    advantages: Float[np.ndarray, "K S A"]  # A = Q − V
    state_distribution: StateVector  # the discounted state distribution, d(s) = (1 − γ)·Σₜ γᵗ·P(sₜ = s)

    def compute_expected_advantages(self, new_policy: TabularPolicy) -> StateSignals:
        """Return the expected advantage Ā(s) = Σₐ new_policy(a|s)·A(s, a)."""
        return (self.advantages * new_policy).sum(axis=2)


class PolicyEvaluator:
    """Maps a policy to its `PolicyEvaluation`, for a fixed discounted model and fixed signals."""

    def __init__(self, model: FiniteCMDP, signals: Signals) -> None:
        require_discounted(model)
        self._model, self._signals = model, signals.reshape(len(signals), model.states, model.actions)

    def __call__(self, policy: TabularPolicy) -> PolicyEvaluation:
        model, discount = self._model, self._model.discount
        step_signals = (self._signals * policy).sum(axis=2)
        if (transitions := self._dense_transitions) is None:
            chain = markov_chain.build_induced_chain(model.transitions, policy)
            values = markov_chain.solve_discounted_system(chain, discount, step_signals)
            occupancy = markov_chain.solve_discounted_system(chain.T, discount, model.start[None])[0]
        else:
            system = np.eye(model.states) - discount * (policy[:, None] @ transitions)[:, 0]
            # The transpose needs no row exchanges, which would mix in the values of unreachable states.
            factors, pivots, _ = lapack.dgetrf(system.T)
            values = lapack.dgetrs(factors, pivots, step_signals.T, trans=1)[0].T
            occupancy = lapack.dgetrs(factors, pivots, model.start)[0]
        distribution, advantages = (1 - discount) * np.maximum(occupancy, 0), self._compute_advantages(values)
        residuals = abs((advantages * policy).sum(axis=2))
        max_residuals = MAX_RELATIVE_RESIDUAL * abs(step_signals) + ROUNDING_RESIDUAL * abs(values)
        if (
            (residuals - max_residuals) @ distribution > 0
        ).any():  # the solver's tolerance is relative to the largest entry
            values = compute_state_values(model, policy, self._signals.reshape(len(values), -1))
            advantages = self._compute_advantages(values)
        return PolicyEvaluation(values @ model.start, advantages, distribution)

    def _compute_advantages(self, values: StateSignals) -> Float[np.ndarray, "K S A"]:
        model, dense = self._model, self._dense_transitions
        transitions = model.transitions if dense is None else dense.reshape(-1, model.states)
        next_values = (transitions @ values.T).T.reshape(self._signals.shape)
        return self._signals + model.discount * next_values - values[..., None]

    @functools.cached_property
    def _dense_transitions(self) -> Float[np.ndarray, "S A S"] | None:
        state_count, action_count = self._model.states, self._model.actions
        if state_count > MAX_DENSE_STATES or state_count**2 * action_count > MAX_DENSE_ENTRIES:
            return None
        return self._model.transitions.toarray().reshape(state_count, action_count, state_count)


def require_discounted(model: FiniteCMDP) -> None:
    if not isinstance(model, FiniteCMDP):
        raise BadInput(f"Expected a FiniteCMDP, not {type(model).__name__}.")
    if model.criterion != "discounted":
        raise BadInput(
            f"The model must have a discount below 1 and no horizon; its criterion is {model.criterion!r}."
        )


def create_uniform_policy(model: FiniteCMDP) -> TabularPolicy:
    return model.available / model.available.sum(axis=1, keepdims=True)
