"""Policy evaluation under each optimality criterion, with proven error bounds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.core.errors import RunFailed
from surefoot.tabular.base import (
    ChoiceMixture,
    ChoiceProbabilities,
    ChoiceSignals,
    Real,
    RealArray,
    Signals,
    SignalVector,
    StateSignals,
    StateVector,
    TabularModel,
    TabularPolicy,
)
from surefoot.tabular.chain_evaluation import TARGET_RELATIVE_ERROR, ChainEvaluator
from surefoot.tabular.linear_system import ILL_CONDITIONED
from surefoot.tabular.precision import (
    FLOAT_EPSILON,
    Precision,
    PrecisionError,
    get_precisions,
    is_escalation_cheap,
)
from surefoot.tabular.progress import report_progress
from surefoot.tabular.sparse_mdp import SparseMDP, StartDistribution

#: The errors, relative to the larger of a value and the median nonzero entry of its signal, up to which no
#: expensive precision is tried, and up to which a result is returned.
GOOD_RELATIVE_ERROR = 1e-9
MAX_RELATIVE_ERROR = 1e-6


@dataclass(frozen=True)
class Evaluation:
    """The exact performance of a policy under the model's criterion.

    An undiscounted total is infinite (or NaN) if the policy can enter a recurrent class with nonzero signals.

    Attributes:
        value: The expected reward from the start distribution.
        costs: The same for each cost, by name.
        state_values: The expected reward from each state.
    """

    value: float
    costs: dict[str, float]
    state_values: StateVector


class SignalBounds(NamedTuple):
    """The expected signals of a policy from the start distribution."""

    values: SignalVector
    errors: SignalVector  # proven bounds on the absolute errors of `values`
    state_values: StateVector  # of the first signal


def evaluate_policy(model: TabularModel, mixture: ChoiceMixture) -> Evaluation:
    bounds = evaluate_signals(model, mixture, model.choice_signals)
    value, *costs = bounds.values.tolist()
    return Evaluation(value, dict(zip(model.cost_names, costs, strict=True)), bounds.state_values)


def evaluate_signals(model: TabularModel, mixture: ChoiceMixture, signals: ChoiceSignals) -> SignalBounds:
    """Return the result of `bound_signals`, or raise `RunFailed` if it is not accurate."""
    try:
        bounds = bound_signals(model, mixture, signals, get_precisions(model))
        if not _is_within(bounds, signals, MAX_RELATIVE_ERROR):
            raise PrecisionError(ILL_CONDITIONED)
    except PrecisionError as error:
        raise RunFailed(f"The policy's value could not be verified: {error}.") from None
    return bounds


def compute_state_values(model: TabularModel, policy: TabularPolicy, signals: Signals) -> StateSignals:
    """Return the value of each signal, given per state-action pair, from each state."""
    mixture = [(1.0, model.to_choice_probabilities(policy))]
    pairs = model.choice_states.astype(np.int64) * model.actions + model.choice_actions
    precisions = get_precisions(model)
    return np.array(
        [bound_signals(model, mixture, x[None], precisions).state_values for x in signals[:, pairs]]
    )


def bound_signals(
    model: TabularModel,
    mixture: ChoiceMixture,
    signals: ChoiceSignals,
    precisions: list[Precision],
    guess: StateVector | None = None,
) -> SignalBounds:
    """Evaluate a mixture in the first of `precisions` that is accurate enough, or else the last that works.

    Args:
        model: Supplies the transitions, the criterion and the start.
        mixture: The policy.
        signals: The (K, C) one-step values.
        precisions: The candidates, cheapest first.
        guess: Approximate values of the first signal, or its bias under the average criterion.

    Raises:
        PrecisionError: Every precision failed.
    """
    bounds, failure = None, PrecisionError(ILL_CONDITIONED)
    for precision in precisions:
        try:
            with precision.activate():
                bounds = _bound_mixture(model, mixture, signals, precision, guess)
        except PrecisionError as error:
            failure = error
            continue
        if not (bounds.errors > TARGET_RELATIVE_ERROR * np.abs(bounds.values)).any():
            break
        is_last = precision.digits or not is_escalation_cheap(model)
        if is_last and _is_within(bounds, signals, GOOD_RELATIVE_ERROR):
            break
    if bounds is None:
        raise failure
    return bounds


def _is_within(bounds: SignalBounds, signals: ChoiceSignals, tolerance: float) -> bool:
    """Compare each error with its value or, if that cancels, with the signal's median nonzero entry."""
    for value, error, signal in zip(bounds.values, bounds.errors, signals, strict=True):
        if error > tolerance * abs(value) and error > tolerance * np.median(np.abs(signal[signal != 0])):
            return False
    return True


