"""`surefoot replay`."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.commands.options import (
    Env,
    option,
)
from surefoot.cli.output import print_lines


def replay(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")],
    out: Annotated[Path, option("--out", "FILE", "A new .gif or .mp4 file.")],
    env: Env = None,
    steps: Annotated[int, option("--steps", "N", "The most to film; 1000 by default.")] = 1000,
    seed: Annotated[int, option("--seed", "N", "0 by default.")] = 0,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Act without noise.")] = False,
) -> None:
    """Film one episode of a run's policy, with its costs marked."""
    from surefoot.api.replay import replay

    path = replay(directory, out, env=env, steps=steps, seed=seed, deterministic=deterministic)
    print_lines([f"Saved {path}"])
