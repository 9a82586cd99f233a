"""`cpi` on a `Dataset`: one certified update of the logging policy, or none."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surefoot.algorithms.cpi.result import Guarantees, HistoryRecord
from surefoot.api.certify_logged import load_logged_policy
from surefoot.api.logged_dispatch import LOGGED_RESULT_FILE
from surefoot.api.logged_improvement import LoggedImprovement
from surefoot.api.logged_report import render_logged_page
from surefoot.constraints.limit import Limit, Limits, normalize_limits
from surefoot.core.atomic_io import OutputFile, validate_new_file
from surefoot.core.config import DEFAULT_DISCOUNT
from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.validation import (
    NonNegativeInt,
    OpenUnitFloat,
    PositiveInt,
    ValidatedConfig,
    validate_path,
)
from surefoot.evaluation.certificate import Bounds, Comparison
from surefoot.offline.action_models import adopt_policy_spaces, to_policy_table
from surefoot.offline.certificate import LoggedCertificate
from surefoot.offline.dataset import Dataset
from surefoot.offline.estimator import OffPolicyEstimator, split_episodes
from surefoot.offline.identification import identify_logging_policy
from surefoot.offline.improvement import PROPOSAL_FRACTION, Candidate, CandidateTests, propose_and_test
from surefoot.offline.signals import create_signals
from surefoot.policies.base import Policy
from surefoot.policies.mixture import Component, Mixture
from surefoot.statistics.capping import round_up
from surefoot.storage.file_names import CERTIFICATE_FILE, POLICY_FILE, REPORT_FILE
from surefoot.storage.json_file import format_json
from surefoot.storage.run_directory import require_unused

#: A candidate with more overlap than this is the logging policy.
MAX_DISTINCT_OVERLAP = 0.9999
#: The episodes needed for a gain are estimated only if its estimate is this fraction of the half-width.
MIN_GAIN_TO_HALF_WIDTH = 0.2


@dataclass(frozen=True, kw_only=True)
class _Options(ValidatedConfig):
    delta: OpenUnitFloat
    discount: OpenUnitFloat | None
    seed: NonNegativeInt
    max_episode_steps: PositiveInt | None


def run_logged_cpi(
    data: Dataset,
    delta: float = 0.05,
    start_policy: object = None,
    *,
    limits: Mapping[str, float | Limit] | None = None,
    discount: float | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
) -> LoggedImprovement:
    """Return a policy that `data` shows to be better than the logging policy. See `surefoot.cpi`.

    There is no progress to show, so `progress` has no effect.
    """
    options = _Options(delta=delta, discount=discount, seed=seed, max_episode_steps=max_episode_steps)
    named_limits = normalize_limits({} if limits is None else limits)
    destination = None if out is None else _validate_destination(out)
    start_policy = load_logged_policy(data.logging_policy if start_policy is None else start_policy)
    data, rng = adopt_policy_spaces(data, start_policy), np.random.default_rng(options.seed)
    if options.max_episode_steps:
        data = data.truncate_episodes(options.max_episode_steps)
    signals = create_signals(
        data, named_limits, discount=options.discount or DEFAULT_DISCOUNT,
        return_discount=options.discount or 1.0, max_length=options.max_episode_steps,
    )  # fmt: skip
    proposal_episodes, test_episodes = split_episodes(data, rng, PROPOSAL_FRACTION)
    logging = identify_logging_policy("start_policy", start_policy, data, rng)
    estimator = OffPolicyEstimator(logging, signals, proposal_episodes, rng)
    tests = propose_and_test(estimator, start_policy, named_limits, test_episodes, options.delta, rng)

    is_start_logged = logging.source == "policy" and not logging.adds_noise
    saved_start = start_policy
    if start_policy is not None and not callable(start_policy):
        table = to_policy_table("start_policy", start_policy, data)
        saved_start = Mixture(data.observation_spec, data.action_spec, [Component("table", table)])
    if is_start_logged and isinstance(saved_start, Policy):
        certificate = dataclasses.replace(tests.logging_certificate, policy_sha256=saved_start.sha256)
        tests = tests._replace(logging_certificate=certificate)
    result = _create_result(tests, start_policy, named_limits, data, options, is_start_logged)
    return (
        _save_result(result, result.policy if result.updates else saved_start, destination)
        if destination
        else result
    )


def _create_result(
    tests: CandidateTests,
    start_policy: object,
    limits: Limits,
    data: Dataset,
    options: _Options,
    is_start_logged: bool,
) -> LoggedImprovement:
    candidates, accepted, logged = tests
    certificate = accepted.certificate if accepted else logged
    has_controller = start_policy is not None and not is_start_logged
    is_policy_evaluated = bool(accepted) or not has_controller
    no_change = Bounds(0.0, 0.0, 0.0)
    cost_changes = {
        name: _subtract_bounds(cost, logged.costs[name]) if accepted else no_change
        for name, cost in certificate.costs.items()
    }
    reason, required_episodes = (
        (None, None) if accepted else _explain_no_update(candidates, data.episode_count)
    )
    history = [_create_record(0, logged, accepted)] + (
        [_create_record(1, certificate, None)] if accepted else []
    )
    return LoggedImprovement(
        policy=accepted.policy if accepted else start_policy,  # type: ignore[arg-type]
        updates=int(bool(accepted)),
        history=history,
        eta=None,
        value=certificate.return_.mean,
        costs=history[-1]["costs"],
        epsilon=None,
        ending="budget",
        guarantees=Guarantees(
            improves=bool(accepted),
            few_updates=False,
            near_greedy=False,
            feasible=is_policy_evaluated and certificate.verdict == "met" if limits else None,
            probability=1 - options.delta,
            notes=_list_notes(certificate, has_controller=has_controller),
        ),
        samples=data.episode_count,
        steps=len(data),
        limits={name: limit.value for name, limit in limits.items()},
        comparison=Comparison.from_differences(
            certificate, logged, accepted.gain if accepted else no_change, cost_changes, certificate.method
        ),
        reason=reason,
        criterion=f"return discounted by {options.discount:g}" if options.discount else "episode return",
        certificate=certificate,
        candidates=candidates,
        required_episodes=required_episodes,
    )


def _create_record(index: int, certificate: LoggedCertificate, update: Candidate | None) -> HistoryRecord:
    return HistoryRecord(
        loop=index, eta=None, costs={name: x.mean for name, x in certificate.costs.items()}, epsilon=0.0,
        step="local" if update else None, alpha=None, gain=update.gain.lower if update else None,
        advantage=update.gain.mean if update else None,
    )  # fmt: skip


def _subtract_bounds(first: Bounds, second: Bounds) -> Bounds:
    lower = None if first.lower is None or second.upper is None else first.lower - second.upper
    upper = None if first.upper is None or second.lower is None else first.upper - second.lower
    return Bounds(first.mean - second.mean, lower, upper)


def _explain_no_update(candidates: list[Candidate], episode_count: int) -> tuple[str, int | None]:
    """Return the reason that the most promising candidate failed, and the episodes that its gain needs."""
    if all(x.certificate.overlap > MAX_DISTINCT_OVERLAP for x in candidates):
        return (
            "The log shows no other action to be better: its actions vary too little, or have no effect.",
            None,
        )

    def get_gain_to_half_width(candidate: Candidate) -> float:
        mean, lower = candidate.gain.mean, candidate.gain.lower
        return -np.inf if lower is None or lower >= mean else mean / (mean - lower)

    best = max(candidates, key=get_gain_to_half_width)
    reason = (
        f"The most promising candidate has an estimated gain of {best.gain.mean:.3g}, but {best.rejection}."
    )
    if not MIN_GAIN_TO_HALF_WIDTH <= (ratio := get_gain_to_half_width(best)) < 1:
        return reason, None
    required_episodes = int(
        round_up(2 * episode_count / ratio**2, 1)
    )  # twice the break-even count, for power
    return (
        f"{reason} If that gain is real, about {required_episodes:,} episodes would show it.",
        required_episodes,
    )


def _list_notes(certificate: LoggedCertificate, *, has_controller: bool) -> tuple[str, ...]:
    notes = [*certificate.assumptions, "A log supports one update, so no convergence is claimed."]
    if has_controller:
        notes.append(
            "The comparison is with the logged behaviour, which includes exploration noise. start_policy "
            "without that noise was not evaluated, and may be better than either."
        )
    return tuple(notes)


def _validate_destination(out: object) -> Path:
    path = validate_path("out", out)
    if path.suffix.lower() == ".safetensors":
        return validate_new_file("out", path)
    if path.suffix.lower() == ".csv":
        raise BadInput(f"out={path} is CSV, which is for a FiniteCMDP. Name a directory instead.")
    require_unused(path)
    return path


def _save_result(result: LoggedImprovement, policy: object, destination: Path) -> LoggedImprovement:
    """Write the policy, if it is a `Policy`, and in a directory also the certificate, result and report."""

    def write_file(path: Path, content: bytes) -> str:
        with (output := OutputFile(path)).open("wb") as file:
            file.write(content)
        return str(output.path)

    try:
        is_directory = destination.suffix.lower() != ".safetensors"
        if is_directory:
            destination.mkdir(parents=True, exist_ok=True)
        if isinstance(policy, Policy):
            path = write_file(destination / POLICY_FILE if is_directory else destination, policy.to_bytes())
            result = dataclasses.replace(result, path=path)
        if is_directory:
            result = dataclasses.replace(result, folder=destination)
            if result.certificate.policy_sha256:
                write_file(destination / CERTIFICATE_FILE, format_json(result.certificate.as_json()))
            write_file(destination / LOGGED_RESULT_FILE, format_json(result.as_json()))
            write_file(
                destination / REPORT_FILE, render_logged_page(result).encode(errors="backslashreplace")
            )
    except OSError as error:
        failure = RunFailed(f"Cannot write to {destination}: {error.strerror}.")
        vars(failure).update(policy=result.policy, result=result)
        raise failure from error
    return result
