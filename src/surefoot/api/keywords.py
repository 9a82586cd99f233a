"""The error for an algorithm's setting that is passed to `train` as a keyword."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from surefoot.core.config import resolve_algorithm
from surefoot.core.errors import BadInput


def reject_algorithm_settings[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to raise BadInput for a keyword that is a field of its `algorithm` argument."""
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments: dict[str, Any] = dict(zip(parameters, args, strict=False)) | kwargs
        config_class = type(resolve_algorithm(arguments.get("algorithm", parameters["algorithm"].default)))
        for name in filter(config_class.__dataclass_fields__.__contains__, kwargs):
            raise BadInput(
                f"{name} is a setting of the algorithm: pass "
                f"algorithm=sf.{config_class.__name__}({name}=...)."
            )
        return function(*args, **kwargs)

    return call_function
