"""`train`: define a run, build its components, run the training loop, then select and certify a policy."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from surefoot.api.active_run import ActiveRun
from surefoot.api.builder import build_training
from surefoot.api.environments import needs_masks, resolve_limits
from surefoot.api.keywords import reject_algorithm_settings
from surefoot.api.reference_policies import resolve_policy
from surefoot.api.run import (
    CostFunction,
    MetricsFunction,
    RewardFunction,
    Run,
    StartPolicy,
    UserCallables,
)
from surefoot.constraints.limit import Limit
from surefoot.constraints.scenarios import normalize_scenarios
from surefoot.core.config import AlgorithmConfig, resolve_algorithm
from surefoot.core.durations import parse_duration
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import reject_unknown_keywords, validate_path, validate_value
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.run_directory import RunDirectory, require_unused
from surefoot.storage.tensorboard import import_summary_writer


@reject_algorithm_settings
@reject_unknown_keywords
def train(
    env: Any,
    limits: Mapping[str, float | Limit] | None = None,
    algorithm: str | AlgorithmConfig = "cpo",
    *,
    out: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: CostFunction | None = None,
    reward: RewardFunction | None = None,
    network: NetworkFactory | None = None,
    start_policy: StartPolicy | None = None,
    baseline: StartPolicy | None = None,
    callback: MetricsFunction | None = None,
    progress: bool | None = None,
    steps: int = RunConfig.steps,
    time_limit: float | str | None = None,
    deterministic: bool = RunConfig.deterministic,
    seed: int = RunConfig.seed,
    batch_size: int | None = None,
    num_envs: int | None = None,
    workers: int | None = None,
    step_timeout: float | None = None,
    max_episode_steps: int | None = None,
    history: int | None = None,
    use_action_mask: bool | None = None,
    evaluation_steps: int | None = None,
    confidence: float = RunConfig.confidence,
    log_info: Sequence[str] = RunConfig.log_info,
    log_all_episodes: bool = RunConfig.log_all_episodes,
    tensorboard: bool = RunConfig.tensorboard,
    devices: int | None = None,
) -> Run:
    """Train on `env` under `limits`, and return a run with the selected policy and its certificate.

    The policy is the first ranked checkpoint that fresh episodes certify as within `limits`, or else the
    least violating one that was evaluated, so check `run.certificate.verdict`. An algorithm that does not
    tighten its limits evaluates only its final policy. A `start_policy` that is within the limits is the
    result unless the trained policy is shown to be as good.

    A setting whose default is None adapts to the task, unless described otherwise.

    Args:
        env: A Gymnasium id, `"file.py:name"`, or an environment's class, factory function or instance.
        limits: The limit on each cost, by name. A number bounds the expected total per episode. None means
            a built-in task's own limits.
        algorithm: An algorithm's name, or its settings, such as `sf.CPO(max_kl=0.02)`.
        out: A new or empty directory for the run's files. With None, nothing is written.
        env_kwargs: Keyword arguments for the environment's constructor.
        scenarios: Maps names to further `env_kwargs`. One policy, which does not observe the scenario, is
            trained and certified to meet every limit in each.
        cost: Computes costs by name from a `Step`. They add to, or override, those in `info`.
        reward: Computes the reward from a `Step`, in place of the environment's.
        network: Builds the policy's Equinox network from `(inputs, outputs, key)`.
        start_policy: A policy, a run or its path to continue from, or a controller to clone with DAgger.
        baseline: A controller, a policy, a run, its path or `"file.py:name"`, which is evaluated on the same
            episodes for `run.comparison`. None means `start_policy`.
        callback: Called with each update's metrics. Returning True stops training.
        progress: Whether to display progress. None means only on a terminal or in a notebook.
        steps: Environment steps of training, rounded up to a whole update.
        time_limit: Seconds, or a duration such as "10m", within which the call returns. Training takes as
            many of `steps` as fit before the evaluation. None sets no limit.
        deterministic: Whether to hold the limits for, certify and return the policy without action noise.
        seed: Determines the whole run on one machine.
        batch_size: Environment steps per update, rounded down to a multiple of `num_envs`.
        num_envs: The number of parallel environments.
        workers: The number of additional processes that step Python environments.
        step_timeout: Seconds after which a step or reset counts as a failure.
        max_episode_steps: The length at which episodes are truncated. None adds no time limit.
        history: The number of recent observations and actions that the policy receives. None is only the
            current observation.
        use_action_mask: Whether to apply `info["action_mask"]`. None means if a finite model needs it.
        evaluation_steps: Environment steps of the final evaluation.
        confidence: The confidence level of the certificate's bounds.
        log_info: Keys of `info` whose totals per episode are logged.
        log_all_episodes: Whether `episodes.csv` gets every episode, and not a sample once it has 10 MB.
        tensorboard: Whether to write TensorBoard event files under `out`.
        devices: The number of devices over which a JAX environment is sharded.

    Raises:
        BadInput: An argument or a value from the environment is invalid.
        RunFailed: The environment raised, a worker process died or a file could not be written.
    """
    settings = {
        "steps": steps,
        "time_limit": time_limit,
        "deterministic": deterministic,
        "seed": seed,
        "batch_size": batch_size,
        "num_envs": num_envs,
        "workers": workers,
        "step_timeout": step_timeout,
        "max_episode_steps": max_episode_steps,
        "history": history,
        "use_action_mask": use_action_mask,
        "evaluation_steps": evaluation_steps,
        "confidence": confidence,
        "log_info": log_info,
        "log_all_episodes": log_all_episodes,
        "tensorboard": tensorboard,
        "devices": devices,
    }
    callables = UserCallables(cost, reward, network, callback, baseline).validate()
    definition = create_run_definition(
        env, limits, algorithm, env_kwargs, callables, start_policy, settings, scenarios
    )
    path = None if out is None else validate_path("out", out)
    with open_new_run(definition, callables, start_policy, path, progress) as run:
        return run.finish()


def create_run_definition(
    env: Any,
    limits: Mapping[str, float | Limit] | None,
    algorithm: str | AlgorithmConfig,
    env_kwargs: Mapping[str, Any] | None,
    callables: UserCallables,
    start_policy: StartPolicy | None,
    settings: Mapping[str, Any],
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
) -> RunDefinition:
    """Validate the arguments of `train`. `settings` are fields of `RunConfig`."""
    algorithm_config = resolve_algorithm(algorithm)
    if settings.get("use_action_mask") is None:
        settings = {**settings, "use_action_mask": needs_masks(env)}
    if isinstance(time_limit := settings.get("time_limit"), str):
        settings = {**settings, "time_limit": parse_duration("time_limit", time_limit)}
    policies = {"start_policy": start_policy, "baseline": callables.baseline}
    paths = {
        name: str(validate_path(name, value).expanduser().resolve())
        for name, value in policies.items()
        if isinstance(value, str | os.PathLike)
    }
    python_objects = {
        "cost": callables.cost,
        "reward": callables.reward,
        "network": callables.network,
    } | {name: value for name, value in policies.items() if name not in paths}
    return RunDefinition(
        env=env,
        env_kwargs=validate_value("env_kwargs", env_kwargs or {}, dict[str, Any]),
        scenarios=normalize_scenarios(scenarios),
        limits=resolve_limits(env, limits),
        algorithm=algorithm_config,
        run_config=RunConfig(**settings),
        python_objects=tuple(name for name, value in python_objects.items() if value is not None),
        start_policy=paths.get("start_policy"),
        baseline=paths.get("baseline"),
    )


@contextlib.contextmanager
def open_new_run(
    definition: RunDefinition,
    callables: UserCallables,
    start_policy: StartPolicy | None,
    path: Path | None,
    progress: bool | None,
) -> Iterator[ActiveRun]:
    """Build and start a new run, whose directory is `path`."""
    configure_jax()
    if jax.process_index():  # only host 0 writes files and displays progress
        run_config = dataclasses.replace(definition.run_config, tensorboard=False)
        definition, path, progress = dataclasses.replace(definition, run_config=run_config), None, False
    if definition.run_config.tensorboard:
        import_summary_writer()
        if not path:
            raise BadInput("tensorboard=True needs out=, a directory for the event files.")
    if definition.run_config.time_limit and jax.process_count() > 1:
        raise BadInput("time_limit needs one host, as joined hosts must all stop at the same update.")
    if path:
        require_unused(path)
    start = resolve_policy(definition.start_policy or start_policy, callables.network)
    callables = callables._replace(baseline=definition.baseline or callables.baseline)
    with contextlib.ExitStack() as scope:
        setup = scope.enter_context(
            build_training(definition, callables, start, progress, fallback_policy=start)
        )
        directory = None
        if path:
            directory = scope.enter_context(contextlib.closing(RunDirectory(path)))
            require_unused(path)  # again under the lock, as another run may have written to it meanwhile
        yield scope.enter_context(ActiveRun(setup, directory))
