"""Traces: what an environment returns for a fixed seed and a fixed sequence of random actions."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.envs.base import EnvSpec, HostVectorEnv, ObservationBatch
from surefoot.envs.failures import RepeatedFailure
from surefoot.envs.sync_vector import InProcessVectorEnv

# Arbitrary, but fixed: the reference trace is the environment's fingerprint.
REFERENCE_SEED, OTHER_SEED = 20_011, 30_011
SHORT_TRACE_STEPS = 100
# A trace goes on through short episodes until it has this many steps.
MIN_TRACE_STEPS = 16
# Checks that look for rare signs stop after this much time, so that they cost little on a slow simulator.
OPTIONAL_CHECK_SECONDS = 0.5
_MAX_OBSERVATION_ENTRIES = 512
_RELATIVE_TOLERANCE = 1e-5


class TraceStep(NamedTuple):
    """One step, or a reset, of N copies."""

    signals: np.ndarray  # (N, 1 + limits)
    obs: np.ndarray  # (N, ·): before any reset, and subsampled if it is large
    ended: np.ndarray  # (N,)
    failed: bool


class Trace(NamedTuple):
    steps: list[TraceStep]  # the first is of the reset
    failed: bool  # whether a failure of the simulator cut it short

    @property
    def costs(self) -> np.ndarray:
        return np.array([step.signals[:, 1:] for step in self.steps])

    def to_array(self, ignore_reward: bool = False) -> np.ndarray:
        """Return the signals, episode ends and observations as (steps, N, ·)."""
        start = int(ignore_reward)
        return np.array(
            [np.hstack([x.signals[:, start:], x.ended[:, None], x.obs]) for x in self.steps], dtype=float
        )

    def matches(self, other: Trace, ignore_reward: bool = False) -> bool:
        """Compare the steps that both traces have."""
        length = min(len(self.steps), len(other.steps))
        return values_match(*(x.truncate(length).to_array(ignore_reward) for x in (self, other)))

    def truncate(self, length: int) -> Trace:
        return Trace(self.steps[:length], self.failed)

    def compute_digest(self, ignore_reward: bool = False) -> str:
        """Hash the values at about five significant digits, which is robust to most rounding differences."""
        mantissas, exponents = np.frexp(self.to_array(ignore_reward) + 0.0)
        return hashlib.sha256(np.round(mantissas * 2**16).tobytes() + exponents.tobytes()).hexdigest()


def values_match(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(
        first, second, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True
    )


def create_trace_spec(env_spec: EnvSpec) -> EnvSpec:
    """Return `env_spec` without what varies between runs: logged values and the origins of observations."""
    reader = env_spec.signals
    parts = tuple(
        leaf if leaf.category_counts else type(leaf)(leaf.path, leaf.kind, leaf.shape, leaf.dtype)
        for leaf in env_spec.observations.leaves
    )
    names = reader.cost_names[: len(reader.cost_names) - reader.logged_count]
    return dataclasses.replace(
        env_spec,
        observations=ObservationSpec(parts),
        signals=dataclasses.replace(reader, cost_names=names, logged_count=0),
        exposes_raw_obs=False,
    )


def iterate_trace(
    vector_env: HostVectorEnv,
    env_spec: EnvSpec,
    seed: int | None,
    action_seed: int = 0,
    constant_action: bool = False,
) -> Iterator[TraceStep]:
    """Reset `vector_env` with `seed`, then step it without end. All of its copies get the same actions.

    With `seed=None`, a `InProcessVectorEnv` goes on to its next episode instead.
    """
    spec, rng, ended = (
        env_spec.actions,
        np.random.default_rng(action_seed),
        np.zeros(vector_env.env_count, bool),
    )
    stride = 1 + env_spec.observations.size // _MAX_OBSERVATION_ENTRIES
    if seed is None:
        assert isinstance(vector_env, InProcessVectorEnv)
        vector_env.reset_envs([0])
        observations = vector_env.get_observations()
    else:
        observations = vector_env.reset([seed] * vector_env.env_count)
    yield TraceStep(
        np.zeros((vector_env.env_count, len(env_spec.signals.labels))),
        observations.obs[:, ::stride],
        ended,
        False,
    )
    while True:
        rng = np.random.default_rng(action_seed) if constant_action else rng
        actions = spec.decode(_draw_actions(spec, observations, rng))
        if isinstance(
            vector_env, InProcessVectorEnv
        ):  # restarted only if the trace goes on, as a reset may consume data
            signals, terminated, truncated = vector_env.step_envs(range(vector_env.env_count), actions)
            final_obs, failed = (observations := vector_env.get_observations()).obs, vector_env.failed
        else:
            observations, signals, terminated, truncated, _, final_obs, failed = vector_env.step(actions)
        ended = np.zeros(vector_env.env_count, bool)
        ended[terminated + truncated] = True
        yield TraceStep(signals, final_obs[:, ::stride], ended, bool(failed))
        if isinstance(vector_env, InProcessVectorEnv) and ended.any():
            vector_env.reset_envs(terminated + truncated)
            observations = vector_env.get_observations()


def record_trace(
    steps: Iterator[TraceStep],
    max_steps: int,
    min_steps: int = MIN_TRACE_STEPS,
    between_steps: Callable[[], object] = lambda: None,
) -> Trace:
    """Collect up to `max_steps` steps, stopping at the first end of an episode after `min_steps`."""
    rows, failed = [], True
    # Random actions may break a simulator that the policy under test would not.
    with contextlib.suppress(RepeatedFailure):
        for index, step in enumerate(itertools.islice(steps, max_steps + 1)):
            if step.failed:
                break
            rows.append(step)
            if index >= min_steps and step.ended[0]:
                return Trace(rows, False)
            between_steps()
        else:
            failed = False
    return Trace(rows, failed)


def _draw_actions(spec: ActionSpec, observations: ObservationBatch, rng: np.random.Generator) -> np.ndarray:
    if spec.is_continuous:
        return np.tile(rng.uniform(-1, 1, spec.size), (len(observations.obs), 1))
    scores = rng.random(spec.noise_size) + (
        np.zeros((len(observations.obs), 1)) if observations.masks is None else observations.masks
    )
    by_element = np.split(scores, np.cumsum(spec.category_counts)[:-1], axis=1)
    actions = np.transpose([element.argmax(axis=1) for element in by_element])
    if size := spec.continuous_size:
        return np.hstack([np.tile(rng.uniform(-1, 1, size), (len(actions), 1)), actions[:, size:]])
    return actions
