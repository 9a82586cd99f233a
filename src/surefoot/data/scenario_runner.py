"""A `RolloutRunner` over several scenarios, which a learner sees as one task with more limits.

Scenario s has n_s of the N environments. The column of a limit J <= d in that scenario has the step cost

    (N / n_s) · 1[scenario s] · c                 for a limit on an episode's statistic, or
    (N / n_s) · 1[scenario s] · (c − d) + d       for a limit per step,

so that its mean over the whole batch is scenario s's mean, and its policy gradient that of scenario s's J.
A per-step cost is centered because E[Σc] / E[T] <= d is equivalent to E[Σ(c − d)] <= 0.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from surefoot.constraints.limit import get_constraints
from surefoot.constraints.scenarios import add_scenario_context, expand_limits
from surefoot.core.errors import BadInput
from surefoot.core.trajectory import EpisodeStatistics, RolloutBatch, StepAnnotations
from surefoot.data.collectors import Collector
from surefoot.data.rollout_runner import Rollout, RolloutRunner
from surefoot.jax_utils.compiled_function import CompiledFunction
from surefoot.policies.parameters import PolicyParameters


class _CollectorGroup(NamedTuple):
    """The attributes of a `Collector` that a runner's callers read."""

    collectors: list[Collector]

    @property
    def env_count(self) -> int:
        return sum(collector.env_count for collector in self.collectors)

    @property
    def diverged(self) -> int | None:
        counts = [getattr(collector, "diverged", None) for collector in self.collectors]
        return None if None in counts else sum(filter(None, counts))


