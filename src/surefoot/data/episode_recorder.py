"""Selects a typical and the worst episode from the rollouts of an evaluation, in bounded memory."""

import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from surefoot.constraints.limit import Limits, get_cost_names
from surefoot.core.action_spec import ActionSpec
from surefoot.core.episode_trace import EpisodeTrace, SignalRole, SignalTrace, Traces
from surefoot.core.trajectory import Array, EpisodeStatistics, RolloutBatch
from surefoot.envs.base import EnvSpec
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.jax_utils.sharding import gather_array
from surefoot.statistics.estimators import to_limit_units

# A trace has the first so many signals of each role, and the last `MAX_TRACE_STEPS` steps of its episode.
MAX_COSTS, MAX_ACTIONS, MAX_OBSERVATIONS, MAX_TRACE_STEPS = 6, 6, 12, 2000
MAX_TRACED_ENVS = 256
# The candidates for the typical episode are those nearest the median return of the latest rollouts.
_TYPICAL_CANDIDATE_COUNT, _MEDIAN_WINDOW = 16, 64
_MAX_BLOCK_COUNT = 150  # a longer signal keeps the minimum and the maximum of each of this many blocks


class _RecordedEpisode(NamedTuple):
    values: Float[np.ndarray, " K"]  # the return, then each limited quantity in the upper form
    length: int
    rows: Float[np.ndarray, "steps channels"]  # the reward and costs, the encoded actions, the observations


class EpisodeRecorder:
    """Keeps the recent steps of each environment, and copies out an episode only if it is a candidate."""

    def __init__(self, env_spec: EnvSpec, limits: Limits) -> None:
        self._env_spec, self._limits = env_spec, limits
        self._limit_count = min(len(limits), MAX_COSTS)
        self._action_count = min(env_spec.actions.size, MAX_ACTIONS)
        self._observations = _select_observations(env_spec)
        self._recent: collections.deque[Float[np.ndarray, "T N channels"]] = collections.deque()
        self._returns: list[Float[np.ndarray, " episodes"]] = []
        self._typical_candidates: list[_RecordedEpisode] = []
        self._worst: dict[int, _RecordedEpisode] = {}  # by column; column 0 has the lowest return

    def add_rollout(self, batch: RolloutBatch, episodes: EpisodeStatistics) -> None:
        """Record consecutive steps, and the `episodes` that ended in them."""
        columns = (
            np.arange(1 + self._limit_count),
            np.arange(self._action_count),
            np.array([entry.column for entry in self._observations], int),
        )
        arrays = map(_fetch_columns, (batch.signals, batch.actions, batch.obs), columns, strict=True)
        self._recent.append(np.concatenate([*arrays], axis=-1, dtype=np.float32))
        while sum(map(len, self._recent)) - len(self._recent[0]) - len(self._recent[-1]) >= MAX_TRACE_STEPS:
            self._recent.popleft()
        if len(episodes.lengths):
            end_rows = np.nonzero(np.asarray(batch.terminated) | np.asarray(batch.truncated))[0]
            self._add_episodes(episodes, len(self._recent[-1]) - 1 - end_rows)

    def add_segments(self, segments: EpisodeStatistics) -> None:
        """Treat the steps since the last reset of a continuing task as episodes that have just ended."""
        self._add_episodes(segments, np.zeros(len(segments.lengths), int))

    def get_traces(self) -> Traces | None:
        if not self._typical_candidates:
            return None
        returns = np.concatenate(self._returns)
        median = np.median(returns)
        typical = min(self._typical_candidates, key=lambda episode: abs(episode.values[0] - median))
        violations = {
            column: (self._worst[column].values[column] - x.constraint.upper_value)
            / (x.constraint.scale or 1)
            for column, x in enumerate([*self._limits.values()][: self._limit_count], start=1)
        }
        column = max(violations, key=violations.__getitem__, default=0)
        return Traces(
            typical=self._to_trace(typical),
            worst=self._to_trace(self._worst[column]),
            worst_limit=[None, *self._limits][column],
            episode_count=len(returns),
        )

    def _add_episodes(self, episodes: EpisodeStatistics, later_row_counts: Int[np.ndarray, " E"]) -> None:
        """`later_row_counts` has the number of recorded rows after each episode's last."""
        is_traced = (episodes.env_indices < MAX_TRACED_ENVS) & ~episodes.failed
        episodes, later_row_counts = episodes.select(is_traced), later_row_counts[is_traced]
        if not len(episodes.lengths):
            return
        values = to_limit_units(episodes, self._limits)

        def copy_episode(index: int) -> _RecordedEpisode:
            rows = np.concatenate([chunk[:, episodes.env_indices[index]] for chunk in self._recent])
            length, stop = int(episodes.lengths[index]), len(rows) - later_row_counts[index]
            return _RecordedEpisode(
                values[index], length, rows[:stop][-min(length, MAX_TRACE_STEPS) :].copy()
            )

        self._returns.append(values[:, 0])
        median = np.median(np.concatenate(self._returns[-_MEDIAN_WINDOW:]))
        candidates = [*self._typical_candidates, copy_episode(int(np.abs(values[:, 0] - median).argmin()))]
        candidates.sort(key=lambda episode: abs(episode.values[0] - median))
        self._typical_candidates = candidates[:_TYPICAL_CANDIDATE_COUNT]
        for column in range(1 + self._limit_count):
            severities = values[:, column] if column else -values[:, 0]
            index, previous = int(np.lexsort((-values[:, 0], severities))[-1]), self._worst.get(column)
            if previous is None or _get_severity(values[index], column) > _get_severity(
                previous.values, column
            ):
                self._worst[column] = copy_episode(index)

    def _to_trace(self, episode: _RecordedEpisode) -> EpisodeTrace:
        action_spec, labels = self._env_spec.actions, self._env_spec.labels
        signals, encoded, observations = np.split(
            episode.rows.astype(np.float64), np.cumsum([1 + self._limit_count, self._action_count]), axis=1
        )
        padded = np.pad(encoded, [(0, 0), (0, action_spec.size - self._action_count)])
        actions = action_spec.decode(padded).reshape(len(padded), -1)[:, : self._action_count]
        action_names = (
            labels.actions if len(labels.actions) == action_spec.size else _name_actions(action_spec)
        )
        columns: dict[tuple[SignalRole, str], np.ndarray] = {("reward", "reward"): signals[:, 0]}
        columns |= {
            ("cost", name): x for name, x in zip(get_cost_names(self._limits), signals.T[1:], strict=False)
        }
        columns |= {("action", name): x for name, x in zip(action_names, actions.T, strict=False)}
        columns |= {
            ("observation", entry.name): x + entry.origin
            for entry, x in zip(self._observations, observations.T, strict=True)
        }
        first_step = episode.length - len(episode.rows) + 1
        return EpisodeTrace(
            total_reward=float(episode.values[0]),
            length=episode.length,
            signals=[_decimate_signal(name, role, x, first_step) for (role, name), x in columns.items()],
        )