def _bound_mixture(
    model: TabularModel,
    mixture: ChoiceMixture,
    signals: ChoiceSignals,
    precision: Precision,
    guess: StateVector | None,
) -> SignalBounds:
    mdp = SparseMDP.from_model(model, precision)
    start, signals = (
        StartDistribution(precision.to_array(model.start), precision),
        precision.to_array(signals),
    )
    weights = precision.to_array([weight for weight, _ in mixture])
    means, errors = precision.create_zeros((2, len(signals)))
    state_values, divergences = np.zeros(model.states), np.zeros(len(signals))
    for weight, (_, probabilities) in zip(weights / weights.sum(), mixture, strict=True):
        if model.horizon:
            results = [_bound_horizon_sums(mdp, start, probabilities, x, model.horizon) for x in signals]
        else:
            chain, rewards, reward_errors = mdp.induce_chain(probabilities, signals)
            evaluator = ChainEvaluator(chain, start)
            bound = evaluator.bound_gains if model.criterion == "average" else evaluator.bound_sums
            guesses = [None if precision.is_direct else guess, *[None] * (len(signals) - 1)]
            results = [*map(bound, rewards, reward_errors, guesses, strict=True)]
            if model.criterion == "total":
                limits = [*map(evaluator.find_divergence, rewards, reward_errors, strict=True)]
                divergences += [limit[start.mask].sum() for limit in limits]
                state_values += limits[0]
        for index, (values, error) in enumerate(results):
            means[index] += weight * start.compute_mean(values)
            errors[index] += weight * (error + start.compute_rounding_error(values))
        state_values += float(weight) * results[0][0].astype(float, copy=False)
    means, errors = means.astype(float), errors.astype(float)
    if not np.isfinite(means + errors).all():
        raise PrecisionError("a value overflows")
    errors = np.where(divergences == 0, errors + FLOAT_EPSILON * np.abs(means), 0)
    return SignalBounds(means + divergences, errors, state_values)


def _bound_horizon_sums(
    mdp: SparseMDP,
    start: StartDistribution,
    probabilities: ChoiceProbabilities,
    signal: RealArray,
    horizon: int,
) -> tuple[RealArray, Real]:
    """Evaluate backwards. Each step's error is a small multiple of epsilon times the expected magnitude."""
    values = magnitudes = mdp.precision.create_zeros(mdp.state_count)
    has_both_signs = signal.min() < 0 < signal.max()
    for step_probabilities in np.broadcast_to(probabilities, (horizon, mdp.choice_count))[::-1]:
        weights = mdp.normalize_policy(step_probabilities)
        values = np.add.reduceat(weights * (signal + mdp.discount * mdp.multiply(values)), mdp.offsets[:-1])
        if has_both_signs:
            terms = weights * (abs(signal) + mdp.discount * mdp.multiply(magnitudes))
            magnitudes = np.add.reduceat(terms, mdp.offsets[:-1])
        report_progress()
    operation_count = int(np.diff(mdp.indptr).max() + np.diff(mdp.offsets).max() + 2) * horizon
    magnitude = start.compute_mean(magnitudes if has_both_signs else abs(values))
    return values, operation_count * mdp.precision.epsilon * magnitude
