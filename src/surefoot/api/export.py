"""`export`: a policy as one ONNX file or one C file, with its limits and certificate."""

import importlib.util
import json
import os
from pathlib import Path

from surefoot.api.export_source import ExportSource, PolicyResult, resolve_export_source
from surefoot.constraints.limit import describe_limit
from surefoot.core.atomic_io import OutputFile, validate_new_file
from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.validation import validate_path, validate_value
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory

EXPORT_SUFFIXES = (".onnx", ".c")


def export(
    source: PolicyResult | Policy | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    network: NetworkFactory | None = None,
    mask: bool | None = None,
    deterministic_action: bool | None = None,
) -> Path:
    """Write a policy as one ONNX file or one C99 file, which holds its limits and certificate too.

    Args:
        source: The result of `train` or `cpi`, its directory, a policy or a policy file.
        out: A new file. Its extension, .onnx or .c, selects the format.
        network: The `network` function that the policy was trained with, if `source` is a path.
        mask: Whether the file takes the input `mask`. The default is whether the run used action masks.
        deterministic_action: Whether the file also gives a sampling policy's action without noise: as the
            ONNX output `deterministic_action`, or in C for a null `noise`. A certificate does not cover that
            action, so the default is True only if there is no certificate.

    Returns:
        The file's path.
    """
    if (suffix := validate_path("out", out).suffix.lower()) not in EXPORT_SUFFIXES:
        raise BadInput(
            f"The extension of {out} selects the format, and must be {' or '.join(EXPORT_SUFFIXES)}."
        )
    if suffix == ".onnx" and not importlib.util.find_spec("onnx"):
        raise BadInput('Export to ONNX needs its package. Install it with: pip install "surefoot[onnx]"')
    path, resolved = validate_new_file("out", out), resolve_export_source(source, network)
    policy, certificate = resolved.policy, resolved.certificate
    if validate_value("mask", mask, bool | None) and policy.actions.is_continuous:
        raise BadInput("A Box action space takes no mask.")
    if validate_value("deterministic_action", deterministic_action, bool | None) is None:
        deterministic_action = certificate is None and not policy.deterministic
    takes_mask = resolved.uses_masks if mask is None else mask
    outputs = ["action", "deterministic_action"] if deterministic_action else ["action"]
    is_certified = certificate is not None and takes_mask == resolved.uses_masks
    certified_outputs = (outputs if policy.deterministic else ["action"]) if is_certified else []
    metadata = {
        "limits": json.dumps({name: vars(limit) for name, limit in resolved.limits.items()}),
        "certificate": json.dumps(certificate and certificate.as_json()),
        "certificate.headline": certificate.headline if certificate else "This policy has no certificate",
        "uncertified_outputs": json.dumps([name for name in outputs if name not in certified_outputs]),
        "policy_sha256": policy.sha256,
        "noise": _describe_noise(policy),
    }
    if suffix == ".c":
        from surefoot.exporters.c_source import generate_source

        content = generate_source(
            policy,
            takes_mask=takes_mask,
            allows_null_noise=bool(deterministic_action),
            summary=_summarize_certificate(resolved, is_certified),
            metadata={key: metadata[key] for key in ("policy_sha256", "limits", "certificate")},
        )
    else:
        from surefoot.exporters.onnx_model import serialize_policy

        content = serialize_policy(policy, takes_mask=takes_mask, output_names=outputs, metadata=metadata)
    output = OutputFile(path)
    try:
        with output.open("wb") as file:
            file.write(content)
    except OSError as error:
        raise RunFailed(f"Cannot write {path}: {error.strerror}.") from error
    return output.path


def _describe_noise(policy: Policy) -> str:
    if policy.deterministic:
        return "none"
    if policy.actions.space == "hybrid":
        return f"{policy.actions.continuous_size} standard normal, then standard Gumbel"
    return "standard normal" if policy.actions.is_continuous else "standard Gumbel"


def _summarize_certificate(source: ExportSource, is_certified: bool) -> list[str]:
    """Return the lines with which a C file's header starts."""
    if not (certificate := source.certificate):
        return ["This policy has no certificate."]
    lines = [f"Certificate: {certificate.verdict}. {certificate.headline}.", f"  Basis: {certificate.basis}."]
    for name, cost in certificate.costs.items():
        limit = describe_limit(name, source.limits[name])
        bound = "none" if cost.pessimistic_bound is None else f"{cost.pessimistic_bound:.6g}"
        side = "lower" if cost.at_least else "upper"
        lines.append(f"  {name}: {cost.verdict}. Limit {limit}, mean {cost.mean:.6g}, {side} bound {bound}.")
    lines += [f"  {certificate.reason}"] if certificate.reason else []
    if not is_certified:
        mode = "with" if source.uses_masks else "without"
        lines.append(f"The certificate does NOT cover this file: it is of the policy {mode} action masks.")
    return lines