class _ObservationEntry(NamedTuple):
    column: int  # of a packed observation
    name: str
    origin: float  # subtracted by packing


def _select_observations(env_spec: EnvSpec) -> list[_ObservationEntry]:
    """Return the first entries that are not pixels."""
    spec, declared, entries = env_spec.observations, env_spec.labels.observations, []
    for leaf, columns in zip(spec.leaves, spec.columns, strict=True):
        names = _name_entries(".".join(map(str, leaf.path)), "observation", leaf.size, MAX_OBSERVATIONS)
        for index, name in enumerate(names if leaf.kind != "image" else ()):
            column = columns.start + index
            origin = float(np.broadcast_to(leaf.origin or 0.0, leaf.size)[index])
            entries.append(
                _ObservationEntry(column, declared[column] if len(declared) == spec.size else name, origin)
            )
    return entries[:MAX_OBSERVATIONS]


def _name_actions(spec: ActionSpec) -> list[str]:
    leaves = sorted(spec.leaves, key=lambda leaf: leaf[2].start)  # in the order of the columns
    parts = [(".".join(map(str, path.keys)), part.size) for path, part, _ in leaves]
    return [name for path, size in parts for name in _name_entries(path, "action", size, MAX_ACTIONS)]


def _name_entries(path: str, default: str, size: int, max_count: int) -> list[str]:
    """Name an array's entries after its Dict keys. A path that starts with a Tuple index says too little."""
    name = path if path and not path[0].isdecimal() else f"{default}.{path}".rstrip(".")
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(min(size, max_count))]


def _get_severity(values: Float[np.ndarray, " K"], column: int) -> tuple[float, float]:
    return (values[column] if column else 0.0), -values[0]


def _fetch_columns(array: Array, columns: Int[np.ndarray, " C"]) -> Float[np.ndarray, "T N C"]:
    """On a CPU, NumPy indexes without compiling. On an accelerator, only the selection is transferred."""
    return gather_array((array if is_on_accelerator() else gather_array(array))[:, :MAX_TRACED_ENVS, columns])


def _decimate_signal(name: str, role: SignalRole, values: np.ndarray, first_step: int) -> SignalTrace:
    blocks = np.array_split(np.arange(len(values)), min(len(values), _MAX_BLOCK_COUNT))
    indices = sorted(
        {int(block[select(values[block])]) for block in blocks for select in (np.argmin, np.argmax)}
    )
    if len(values) <= 2 * _MAX_BLOCK_COUNT:
        indices = list(range(len(values)))
    return SignalTrace(
        name, role, [first_step + index for index in indices], [float(f"{x:.7g}") for x in values[indices]]
    )
