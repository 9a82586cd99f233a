"""The options that name a log's columns, and the forms of `certify` and `cpi` that take a log."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from surefoot.cli.commands.options import option
from surefoot.core.errors import BadInput

if TYPE_CHECKING:
    from surefoot.offline.dataset import Dataset

type Command = Callable[..., None]


@dataclass(frozen=True)
class LogOptions:
    """The arguments of `Dataset.read`, as command-line options."""

    observations: Annotated[str | None, option("--observations", "A,B", "A log's observation columns.")] = (
        None
    )
    actions: Annotated[str | None, option("--actions", "A,B", "A log's action columns.")] = None
    reward: Annotated[str | None, option("--reward", "NAME", "A log's reward column.")] = None
    costs: Annotated[
        str | None, option("--costs", "A,B", "A log's cost columns. By default, the limits'.")
    ] = None
    episode: Annotated[str | None, option("--episode", "NAME", "A log's column of episode ids.")] = None
    probability: Annotated[
        str | None, option("--probability", "NAME", "A log's column of probabilities.")
    ] = None
    step: Annotated[str | None, option("--step", "NAME", "A log's column that orders each episode.")] = None
    decimal: Annotated[str | None, option("--decimal", "MARK", "A CSV log's decimal separator.")] = None
    return_range: Annotated[
        str | None, option("--return-range", "LOW..HIGH", "The range of a logged episode's return.")
    ] = None

    def read_dataset(
        self, source: str | Path, limited_costs: tuple[str, ...] = (), logging_policy: object = None
    ) -> Dataset:
        from surefoot.constraints.limit import parse_range
        from surefoot.offline.dataset import Dataset

        return Dataset.read(
            source, split_names(self.observations), split_names(self.actions), self.reward,
            split_names(self.costs) or limited_costs or None, self.episode, self.probability, step=self.step,
            decimal=self.decimal, logging_policy=logging_policy,
            return_range=parse_range(self.return_range) if self.return_range else None,
        )  # fmt: skip


def split_names(text: str | None) -> list[str] | None:
    """Split a comma-separated list. A name that contains a comma is quoted, as in CSV."""
    import csv

    return (
        None
        if text is None
        else [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
    )


def add_log_form(command: Command, log_form: Command, is_log: Callable[[dict[str, object]], bool]) -> Command:
    """Return `command` with `LogOptions` and the options of `log_form`, which `is_log` selects.

    `log_form` takes `log: LogOptions` and some of the options of `command`, under their names. An option that
    the selected form lacks is an error, unless it has its default value.
    """
    own, logged = (dict(inspect.signature(function).parameters) for function in (command, log_form))
    columns = dict(inspect.signature(LogOptions).parameters)
    own.pop("log", None)
    del logged["log"]
    parameters = own | {name: parameter for name, parameter in (logged | columns).items() if name not in own}

    @functools.wraps(command)
    def run_command(**arguments: object) -> None:
        is_logged = is_log(arguments)
        for name in sorted(parameters.keys() - ({*logged, *columns} if is_logged else own.keys())):
            if arguments[name] not in (parameters[name].default, [], ()):
                flag = f"--{name.removesuffix('_path').replace('_', '-')}"
                raise BadInput(f"{flag} is {'not' if is_logged else 'only'} for logged data. Omit it.")
        if is_logged:
            log = LogOptions(**{name: arguments[name] for name in columns})  # type: ignore[arg-type]
            log_form(log=log, **{name: arguments[name] for name in logged})
        else:
            command(**{name: arguments[name] for name in own})

    merged = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters.values()]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in merged}
    vars(run_command)["__signature__"] = inspect.Signature(merged)
    return run_command
