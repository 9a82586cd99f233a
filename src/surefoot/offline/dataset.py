"""`Dataset`: logged steps, validated and grouped into episodes.

Shapes: N steps, n episodes, D values in one observation, A values in one action.
"""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.validation import reject_unknown_keywords, validate_value
from surefoot.offline import log_spaces
from surefoot.offline.log_columns import ErrorLocator, to_episode_ids, to_number_column
from surefoot.offline.row_order import find_row_order, find_run_starts

if TYPE_CHECKING:
    from gymnasium import spaces
    from jaxtyping import Float, Int, Shaped
    from numpy.typing import ArrayLike

type EpisodeIndices = Int[np.ndarray, " n"]
_PROBABILITY_TOLERANCE = 1e-6


class Batch(NamedTuple):
    """Whole episodes of a `Dataset`.

    Attributes:
        rows: The dataset's row of each step.
        offsets: Episode i is `rows[offsets[i]:offsets[i + 1]]`.
        times: The index of each step within its episode.
    """

    rows: Int[np.ndarray, " N"]
    offsets: Int[np.ndarray, " n+1"]
    times: Int[np.ndarray, " N"]

    @property
    def last_steps(self) -> Int[np.ndarray, " n"]:
        return self.offsets[1:] - 1

    def sum_episodes(self, values: Float[np.ndarray, "N ..."]) -> Float[np.ndarray, "n ..."]:
        return np.add.reduceat(values, self.offsets[:-1], axis=0)


