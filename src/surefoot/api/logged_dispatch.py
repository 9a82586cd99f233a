"""Routing of `certify` and `cpi` to their forms for logged data."""

import annotationlib
import functools
import inspect
import pkgutil
from collections.abc import Callable

from surefoot.core.errors import BadInput
from surefoot.offline.dataset import Dataset

#: Marks a directory as the output of CPI from a log.
LOGGED_RESULT_FILE = "logged_result.json"


def dispatch_logged_data[**P, R](parameter: str, target: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function so that a `Dataset` as its `parameter` calls `target` instead.

    `target` is "module:function", imported on first use. It takes the dataset as `data`, and other arguments
    under their own names. One that it lacks is an error, unless it has its default value.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)

        @functools.wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = signature.bind(*args, **kwargs).arguments
            if not isinstance(arguments.get(parameter), Dataset):
                return function(*args, **kwargs)
            arguments["data"] = arguments.pop(parameter)
            logged_function = pkgutil.resolve_name(target)
            accepted = inspect.signature(logged_function, annotation_format=annotationlib.Format.STRING)
            for name in sorted(arguments.keys() - accepted.parameters.keys()):
                value, default = arguments.pop(name), signature.parameters[name].default
                if type(value) is not type(default) or value != default:
                    raise BadInput(f"{name}= is for a simulator or a model, and not for a Dataset. Omit it.")
            return logged_function(**arguments)

        return call_function

    return decorate


def is_logged_result(value: object) -> bool:
    """Return True for a `LoggedCertificate` or a `LoggedImprovement`, without importing their modules."""
    return hasattr(value, "overlap") or hasattr(value, "required_episodes")
