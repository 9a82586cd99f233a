"""Reading a run directory. No code that its files name is imported."""

import hashlib
import os
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from surefoot.constraints.limit import (
    Limits,
    Quantity,
    get_limits_fingerprint,
    get_quantity,
    normalize_limits,
)
from surefoot.constraints.scenarios import expand_limits
from surefoot.core.errors import BadInput
from surefoot.core.migrations import migrate_document
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import validate_path
from surefoot.evaluation.certificate import Certificate
from surefoot.storage.comparison_file import RunComparisons, read_comparisons
from surefoot.storage.config_file import read_config
from surefoot.storage.file_names import (
    CERTIFICATE_FILE,
    CHECKPOINT_DIRECTORY,
    CONFIG_FILE,
    POLICY_FILE,
    list_checkpoints,
)
from surefoot.storage.identity_file import find_differences, read_identity
from surefoot.storage.metrics_log import read_max_costs, read_metrics
from surefoot.storage.run_arguments import RunArguments

if TYPE_CHECKING:
    from surefoot.storage.checkpoint import Checkpoint


class TrainingStatistics(NamedTuple):
    max_costs: dict[Quantity, float]  # the maximum of each in one sample
    steps_per_env: int | None  # the steps that each environment took


class StoredRun:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = validate_path("path", path)
        if not (self.path / CONFIG_FILE).is_file():
            raise BadInput(f"{self.path} is not a run directory: it has no {CONFIG_FILE}.")
        self._config = config = read_config(self.path / CONFIG_FILE)
        self.arguments, self.python_objects = config.arguments, config.python_objects
        self.resume_records, self.env_name = config.resume_records, config.chosen.env_name
        self.uses_replay = config.chosen.replay
        self.total_steps: int = self.arguments.get("steps", RunConfig.steps)
        self.uses_masks: bool = self.arguments.get("use_action_mask", False)
        self.limits = normalize_limits(self.arguments.get("limits", {}))
        self.column_limits = expand_limits(self.limits, self.arguments.get("scenarios", {}))
        self.identity = read_identity(self.path)
        self.run_arguments = RunArguments(self.arguments, tuple(self.python_objects), self.path / CONFIG_FILE)

    def read_checkpoint(self, name: str | os.PathLike[str] | None = None) -> Checkpoint | None:
        """Read the checkpoint file `name`. By default, read the latest or return None if there is none."""
        from surefoot.storage.checkpoint import Checkpoint  # slow: it imports JAX, which reports do not need

        files = list_checkpoints(self.path)
        if name is None and not files:
            return None
        file = (
            files[-1]
            if name is None
            else self.path / CHECKPOINT_DIRECTORY / validate_path("checkpoint", name).name
        )
        try:
            return Checkpoint.from_bytes(file.read_bytes())
        except (OSError, BadInput) as error:
            others = [other.name for other in files if other != file]
            hint = (
                f" To resume from another, pass checkpoint={others[-1]!r} (--checkpoint)." if others else ""
            )
            raise BadInput(
                f"Cannot read {file}: {str(getattr(error, 'strerror', error)).rstrip('.')}.{hint}"
            ) from None

    def read_certificate(self) -> Certificate | None:
        file = self.path / CERTIFICATE_FILE
        if not file.exists():
            return None
        try:
            # Version 1 has no `format_version` key.
            document = {"format_version": 1} | msgspec.json.decode(file.read_bytes(), type=dict)
            return Certificate.from_json(msgspec.json.encode(migrate_document("certificate", document)))
        except msgspec.DecodeError as error:
            raise BadInput(f"{file} is damaged: {error}") from None

    def read_comparisons(self) -> RunComparisons:
        """Only a finished run has comparisons."""
        return read_comparisons(self.path) if (self.path / CERTIFICATE_FILE).exists() else RunComparisons()

    def find_certificate_mismatch(self, certificate: Certificate) -> str | None:
        """Describe how `certificate` is not about the directory's policy and config, or return None."""
        policy_file = self.path / POLICY_FILE
        if (
            policy_file.exists()
            and certificate.policy_sha256 != hashlib.sha256(policy_file.read_bytes()).hexdigest()
        ):
            return f"another policy than {POLICY_FILE}"
        certified = {name: (cost.limit, cost.kind) for name, cost in certificate.costs.items()}
        if certified != {
            name: (limit.value, limit.kind) for name, limit in self.limits.items()
        } or find_differences(certificate.fingerprints, {"limits": get_limits_fingerprint(self.limits)}):
            return f"other limits than those in {CONFIG_FILE}"
        if self.identity.config_digest not in (None, self._config.digest) or find_differences(
            certificate.fingerprints, self.identity.fingerprints
        ):
            return f"another environment or other settings than those in {CONFIG_FILE}"
        return None

    def get_verified_certificate(self) -> Certificate | None:
        if (certificate := self.read_certificate()) and (
            mismatch := self.find_certificate_mismatch(certificate)
        ):
            raise BadInput(
                f"The certificate in {self.path} is of {mismatch}. Restore that file, or resume the run to "
                "evaluate it again."
            )
        return certificate

    def get_training_statistics(self) -> TrainingStatistics:
        metrics, num_envs = read_metrics(self.path), self._config.chosen.num_envs
        limits = self.column_limits
        maxima = zip(map(get_quantity, limits.values()), self.read_max_costs(limits), strict=True)
        return TrainingStatistics(
            dict(maxima), metrics[-1]["steps"] // num_envs if metrics and num_envs else None
        )

    def read_max_costs(self, limits: Limits) -> list[float]:
        """Return each limited quantity's maximum during training, or 0 where it was not measured."""
        try:
            checkpoint = self.read_checkpoint()
        except BadInput:  # a damaged checkpoint must not prevent `certify`; `episodes.csv` is only slower
            checkpoint = None
        if checkpoint:
            return checkpoint.get_cost_statistics(limits).maxima.tolist()
        quantities = map(get_quantity, self.column_limits.values())
        maxima = dict(zip(quantities, read_max_costs(self.path, self.column_limits), strict=True))
        return [maxima.get(get_quantity(limit), 0.0) for limit in limits.values()]
