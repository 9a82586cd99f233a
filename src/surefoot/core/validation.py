"""Validation of user-supplied arguments. Each failure is a `BadInput` that names the argument."""

import annotationlib
import contextlib
import dataclasses
import functools
import inspect
import math
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from surefoot.core.errors import BadInput, make_unknown_name_error

#: The absolute tolerance within which the probabilities of a distribution must sum to 1.
SUM_TOLERANCE = 1e-4

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
OpenUnitFloat = Annotated[float, msgspec.Meta(gt=0, lt=1)]


@dataclasses.dataclass(frozen=True)
class ValidatedConfig:
    """A frozen dataclass whose fields are validated against their annotations on construction."""

    def __new__(cls, *_: object, **fields: object) -> Self:
        for name in fields.keys() - _get_field_annotations(cls).keys():
            raise make_unknown_name_error("setting", name, _get_field_annotations(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, annotation in _get_field_annotations(type(self)).items():
            object.__setattr__(self, name, validate_value(name, getattr(self, name), annotation))


def reject_unknown_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that an unknown keyword raises `BadInput` with the nearest parameter name."""
    names = inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name not in names:
                raise make_unknown_name_error("argument", name, names)
        return function(*args, **kwargs)

    return call_function


def validate_value(name: str, value: object, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`. Integral floats such as 1e6 count as integers."""
    builtin_value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    try:
        converted = msgspec.convert(builtin_value, annotation, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"{name}={value!r} is not valid. {error}.") from None
    elements = converted if isinstance(converted, tuple) else (converted,)
    if any(isinstance(element, float) and not math.isfinite(element) for element in elements):
        raise BadInput(f"{name}={value!r} is not valid. Expected a finite number.")
    return converted


def to_float_array(label: str, value: object) -> np.ndarray:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{label} must be an array of numbers: {error}") from None


def validate_distributions(label: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array of `shape`, renormalised so that its last axis sums to 1."""
    array = to_float_array(label, value)
    if array.shape != shape:
        raise BadInput(f"{label} must have the shape {shape}, not {array.shape}.")
    sums = array.sum(axis=-1, keepdims=True)
    if len(invalid_indices := np.argwhere(~(np.abs(sums - 1) <= SUM_TOLERANCE) | ~(array >= 0))):
        location = f" in row {', '.join(map(str, invalid_indices[0][:-1]))}" if array.ndim > 1 else ""
        raise BadInput(f"{label} must have probabilities that are not negative and sum to 1{location}.")
    return array / sums


def validate_path(name: str, value: Any) -> Path:
    """Return the user's `value` as a path, which need not exist but must be accessible."""
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.stat(f"{Path(value)}/.")  # a directory without search permission would otherwise appear empty
    except (TypeError, ValueError, OSError) as error:
        raise BadInput(f"{name}={value!r} is not a usable path: {error}") from None
    return Path(value)


def _get_field_annotations(cls: type) -> dict[str, object]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
