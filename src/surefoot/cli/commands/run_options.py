"""Options that `train`, `resume` and `sweep` share."""

from typing import Annotated

import typer

from surefoot.cli.commands.options import option

StartPolicy = Annotated[
    str | None, option("--start-policy", "POLICY", "A run, a policy file or file.py:name to start from.")
]
Baseline = Annotated[
    str | None, option("--baseline", "POLICY", "A run, a policy file or file.py:name to compare with.")
]
TimeLimit = Annotated[
    str | None, option("--time-limit", "TIME", "Such as 90s, 10m or 1h30m, with the evaluation.")
]
Deterministic = Annotated[
    bool | None,
    typer.Option(
        "--deterministic/--no-deterministic",
        help="Hold the limits for the policy without its noise, and save that one.",
        show_default=False,
    ),
]
History = Annotated[
    int | None, option("--history", "N", "The policy sees the last N observations and actions.")
]
Replay = Annotated[
    bool | None,
    typer.Option(
        "--replay/--no-replay",
        help="Whether CPO learns from a replay buffer. By default it adapts to the task.",
        show_default=False,
    ),
]
Recurrent = Annotated[bool, typer.Option("--recurrent", help="Give the policy a GRU as its memory.")]
