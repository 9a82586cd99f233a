"""The output of the commands that end in a certificate: `train`, `resume` and `certify`."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.text import Text

from surefoot.cli.exit_status import ExitStatus, get_verdict_status
from surefoot.cli.output import open_results_stream, print_lines
from surefoot.core.text import escape_control_characters
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.reporting.console import suppress_summary
from surefoot.reporting.result_text import format_certificate, format_comparison, format_run

if TYPE_CHECKING:
    from surefoot import Run


def train_and_print(train: Callable[[], Run], *, as_json: bool) -> ExitStatus:
    """Call `train` while the user's output is redirected, and print the run's certificate."""
    with open_results_stream(as_json) as results:
        try:
            with suppress_summary():
                run = train()
        except KeyboardInterrupt as interrupt:
            print_lines([" ".join(["Stopped.", *getattr(interrupt, "__notes__", ())])], sys.stderr)
            return ExitStatus.FAILURE
        fields = {
            "folder": str(run.folder),
            "certificate": run.certificate.as_json(),
            "comparison": run.comparison and run.comparison.as_json(),
            "start_comparison": run.start_comparison and run.start_comparison.as_json(),
            "kept_start_policy": run.kept_start_policy,
            "warnings": run.warnings,
            "metrics": run.metrics,
        }
        location = Text(escape_control_characters(f"Saved in {run.folder or 'the first host'}"))
        text = Text("\n").join(
            [format_run(run.certificate, run.metrics, run.comparisons, run.warnings), location]
        )
        _print_result(text, results, json_fields=fields if as_json else None)
    return get_verdict_status(run.certificate.verdict)


def evaluate_and_print(evaluate: Callable[[], Certificate | Comparison], *, as_json: bool) -> ExitStatus:
    """Call `evaluate` while the user's output is redirected, and print its result."""
    with open_results_stream(as_json) as results:
        result = evaluate()
        text = format_comparison(result) if isinstance(result, Comparison) else format_certificate(result)
        _print_result(text, results, json_fields=result.as_json() if as_json else None)
    return get_verdict_status((result.first if isinstance(result, Comparison) else result).verdict)


def _print_result(text: Text, results: TextIO, *, json_fields: Mapping[str, object] | None) -> None:
    """With `json_fields`, `text` goes to standard error."""
    if json_fields:
        print(json.dumps(json_fields), file=results)
    Console(file=sys.stderr if json_fields else results, soft_wrap=True, highlight=False).print(text)
