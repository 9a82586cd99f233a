"""`sweep`: one run for each combination of seeds, limits, algorithms and settings."""

import collections
import dataclasses
import hashlib
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from surefoot.api import executors, vmapped_sweep
from surefoot.api.fingerprints import compute_fingerprints
from surefoot.api.jobs import Job
from surefoot.api.report import report
from surefoot.api.run import CostFunction, RewardFunction, StartPolicy, UserCallables
from surefoot.api.stored_policies import is_compared, load_trained_policy
from surefoot.api.sweep_grid import iterate_grid
from surefoot.api.train import create_run_definition
from surefoot.constraints.limit import Limit, describe_limit, get_cost_names, get_limits_fingerprint
from surefoot.core.config import CPO, AlgorithmConfig
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import PositiveInt, validate_path, validate_value
from surefoot.envs.processes import capture_process_state
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.comparison_file import RunComparisons
from surefoot.storage.file_names import CONFIG_FILE, MANIFEST_FILE
from surefoot.storage.identity_file import Fingerprints, find_differences, is_same_task
from surefoot.storage.run_directory import require_unused, update_relative_paths
from surefoot.storage.stored_run import StoredRun
from surefoot.storage.sweep_manifest import SweepManifest, read_manifest

MAX_NAME_BYTES = 255  # of a directory name, on common file systems


