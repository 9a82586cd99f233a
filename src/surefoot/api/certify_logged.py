"""`certify` on a `Dataset`: confidence bounds for a policy that need not have been run."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from surefoot.algorithms.cpi.result import Improvement
from surefoot.api.evaluation_arguments import NO_LIMITS_REASON
from surefoot.api.reference_policies import resolve_policy
from surefoot.api.run import Run
from surefoot.constraints.limit import Limit, Limits, normalize_limits
from surefoot.core.config import DEFAULT_DISCOUNT, resolve_algorithm
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import (
    NonNegativeInt,
    OpenUnitFloat,
    PositiveInt,
    ValidatedConfig,
    validate_path,
)
from surefoot.evaluation.certificate import Bounds, CostBounds
from surefoot.offline.action_models import adopt_policy_spaces, create_action_model
from surefoot.offline.certificate import LoggedCertificate
from surefoot.offline.certifier import LoggedCertifier
from surefoot.offline.dataset import Dataset
from surefoot.offline.estimator import OffPolicyEstimator, split_episodes
from surefoot.offline.identification import identify_logging_policy
from surefoot.offline.signals import create_signals
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.file_names import CONFIG_FILE
from surefoot.storage.stored_run import StoredRun


@dataclass(frozen=True, kw_only=True)
class _Options(ValidatedConfig):
    confidence: OpenUnitFloat
    seed: NonNegativeInt
    deterministic: bool
    discount: OpenUnitFloat
    max_episode_steps: PositiveInt | None


def certify_logged(
    policy: object,
    data: Dataset,
    limits: Mapping[str, float | Limit] | None = None,
    confidence: float | None = None,
    seed: int = 0,
    *,
    deterministic: bool = False,
    discount: float | None = None,
    max_episode_steps: int | None = None,
    network: NetworkFactory | None = None,
) -> LoggedCertificate:
    """Bound the return and the limited quantities of `policy` from `data`. See `surefoot.certify`."""
    run = _open_run(policy)
    arguments = {} if run is None else run.arguments.values if isinstance(run, Run) else run.arguments
    run_discount = (
        resolve_algorithm(arguments["algorithm"]).limit_discount if "algorithm" in arguments else None
    )
    options = _Options(
        confidence=arguments.get("confidence", RunConfig.confidence) if confidence is None else confidence,
        seed=seed,
        deterministic=deterministic,
        discount=run_discount or DEFAULT_DISCOUNT if discount is None else discount,
        max_episode_steps=max_episode_steps,
    )
    named_limits = normalize_limits((run.limits if run else {}) if limits is None else limits)
    policy, logging_policy = load_logged_policy(policy, network), load_logged_policy(data.logging_policy)
    data = adopt_policy_spaces(adopt_policy_spaces(data, logging_policy), policy)
    if options.max_episode_steps:
        data = data.truncate_episodes(options.max_episode_steps)
    signals = create_signals(
        data,
        named_limits,
        discount=options.discount,
        return_discount=1.0,
        max_length=options.max_episode_steps,
    )
    rng = np.random.default_rng(options.seed)
    pilot, episodes = split_episodes(data, rng)
    if model := create_action_model("The policy", policy, data, options.deterministic):
        logging = identify_logging_policy("logging_policy", logging_policy, data, rng)
        estimator, alpha = OffPolicyEstimator(logging, signals, pilot, rng), 1 - options.confidence
        certifier = LoggedCertifier(estimator, named_limits, options.confidence)
        evaluation = estimator.cross_fit(
            model, certifier.list_tests(), episodes, alpha / max(len(named_limits), 1)
        )
        certificate = certifier.certify(evaluation, alpha)
    else:
        certificate = _create_empty_certificate(data, named_limits, options.confidence)
    if limits is None and not named_limits:
        reasons = filter(None, [certificate.reason, NO_LIMITS_REASON])
        certificate = dataclasses.replace(certificate, verdict="undecided", reason="\n".join(reasons))
    return dataclasses.replace(
        certificate,
        policy_sha256=policy.sha256 if isinstance(policy, Policy) else None,
        deterministic=options.deterministic or getattr(policy, "deterministic", False) is True,
    )


def load_logged_policy(policy: object, network: NetworkFactory | None = None) -> object:
    """Return the `Policy` of a run, a result of CPI or a path, and any other form of policy unchanged."""
    run = _open_run(policy)
    if run and run.uses_masks:
        raise BadInput("The run's policy needs action masks, which a Dataset does not hold.")
    if isinstance(policy, Improvement):
        policy = policy.policy
    return resolve_policy(os.fspath(policy) if isinstance(policy, os.PathLike) else policy, network)


def _open_run(policy: object) -> Run | StoredRun | None:
    if isinstance(policy, str | os.PathLike) and (validate_path("policy", policy) / CONFIG_FILE).exists():
        return StoredRun(validate_path("policy", policy))
    return policy if isinstance(policy, Run) else None


def _create_empty_certificate(data: Dataset, limits: Limits, confidence: float) -> LoggedCertificate:
    """Return the certificate of a policy whose continuous actions have no density."""
    unknown = Bounds(math.nan, None, None)
    costs = {
        name: CostBounds(
            **vars(unknown), limit=x.value, kind=x.kind, verdict="undecided", cost=x.cost, above=x.above,
            at_least=x.at_least,
        )
        for name, x in limits.items()
    }  # fmt: skip
    return LoggedCertificate(
        verdict="undecided", confidence=confidence, episodes=data.episode_count, steps=len(data),
        method="none", policy_sha256=None, return_=unknown, return_unit="episode", costs=costs,
        reason=(
            "The policy's continuous actions have no known density, so no logged action can be weighted for "
            "it. Certify a Gaussian policy: a network that samples, or surefoot.Dither(controller, std)."
        ),
        probabilities="logged", overlap=0.0, effective_sample_size=0.0, mean_weight=0.0, max_weight=0.0,
        pilot_episodes=0,
    )  # fmt: skip
