"""Starting, checkpointing and resuming a CPI run in its directory."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import msgspec

from surefoot.algorithms.cpi.loop import CPIOutcome
from surefoot.algorithms.cpi.paired_bounds import unwrap_policy
from surefoot.algorithms.cpi.result import Improvement
from surefoot.algorithms.cpi.state import SamplingCounters
from surefoot.api.code_fingerprint import get_code_fingerprint
from surefoot.api.fingerprints import TaskIdentity
from surefoot.api.report import report
from surefoot.core.errors import BadInput
from surefoot.policies.mixture import Mixture, to_mixture
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.cpi_directory import CPIDirectory
from surefoot.storage.cpi_record import (
    CPIArguments,
    CPIRecord,
    get_checkpoint_path,
    read_cpi_record,
)
from surefoot.storage.file_names import CPI_FILE, POLICY_FILE, REPORT_FILE
from surefoot.storage.identity_file import find_differences, read_identity
from surefoot.storage.policy_loader import load
from surefoot.storage.run_directory import require_unused

#: The arguments that a resumed run may change.
BUDGET_ARGUMENTS = ("max_steps", "max_samples", "max_updates")
_FINGERPRINT_LABELS = {"limits": "limits", "arguments": "env_kwargs or settings"}


class CPIRunStorage:
    """The locked directory of one call of `cpi`.

    Attributes:
        record: The contents of `cpi.json`: the earlier run's until `begin`, or None if there was none.
    """

    def __init__(self, directory: CPIDirectory, record: CPIRecord | None) -> None:
        self._directory, self.path, self.record = directory, directory.path, record

    def validate_same_run(self, arguments: CPIArguments, task: TaskIdentity, start_policy: Mixture) -> None:
        """Raise `BadInput` unless the earlier run's evidence is about this call's task and start policy."""
        if (record := self.record) is None:
            return
        differences = [
            f"{name}="
            for name, value in msgspec.structs.asdict(arguments).items()
            if name not in BUDGET_ARGUMENTS and value != getattr(record.arguments, name)
        ]
        changed = find_differences(read_identity(self.path).fingerprints, task.fingerprints)
        differences += dict.fromkeys(_FINGERPRINT_LABELS.get(name, "environment") for name in changed)
        differences += ["start_policy="] * (record.start_digest != _get_policy_digest(start_policy))
        if differences:
            raise BadInput(
                f"The run in {self.path} cannot be resumed with another {', '.join(differences)}, as its "
                f"evidence would not apply. Start a new run, with start_policy={str(self.path)!r}."
            )

    def load_finished_result(self, arguments: CPIArguments, start_policy: Mixture) -> Improvement | None:
        """Return the earlier result if it was final and the budgets are the same."""
        record = self.record
        if not (record and record.result and record.result.ending in ("budget", "converged")):
            return None
        if record.arguments != arguments:
            return None
        result = record.to_result(unwrap_policy(self.load_outcome(start_policy).policy), self.path)
        return dataclasses.replace(result, path=str(self.path / POLICY_FILE))

    def load_outcome(self, start_policy: Mixture) -> CPIOutcome[Mixture]:
        """Return the updates so far. A controller in the policy is that of `start_policy`."""
        if not (self.record and self.record.update_count):
            return CPIOutcome(start_policy)
        controller = next(iter(start_policy.controllers), None)
        path = get_checkpoint_path(self.path, self.record.update_count)
        policy = to_mixture(
            "The run's policy",
            load(path, start_policy=controller.function if controller else None),
            start_policy,
        )
        if len(policy.controllers) > len(start_policy.controllers) or (
            policy.controllers
            and self.record.arguments.chooser == "python"
            and policy.components[0].kind != "function"
        ):
            raise BadInput(
                f"The policy in {self.path} holds a function from chooser=, so it cannot be resumed."
            )
        policy.components = [
            x._replace(content=controller) if x.kind == "function" else x for x in policy.components
        ]
        policy.reset()
        return CPIOutcome(policy, self.record.get_history()[:-1], self.record.get_comparisons())

    def begin(
        self,
        definition: RunDefinition,
        arguments: CPIArguments,
        task: TaskIdentity,
        start_policy: Mixture,
        counters: SamplingCounters,
    ) -> None:
        """Write the run's definition. An earlier result stays, marked as not final."""
        record = self.record or CPIRecord(
            arguments=arguments, start_digest=_get_policy_digest(start_policy), counters=counters
        )
        record.arguments, record.counters = arguments, counters
        record.result = record.result and msgspec.structs.replace(record.result, ending="interrupted")
        config_text = definition.to_toml()
        identity = definition.create_identity(config_text, task.fingerprints, task.source_files, self.path)
        self._directory.save_definition(config_text, identity, record)
        self.record = record

    def save_counters(self) -> None:
        assert self.record
        self._directory.save_record(self.record)

    def save_result(self, outcome: CPIOutcome[Mixture], result: Improvement) -> Improvement:
        """Write the policy, its evidence and the report, and return `result` with their paths."""
        assert self.record
        self._directory.save_result(self.record, unwrap_policy(outcome.policy), result, outcome.comparisons)
        result = dataclasses.replace(result, path=str(self.path / POLICY_FILE), folder=self.path)
        report(result, out=self.path / REPORT_FILE)
        return result


@contextlib.contextmanager
def open_storage(path: Path, *, resume: bool) -> Iterator[CPIRunStorage]:
    """Lock the directory. With `resume` it may hold an earlier CPI run, and otherwise it must be unused."""

    def validate_directory() -> bool:
        if not (is_resumed := resume and (path / CPI_FILE).exists()):
            require_unused(path)
        return is_resumed

    validate_directory()
    with contextlib.closing(CPIDirectory(path)) as directory:
        # Again under the lock, as another run may have written to it meanwhile.
        yield CPIRunStorage(directory, read_cpi_record(path) if validate_directory() else None)


def _get_policy_digest(policy: Mixture) -> str:
    return get_code_fingerprint(policy.sha256, *(x.function for x in policy.controllers)).digest