@dataclass(frozen=True)
class Trial:
    """One run of a sweep. It has a `certificate` once it has finished, or an `error` if it failed."""

    folder: Path
    algorithm: str
    limits: dict[str, float]
    settings: dict[str, Any]  # those that vary
    seed: int
    certificate: Certificate | None = None
    error: str | None = None
    comparison: Comparison | None = None  # with the baseline
    kept_start_policy: bool = False

    def with_results(self, certificate: Certificate | None) -> Trial:
        comparisons = StoredRun(self.folder).read_comparisons() if certificate else RunComparisons()
        return dataclasses.replace(
            self,
            certificate=certificate,
            comparison=comparisons.baseline,
            kept_start_policy=comparisons.kept_start_policy,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "folder": self.folder.name,
            "algorithm": self.algorithm,
            "limits": self.limits,
            "settings": self.settings,
            "seed": self.seed,
            "certificate": self.certificate and self.certificate.as_json(),
            "error": self.error,
            "comparison": self.comparison and self.comparison.as_json(),
            "kept_start_policy": self.kept_start_policy,
        }


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`: its directory, and one `Trial` per combination."""

    folder: Path
    runs: list[Trial]


def sweep(
    env: Any,
    limits: Mapping[str, float | Limit | Sequence[float | Limit]] | None = None,
    algorithm: str | AlgorithmConfig | Sequence[str | AlgorithmConfig] = "cpo",
    *,
    out: str | os.PathLike[str],
    seeds: int | Sequence[int] = 1,
    vary: Mapping[str, Sequence[object]] | None = None,
    executor: Executor | None = None,
    processes: int | None = None,
    together: bool | None = None,
    callback: Callable[[Trial], None] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: CostFunction | None = None,
    reward: RewardFunction | None = None,
    network: NetworkFactory | None = None,
    start_policy: StartPolicy | None = None,
    baseline: StartPolicy | None = None,
    steps: int = RunConfig.steps,
    time_limit: float | str | None = None,
    deterministic: bool = RunConfig.deterministic,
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
    **algorithm_settings: object,
) -> Sweep:
    """Train once for each combination of seeds, limits, algorithms and settings.

    Repeating the call finishes the unfinished runs. The confidence holds jointly over all runs in `out`.

    Args:
        env: As for `train`.
        limits: As for `train`, with a limit or a list of limits for each name.
        algorithm: As for `train`, or a list of algorithms.
        out: The sweep's directory, which gets one subdirectory per run.
        seeds: The number of seeds, or a list of them.
        vary: A list of values for each setting, of the run or of the algorithm, that varies.
        executor: Runs the jobs, for example on a cluster. None means local processes.
        processes: The number of concurrent local runs. None means one per core, or 1 on an accelerator.
        together: Whether to batch the runs of a JAX environment under `vmap`. None means on an accelerator.
        callback: Called with each `Trial` as it ends.
        env_kwargs: Keyword arguments for the environment's constructor.
        scenarios: As for `train`.
        cost: Computes costs by name from a `Step`.
        reward: Computes the reward from a `Step`.
        network: Builds the policy's network.
        start_policy: The policy or controller from which each run starts.
        baseline: The policy or controller with which each run is compared.
        steps: Environment steps of each run.
        time_limit: Seconds, or a duration such as "10m", for each run.
        deterministic: Whether each run's result is the policy without action noise.
        batch_size: Environment steps per update.
        num_envs: The number of parallel environments in each run.
        workers: The number of additional processes that step each run's Python environments.
        step_timeout: Seconds after which a step or reset counts as a failure.
        max_episode_steps: The length at which episodes are truncated.
        history: The number of recent observations and actions that the policy receives.
        use_action_mask: Whether to apply `info["action_mask"]`.
        evaluation_steps: Environment steps of each final evaluation.
        confidence: The joint confidence level of all the certificates.
        log_info: Keys of `info` whose totals per episode are logged.
        log_all_episodes: Whether `episodes.csv` gets every episode, and not a sample once it has 10 MB.
        tensorboard: Whether to write TensorBoard event files.
        devices: The number of devices over which a JAX environment is sharded.
        **algorithm_settings: Fields of the algorithms' configs, such as `max_kl=0.02`.

    Raises:
        BadInput: An argument is invalid, or `out` holds other runs. A failed run sets its `Trial.error`.
    """
    process_state = capture_process_state()  # before any environment is constructed
    directory = validate_path("out", out)
    if not (directory / MANIFEST_FILE).exists():
        require_unused(directory)
    manifest = read_manifest(directory)
    settings = {
        "steps": steps,
        "time_limit": time_limit,
        "deterministic": deterministic,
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
    callables = UserCallables(cost, reward, network, baseline=baseline).validate()
    planned, parameter_names = [], list(inspect.signature(sweep).parameters)[:-1]
    for point in iterate_grid(
        limits, algorithm, seeds, vary or {}, settings | algorithm_settings, parameter_names
    ):
        definition = create_run_definition(
            env,
            point.limits,
            point.algorithm_config,
            env_kwargs,
            callables,
            start_policy,
            point.run_settings,
            scenarios,
        )
        seed = definition.run_config.seed
        path = directory / _make_directory_name(point.label, definition.limits | point.varied_settings, seed)
        limit_values = {name: limit.value for name, limit in definition.limits.items()}
        trial = Trial(
            folder=path, algorithm=point.label, limits=limit_values, settings=point.varied_settings, seed=seed
        )
        planned.append((trial, Job(path, definition, callables, start_policy)))
    trials, pending = _find_pending_jobs(_assign_directories(planned), manifest)
    encoded_trials = {path: _encode_trial(trial) for path, trial in trials.items()}

    def write_manifest() -> None:
        manifest.runs = list(encoded_trials.values())
        manifest.write(directory)

    def record_result(job: Job, error: str | None) -> None:
        if executor:  # the job ran in a temporary directory
            update_relative_paths(job.directory)
        certificate = None if error else StoredRun(job.directory).read_certificate()
        trial = dataclasses.replace(trials[job.directory].with_results(certificate), error=error)
        trials[job.directory], encoded_trials[job.directory] = trial, _encode_trial(trial)
        write_manifest()
        if callback:
            callback(trial)

    uses_vmap = bool(pending) and executor is None and vmapped_sweep.can_vmap_jobs(pending, together)
    write_manifest()
    if executor:
        executors.run_on_executor(pending, executor, record_result, process_state)
    elif uses_vmap:
        vmapped_sweep.run_in_vmap_groups(pending, record_result)
    else:
        process_count = validate_value("processes", processes, PositiveInt | None)
        executors.run_in_processes(pending, process_count, record_result, process_state)
    if any(directory.glob(f"*/{CONFIG_FILE}")):
        report(directory)
    return Sweep(directory, list(trials.values()))


def _find_pending_jobs(
    planned: list[tuple[Trial, Job]], manifest: SweepManifest
) -> tuple[dict[Path, Trial], list[Job]]:
    """Allocate alpha to the new jobs. Return all trials by directory, and the jobs with no certificate."""
    trials, pending, fingerprint_cache = {}, [], _FingerprintCache()
    manifest.allocate_alpha(
        [job.directory.name for _, job in planned if not (job.directory / CONFIG_FILE).exists()]
    )
    for trial, job in planned:
        certificate = _get_reusable_certificate(job, fingerprint_cache)
        trials[job.directory] = trial.with_results(certificate)
        if not certificate:
            # A run that has begun keeps the fraction that its own directory records.
            alpha_fraction = manifest.alpha_fractions.get(job.directory.name, 1.0)
            pending.append(
                job._replace(definition=dataclasses.replace(job.definition, alpha_fraction=alpha_fraction))
            )
    return trials, pending


def _make_directory_name(label: str, values: Mapping[str, object], seed: int) -> str:
    parts = [label, *(f"{name}={_format_value(value)}" for name, value in values.items())]
    stem, suffix = re.sub(r"[^\w.=+-]+", "-", "_".join(parts)), f"_seed={seed}"
    if len((stem + suffix).encode()) > MAX_NAME_BYTES:
        stem = (
            f"{stem.encode()[:100].decode(errors='ignore')}_{hashlib.sha256(stem.encode()).hexdigest()[:12]}"
        )
    return stem + suffix


def _assign_directories(planned: list[tuple[Trial, Job]]) -> list[tuple[Trial, Job]]:
    """Resolve collisions of directory names by describing the limits in full in those names."""
    name_counts, assigned = collections.Counter(job.directory for _, job in planned), {}
    for trial, job in planned:
        limits = job.definition.limits
        descriptions = {name: describe_limit(name, limit) for name, limit in limits.items()}
        # The digest distinguishes costs whose names differ only in characters that a path omits.
        values = descriptions | trial.settings | {"limits": get_limits_fingerprint(limits)[:8]}
        path = job.directory.with_name(_make_directory_name(trial.algorithm, values, trial.seed))
        if (job.directory / CONFIG_FILE).exists():
            path = job.directory if StoredRun(job.directory).limits == limits else path
        elif name_counts[job.directory] == 1 and not path.exists():
            path = job.directory
        if path in assigned:
            raise BadInput(
                f"The output directory {job.directory.name!r} occurs twice in the sweep. Remove the "
                "duplicate from seeds, limits, algorithm or vary."
            )
        assigned[path] = dataclasses.replace(trial, folder=path), job._replace(directory=path)
    return list(assigned.values())


def _encode_trial(trial: Trial) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(trial.as_json()))


def _format_value(value: object) -> str:
    number = value.value if isinstance(value, Limit) else value
    return f"{number:.12g}" if isinstance(number, float) else str(number)


class _FingerprintCache:
    """Opens the environment once for all the jobs that read it in the same way."""

    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], Fingerprints] = {}

    def get_fingerprints(self, job: Job) -> Fingerprints:
        definition, run_config = job.definition, job.definition.run_config
        key = (get_cost_names(definition.limits), run_config.max_episode_steps, run_config.use_action_mask)
        if key not in self._entries:
            self._entries[key] = compute_fingerprints(definition, job.callables)
        return self._entries[key] | {"limits": get_limits_fingerprint(definition.limits)}


def _get_reusable_certificate(job: Job, fingerprint_cache: _FingerprintCache) -> Certificate | None:
    """The certificate from an earlier call, if it is known to be of this job's task.

    A directory that holds another run is refused. Where that is not known, `resume` evaluates the run again.
    """
    if not (job.directory / CONFIG_FILE).exists():
        return None
    stored = StoredRun(job.directory)
    definition, algorithm = job.definition, stored.arguments.get("algorithm")
    if isinstance(algorithm, CPO) and definition.algorithm == dataclasses.replace(
        algorithm, replay=stored.uses_replay
    ):  # a run is the same whether its learner was set or chosen
        definition = dataclasses.replace(definition, algorithm=algorithm)
    # Another baseline changes only the comparison, which `resume` repeats.
    differences = [name for name in definition.find_differences(stored.arguments) if name != "baseline"]
    differences += sorted(
        {"cost", "reward", "network"} & ({*stored.python_objects} ^ {*job.definition.python_objects})
    )
    fingerprints = {} if differences else fingerprint_cache.get_fingerprints(job)
    if {"behavior", "arguments"} & {*find_differences(stored.identity.fingerprints, fingerprints)}:
        differences.append("environment, cost= or reward=")
    if differences:
        raise BadInput(
            f"{job.directory} holds a run with another {differences[0]}. Choose another out= for this sweep."
        )
    certificate = stored.read_certificate()
    if not certificate or stored.find_certificate_mismatch(certificate):
        return None
    if not is_compared(stored, None, job.callables):
        return None
    if job.callables.network:
        load_trained_policy(stored, job.callables.network)  # refuses another network
    return certificate if is_same_task(certificate.fingerprints, fingerprints) else None