class Dataset:
    """Logged episodes, with one row per step. The rows of an episode must be in the order of its steps.

    Args:
        observations: What the logging policy saw: an array, or a dict or tuple of arrays.
        actions: What it did. An action beyond the bounds of a Box is one that the environment clipped.
        rewards: The reward that followed each action.
        episodes: Each row's episode id, a number or text. Episodes may be interleaved and differ in length.
        costs: Maps each cost's name to its value at each step.
        probabilities: The logging policy's probability of each logged action, or its density for a Box.
        observation_space: By default, discrete for integer arrays and otherwise a Box.
        action_space: Inferred in the same way.
        logging_policy: The policy that produced the log. It supplies `probabilities`, and tightens bounds.
        return_range: The lowest and highest possible return of an episode, if they are known.

    Attributes:
        observations: (N, D), flattened. The rows of all attributes are grouped by episode.
        actions: (N, A), flattened.
        offsets: Episode i is the rows from `offsets[i]` up to `offsets[i + 1]`.
        episode_ids: The id of each episode, in order of first appearance.
        labels: For each file column of text, the label that each integer stands for.

    Raises:
        BadInput: A value is missing, not finite or outside its space. The message names its row and column.
    """

    def __init__(
        self,
        observations: ArrayLike | Mapping[str, object],
        actions: ArrayLike,
        rewards: ArrayLike,
        episodes: ArrayLike,
        costs: Mapping[str, ArrayLike] | None = None,
        probabilities: ArrayLike | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        *,
        logging_policy: object = None,
        return_range: tuple[float, float] | None = None,
        _locator: ErrorLocator | None = None,
    ) -> None:
        self._locator = locator = _locator or ErrorLocator()
        self._source_rows: Int[np.ndarray, " N"] | None = None
        self.labels: dict[str, list[str]] = {}
        self.logging_policy = logging_policy
        self.return_range: tuple[float, float] | None = validate_value(
            "return_range", return_range, tuple[float, float] | None
        )
        if self.return_range and not self.return_range[0] < self.return_range[1]:
            raise BadInput(f"return_range={return_range} must be (lowest, highest), with the first smaller.")
        if not isinstance(costs, Mapping | None) or not all(isinstance(name, str) for name in costs or {}):
            raise BadInput("costs must map names to arrays, as in {'wear': wear}.")

        self.rewards = to_number_column("rewards", rewards, None, locator)
        row_count = len(self.rewards)
        self.costs = {
            name: to_number_column(f"costs[{name!r}]", values, row_count, locator)
            for name, values in (costs or {}).items()
        }
        self.observations, self.observation_spec = log_spaces.flatten_observations(
            observations, observation_space, row_count, locator
        )
        self.actions, self.action_spec = log_spaces.flatten_actions(actions, action_space, row_count, locator)
        self.has_action_space = action_space is not None
        self.probabilities: Float[np.ndarray, " N"] | None = None
        if probabilities is not None:
            self.probabilities = to_number_column("probabilities", probabilities, row_count, locator)
        self._validate_against_spaces()
        self._group_rows(to_episode_ids(episodes, row_count, locator))

    @staticmethod
    @reject_unknown_keywords
    def read(
        source: object,
        observations: str | Sequence[str] | None = None,
        actions: str | Sequence[str] | None = None,
        reward: str | None = None,
        costs: str | Sequence[str] | None = None,
        episode: str | None = None,
        probability: str | None = None,
        *,
        step: str | None = None,
        decimal: str | None = None,
        labels: Mapping[str, Sequence[str]] | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        logging_policy: object = None,
        return_range: tuple[float, float] | None = None,
    ) -> Dataset:
        """Read a log with one row per step. Column names default to those that `save` writes.

        Args:
            source: A CSV or Parquet file; or a Minari dataset, its directory or the id of a local one.
            observations: The columns of an observation, in order.
            actions: The columns of an action, in order.
            reward: The reward's column.
            costs: The column of each cost, which is also its name. For Minari, keys of `infos`.
            episode: The column of episode ids.
            probability: The column of the logging policy's probabilities. For Minari, a key of `infos`.
            step: A column of numbers or ISO 8601 times that orders each episode. By default, the row order.
            decimal: The decimal separator of a CSV file, "." or ",". By default it is inferred.
            labels: For a column of text, its labels in the order of their integers. By default, sorted.
            observation_space: As for `Dataset`.
            action_space: As for `Dataset`.
            logging_policy: As for `Dataset`.
            return_range: As for `Dataset`.
        """
        from surefoot.offline.formats.column_roles import ColumnRoles  # these modules import PyArrow
        from surefoot.offline.formats.log_reader import read_log

        roles = ColumnRoles.create(observations, actions, reward, costs, episode, probability, step)
        log = read_log(source, roles, decimal=decimal, labels=labels or {})
        data = Dataset(
            log.observations, log.actions, log.rewards, log.episodes, log.costs, log.probabilities,
            log.observation_space if observation_space is None else observation_space,
            log.action_space if action_space is None else action_space,
            logging_policy=logging_policy, return_range=return_range, _locator=log.locator,
        )  # fmt: skip
        data.labels = log.labels
        if log.episode_names is not None:
            data.episode_ids = log.episode_names[data.episode_ids]
        return data

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a new .parquet or .csv file that `Dataset.read(path)` reads. Parquet keeps the spaces."""
        from surefoot.offline.formats.log_writer import write_log

        return write_log(self, path)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        probabilities = "without" if self.probabilities is None else "with"
        return (
            f"<Dataset: {self.episode_count:,} episodes, {len(self):,} steps, costs {list(self.costs)}, "
            f"{probabilities} probabilities>"
        )

    @property
    def episode_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def observation_space(self) -> spaces.Space:
        """The observation space. The bounds of a Box are not kept."""
        return log_spaces.to_observation_space(self.observation_spec)

    @property
    def action_space(self) -> spaces.Space:
        return log_spaces.to_action_space(self.action_spec)

    def format_location(self, row: int, argument: str, column: int = 0) -> str:
        """Return where the user supplied `row` of `argument`, for an error message."""
        source_row = row if self._source_rows is None else self._source_rows[row]
        return self._locator.format_location(int(source_row), argument, column)

    def with_specs(self, observation_spec: ObservationSpec, action_spec: ActionSpec) -> Self:
        """Return a view of the same rows in a policy's spaces, or raise `BadInput` if they do not fit."""
        log_spaces.validate_action_specs(self, action_spec)
        view = copy.copy(self)
        view.observations = log_spaces.reorder_observations(self, observation_spec)
        view.observation_spec, view.action_spec = observation_spec, action_spec
        view._validate_against_spaces()
        return view

    def pack_observations(self, rows: Int[np.ndarray, " N"] | slice) -> Float[np.ndarray, "N D"]:
        """Return observations in the form that a policy's network or table takes."""
        spec, flat = self.observation_spec, self.observations[rows]
        leaves = zip(spec.leaves, spec.columns, strict=True)
        return spec.pack([flat[:, x].reshape(-1, *leaf.shape) for leaf, x in leaves], dtype=np.float32)

    def get_state_indices(self, rows: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        return np.asarray(self.observation_spec.get_state_indices(self.pack_observations(rows)))

    def get_action_indices(self, rows: Int[np.ndarray, " N"] | slice) -> Int[np.ndarray, " N"]:
        return log_spaces.to_joint_indices(self.action_spec, self.actions[rows])

    def truncate_episodes(self, max_length: int) -> Self:
        """Return a copy with the first `max_length` steps of each episode."""
        batch, truncated = self.select_batch(np.arange(self.episode_count), max_length), copy.copy(self)
        truncated.offsets = batch.offsets
        truncated._source_rows = batch.rows if self._source_rows is None else self._source_rows[batch.rows]
        truncated._select_rows(batch.rows)
        return truncated

    def select_batch(self, episodes: EpisodeIndices, max_length: int | None = None) -> Batch:
        starts = self.offsets[episodes]
        lengths = np.minimum(self.offsets[episodes + 1] - starts, max_length or len(self))
        offsets = np.concatenate([[0], lengths.cumsum()])
        times = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        return Batch(np.repeat(starts, lengths) + times, offsets, times)

    def take_episodes(self, episodes: EpisodeIndices, max_rows: int) -> EpisodeIndices:
        """Return the longest prefix of `episodes` within `max_rows` rows, and at least one episode."""
        episodes = episodes[:max_rows]
        row_counts = (self.offsets[episodes + 1] - self.offsets[episodes]).cumsum()
        return episodes[: max(int(np.searchsorted(row_counts, max_rows, side="right")), 1)]

    def iterate_batches(self, episodes: EpisodeIndices, max_rows: int) -> Iterator[Batch]:
        while len(episodes):
            selected = self.take_episodes(episodes, max_rows)
            yield self.select_batch(np.sort(selected))
            episodes = episodes[len(selected) :]

    def _validate_against_spaces(self) -> None:
        log_spaces.validate_categories(self)
        if self.probabilities is None:
            return
        is_density = self.action_spec.is_continuous
        is_invalid = self.probabilities <= 0
        if not is_density:
            is_invalid |= self.probabilities > 1 + _PROBABILITY_TOLERANCE
        if is_invalid.any():
            row = int(is_invalid.argmax())
            rule = "density must be above 0" if is_density else "probability must be above 0 and at most 1"
            raise BadInput(
                f"{self.format_location(row, 'probabilities')} is {self.probabilities[row]:g}, but a logged "
                f"action's {rule}."
            )

    def _group_rows(self, ids: Shaped[np.ndarray, " N"]) -> None:
        """Set `offsets` and `episode_ids`, and make the rows of each episode consecutive."""
        if (order := find_row_order(ids)) is not None:
            self._source_rows, ids = order, ids[order]
            self._select_rows(order)
        starts = find_run_starts(ids)
        self.offsets, self.episode_ids = np.append(starts, len(ids)), ids[starts]

    def _select_rows(self, rows: Int[np.ndarray, " N"]) -> None:
        self.observations, self.actions = self.observations[rows], self.actions[rows]
        self.rewards = self.rewards[rows]
        self.costs = {name: values[rows] for name, values in self.costs.items()}
        if self.probabilities is not None:
            self.probabilities = self.probabilities[rows]
