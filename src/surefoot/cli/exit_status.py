"""The exit status of a command."""

import enum
import functools
from collections.abc import Callable

from surefoot.core.errors import BadInput, Infeasible, RunFailed, SurefootError


class ExitStatus(enum.IntEnum):
    SUCCESS = 0
    FAILURE = 1
    BAD_INPUT = 2
    LIMITS_NOT_MET = 3  # or not shown to be met


def get_verdict_status(verdict: str) -> ExitStatus:
    return ExitStatus.SUCCESS if verdict == "met" else ExitStatus.LIMITS_NOT_MET


def get_error_status(error: SurefootError) -> ExitStatus:
    if isinstance(error, BadInput):
        return ExitStatus.BAD_INPUT
    return ExitStatus.LIMITS_NOT_MET if isinstance(error, Infeasible) else ExitStatus.FAILURE


def fail_on_system_exit[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Turn `sys.exit()` in the user's code into a failure, as its status could be mistaken for a verdict."""

    @functools.wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except SystemExit as error:
            failure = RunFailed(f"The environment or other user code called sys.exit({error.code!r}).")
            for note in getattr(error, "__notes__", ()):
                failure.add_note(note)
            raise failure from error

    return run_command
