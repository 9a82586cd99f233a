"""The output of the commands that end in a result of CPI: `cpi`, and `resume` of a CPI run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.cli.exit_status import ExitStatus
from surefoot.cli.output import open_results_stream, print_infeasible_as_json, print_json, print_lines

if TYPE_CHECKING:
    from surefoot.algorithms.cpi.result import Improvement
    from surefoot.tabular.model import FiniteCMDP


def improve_and_print(
    improve: Callable[[], Improvement],
    *,
    as_json: bool,
    report_path: Path | None = None,
    model: FiniteCMDP | None = None,
    columns: int | None = None,
) -> ExitStatus:
    """Call `improve` while the user's output is redirected, and print its result, also after Ctrl-C."""
    from surefoot.api.cpi import CPIInterrupted
    from surefoot.api.report import report
    from surefoot.reporting.cpi_console import format_result

    with open_results_stream(as_json) as results:
        try:
            with print_infeasible_as_json(as_json, results):
                result = improve()
        except CPIInterrupted as interrupt:
            result = interrupt.result
        if report_path:
            report(result, out=report_path, model=model, columns=columns)
        if as_json:
            print_json(result.as_json(), results)
        else:
            location = (
                f"The policy is saved in {result.path}" if result.path else "Add --out to save the policy."
            )
            print_lines([*format_result(result), location], results)
    if result.ending == "interrupted":
        return ExitStatus.FAILURE
    return ExitStatus.LIMITS_NOT_MET if result.guarantees.feasible is False else ExitStatus.SUCCESS
