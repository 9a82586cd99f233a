"""The entry point of the `surefoot` command."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable

import typer

from surefoot.cli.commands.check import check
from surefoot.cli.commands.export import export
from surefoot.cli.commands.logged import certify, cpi, dataset_command, record
from surefoot.cli.commands.replay import replay
from surefoot.cli.commands.report import report
from surefoot.cli.commands.resume import resume
from surefoot.cli.commands.solve import solve
from surefoot.cli.commands.sweep import sweep
from surefoot.cli.commands.tasks import tasks
from surefoot.cli.commands.train import train
from surefoot.cli.exit_status import fail_on_system_exit, get_error_status
from surefoot.core.errors import BadInput, SurefootError
from surefoot.core.text import escape_control_characters

COMMANDS: tuple[Callable[..., None], ...] = (
    check,
    train,
    resume,
    certify,
    sweep,
    solve,
    cpi,
    dataset_command,
    record,
    report,
    replay,
    export,
    tasks,
)

app = typer.Typer(
    help="Reinforcement learning that stays within limits and shows evidence of it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command()(fail_on_system_exit(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the terminal's encoding
    sys.path.append(os.getcwd())  # for module:Id, as under `python -m`
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a checkpoint is written
    try:
        app()
    except SurefootError as error:
        print(escape_control_characters(_format_error(error), keep_newlines=True), file=sys.stderr)
        sys.exit(int(get_error_status(error)))


def _format_error(error: SurefootError) -> str:
    """Return the message and its notes, after the traceback of a cause that is in the user's code."""
    message = "\n".join([f"Error: {error}", *getattr(error, "__notes__", ())])
    if error.__cause__ and not isinstance(error, BadInput) and not isinstance(error.__cause__, OSError):
        return "".join([*traceback.format_exception(error.__cause__), message])
    return message