class ScenarioRunner(RolloutRunner):
    """Concatenates the rollouts of one runner per scenario. `limits` has one entry per column.

    In a merged rollout, an episode's `values` are NaN in the other scenarios' columns, and its sums are 0.
    `split_rollout` returns the parts on which statistics are computed.
    """

    def __init__(self, scenarios: Mapping[str, RolloutRunner]) -> None:
        runners = self._runners = list(scenarios.values())
        first = runners[0]
        if len({runner.is_continuing for runner in runners}) > 1:
            raise BadInput(
                f"The episodes of {first.env_spec.name} end in only some scenarios. Set max_episode_steps."
            )
        lengths = [runner.max_episode_steps for runner in runners]
        super().__init__(
            _CollectorGroup([runner.collector for runner in runners]),  # type: ignore[arg-type]
            first.env_spec,
            # Each scenario's runner has filled in that scenario's ranges.
            limits={
                column: limit
                for name, runner in scenarios.items()
                for column, limit in expand_limits(runner.limits, [name]).items()
            },
            discount=first.discount,
            rollout_length=first.rollout_length,
            max_observed_length=max(runner.max_observed_length for runner in runners),
            max_episode_steps=None if None in lengths else max(filter(None, lengths)),
            is_continuing=first.is_continuing,
            requirements=dataclasses.replace(
                first.requirements, min_horizon=max(runner.requirements.min_horizon for runner in runners)
            ),
        )
        self.scenarios = dict(scenarios)
        env_counts = np.array([runner.collector.env_count for runner in runners])
        self._env_starts = np.append(0, np.cumsum(env_counts))
        self._weights = (env_counts.sum() / env_counts).astype(np.float32)
        self._centers = np.array(
            [x.upper_value if x.is_per_step else 0.0 for x in get_constraints(first.limits)], np.float32
        )

    def get_evaluation_runner(self) -> RolloutRunner:
        return ScenarioRunner({name: x.get_evaluation_runner() for name, x in self.scenarios.items()})

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            for runner in self._runners:
                cleanup.callback(runner.close)

    @property
    def logged(self) -> tuple[str, ...]:
        return self._runners[0].logged

    def restart(
        self, rng: np.random.Generator, common_random_numbers: bool = False, may_stagger: bool = False
    ) -> None:
        for runner in self._runners:
            runner.restart(rng, common_random_numbers, may_stagger)

    @property
    def checkpoint_state(self) -> dict[str, PyTree]:
        active_episodes = [runner.checkpoint_state["under_way"] for runner in self._runners]
        return {
            "known": (self.max_observed_length, self.is_continuing),
            "under_way": active_episodes if all(active_episodes) else None,
        }

    def restore_state(self, length_statistics: tuple[int, bool], active_episodes: PyTree) -> None:
        self.max_observed_length, self.is_continuing = length_statistics
        for index, runner in enumerate(self._runners):
            runner.restore_state(length_statistics, active_episodes and active_episodes[index])

    def collect(self, parameters: PolicyParameters | None, rng: np.random.Generator) -> Rollout:
        parts = []
        for name, runner in self.scenarios.items():
            runner.rollout_length = self.rollout_length
            with add_scenario_context(name):
                parts.append(runner.collect(parameters, rng))
        self.max_observed_length = max(runner.max_observed_length for runner in self._runners)
        self.is_continuing = any(runner.is_continuing for runner in self._runners)
        for runner in self._runners:  # so that all returns have one unit
            runner.is_continuing = self.is_continuing
        return self._merge_rollouts(parts)

    def split_rollout(self, rollout: Rollout) -> Iterator[tuple[RolloutRunner, Rollout]]:
        """Yield each scenario's runner and part of `rollout`, for statistics: without the observations."""
        for index, runner in enumerate(self._runners):
            start, stop = self._env_starts[index : index + 2]
            columns, episodes = self._get_columns(index), rollout.episodes
            is_own = (start <= episodes.env_indices) & (episodes.env_indices < stop)
            own = episodes.select(is_own)
            batch = rollout.batch._replace(
                signals=np.asarray(rollout.batch.signals)[:, start:stop],
                valid=np.asarray(rollout.batch.valid)[:, start:stop],
            )
            yield (
                runner,
                rollout._replace(
                    batch=batch,
                    episodes=own._replace(values=own.values[:, columns], env_indices=own.env_indices - start),
                    sums=rollout.sums[start:stop, np.append(0, 1 + columns)],
                    signs=rollout.signs[columns],
                    elapsed=rollout.elapsed[start:stop],
                ),
            )

    def _get_columns(self, scenario_index: int) -> np.ndarray:
        """Return the indices, among the reward and the columns, of one scenario's reward and limits."""
        limit_count = len(self._centers)
        return np.append(0, 1 + scenario_index * limit_count + np.arange(limit_count))

    def _merge_rollouts(self, parts: Sequence[Rollout]) -> Rollout:
        def expand_columns(index: int, values: np.ndarray, fill: float) -> np.ndarray:
            expanded = np.full((len(values), 1 + len(self.limits)), fill)
            expanded[:, self._get_columns(index)] = values
            return expanded

        batch, annotations = _merge_batches(
            [part.batch._replace(signals=None) for part in parts],
            [part.annotations for part in parts],
            self._weights,
            self._centers,
        )
        episodes = [
            part.episodes._replace(
                values=expand_columns(index, part.episodes.values, np.nan),
                env_indices=part.episodes.env_indices + self._env_starts[index],
            )
            for index, part in enumerate(parts)
        ]
        sums = [
            np.hstack([part.sums[:, :1], expand_columns(index, part.sums[:, 1:], 0.0)])
            for index, part in enumerate(parts)
        ]
        return Rollout(
            # The signals keep one column per limit, and their precision.
            batch=batch._replace(signals=np.concatenate([part.batch.signals for part in parts], axis=1)),
            annotations=annotations,
            episodes=EpisodeStatistics.concatenate(episodes),
            logged=np.concatenate([part.logged for part in parts]),
            sums=np.concatenate(sums),
            logged_sums=np.concatenate([part.logged_sums for part in parts]),
            signs=np.concatenate([[1.0], *(part.signs[1:] for part in parts)]),
            elapsed=np.concatenate([part.elapsed for part in parts]),
        )


@CompiledFunction
def _merge_batches(
    batches: list[RolloutBatch],
    annotations: list[StepAnnotations],
    weights: Float[jax.Array, " S"],
    centers: Float[jax.Array, " L"],
) -> tuple[RolloutBatch, StepAnnotations]:
    """Concatenate along the environments, and give each scenario its own columns."""

    def expand_columns(
        index: int, signals: jax.Array, weight: jax.Array | float, center: jax.Array | float
    ) -> jax.Array:
        costs = [
            center + (other == index) * weight * (signals[..., 1:] - center) for other in range(len(batches))
        ]
        return jnp.concatenate([signals[..., :1], *costs], axis=-1)

    expanded = [
        part._replace(
            totals_before=expand_columns(index, part.totals_before, 1.0, 0.0),
            totals_after=expand_columns(index, part.totals_after, 1.0, 0.0),
            increments=expand_columns(index, part.increments, weights[index], centers),
        )
        for index, part in enumerate(annotations)
    ]
    concatenate = functools.partial(jax.tree.map, lambda *arrays: jnp.concatenate(arrays, axis=1))
    return concatenate(*batches), concatenate(*expanded)
