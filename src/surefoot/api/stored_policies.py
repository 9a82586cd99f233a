"""The policies of a stored run: the trained one, the start policy and the baseline."""

import contextlib
import os
from collections.abc import Callable
from typing import cast

from surefoot.api.policy_fingerprint import get_policy_fingerprint
from surefoot.api.reference_policies import resolve_policy
from surefoot.api.run import StartPolicy, UserCallables
from surefoot.core.errors import BadInput
from surefoot.evaluation.certificate import Certificate
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.config_file import RunDefinition, get_file_path
from surefoot.storage.file_names import CONFIG_FILE, POLICY_FILE, START_POLICY_FILE, TRAINED_POLICY_FILE
from surefoot.storage.policy_loader import load
from surefoot.storage.run_arguments import announce_import
from surefoot.storage.stored_run import StoredRun


def find_start_policy(
    stored: StoredRun,
    definition: RunDefinition,
    start_policy: StartPolicy | None,
    network: NetworkFactory | None,
    is_required: bool,
) -> StartPolicy | None:
    """Prefer the run's own copy, as the original may have changed. Return None if there is no other."""
    if (stored.path / START_POLICY_FILE).exists():
        return resolve_policy(stored.path / START_POLICY_FILE, network)
    if reference := definition.start_policy:
        if not (is_required or start_policy is not None):
            if not os.path.exists(get_file_path(reference) or reference):
                return None
            if get_file_path(reference):
                announce_import("start_policy", reference, stored.path / CONFIG_FILE)
        return resolve_policy(reference, network)
    return resolve_policy(start_policy)


def load_trained_policy(stored: StoredRun, network: NetworkFactory | None) -> Policy:
    name = TRAINED_POLICY_FILE if stored.read_comparisons().kept_start_policy else POLICY_FILE
    return load(stored.path / name, stored.arguments.get("seed"), network)


def load_kept_policy(
    stored: StoredRun,
    certificate: Certificate,
    start_policy: StartPolicy | None,
    network: NetworkFactory | None,
) -> Policy:
    """The policy file does not hold a function, so the one that is passed must be the certified one."""
    with contextlib.suppress(BadInput):
        policy = resolve_policy(stored.path, network)
        assert isinstance(policy, Policy)
        return policy
    reference = stored.run_arguments.merge({"start_policy": start_policy, "env": ""}, ("start_policy",))
    start = resolve_policy(reference.get("start_policy"), network)
    if isinstance(start, Policy) and stored.arguments.get("deterministic"):
        start = start.to_deterministic()
    if get_policy_fingerprint(start) != certificate.fingerprints.get("policy"):
        raise BadInput(
            f"The run in {stored.path} kept its start policy, and start_policy= is another one. Pass the "
            "same, or resume with more steps."
        )
    if isinstance(start, Policy):
        return start
    return load(stored.path, start_policy=cast("Callable[..., object]", start))


def is_compared(stored: StoredRun, start_policy: StartPolicy | None, callables: UserCallables) -> bool:
    """Whether the run has been compared with any baseline and start policy of this call."""
    comparisons = stored.read_comparisons()
    if start_policy is not None and not comparisons.start_policy:
        return False
    if callables.baseline is None:
        return True
    baseline = resolve_policy(callables.baseline, callables.network)
    if not (comparisons.baseline and (callable(baseline) or isinstance(baseline, Policy))):
        return False
    return comparisons.baseline.second.fingerprints.get("policy") == get_policy_fingerprint(baseline)
