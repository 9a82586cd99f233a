"""`traces.json`: the episodes that a run's report plots, kept apart so that certificates stay small."""

import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from surefoot.core.episode_trace import Traces
from surefoot.core.errors import BadInput
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.storage.file_names import TRACES_FILE

type TracesByDigest = dict[str, Traces]


def encode_traces(certificates: Iterable[Certificate]) -> bytes:
    """Store each evaluation's traces under a digest of its result, so that none is shown beside another."""
    parts = (part for certificate in certificates for part in (certificate, *certificate.scenarios.values()))
    return msgspec.json.encode({_compute_digest(part): part.traces for part in parts if part.traces})


def read_traces(directory: Path) -> TracesByDigest:
    path = directory / TRACES_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Traces]) if path.exists() else {}
    except (OSError, msgspec.DecodeError) as error:
        raise BadInput(
            f"{path} is damaged or unreadable: {error}. A report needs it whole, or deleted."
        ) from None


def attach_traces(certificate: Certificate, traces: TracesByDigest) -> Certificate:
    return dataclasses.replace(
        certificate,
        traces=traces.get(_compute_digest(certificate)),
        scenarios={name: attach_traces(part, traces) for name, part in certificate.scenarios.items()},
    )


def attach_comparison_traces(comparison: Comparison, traces: TracesByDigest) -> Comparison:
    first, second = attach_traces(comparison.first, traces), attach_traces(comparison.second, traces)
    return dataclasses.replace(comparison, first=first, second=second)


def _compute_digest(certificate: Certificate) -> str:
    means = [certificate.steps, certificate.return_.mean, *(cost.mean for cost in certificate.costs.values())]
    return hashlib.sha256(msgspec.json.encode([certificate.policy_sha256, means])).hexdigest()[:16]
