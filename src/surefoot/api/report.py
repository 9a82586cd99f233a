"""`report`: one HTML page about a run, several runs, a certificate, a comparison, a solution or CPI."""

# String annotations let `inspect.signature(sf.report)` work without importing the solvers.
from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.algorithms.cpi.result import Improvement
from surefoot.api.logged_dispatch import is_logged_result
from surefoot.api.run_reference import RunReference, StoredResult, get_run_directory
from surefoot.core.atomic_io import open_atomic
from surefoot.core.config import get_algorithm_name, resolve_algorithm
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import PositiveInt, validate_path, validate_value
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.reporting.certificate_page import render_certificate_page
from surefoot.reporting.comparison_page import render_comparison_page
from surefoot.reporting.cpi_page import render_cpi_page
from surefoot.reporting.html import PAGE_MARKER
from surefoot.reporting.run_page import render_run_page
from surefoot.reporting.run_record import RunRecord, remove_duplicate_runs
from surefoot.reporting.tabular_pages import render_solution_page
from surefoot.storage.config_file import get_file_path
from surefoot.storage.cpi_record import read_cpi_result
from surefoot.storage.file_names import CONFIG_FILE, CPI_FILE, MANIFEST_FILE, REPORT_FILE
from surefoot.storage.identity_file import ENVIRONMENT_FINGERPRINTS
from surefoot.storage.metrics_log import read_metrics
from surefoot.storage.stored_run import StoredRun
from surefoot.storage.sweep_manifest import read_manifest
from surefoot.storage.traces_file import attach_comparison_traces, attach_traces, read_traces

if TYPE_CHECKING:
    from surefoot.tabular.model import FiniteCMDP
    from surefoot.tabular.solvers.solve import Solution

MARKER_SEARCH_BYTES = 1000  # the length of the prefix of a page that holds PAGE_MARKER
FINGERPRINT_LENGTH = 8  # hexadecimal digits shown
# These do not affect what is learned.
_IGNORED_SETTINGS = ("workers", "log_info", "log_all_episodes", "tensorboard")


def report(
    *sources: RunReference | Certificate | Comparison | Solution | Improvement,
    out: str | os.PathLike[str] | None = None,
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
    model: FiniteCMDP | None = None,
    columns: int | None = None,
) -> Path:
    """Write a self-contained HTML page. No code that a run names is imported.

    Args:
        *sources: Runs, sweeps or their directories; or one result of `certify`, `compare`, `solve` or `cpi`.
        out: The page's path. The default is report.html, in the source's directory if there is exactly one
            and otherwise in the working directory. An existing file is replaced only if it is a report.
        title: The task's name. The default is the environment's.
        labels: Maps `return`, a limit's name or a signal's name, such as `observation[0]`, to its text.
        model: For a result of `solve` or `cpi`, the model that gives the names of states and actions.
        columns: For such a result, lays the states out as a grid with this many columns.

    Returns:
        The page's path.
    """
    if not sources:
        raise BadInput("A report needs the directory of a run. Train with out=.")
    default_path = Path(REPORT_FILE)
    title = validate_value("title", title, str | None)
    labels = validate_value("labels", labels or {}, dict[str, str])
    if len(sources) == 1 and not _is_run_reference(sources[0]):
        page = _render_result(sources[0], title, labels, model, columns)
    else:
        directories = [get_run_directory(source, "report") for source in sources]
        if len(directories) == 1:
            default_path = directories[0] / REPORT_FILE
        if len(directories) == 1 and (directories[0] / CPI_FILE).exists():
            page = _render_result(read_cpi_result(directories[0]), title, labels, model, columns)
        else:
            page = _render_runs(directories, title, labels)
    return _write_page(page, validate_path("out", out or default_path))


def validate_page_path(path: Path) -> None:
    """Raise `BadInput` if `path` exists and is not a report page."""
    if path.exists() and (
        not path.is_file() or PAGE_MARKER.encode() not in path.read_bytes()[:MARKER_SEARCH_BYTES]
    ):
        raise BadInput(f"{path} exists and is not one of Surefoot's pages, so it is not overwritten.")


