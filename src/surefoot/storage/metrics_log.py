"""A run's two logs, `metrics.jsonl` and `episodes.csv`. A failed write never leaves a partial line."""

import csv
import itertools
import logging
import math
import mmap
import os
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Bool

from surefoot.constraints.limit import Limits, to_upper_form
from surefoot.core.atomic_io import open_atomic
from surefoot.core.errors import BadInput
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.statistics.estimators import to_limit_units
from surefoot.storage.file_names import EPISODES_FILE, METRICS_FILE

logger = logging.getLogger(__name__)

#: Each time that `episodes.csv` has grown by this size, the fraction of episodes that it gets is divided by
#: `SAMPLING_RATIO`. Its size is then logarithmic in the number of episodes.
SAMPLING_INTERVAL_BYTES, SAMPLING_RATIO = 10_000_000, 10
MAX_ROWS_PER_UPDATE = 200_000  # about `SAMPLING_INTERVAL_BYTES`

_FIXED_COLUMNS = ["update", "env", "length", "truncated", "return"]
_LINE_WITH_UPDATE = re.compile(rb'(?:\{"update": ?)?(\d+),.*\n')


class MetricsLog:
    """Appends to both logs. The constructor truncates them to the first `update_count` updates."""

    def __init__(
        self,
        directory: Path,
        limits: Limits,
        info_keys: tuple[str, ...],
        update_count: int,
        log_all_episodes: bool = False,
    ) -> None:
        self._log_all_episodes = log_all_episodes
        self._max_costs: np.ndarray | None = None  # over the file's rows; tracked once sampling has begun
        self._metrics_path, self._episodes_path, self._limits = (
            directory / METRICS_FILE,
            directory / EPISODES_FILE,
            limits,
        )
        for path in (self._metrics_path, self._episodes_path):
            _truncate_log(path, update_count)
        # The prefix keeps a name such as "=A1" from being a formula in a spreadsheet.
        self._columns = [
            *_FIXED_COLUMNS,
            *(f"costs.{name}" for name in limits),
            *(f"info.{name}" for name in info_keys),
        ]
        self._header = self._extend_header()

    def log_update(self, metrics: dict[str, Any], episodes: EpisodeStatistics) -> None:
        if len(episodes.lengths):
            if not self._log_all_episodes:
                episodes = episodes.select(self._sample_episodes(episodes, metrics["update"]))
            arrays = [
                episodes.env_indices,
                episodes.lengths,
                episodes.truncated.astype(int),
                *to_limit_units(episodes, self._limits).T,
            ]
            columns = dict(
                zip(
                    self._columns,
                    [itertools.repeat(metrics["update"]), *(x.tolist() for x in arrays)],
                    strict=True,
                )
            )
            rows = list(
                zip(*(columns.get(name, itertools.repeat(None)) for name in self._header), strict=False)
            )
            # JSON rows of numbers differ from CSV only in brackets, and encode ten times as fast.
            _append_lines(
                self._episodes_path,
                msgspec.json.encode(rows)[2:-2].replace(b"],[", b"\n").replace(b"null", b"") + b"\n",
            )
        _append_lines(self._metrics_path, msgspec.json.encode(metrics) + b"\n")

    def flush(self) -> None:
        """Sync both files, so that no checkpoint on disk is ahead of them."""
        for path in (self._metrics_path, self._episodes_path):
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def _sample_episodes(self, episodes: EpisodeStatistics, update: int) -> Bool[np.ndarray, " episodes"]:
        """Select a uniform sample, and any episode that sets a cost's maximum, which `read_max_costs` needs.

        The selection depends only on the arguments and the file, so a resumed run repeats it.
        """
        count = len(episodes.lengths)
        fraction = SAMPLING_RATIO ** -(self._episodes_path.stat().st_size // SAMPLING_INTERVAL_BYTES)
        sample_size = min(max(math.ceil(fraction * count), 1), MAX_ROWS_PER_UPDATE)
        is_selected = np.random.default_rng(update).permutation(count) < sample_size
        if sample_size < count and self._max_costs is None:
            self._max_costs = np.array(read_max_costs(self._episodes_path.parent, self._limits))
            logger.warning(
                "From update %d, %s has only a random sample of the episodes, to limit its size. "
                "log_all_episodes=True logs all of them.",
                update,
                self._episodes_path,
            )
        if self._max_costs is not None:
            costs = to_limit_units(episodes, self._limits)[:, 1 : 1 + len(self._limits)]
            costs = to_upper_form(self._limits, costs)
            is_selected[costs.argmax(axis=0)[costs.max(axis=0) > self._max_costs]] = True
            self._max_costs = np.fmax(self._max_costs, costs.max(axis=0))
        return is_selected

    def _extend_header(self) -> list[str]:
        """Add a column for each new limit, empty in the existing rows, and return the header."""
        with self._episodes_path.open(encoding="utf-8-sig", newline="") as old_file:
            header = next(csv.reader(old_file), [])
        if added := [name for name in self._columns if name not in header]:
            with (
                open_atomic(self._episodes_path, "w", encoding="utf-8", newline="") as new_file,
                self._episodes_path.open(encoding="utf-8-sig", newline="") as old_file,
            ):
                next(csv.reader(old_file), None)
                csv.writer(new_file, lineterminator="\n").writerow(header + added)
                new_file.writelines(row.rstrip("\r\n") + "," * len(added) + "\n" for row in old_file)
        return header + added


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    """Return the metrics of each update, ignoring an incomplete last line."""
    path = directory / METRICS_FILE
    data = path.read_bytes() if path.exists() else b""
    try:
        return msgspec.json.Decoder(dict[str, Any]).decode_lines(data[: data.rfind(b"\n") + 1])
    except msgspec.DecodeError as error:
        raise BadInput(f"{path} is damaged: {error}") from None


def read_max_costs(directory: Path, limits: Limits) -> list[float]:
    """Return each limited quantity's maximum over the training episodes, in the upper form."""
    constraints = {f"costs.{name}": limit.constraint for name, limit in limits.items()}
    maxima = dict.fromkeys(constraints, 0.0)
    if (directory / EPISODES_FILE).exists():
        with (directory / EPISODES_FILE).open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                for name in filter(row.get, constraints):
                    maxima[name] = max(maxima[name], constraints[name].to_upper_form(float(row[name])))
    return list(maxima.values())


def _truncate_log(path: Path, update_count: int) -> None:
    with path.open("a+b") as file:
        if end := file.seek(0, os.SEEK_END):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                end = text.rfind(b"\n") + 1
                while (
                    end
                    and (
                        line := _LINE_WITH_UPDATE.match(
                            text[(start := text.rfind(b"\n", 0, end - 1) + 1) : end]
                        )
                    )
                    and int(line[1]) > update_count
                ):
                    end = start
            file.truncate(end)


def _append_lines(path: Path, lines: bytes) -> None:
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(lines)
    except OSError:
        os.truncate(path, size)
        raise
