"""The directory of a CPI run on a simulator.

`config.toml`, `identity.json`, `policy.safetensors` and `certificate.json` are those of a training run, so
`load`, `certify` and `export` read them. `cpi.json` is the only file that a resumed run relies on, with the
policy in `checkpoints/` that it names by its number of updates. The learner's own run is in `chooser/`.
"""

from surefoot.algorithms.cpi.result import Improvement
from surefoot.evaluation.certificate import Comparison
from surefoot.policies.base import Policy
from surefoot.storage.cpi_record import CPIRecord, StoredGuarantees, StoredResult, get_checkpoint_path
from surefoot.storage.file_names import (
    CERTIFICATE_FILE,
    CONFIG_FILE,
    CPI_FILE,
    IDENTITY_FILE,
)
from surefoot.storage.identity_file import RunIdentity
from surefoot.storage.run_directory import RunDirectory

CHOOSER_DIRECTORY = "chooser"


class CPIDirectory(RunDirectory):
    def save_definition(self, config_text: str, identity: RunIdentity, record: CPIRecord) -> None:
        self._write_file(IDENTITY_FILE, identity.to_bytes())
        self.save_record(record)  # before the config, with which the directory would pass for a training run
        self._write_file(CONFIG_FILE, config_text.encode())

    def save_record(self, record: CPIRecord) -> None:
        self._write_json(CPI_FILE, record)

    def save_result(
        self, record: CPIRecord, policy: Policy, result: Improvement, comparisons: list[Comparison | None]
    ) -> None:
        """Store `result` in `record`, and write it. A kill at any point leaves a consistent directory."""
        checkpoint_path = get_checkpoint_path(self.path, result.updates)
        self._write_file(str(checkpoint_path.relative_to(self.path)), policy.to_bytes())
        record.comparisons = [comparison.as_json() if comparison else None for comparison in comparisons]
        record.result = StoredResult(
            history=[dict(x) for x in result.history],
            value=result.value,
            epsilon=result.epsilon,
            ending=result.ending,
            guarantees=StoredGuarantees(**vars(result.guarantees)),
            limits=result.limits,
            comparison=result.comparison.as_json() if result.comparison else None,
            reason=result.reason,
            required_steps=result.required_steps,
            criterion=result.criterion,
            has_caps=result.has_caps,
        )
        self.save_record(record)
        with self._convert_os_errors():
            (self.path / CERTIFICATE_FILE).unlink(missing_ok=True)
        self.save_policy(policy)
        if result.comparison:
            self._write_json(CERTIFICATE_FILE, result.comparison.first.as_json())
