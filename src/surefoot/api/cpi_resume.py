"""`resume` for the directory of a CPI run."""

from collections.abc import Mapping
from typing import Any

import msgspec

from surefoot.algorithms.cpi.result import Improvement
from surefoot.api.cpi import cpi
from surefoot.core.errors import BadInput
from surefoot.storage.cpi_record import read_cpi_record
from surefoot.storage.stored_run import StoredRun

_TASK_ARGUMENTS = ("env", "env_kwargs", "cost", "reward", "start_policy")
_CALL_ARGUMENTS = ("limits", "callback", "progress")
_STORED_SETTINGS = (
    "algorithm",
    "seed",
    "use_action_mask",
    "max_episode_steps",
    "workers",
    "step_timeout",
    "deterministic",
)


def resume_cpi(stored: StoredRun, steps: int | None, overrides: Mapping[str, Any]) -> Improvement:
    """Repeat the run's call of `cpi` with `resume=True`.

    Args:
        stored: The run.
        steps: The new `max_steps`, or None for the run's.
        overrides: The other arguments of `resume`. None keeps the run's value.
    """
    provided = {name: value for name, value in overrides.items() if value is not None}
    for name in provided.keys() - {*_TASK_ARGUMENTS, *_CALL_ARGUMENTS}:
        raise BadInput(f"{name}= does not apply to the CPI run in {stored.path}.")
    arguments = msgspec.structs.asdict(read_cpi_record(stored.path).arguments)
    if arguments["chooser"] == "python":
        raise BadInput(
            f"The run in {stored.path} was given chooser= or estimator= in Python, which a file cannot hold. "
            "Repeat its call of `cpi` with resume=True."
        )
    merged = stored.run_arguments.merge(provided, _TASK_ARGUMENTS)
    names = (*_TASK_ARGUMENTS[1:], *_CALL_ARGUMENTS, *_STORED_SETTINGS)
    arguments |= {name: merged[name] for name in names if name in merged}
    if steps is not None:
        arguments["max_steps"] = steps
    return cpi(merged["env"], **arguments, out=stored.path, resume=True)
