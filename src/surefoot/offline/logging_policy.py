"""What is known of the logging policy μ, which determines the bounds that a log supports.

| Known                                  | Class                    | Bounds                              |
|----------------------------------------|--------------------------|-------------------------------------|
| μ's whole distribution at each step    | `KnownLoggingPolicy`     | doubly robust                       |
| the probability of each logged action  | `LoggingPolicy`          | importance sampling, which is wider |
| the same, and one value per table cell | `TabularLoggingPolicy`   | doubly robust                       |
| nothing                                | `EstimatedLoggingPolicy` | none; estimates only                |

A control variate has mean 0 only on actions that μ takes, and logged probabilities do not show which those
are. So bounds use one only where μ's distribution is known.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple, override

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from surefoot.offline.action_models import create_action_model, create_table_model, is_tabular
from surefoot.offline.dataset import Batch, Dataset, EpisodeIndices
from surefoot.offline.distributions import ActionModel, Distribution, GaussianSteps
from surefoot.offline.log_spaces import count_joint_actions, is_at_bound

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

type ProbabilitySource = Literal["policy", "logged", "estimated"]

#: Rows times actions in one batch, which bounds the memory.
BATCH_ELEMENTS = 2**19
#: Models are fitted to at most this many rows.
MAX_TRAINING_ROWS = 1_000_000
_MIN_BATCH_WIDTH = 8
#: The weight, in visits, of the prior in a state's estimated action probabilities.
_PRIOR_VISITS = 1.0


class LoggedActions(NamedTuple):
    """The actions of a batch.

    Attributes:
        actions: Joint indices (N,), or continuous actions before clipping (N, A).
        log_probabilities: log μ(a_t | s_t). It is infinite where it is unknown, which makes the ratio 0.
        distribution: μ, if it is known. A discrete action whose probability is unknown has 0.
    """

    actions: Shaped[np.ndarray, "N ..."]
    log_probabilities: Float[np.ndarray, " N"]
    distribution: Distribution | None = None


def get_batch_rows(data: Dataset) -> int:
    spec = data.action_spec
    action_width = _MIN_BATCH_WIDTH * spec.size if spec.is_continuous else count_joint_actions(spec)
    return max(BATCH_ELEMENTS // max(action_width, data.observation_spec.size // 4, _MIN_BATCH_WIDTH), 1)


def get_actions(data: Dataset, batch: Batch) -> Shaped[np.ndarray, "N ..."]:
    is_continuous = data.action_spec.is_continuous
    return data.actions[batch.rows].astype(float) if is_continuous else data.get_action_indices(batch.rows)


def find_clipped_sides(data: Dataset, actions: Float[np.ndarray, "N A"]) -> Shaped[np.ndarray, "N A"]:
    """Return 1 where an action is at its upper bound, -1 at its lower bound, and otherwise 0."""
    return is_at_bound(actions, data.action_spec.high).astype(int) - is_at_bound(
        actions, data.action_spec.low
    )


def count_pairs(data: Dataset, episodes: EpisodeIndices) -> Float[np.ndarray, "S J"]:
    """Return the number of visits of `episodes` to each state and action."""
    counts = np.zeros((data.observation_spec.state_count or 0, count_joint_actions(data.action_spec)))
    for batch in data.iterate_batches(episodes, BATCH_ELEMENTS):
        np.add.at(counts, (data.get_state_indices(batch.rows), data.get_action_indices(batch.rows)), 1.0)
    return counts


class LoggingPolicy:
    """A logging policy of which only the logged probabilities are known.

    Attributes:
        adds_noise: Whether it is the user's policy plus exploration noise that was inferred from the log.
    """

    source: ProbabilitySource = "logged"
    has_distribution = adds_noise = False

    def __init__(self, data: Dataset) -> None:
        self.data = data

    def fit(self, episodes: EpisodeIndices) -> None:
        """Learn from `episodes`, which must not be evaluated afterwards."""

    def read_actions(self, batch: Batch) -> LoggedActions:
        assert self.data.probabilities is not None
        actions = get_actions(self.data, batch)
        log_probabilities = np.log(self.data.probabilities[batch.rows].astype(float))
        if self.data.action_spec.is_continuous:  # a clipped action has a mass, which a density does not give
            log_probabilities[find_clipped_sides(self.data, actions).any(axis=1)] = np.inf
        return LoggedActions(actions, log_probabilities)


class TabularLoggingPolicy(LoggingPolicy):
    """`table` has the logged probability of each state and action. Only the pairs seen by `fit` are used."""

    has_distribution = True

    def __init__(self, data: Dataset, table: Float[np.ndarray, "S J"]) -> None:
        super().__init__(data)
        self._table, self.known_table = table, np.zeros_like(table)

    @override
    def fit(self, episodes: EpisodeIndices) -> None:
        self.known_table = self._table * (count_pairs(self.data, episodes) > 0)

    @override
    def read_actions(self, batch: Batch) -> LoggedActions:
        distribution = create_table_model(self.known_table, self.data)(batch)
        return super().read_actions(batch)._replace(distribution=distribution)


class KnownLoggingPolicy(LoggingPolicy):
    source: ProbabilitySource = "policy"
    has_distribution = True

    def __init__(self, data: Dataset, model: ActionModel, rng: np.random.Generator) -> None:
        super().__init__(data)
        self.model, self._rng = model, rng

    @override
    def read_actions(self, batch: Batch) -> LoggedActions:
        distribution, actions = self.model(batch), get_actions(self.data, batch)
        if isinstance(distribution, GaussianSteps):
            actions = self._impute_unclipped(distribution, actions)
        return LoggedActions(actions, distribution.compute_log_probabilities(actions), distribution)

    def _impute_unclipped(self, distribution: GaussianSteps, actions: np.ndarray) -> np.ndarray:
        """Replace each clipped value by a draw from μ's tail beyond the bound.

        The environment cannot tell the two apart, and the result has the distribution of μ before clipping.
        """
        sides = find_clipped_sides(self.data, actions)
        is_clipped = sides != 0
        side, mean, std = sides[is_clipped], distribution.mean[is_clipped], distribution.std[is_clipped]
        log_tails = log_ndtr(side * (mean - actions[is_clipped]) / std) - self._rng.exponential(
            size=len(side)
        )
        actions[is_clipped] = mean - side * std * ndtri_exp(log_tails)
        return actions


class EstimatedLoggingPolicy(KnownLoggingPolicy):
    """A maximum-likelihood model of the logged actions."""

    source: ProbabilitySource = "estimated"

    def __init__(self, data: Dataset, rng: np.random.Generator) -> None:
        LoggingPolicy.__init__(self, data)
        self._rng = rng

    @override
    def fit(self, episodes: EpisodeIndices) -> None:
        if is_tabular(self.data):
            self.model = create_table_model(estimate_table(count_pairs(self.data, episodes)), self.data)
            return
        from surefoot.offline.cloning import clone_logging_policy  # imports JAX

        self.clone = clone_logging_policy(self.data, episodes, None, self._rng)
        if model := create_action_model("The estimated logging policy", self.clone, self.data):
            self.model = model


def estimate_table(counts: Float[np.ndarray, "S J"]) -> Float[np.ndarray, "S J"]:
    """Return the action frequencies of each state, smoothed towards those of all states."""
    prior = counts.sum(axis=0) + _PRIOR_VISITS / counts.shape[1]
    smoothed = counts + _PRIOR_VISITS * prior / prior.sum()
    return np.asarray(smoothed / smoothed.sum(axis=1, keepdims=True))
