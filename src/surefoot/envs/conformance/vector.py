"""Conformance checks of a vector environment whose rows Surefoot cannot step one by one."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import SurefootError
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.random_generators import encode_state, get_global_generators, preserve_states
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.cost_wrappers import get_declared_ranges
from surefoot.envs.conformance.interception import intercept_steps
from surefoot.envs.conformance.period import find_period
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.running_statistics import check_running_statistics
from surefoot.envs.conformance.single import check_single_env
from surefoot.envs.conformance.state import Snapshot
from surefoot.envs.conformance.traces import (
    OTHER_SEED,
    REFERENCE_SEED,
    SHORT_TRACE_STEPS,
    Trace,
    TraceStep,
    iterate_trace,
    record_trace,
    values_match,
)
from surefoot.envs.gymnasium_vector import GymnasiumVectorAdapter, get_final_observation_key, merge_row_infos
from surefoot.envs.instance import EnvInstance, get_layers
from surefoot.envs.reward_cost import SignalReader, parse_reset_result, parse_step_result
from surefoot.envs.sync_vector import VectorEnvOptions

# A vector environment's episodes must end within this many steps for its autoreset mode to be measured.
_MAX_AUTORESET_PROBE_STEPS = 10_000
_AUTORESET_PROBE_EPISODES = 3
_REMEDY = "Pass a function that makes one environment, in place of the vector environment."


def check_vector_env(
    instance: EnvInstance, env_spec: EnvSpec, options: VectorEnvOptions, max_steps: int
) -> Conformance:
    result = Conformance(cost_ranges=get_declared_ranges(instance.env)[0])
    options = dataclasses.replace(options, log_failures=False)
    with preserve_states(get_global_generators()):
        has_unseeded_rows = _check_rows(instance.env, env_spec, options, max_steps, result)
        global_states = list(map(encode_state, get_global_generators()))
        _check_autoreset_mode(instance, env_spec, options, result)
        result.uses_global_generators |= global_states != list(map(encode_state, get_global_generators()))
        pinned = dataclasses.replace(options, seed_global_generators=True)
        with contextlib.closing(
            GymnasiumVectorAdapter(instance, env_spec, result.autoreset_mode, pinned)
        ) as vector_env:
            _check_episodes(vector_env, instance, env_spec, max_steps, has_unseeded_rows, result)
    return result


def _check_rows(
    env: Any, env_spec: EnvSpec, options: VectorEnvOptions, max_steps: int, result: Conformance
) -> bool:
    """Check the rows of one of Gymnasium's own vector environments as single environments.

    Returns whether they have generators that neither a seed nor Surefoot controls.
    """
    base = get_layers(env)[-1]
    with contextlib.ExitStack() as cleanup:
        if isinstance(base, gym.vector.SyncVectorEnv):
            rows = [EnvInstance(row, None, owned=False) for row in base.envs]
        elif isinstance(base, gym.vector.AsyncVectorEnv):
            try:
                rows = [EnvInstance(base.env_fns[0](), None, owned=True)]
            except Exception:  # it may run only in a process of its own
                return False
            cleanup.callback(rows[0].close)
        else:
            return False
        row_spec = dataclasses.replace(
            env_spec,
            observations=ObservationSpec.from_space(rows[0].env.observation_space),
            actions=ActionSpec.from_space(rows[0].env.action_space),
            # Costs may be added only by a wrapper of the vector, so here they are optional.
            signals=SignalReader(env_spec.signals.cost_names, logged_count=len(env_spec.signals.cost_names)),
        )
        try:
            row_result = check_single_env(rows, row_spec, options, max_steps)
        except SurefootError:  # the vector's own steps report it, with the row's index
            return False
    result.findings += [finding for finding in row_result.findings if not finding.ok]
    result.refusal, result.requirements = row_result.refusal, row_result.requirements
    result.uses_global_generators, result.carries_state = (
        row_result.uses_global_generators,
        row_result.carries_state,
    )
    if env is base:
        result.cost_ranges = row_result.cost_ranges
    elif all(type(layer).__module__.startswith("gymnasium.") for layer in get_layers(env)):
        result.cost_ranges = result.cost_ranges or row_result.cost_ranges  # these wrappers leave costs alone
    if row_result.copies_interfere:
        result.refuse(
            "isolation", f"Stepping one row of {env_spec.name} changes the episodes of another.", _REMEDY
        )
    is_remote = isinstance(base, gym.vector.AsyncVectorEnv)
    return is_remote and (row_result.has_unseeded_generators or row_result.uses_global_generators)


def _check_autoreset_mode(
    instance: EnvInstance, env_spec: EnvSpec, options: VectorEnvOptions, result: Conformance
) -> None:
    env = instance.env
    # Gymnasium's own vector environments share one metadata dict per class, so their attribute wins.
    declared = getattr(get_layers(env)[-1], "autoreset_mode", None) or getattr(env, "metadata", {}).get(
        "autoreset_mode"
    )
    raw_steps: list[tuple[Any, ...]] = []
    result.autoreset_mode = AutoresetMode(declared or AutoresetMode.SAME_STEP)
    # In this mode the adapter neither skips a step nor resets a row. The signals may be missing at a reset.
    optional = SignalReader(env_spec.signals.cost_names, logged_count=len(env_spec.signals.cost_names))
    passive = dataclasses.replace(
        env_spec, signals=optional, uses_masks=False if declared else env_spec.uses_masks
    )
    with contextlib.closing(
        GymnasiumVectorAdapter(instance, passive, AutoresetMode.SAME_STEP, options)
    ) as vector_env:
        vector_env.reset([OTHER_SEED])
        first_obs, _ = parse_reset_result(merge_row_infos(env.reset(seed=OTHER_SEED)))
        result.example_observation = [
            np.asarray(leaf.extract(first_obs))[0] for leaf in env_spec.observations.leaves
        ]
        if declared:
            return
        ends = 0
        with intercept_steps([env], lambda index, caller, step: raw_steps.append(parse_step_result(step))):
            steps = iterate_trace(vector_env, passive, REFERENCE_SEED)
            trace = [next(steps)]
            while len(trace) < _MAX_AUTORESET_PROBE_STEPS and (
                ends < _AUTORESET_PROBE_EPISODES or trace[-1].ended[0]
            ):
                trace.append(next(steps))
                ends += int(trace[-1].ended[0])
                if ends > 2 * _AUTORESET_PROBE_EPISODES:
                    break
    result.autoreset_mode = _infer_autoreset_mode(Trace(trace[1:], False), [step[4] for step in raw_steps])
    result.report(
        "autoreset",
        f"{env_spec.name} declares no autoreset mode, and behaves as {result.autoreset_mode.name}.",
        "It is stepped in that mode.",
    )


def _infer_autoreset_mode(trace: Trace, infos: list[dict[str, Any]]) -> AutoresetMode:
    """Tell the mode by the steps that follow the ends of episodes: a reset step pays and costs nothing."""
    if any(map(get_final_observation_key, infos)):
        return AutoresetMode.SAME_STEP
    ended, signals = np.array([x.ended for x in trace.steps]), np.array([x.signals for x in trace.steps])
    follows_end = ended[:-1]
    if ended[1:][follows_end].all() and not ended[0].all():
        return AutoresetMode.DISABLED if follows_end.any() else AutoresetMode.SAME_STEP
    if signals[1:][follows_end].any() or ended[1:][follows_end].any():
        return AutoresetMode.SAME_STEP
    # Where first steps pay nothing either, episodes of one length show whether a step lies between them.
    gaps = {int(gap) for row in ended.T for gap in np.diff(np.flatnonzero(row), prepend=-1)}
    return AutoresetMode.SAME_STEP if len(gaps) == 1 else AutoresetMode.NEXT_STEP


def _check_episodes(
    vector_env: GymnasiumVectorAdapter,
    instance: EnvInstance,
    env_spec: EnvSpec,
    max_steps: int,
    has_unseeded_rows: bool,
    result: Conformance,
) -> None:
    def record(seed: int = REFERENCE_SEED, steps: int = max_steps) -> Trace:
        return record_trace(
            iterate_trace(vector_env, env_spec, seed), steps, min_steps=min(steps, SHORT_TRACE_STEPS)
        )

    reference, snapshot = record(), Snapshot(instance.walk_objects())
    _, repeat = record(OTHER_SEED), record()
    obs_repeat = repeat.matches(reference, ignore_reward=True)
    check_running_statistics(instance.env, env_spec.name, snapshot.find_changed(), record, obs_repeat, result)
    if result.refusal:
        return
    result.is_repeatable = (
        repeat.matches(reference, result.has_stateful_reward) and not result.requirements.is_sequence
    )
    values = reference.to_array()
    first_end = next((i for i, step in enumerate(reference.steps) if step.ended.any()), len(values))
    rows_differ = vector_env.env_count > 1 and not values_match(
        values[: first_end + 1, 0], values[: first_end + 1, 1]
    )
    if result.is_repeatable:
        result.reference = reference.truncate(SHORT_TRACE_STEPS) if repeat.matches(reference) else None
        # An autoreset passes no seed, so a row with a default seed would repeat one episode.
        later_episodes = [
            record_trace(_skip_first_episode(vector_env, env_spec, seed), SHORT_TRACE_STEPS)
            for seed in (REFERENCE_SEED, OTHER_SEED)
            if first_end < len(values)
        ]
        changes: dict[str, Any] = {
            "first_episodes_only": not later_episodes or _has_same_first_row(*later_episodes),
            "independent_copies": not has_unseeded_rows,
            "is_sequence": has_unseeded_rows,
        }
    else:
        period = (
            result.requirements.period
            or find_period(
                lambda: record_trace(
                    iterate_trace(vector_env, env_spec, REFERENCE_SEED), 2, min_steps=0
                ).compute_digest()
            ).period
        )
        independent = rows_differ and not (has_unseeded_rows or period)
        changes = {"is_sequence": True, "period": period, "independent_copies": independent}
    result.requirements = requirements = dataclasses.replace(result.requirements, **changes)
    if requirements.is_sequence:
        result.report(
            "episodes",
            f"A seed and the actions do not determine the episodes of {env_spec.name}.",
            "An evaluation runs consecutive episodes, over whole cycles if they repeat"
            + ("." if requirements.independent_copies else ", and takes one row's in each round."),
        )


def _skip_first_episode(
    vector_env: GymnasiumVectorAdapter, env_spec: EnvSpec, seed: int
) -> Iterator[TraceStep]:
    """Iterate over the steps after the first row's first episode, with one constant action."""
    steps = iterate_trace(vector_env, env_spec, seed, constant_action=True)
    for _, step in zip(range(_MAX_AUTORESET_PROBE_STEPS), steps, strict=False):
        if step.ended[0]:
            break
    return steps


def _has_same_first_row(first: Trace, second: Trace) -> bool:
    length = min(len(first.steps), len(second.steps))
    return not length or values_match(first.to_array()[:length, 0], second.to_array()[:length, 0])
