"""`resume`: continue a run from its directory."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax

from surefoot.algorithms.cpi.result import Improvement
from surefoot.api.active_run import ActiveRun
from surefoot.api.builder import TrainingSetup, build_training
from surefoot.api.fingerprints import compute_fingerprints
from surefoot.api.report import report
from surefoot.api.run import (
    CostFunction,
    MetricsFunction,
    RewardFunction,
    Run,
    StartPolicy,
    UserCallables,
)
from surefoot.api.stored_policies import find_start_policy, is_compared, load_kept_policy, load_trained_policy
from surefoot.api.train import create_run_definition
from surefoot.constraints.limit import Limit, normalize_limits
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import reject_unknown_keywords
from surefoot.evaluation.certificate import Certificate
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.checkpoint import Checkpoint
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.file_names import (
    CPI_FILE,
    METRICS_FILE,
    POLICY_FILE,
    REPORT_FILE,
    START_POLICY_FILE,
)
from surefoot.storage.identity_file import has_changed_environment, is_same_environment, is_same_task
from surefoot.storage.metrics_log import read_metrics
from surefoot.storage.resume_record import ResumeRecord
from surefoot.storage.run_arguments import RunArguments
from surefoot.storage.run_directory import RunDirectory
from surefoot.storage.stored_run import StoredRun
from surefoot.storage.stored_values import encode_arguments
from surefoot.tasks.registry import find_task
from surefoot.training.callbacks import Metrics
from surefoot.training.checkpoint_candidates import CheckpointCandidate
from surefoot.training.learning_curve import find_training_warnings

_ENV_PARAMETERS = frozenset({"env", "env_kwargs", "scenarios"})
_TASK_PARAMETERS = (*_ENV_PARAMETERS, "cost", "reward")
_REQUIRED_OBJECTS = (*_TASK_PARAMETERS, "network")  # must be passed again if they were Python objects


@reject_unknown_keywords
def resume(
    path: str | os.PathLike[str],
    steps: int | None = None,
    limits: Mapping[str, float | Limit] | None = None,
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: CostFunction | None = None,
    reward: RewardFunction | None = None,
    network: NetworkFactory | None = None,
    start_policy: StartPolicy | None = None,
    baseline: StartPolicy | None = None,
    time_limit: float | str | None = None,
    deterministic: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: MetricsFunction | None = None,
    progress: bool | None = None,
) -> Run | Improvement:
    """Continue a run from a checkpoint. An argument that is None keeps the run's value.

    A finished run is returned unchanged, unless its steps, limits, environment, functions or baseline differ.
    One that its time limit ended continues only if `steps` or `time_limit` is passed. For a run of `cpi`,
    only `steps` may change, and the result is that of `cpi`.

    Args:
        path: The run directory.
        steps: A new total of environment steps, counted from the start of the run.
        limits: New limits, which replace all of the run's.
        env: As for `train`. Required if the run's was a Python object.
        env_kwargs: Merged by name with the run's. `{}` discards the run's.
        scenarios: New scenarios, which replace all of the run's.
        cost: As for `train`. Required if the run had one.
        reward: As for `train`. Required if the run had one.
        network: As for `train`. Required if the run had one.
        start_policy: As for `train`. Pass a function again to compare with it. It is required if the run has
            saved no policy, or has kept that function as its result.
        baseline: As for `train`. Required if the run's was a Python object.
        time_limit: As for `train`, for this call. `math.inf` removes the run's.
        deterministic: As for `train`. A change restarts the schedules, as new limits do.
        checkpoint: The name of a file in `checkpoints/`. None means the latest.
        callback: Called with each update's metrics. Returning True stops training.
        progress: Whether to display progress. None means only on a terminal or in a notebook.

    Raises:
        BadInput: An argument is invalid or missing, or the directory is damaged or in use.
        RunFailed: As for `train`.
    """
    overrides = {
        "limits": limits, "env": env, "env_kwargs": env_kwargs, "scenarios": scenarios, "cost": cost,
        "reward": reward, "network": network, "start_policy": start_policy, "baseline": baseline,
        "time_limit": time_limit, "deterministic": deterministic,
    }  # fmt: skip
    stored = StoredRun(path)
    if (stored.path / CPI_FILE).exists():
        from surefoot.api.cpi_resume import resume_cpi  # imports the finite solvers

        call_arguments = {"checkpoint": checkpoint, "callback": callback, "progress": progress}
        return resume_cpi(stored, steps, overrides | call_arguments)
    callables = UserCallables(cost, reward, network, callback, baseline).validate()
    with open_resumed_run(stored.path, overrides, callables, steps, checkpoint, progress) as run:
        return run.finish() if isinstance(run, ActiveRun) else run


@contextlib.contextmanager
def open_resumed_run(
    path: Path,
    overrides: Mapping[str, Any],
    callables: UserCallables,
    steps: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = False,
) -> Iterator[ActiveRun | Run]:
    """Start the run in `path` again, or yield its result if nothing is left to do.

    `overrides` are arguments of `train`, where None keeps the run's value.
    """
    configure_jax()
    if jax.process_count() > 1:
        raise BadInput("A run is resumed on one host, with any number of its devices.")
    overrides = dict.fromkeys(("limits", "time_limit", "deterministic")) | dict(overrides)
    with contextlib.ExitStack() as scope:
        directory = scope.enter_context(contextlib.closing(RunDirectory(path)))
        yield _restore_run(scope, directory, steps, overrides, callables, checkpoint, progress)


def _restore_run(
    scope: contextlib.ExitStack,
    directory: RunDirectory,
    steps: int | None,
    overrides: Mapping[str, Any],
    callables: UserCallables,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
) -> ActiveRun | Run:
    """Restore the run in the locked `directory`. `scope` closes its components."""
    stored, start_policy = StoredRun(directory.path), overrides["start_policy"]
    metrics, certificate = read_metrics(stored.path), stored.read_certificate()
    completed_steps = metrics[-1]["steps"] if metrics else 0
    total_steps = _resolve_total_steps(stored, steps, completed_steps)
    overrides = {**overrides, "steps": total_steps}
    has_new_mode = overrides["deterministic"] not in (None, stored.arguments.get("deterministic", False))
    has_new_limits = (
        overrides["limits"] is not None and normalize_limits(overrides["limits"]) != stored.limits
    )
    has_new_target = total_steps != stored.total_steps or has_new_limits or has_new_mode
    was_timed = "time_limit" in stored.arguments and overrides["time_limit"] is None and steps is None
    needs_training = has_new_target or checkpoint or (completed_steps < total_steps and not was_timed)
    has_policy, definition = (stored.path / POLICY_FILE).exists(), None
    is_finished = certificate is not None and not needs_training
    if certificate and is_finished and has_policy and not stored.find_certificate_mismatch(certificate):
        if _may_have_changed(stored, overrides):
            definition = _merge_definition(stored, overrides, callables, _REQUIRED_OBJECTS)
        is_certified = definition is None or _is_certified(stored, certificate, definition, callables)
        if is_certified and is_compared(stored, start_policy, callables):
            return _load_finished_run(stored, certificate, metrics, definition, callables, start_policy)

    start: Checkpoint | StartPolicy | None = stored.read_checkpoint(checkpoint)
    if isinstance(start, Checkpoint):
        metrics = _truncate_metrics(stored, metrics, start.update_count)
    is_unstarted = start is None and not has_policy
    has_start_file = (stored.path / START_POLICY_FILE).exists()
    needs_start = is_unstarted or (stored.read_comparisons().kept_start_policy and not has_start_file)
    required = ("baseline", "start_policy") if needs_start else ("baseline",)
    if definition:  # the task's arguments have been checked, so only `required` is left
        stored.run_arguments.merge({**overrides, "env": definition.env}, required)
    else:
        definition = _merge_definition(stored, overrides, callables, (*_REQUIRED_OBJECTS, *required))
    callables = callables._replace(baseline=definition.baseline or callables.baseline)
    fallback_policy = find_start_policy(stored, definition, start_policy, callables.network, needs_start)
    if has_new_target or not _ENV_PARAMETERS.isdisjoint(definition.find_differences(stored.arguments)):
        definition = _append_resume_record(definition, stored, after_update=len(metrics))
    if is_unstarted:
        start, metrics = fallback_policy, []
    elif start is None:  # only the policy remains, so the critic is reinitialized
        start = load_trained_policy(stored, callables.network)

    attempt = len(stored.identity.attempts) + 1
    stored_replay = None if is_unstarted else stored.uses_replay
    setup = scope.enter_context(
        build_training(
            definition, callables, start, progress, attempt, stored_replay, fallback_policy=fallback_policy
        )
    )
    if isinstance(start, Checkpoint):
        fingerprints = start.metadata.fingerprints or stored.identity.fingerprints
        is_changed = has_changed_environment(fingerprints, setup.task_identity.fingerprints)
        if not (will_train := not is_finished and start.step_count < total_steps):
            setup = dataclasses.replace(setup, checkpoint_fingerprints=fingerprints)
        _restore_from_checkpoint(setup, start, stored, has_new_task=is_changed and will_train)
    elif metrics:
        _restore_from_metrics(setup, metrics, stored)
    if is_finished:  # a time limit may have ended it before `total_steps`
        setup.loop.total_steps = min(total_steps, completed_steps)
    if has_new_mode:
        _discard_measurements(setup)
    return scope.enter_context(ActiveRun(setup, directory, metrics))


def _resolve_total_steps(stored: StoredRun, steps: int | None, completed_steps: int) -> int:
    total_steps = RunConfig(steps=stored.total_steps if steps is None else steps).steps
    if total_steps != stored.total_steps and total_steps < completed_steps:
        raise BadInput(
            f"The run has already taken {completed_steps:,} steps, more than steps={total_steps:,}. "
            "steps= is the new total, not an increment."
        )
    return total_steps


def _discard_measurements(setup: TrainingSetup) -> None:
    """The candidates were measured with, or without, the noise that the run no longer uses."""
    state = setup.loop.state
    counters = state.counters._replace(schedule_origin=state.counters.steps)
    window = CheckpointCandidate.create_empty(counters.updates, state.policy, len(state.window.steps))
    setup.loop.restore_state(
        state._replace(counters=counters, window=window, candidates=[]), elapsed_seconds=0.0
    )


def _truncate_metrics(stored: StoredRun, metrics: list[Metrics], update_count: int) -> list[Metrics]:
    if [line["update"] for line in metrics[:update_count]] != list(range(1, update_count + 1)):
        raise BadInput(
            f"{stored.path / METRICS_FILE} does not have the {update_count} updates of the checkpoint."
        )
    return metrics[:update_count]


def _restore_from_checkpoint(
    setup: TrainingSetup, checkpoint: Checkpoint, stored: StoredRun, has_new_task: bool
) -> None:
    """Restore the training state and, where the environment allows it, the unfinished episodes."""
    limits, runner = setup.definition.column_limits, setup.runner
    state = checkpoint.restore_training_state(setup.loop.state, limits, has_new_task)
    setup.rng.bit_generator.state = checkpoint.rng_state
    active_episodes = None
    if checkpoint.has_same_quantities(limits) and not has_new_task:
        # `identity.json` describes the latest environment, and a checkpoint may be older than that.
        may_be_older = any(record.after_update >= checkpoint.update_count for record in stored.resume_records)
        is_same_env = not may_be_older and is_same_environment(
            stored.identity.fingerprints, setup.task_identity.fingerprints
        )
        active_episodes = checkpoint.restore_active_episodes(runner.checkpoint_state, is_same_env)
    episode_lengths = checkpoint.restore_episode_lengths(runner.checkpoint_state)
    if active_episodes is None and state.counters.updates:
        runner.restart(setup.rng, setup.algorithm.twins, may_stagger=True)
    runner.restore_state(episode_lengths, active_episodes)
    setup.loop.restore_state(state, checkpoint.metadata.elapsed_seconds)


def _restore_from_metrics(setup: TrainingSetup, metrics: list[Metrics], stored: StoredRun) -> None:
    max_costs = stored.read_max_costs(setup.definition.column_limits)
    state = setup.trainer.restore_from_metrics(setup.loop.state, metrics, max_costs)
    setup.loop.restore_state(state, elapsed_seconds=metrics[-1]["seconds"])


def _merge_definition(
    stored: StoredRun, overrides: Mapping[str, object], callables: UserCallables, required: tuple[str, ...]
) -> RunDefinition:
    arguments = stored.run_arguments.merge(overrides, required)
    if arguments.get("time_limit") in (math.inf, "inf"):
        del arguments["time_limit"]
    definition = create_run_definition(
        env=arguments.get("env"),
        limits=arguments.get("limits"),
        algorithm=arguments.get("algorithm", "cpo"),
        env_kwargs=arguments["env_kwargs"],
        scenarios=arguments.get("scenarios"),
        callables=callables._replace(baseline=arguments.get("baseline")),
        start_policy=arguments.get("start_policy"),
        settings={name: value for name, value in arguments.items() if name in RunConfig.__dataclass_fields__},
    )
    python_objects = {*definition.python_objects, *({"start_policy"} & {*stored.python_objects})}
    return dataclasses.replace(
        definition,
        resume_records=tuple(stored.resume_records),
        python_objects=tuple(sorted(python_objects)),
        alpha_fraction=stored.identity.alpha_fraction,
    )


def _append_resume_record(definition: RunDefinition, stored: StoredRun, after_update: int) -> RunDefinition:
    record = ResumeRecord(
        after_update=after_update,
        steps=stored.total_steps,
        limits=stored.limits,
        env=stored.arguments.get("env", ""),
        encoded_env_kwargs=encode_arguments(stored.arguments.get("env_kwargs", {})),
    )
    return dataclasses.replace(definition, resume_records=(*stored.resume_records, record))


def _may_have_changed(stored: StoredRun, overrides: Mapping[str, object]) -> bool:
    """Whether the environment must be opened and fingerprinted. This check itself imports nothing."""
    if any(overrides[name] is not None for name in _TASK_PARAMETERS):
        return True
    env = stored.arguments.get("env")
    if env is None or not stored.identity.fingerprints:
        return False
    is_registered = env in gym.registry and not find_task(env)  # the id may now name another class
    return (is_registered and not stored.python_objects) or stored.identity.has_edited_source(stored.path)


def _is_certified(
    stored: StoredRun, certificate: Certificate, definition: RunDefinition, callables: UserCallables
) -> bool:
    has_python_objects = definition.python_objects or stored.python_objects
    if find_task(definition.env) and not (
        has_python_objects or definition.find_differences(stored.arguments)
    ):
        return True  # a built-in task is identified by its id, also where the run has no fingerprints
    return is_same_task(certificate.fingerprints, compute_fingerprints(definition, callables))


def _load_finished_run(
    stored: StoredRun,
    certificate: Certificate,
    metrics: list[Metrics],
    definition: RunDefinition | None,
    callables: UserCallables,
    start_policy: StartPolicy | None,
) -> Run:
    comparisons = stored.read_comparisons()
    policy = trained_policy = load_trained_policy(stored, callables.network)
    if comparisons.kept_start_policy:
        policy = load_kept_policy(stored, certificate, start_policy, callables.network)
    if not (stored.path / REPORT_FILE).exists():
        report(stored.path)
    arguments = stored.run_arguments
    if definition:
        task_arguments = {
            "env": definition.env,
            "env_kwargs": definition.env_kwargs,
            "scenarios": definition.scenarios,
            "cost": callables.cost,
            "reward": callables.reward,
        }
        arguments = RunArguments(stored.arguments | task_arguments)
    return Run(
        policy=policy,
        certificate=certificate,
        metrics=metrics,
        folder=stored.path,
        trained_policy=trained_policy,
        comparisons=comparisons,
        warnings=find_training_warnings(metrics),
        limits=stored.limits,
        uses_masks=stored.uses_masks,
        arguments=arguments,
        training_statistics=stored.get_training_statistics(),
    )
