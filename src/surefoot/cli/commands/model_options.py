"""The options that define a finite model, which `solve` and `cpi` share."""

from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli.commands.options import option

if TYPE_CHECKING:
    from pathlib import Path

    from surefoot.tabular.model import FiniteCMDP

#: The suffixes of model files, including those that the reader refuses by name.
MODEL_SUFFIXES = (".csv", ".tsv", ".txt", ".npz", ".tra", ".pexp", ".drn", ".gz", ".umb")

Start = Annotated[str | None, option("--start", "STATE", "The file's own by default, or else uniform.")]
Terminal = Annotated[list[str] | None, option("--terminal", "STATE", "A terminal state. Repeatable.")]
Horizon = Annotated[int | None, option("--horizon", "T", "Sum over this many steps.")]
Average = Annotated[bool, typer.Option("--average", help="The long-run average per step.")]
Reward = Annotated[str | None, option("--reward", "NAME", "The reward structure of a PRISM or Storm file.")]
Goal = Annotated[str | None, option("--goal", "LABEL", "Total the reward until this label is reached.")]
Minimise = Annotated[bool, typer.Option("--minimise", "--minimize", help="Minimise the reward.")]


def read_model(
    path: str | Path,
    *,
    discount: float | None,
    start: str | None,
    terminal: list[str] | None,
    horizon: int | None,
    average: bool,
    reward: str | None,
    goal: str | None,
    minimise: bool,
) -> FiniteCMDP:
    """Read a model. An option that was not given leaves the file's own value."""
    from surefoot.tabular.model import FiniteCMDP

    return FiniteCMDP.read(
        path,
        discount=discount,
        start=start,
        terminal=terminal or None,
        horizon=horizon,
        average=average or None,
        reward=reward,
        goal=goal,
        minimise=minimise or None,
    )
