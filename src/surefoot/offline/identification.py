"""Identification of the logging policy from a user's argument and the log, and checks that they agree."""

from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.offline import action_models
from surefoot.offline.dataset import Dataset
from surefoot.offline.distributions import ActionModel, CategoricalSteps, GaussianSteps
from surefoot.offline.log_spaces import count_joint_actions
from surefoot.offline.logging_policy import (
    MAX_TRAINING_ROWS,
    EstimatedLoggingPolicy,
    KnownLoggingPolicy,
    LoggingPolicy,
    TabularLoggingPolicy,
    find_clipped_sides,
    get_actions,
    get_batch_rows,
)

if TYPE_CHECKING:
    from jaxtyping import Float, Int

#: A logged probability matches a policy's within these, which allow for rounding in a file. The absolute
#: tolerance is a fraction of the peak density, or of 1.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.1, 1e-3
#: The probability of a discrete action must also match to two decimals.
MAX_PROBABILITY_ERROR = 0.0051
#: Probabilities of one state and action that differ by more than this fraction are not one table's.
TABLE_TOLERANCE = 1e-5
TABLE_SUM_TOLERANCE = 0.01
#: A goodness-of-fit statistic rejects a policy at this many standard errors, and this effect per step.
MAX_Z_SCORE, MIN_EFFECT_SIZE = 6.0, 0.01
_MIN_VARIANCE = 10.0  # added to each statistic's, as a rare action's count is not normal


def identify_logging_policy(
    name: str, policy: object, data: Dataset, rng: np.random.Generator
) -> LoggingPolicy:
    """Return the most that can be verified of the logging policy.

    Args:
        name: The argument's name, for error messages.
        policy: The logging policy; the controller to which it added Gaussian or ε-greedy noise; or None.
        data: The log, in the policy's spaces.
        rng: For imputation and fitting.

    Raises:
        BadInput: `policy` has a distribution that contradicts the log.
    """
    model, adds_noise = None, False
    if policy is not None and data.action_spec.is_continuous:
        if (
            not (model := action_models.create_action_model(name, policy, data))
            and data.probabilities is not None
        ):
            means = action_models.compute_function_outputs(policy, data)  # type: ignore[arg-type]
            model, adds_noise = _infer_dither(means, data), True
    elif policy is not None:
        model = action_models.create_action_model(name, policy, data)
    if model and not adds_noise and (mismatch := _find_mismatch(model, data)):
        greedy = _find_greedy_actions(model, data)
        if greedy is None:
            raise BadInput(f"{name} is not the policy that produced the log. {mismatch}.")
        model, adds_noise = _infer_epsilon_greedy(greedy, data), True
    if model:
        known = KnownLoggingPolicy(data, model, rng)
        known.adds_noise = adds_noise
        if failure := _test_goodness_of_fit(known):
            raise BadInput(f"The logged actions were not drawn from {name}: {failure}.")
        return known
    if data.probabilities is None:
        return EstimatedLoggingPolicy(data, rng)
    if action_models.is_tabular(data) and (table := _reconstruct_table(data)) is not None:
        return TabularLoggingPolicy(data, table)
    return LoggingPolicy(data)


def _infer_dither(means: Float[np.ndarray, "N A"], data: Dataset) -> ActionModel | None:
    """Solve log p = constant - Σ (a - mean)² / (2σ²) for each σ, by least squares."""
    assert data.probabilities is not None
    rows = np.flatnonzero(~find_clipped_sides(data, data.actions[:MAX_TRAINING_ROWS]).any(axis=1))
    squares, densities = (data.actions[rows] - means[rows]) ** 2, data.probabilities[rows].astype(float)
    if len(rows) <= means.shape[1] or not (scales := squares.mean(axis=0)).all():
        return None
    # Rounding a small density distorts its logarithm most, so it gets the least weight.
    design = np.column_stack([np.ones(len(rows)), -0.5 * squares / scales]) * densities[:, None]
    precisions = np.linalg.lstsq(design, np.log(densities) * densities)[0][1:] / scales
    if (precisions <= 0).any():
        return None
    model = action_models.create_dither_model(means, precisions**-0.5)
    return None if _find_mismatch(model, data) else model


def _find_greedy_actions(model: ActionModel, data: Dataset) -> Int[np.ndarray, " N"] | None:
    """Return the action of a deterministic `model` at each row, or None for any other model."""
    blocks = []
    for batch in data.iterate_batches(np.arange(data.episode_count), get_batch_rows(data)):
        distribution = model(batch)
        if (
            not isinstance(distribution, CategoricalSteps)
            or (distribution.probabilities.max(axis=1) < 1).any()
        ):
            return None
        blocks.append(distribution.probabilities.argmax(axis=1))
    return np.concatenate(blocks)


def _infer_epsilon_greedy(greedy: Int[np.ndarray, " N"], data: Dataset) -> ActionModel | None:
    """Return the ε-greedy policy that reproduces every logged probability, if one does."""
    action_count = count_joint_actions(data.action_spec)
    if data.probabilities is None:
        return None
    if not (is_exploring := greedy != data.get_action_indices(slice(None))).any():
        return None
    epsilon = action_count * float(np.median(data.probabilities[is_exploring]))
    model = action_models.create_epsilon_greedy_model(greedy, epsilon, action_count)
    return None if _find_mismatch(model, data) else model


