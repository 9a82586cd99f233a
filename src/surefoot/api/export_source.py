"""The policy, certificate and limits of anything that `export` takes."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec
import numpy as np

from surefoot.api.logged_dispatch import LOGGED_RESULT_FILE
from surefoot.api.run import Run
from surefoot.constraints.limit import Limit, Limits
from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_path
from surefoot.evaluation.certificate import Certificate
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import ControllerPolicy
from surefoot.policies.mixture import create_table_policy
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.file_names import CERTIFICATE_FILE, CONFIG_FILE
from surefoot.storage.policy_loader import load
from surefoot.storage.stored_run import StoredRun


@runtime_checkable
class PolicyResult(Protocol):
    """The result of `train`, `cpi` or `solve`. A table has the probabilities of each state's actions."""

    @property
    def policy(self) -> Policy | np.ndarray: ...


class ExportSource(NamedTuple):
    policy: Policy
    certificate: Certificate | None
    limits: Limits
    uses_masks: bool


def resolve_export_source(
    source: PolicyResult | Policy | str | os.PathLike[str], network: NetworkFactory | None
) -> ExportSource:
    """Raises `BadInput` if the policy holds a Python function, or the certificate is of another policy."""
    if isinstance(source, Run):
        resolved = ExportSource(source.policy, source.certificate, source.limits, source.uses_masks)
    elif isinstance(source, Policy):
        resolved = ExportSource(source, None, {}, uses_masks=False)
    elif isinstance(source, PolicyResult):
        resolved = _resolve_result(source)
    else:
        resolved = _read_source(source, network)
    policy, certificate = resolved.policy, resolved.certificate
    if isinstance(policy, ControllerPolicy):
        raise BadInput(
            "The run kept the function that it started from, as training gave no policy that is shown to be "
            "as good, so there is nothing new to export. `run.trained_policy` is the trained network."
        )
    if policy.has_function_component:
        raise BadInput("A component of this policy is your own Python function, which cannot be exported.")
    if certificate and certificate.policy_sha256 != policy.sha256:
        raise BadInput("The run's certificate is of another policy than the one in its directory.")
    return resolved


def _resolve_result(result: PolicyResult) -> ExportSource:
    policy = create_table_policy(result.policy) if isinstance(result.policy, np.ndarray) else result.policy
    if not isinstance(policy, Policy):
        raise BadInput(f"source.policy must be a Policy or a table, not {type(policy).__name__}.")
    comparison = getattr(result, "comparison", None)
    certificate = getattr(result, "certificate", None) or (comparison.first if comparison else None)
    if certificate and certificate.policy_sha256 != policy.sha256:  # such as a table's, which has no file
        certificate = None
    return ExportSource(policy, certificate, _get_limits(certificate), getattr(result, "uses_masks", False))


def _read_source(path: str | os.PathLike[str], network: NetworkFactory | None) -> ExportSource:
    directory = validate_path("source", path)
    policy = load(path, network=network)
    if not (directory / CONFIG_FILE).exists():
        certificate = _read_logged_certificate(directory)
        return ExportSource(policy, certificate, _get_limits(certificate), uses_masks=False)
    stored = StoredRun(directory)
    return ExportSource(policy, stored.get_verified_certificate(), stored.limits, stored.uses_masks)


def _get_limits(certificate: Certificate | None) -> Limits:
    """Return the limits of a result that has no config. A certificate does not record their `bounds`."""
    return {
        name: Limit(cost.limit, cost.kind, cost=cost.cost, above=cost.above, at_least=cost.at_least)
        for name, cost in (certificate.costs if certificate else {}).items()
    }


def _read_logged_certificate(directory: Path) -> Certificate | None:
    """Return the certificate that CPI from a log saved, if `directory` has one."""
    if not ((directory / LOGGED_RESULT_FILE).exists() and (path := directory / CERTIFICATE_FILE).exists()):
        return None
    from surefoot.offline.certificate import LoggedCertificate  # imports Numba

    try:
        return LoggedCertificate.from_json(path.read_bytes())
    except (OSError, msgspec.DecodeError) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None