def _write_page(page: str, path: Path) -> Path:
    validate_page_path(path)
    try:
        with open_atomic(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _validate_model(model: object, columns: object) -> tuple[FiniteCMDP | None, int | None]:
    # The solvers are slow to import, and every training run imports this module.
    from surefoot.tabular.model import FiniteCMDP

    if model is not None and not isinstance(model, FiniteCMDP):
        raise BadInput(f"model= must be a FiniteCMDP, not {model!r}.")
    return model, validate_value("columns", columns, PositiveInt | None)


def _is_run_reference(source: object) -> bool:
    """A result of `cpi` may have a directory too, but its page is rendered from the object."""
    is_cpi_result = isinstance(source, Improvement) or is_logged_result(source)
    return isinstance(source, StoredResult | str | os.PathLike) and not is_cpi_result


def _render_result(
    result: object, title: str | None, labels: Mapping[str, str], model: object, columns: object
) -> str:
    """Render a result of `certify`, `compare`, `cpi` or `solve`."""
    if is_logged_result(result):
        from surefoot.api.logged_report import render_logged_page  # imports Numba

        return render_logged_page(result, title, labels)  # type: ignore[arg-type]
    if isinstance(result, Certificate | Comparison):
        return render_certificate_page(result, title, labels)
    model, columns = _validate_model(model, columns)
    if isinstance(result, Improvement):
        return render_cpi_page(result, model, columns, title, labels)
    from surefoot.tabular.solvers.solve import Solution

    if isinstance(result, Solution):
        return render_solution_page(result, model, columns, title, labels)
    raise BadInput(
        "A report needs a run, a sweep, the path of either, a certificate, a comparison, or a result of "
        f"solve or cpi, not {result!r}."
    )


def _render_runs(directories: list[Path], title: str | None, labels: Mapping[str, str]) -> str:
    """Render the runs in `directories`. Each is a run's directory, or the parent of several."""
    records_by_path: dict[Path, RunRecord] = {}
    failures = []
    for directory in directories:
        is_run = (directory / CONFIG_FILE).exists()
        children = [] if is_run else sorted(path.parent for path in directory.glob(f"*/{CONFIG_FILE}"))
        failures += read_manifest(directory).get_failures()
        records_by_path |= {path.resolve(): _read_run_record(path) for path in children or [directory]}
    records = sorted(
        remove_duplicate_runs(records_by_path.values()),
        key=lambda run: (run.env, run.algorithm, [limit.value for limit in run.limits.values()]),
    )
    if len(records) == 1 and not failures:
        return render_run_page(records[0], title, labels)
    return render_comparison_page(records, failures, title, labels)


def _read_run_record(directory: Path) -> RunRecord:
    if (directory / CPI_FILE).exists():
        raise BadInput(
            f"{directory} is a run of CPI, which is not compared with other runs. Report it alone."
        )
    stored = StoredRun(directory)
    arguments = stored.arguments
    algorithm_config = resolve_algorithm(arguments.get("algorithm", "cpo"))
    settings = {
        name: arguments[name]
        for name in ("env_kwargs", "scenarios", *(field.name for field in dataclasses.fields(RunConfig)))
        if name not in _IGNORED_SETTINGS and arguments.get(name) not in (None, {})
    }
    certificate, traces = stored.get_verified_certificate(), read_traces(directory)
    comparisons = stored.read_comparisons()
    baseline = comparisons.baseline and attach_comparison_traces(comparisons.baseline, traces)
    start = comparisons.start_policy and attach_comparison_traces(comparisons.start_policy, traces)
    return RunRecord(
        name=directory.resolve().name,
        env=_get_task_name(stored),
        algorithm=get_algorithm_name(algorithm_config),
        limits=stored.limits,
        settings=settings | _get_identity_settings(stored) | dataclasses.asdict(algorithm_config),
        metrics=read_metrics(directory),
        certificate=certificate and attach_traces(certificate, traces),
        resume_records=stored.resume_records,
        scenarios=tuple(arguments.get("scenarios", ())),
        # A start policy that was kept is its own default baseline.
        baseline_comparison=baseline if baseline and baseline.first != baseline.second else None,
        start_comparison=start,
        kept_start_policy=comparisons.kept_start_policy,
    )


def _get_task_name(stored: StoredRun) -> str:
    """A run of format 1 records the file reference in place of the task's name."""
    name = stored.env_name
    return Path(name).name if get_file_path(name) else name


def _get_identity_settings(stored: StoredRun) -> dict[str, str]:
    """Return short fingerprints, which separate runs that have equal names and settings but other code."""
    identity = stored.identity
    digests = {"training_fingerprint": identity.training_digest or ""}
    if identity.fingerprints:
        environment = [identity.fingerprints.get(name) for name in ENVIRONMENT_FINGERPRINTS]
        digests["env_fingerprint"] = hashlib.sha256(repr(environment).encode()).hexdigest()
    elif stored.python_objects:  # with no fingerprints, only the runs of one sweep share their objects
        directory = stored.path.resolve()
        owner = directory.parent if (directory.parent / MANIFEST_FILE).exists() else directory
        digests["env_fingerprint"] = hashlib.sha256(bytes(owner)).hexdigest()
    return {name: digest[:FINGERPRINT_LENGTH] for name, digest in digests.items() if digest}