def _find_mismatch(model: ActionModel, data: Dataset) -> str | None:
    """Describe the first logged action that `model` cannot take, or takes with another probability."""
    for batch in data.iterate_batches(np.arange(data.episode_count), get_batch_rows(data)):
        distribution, actions = model(batch), get_actions(data, batch)
        expected = np.exp(distribution.compute_log_probabilities(actions))
        peak: np.ndarray | float = 1.0
        is_comparable: np.ndarray | bool = True
        if isinstance(distribution, GaussianSteps):
            peak = np.exp(distribution.compute_log_probabilities(distribution.mean))
            is_comparable = ~find_clipped_sides(data, actions).any(axis=1)
        if (is_impossible := is_comparable & (expected == 0)).any():
            location = data.format_location(batch.rows[is_impossible.argmax()], "actions")
            return f"{location} is an action that the policy never takes there"
        if data.probabilities is not None:
            logged = data.probabilities[batch.rows]
            tolerance = RELATIVE_TOLERANCE * expected + ABSOLUTE_TOLERANCE * peak
            if not isinstance(distribution, GaussianSteps):
                tolerance = np.minimum(tolerance, MAX_PROBABILITY_ERROR)
            is_close = np.abs(logged - expected) <= tolerance
            if (is_different := is_comparable & ~is_close).any():
                step = is_different.argmax()
                location = data.format_location(batch.rows[step], "probabilities")
                return f"{location} is {logged[step]:.4g}, and the policy gives {expected[step]:.4g}"
    return None


def _test_goodness_of_fit(logging: KnownLoggingPolicy) -> str | None:
    """Describe a statistic of the logged actions that is implausible under `logging`, if there is one.

    Each statistic is a sum of martingale differences, so its variance is the sum of theirs.
    """
    data = logging.data
    episodes = data.take_episodes(np.arange(data.episode_count), MAX_TRAINING_ROWS)
    sums: dict[str, np.ndarray] = {}
    row_count = 0
    for batch in data.iterate_batches(episodes, get_batch_rows(data)):
        actions, _, distribution = logging.read_actions(batch)
        assert distribution is not None
        if isinstance(distribution, GaussianSteps):
            noise = (actions - distribution.mean) / distribution.std
            previous_noise = np.roll(noise, 1, axis=0) * (batch.times > 0)[:, None]
            terms = {
                "their noise does not have the mean 0": (noise.sum(axis=0), len(noise)),
                "their noise has another variance": ((noise**2 - 1).sum(axis=0), 2 * len(noise)),
                "their noise is correlated from step to step": (
                    (noise * previous_noise).sum(axis=0), (previous_noise**2).sum(axis=0),
                ),
            }  # fmt: skip
        else:
            probabilities = distribution.probabilities
            squares = probabilities**2
            mean_probabilities, counts = squares.sum(axis=1), np.bincount(actions, minlength=squares.shape[1])
            terms = {
                "an action's frequency differs from its probability": (
                    counts - probabilities.sum(axis=0), (probabilities - squares).sum(axis=0),
                ),
                "they are more or less concentrated than its probabilities": (
                    (distribution.compute_action_values(probabilities, actions) - mean_probabilities).sum(),
                    (squares * probabilities).sum() - (mean_probabilities**2).sum(),
                ),
            }  # fmt: skip
        row_count += len(actions)
        for description, term in terms.items():
            sums[description] = sums.get(description, 0) + np.array(np.broadcast_arrays(*term))
    threshold = max(MAX_Z_SCORE, MIN_EFFECT_SIZE * np.sqrt(row_count))
    for description, (deviation, variance) in sums.items():
        if (z_score := np.max(np.abs(deviation) / np.sqrt(variance + _MIN_VARIANCE))) > threshold:
            return f"{description} ({z_score:.0f} standard errors)"
    return None


def _reconstruct_table(data: Dataset) -> Float[np.ndarray, "S J"] | None:
    """Return the logged probability of each state and action, if they all come from one table."""
    assert data.probabilities is not None
    shape = (data.observation_spec.state_count or 0, count_joint_actions(data.action_spec))
    table, counts = np.zeros(shape), np.zeros(shape)
    for batch in data.iterate_batches(np.arange(data.episode_count), get_batch_rows(data)):
        pairs = data.get_state_indices(batch.rows), data.get_action_indices(batch.rows)
        logged, earlier = data.probabilities[batch.rows], table[pairs]
        table[pairs] = np.where(earlier > 0, earlier, logged)
        if (np.abs(table[pairs] - logged) > TABLE_TOLERANCE * logged).any():
            return None
        np.add.at(counts, pairs, 1.0)
    expected = counts.sum(axis=1, keepdims=True) * table
    z_scores = np.abs(counts - expected) / np.sqrt(expected + _MIN_VARIANCE)
    is_plausible = (z_scores <= MAX_Z_SCORE) | np.isclose(counts, expected, rtol=MIN_EFFECT_SIZE)
    return table if is_plausible.all() and table.sum(axis=1).max() <= 1 + TABLE_SUM_TOLERANCE else None
