"""Training for `deterministic=True`: some episodes run without action noise, and only those are measured.

The learner still explores in the other episodes, which give it its gradients. Its constraint controller, the
checkpoint candidates and the logged estimates get the deterministic policy's return and costs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from surefoot.algorithms.base import Metrics, PerLimit, UpdateInputs
from surefoot.constraints.limit import from_upper_form
from surefoot.core.config import AlgorithmConfig
from surefoot.core.errors import BadInput
from surefoot.data.collectors import Collector
from surefoot.data.rollout_runner import Rollout, RolloutRunner
from surefoot.envs.base import ObservationBatch
from surefoot.optimization.permutations import GOLDEN_RATIO
from surefoot.policies.neural import Actor, Memory
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import PolicyOutput
from surefoot.training.scenario_statistics import estimate_columns

DETERMINISTIC_FRACTION = 0.25
# A learner with replay learns from these episodes too, so it runs more of them as its steps shrink.
_REPLAY_FRACTIONS = (0.3, 0.7), (DETERMINISTIC_FRACTION, 0.75)  # (progress, fraction), interpolated


class PartlyDeterministicActor(Actor):
    """`actor` for one collector of `env_count` environments, with zero noise in a `fraction` of the episodes.

    Episode k of environment e of N is deterministic if frac(e/N + k·φ) < `fraction`, where φ is the golden
    ratio (a low-discrepancy sequence). In a compiled rollout k stays 0. With `uses_pairs`, environments 2i
    and 2i + 1, which have common random numbers, share their mode.
    """

    def __init__(self, actor: Actor, env_count: int, uses_pairs: bool) -> None:
        vars(self).update(vars(actor))
        group_size = 2 if uses_pairs and env_count * DETERMINISTIC_FRACTION >= 2 else 1
        self._phases = np.arange(env_count) // group_size * group_size / env_count
        self._episode_counts, self.fraction = np.zeros(env_count, int), DETERMINISTIC_FRACTION
        self._modes = self._choose_modes()
        self._step_modes: list[Bool[np.ndarray, " N"]] = []

    def step(
        self,
        parameters: PolicyParameters | None,
        state: Memory,
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, Memory]:
        self._step_modes.append(self._modes)
        return super().step(parameters, state, observations, rng)

    def reset_state(self, state: Memory, indices: Sequence[int]) -> Memory:
        is_reset = np.zeros(len(self._phases), bool)
        is_reset[list(indices)] = True
        self._episode_counts += is_reset
        self._modes = np.where(is_reset, self._choose_modes(), self._modes)
        return super().reset_state(state, indices)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Float[np.ndarray, "... N Z"]:
        return super().draw_noise(rng, shape) * ~self._modes[:, None]

    def draw_device_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "... N Z"]:
        return super().draw_device_noise(key, shape) * ~self._modes[:, None]

    def pop_step_modes(self, rollout_length: int) -> Bool[np.ndarray, "T N"]:
        """Return whether each step of the latest rollout was deterministic."""
        modes, self._step_modes = self._step_modes, []
        return np.array(modes) if modes else np.tile(self._modes, (rollout_length, 1))

    def _choose_modes(self) -> Bool[np.ndarray, " N"]:
        return (self._phases + self._episode_counts * GOLDEN_RATIO) % 1 < self.fraction


class RolloutParts(NamedTuple):
    """A rollout with only its deterministic episodes and steps, and one with only the others."""

    deterministic: Rollout
    sampling: Rollout


class DeterministicEpisodes:
    """Makes some episodes of `runner` deterministic, and separates them from the others afterwards.

    Args:
        actor: What `runner` runs.
        runner: The training runner, before its first restart.
        config: The algorithm's settings, with `replay` resolved.
        is_compiled: Whether the environment steps inside a compiled JAX program.
    """

    def __init__(
        self, actor: Actor, runner: RolloutRunner, config: AlgorithmConfig, is_compiled: bool
    ) -> None:
        self._actor, self._runner, self._uses_replay = actor, runner, config.uses_replay
        self._has_fixed_modes = is_compiled or not runner.has_episodes
        self._actors = []
        for collector in _list_collectors(runner):
            if self._has_fixed_modes and collector.env_count < 2:
                raise BadInput(
                    "deterministic=True needs one environment that explores and one that is measured, unless "
                    "a Python environment's episodes end. Use more num_envs, with a class or function that "
                    "makes environments, or set max_episode_steps."
                )
            self._actors.append(PartlyDeterministicActor(actor, collector.env_count, config.twins))
            collector.set_actor(self._actors[-1])

    def collect_rollout(
        self, parameters: PolicyParameters, rng: np.random.Generator, progress: float
    ) -> tuple[Rollout, RolloutParts]:
        if self._uses_replay and not self._has_fixed_modes:
            for actor in self._actors:
                actor.fraction = float(np.interp(progress, *_REPLAY_FRACTIONS))
        rollout = self._runner.collect(parameters, rng)
        modes = np.hstack([actor.pop_step_modes(self._runner.rollout_length) for actor in self._actors])
        return rollout, RolloutParts(select_steps(rollout, modes), select_steps(rollout, ~modes))

    def restrict_inputs(self, inputs: UpdateInputs, parts: RolloutParts) -> UpdateInputs:
        """An on-policy gradient needs actions that were sampled from the policy."""
        if self._uses_replay:
            return inputs
        return inputs._replace(batch=inputs.batch._replace(valid=parts.sampling.batch.valid))

    def build_metrics(self, parts: RolloutParts, mean_length: float, max_costs: PerLimit) -> Metrics:
        """Return the sampling policy's estimates from this rollout alone, or None where it has no sample."""
        limits = self._runner.limits
        estimates, _ = estimate_columns(parts.sampling, self._runner, mean_length, max_costs)
        means = from_upper_form(limits, estimates.mean, first_column=1).tolist()
        return_, *costs = (
            x if count else None for x, count in zip(means, estimates.sample_count, strict=True)
        )
        return {
            "deterministic_episodes": len(parts.deterministic.episodes.lengths),
            "sampling_return": return_,
            "sampling_costs": dict(zip(limits, costs, strict=True)),
        }

    def stop_exploration(self) -> None:
        """Make every episode of the final evaluation deterministic."""
        actor = self._actor.with_parameters(self._actor.initial_parameters, deterministic=True)
        for collector in _list_collectors(self._runner.get_evaluation_runner()):
            collector.set_actor(actor)


def _list_collectors(runner: RolloutRunner) -> list[Collector]:
    return [part.collector for part in runner.scenarios.values() or [runner]]


def select_steps(rollout: Rollout, mask: Bool[np.ndarray, "T N"]) -> Rollout:
    """Return `rollout` with only the steps in `mask` valid, and only the episodes that end at one of them."""
    batch, episodes = rollout.batch, rollout.episodes
    has_ended = np.asarray(batch.terminated) | np.asarray(batch.truncated)
    is_selected = np.empty(len(episodes.lengths), bool)
    is_selected[np.argsort(episodes.env_indices, kind="stable")] = mask.T[has_ended.T]
    return rollout._replace(
        batch=batch._replace(
            valid=np.asarray(batch.valid) & mask, signals=np.asarray(batch.signals) * mask[..., None]
        ),
        episodes=episodes.select(is_selected),
        logged=rollout.logged[is_selected],
    )
