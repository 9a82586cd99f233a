"""A hash of the user code that some objects can reach, with the constants that this code reads.

A short trace misses an edit to a rare event, which this hash detects. It is computed from bytecode, so names,
comments, file locations and unrelated code in the same file do not affect it. Library code contributes only
its qualified name. State variables (see `state_variables`) are omitted.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from surefoot.api.state_variables import StateVariables, iterate_code

_MAX_DEPTH = 40  # of nested objects; bounds the recursion
_FILE_NAME = re.compile(r"[^\0\n]{1,1000}\.[A-Za-z]\w{0,9}")


class CodeFingerprint(NamedTuple):
    digest: str
    source_files: set[Path]  # the user's files that define the code
    file_names: set[str]  # the constants that could name a data file

    def find_dependencies(self) -> set[Path]:
        """The source files, the imported modules in their directories, and the data files that they name."""
        directories = {file.parent for file in self.source_files if file.is_absolute()}
        modules = (module for name, module in sys.modules.copy().items() if "__main__" not in name)
        imported = {Path(file) for file in map(_get_user_file, modules) if file} if directories else set()
        sibling_modules = {file for file in imported if directories & {*file.parents}}
        candidates = (directory / name for directory in (Path(), *directories) for name in self.file_names)
        return self.source_files | sibling_modules | set(filter(os.path.isfile, candidates))


def get_code_fingerprint(*roots: object) -> CodeFingerprint:
    """Hash `roots`, which may be functions, classes, instances or data."""
    # Each pass can find more state variables, which the next pass excludes.
    state = StateVariables()
    for root in roots:
        state.add_entry_point(root)
    while True:
        known_count = len(state.episode_names) + len(state.shared_names)
        hasher = _Hasher(state)
        digest = hasher.hash_value(roots, 0)
        state.update_names()
        if known_count == len(state.episode_names) + len(state.shared_names):
            return CodeFingerprint(digest, hasher.files, hasher.file_names)


class _Hasher:
    def __init__(self, state: StateVariables) -> None:
        self.files: set[Path] = set()
        self.file_names: set[str] = set()
        self._state = state
        self._digests: dict[int, tuple[object, str]] = {}  # the reference keeps each id from being reused

    def hash_value(self, value: object, depth: int) -> str:
        if isinstance(value, enum.Enum):
            return repr(value.name)
        if isinstance(value, str | PurePath) and _FILE_NAME.fullmatch(str(value)):
            self.file_names.add(str(value))
        if isinstance(value, int):
            return hex(value)
        if value is None or isinstance(value, float | complex | str | bytes | range | PurePath):
            return repr(value)
        if depth > _MAX_DEPTH:
            return ""
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            parts = [self.hash_value(part, depth + 1) for part in self._get_parts(value, depth)]
            self._digests[id(value)] = value, hashlib.sha256(repr(parts).encode()).hexdigest()
        return self._digests[id(value)][1]

    def _get_parts(self, value: object, depth: int) -> list[object]:
        match value:
            case types.CodeType():
                constants = value.co_consts[bool(value.co_flags & inspect.CO_HAS_DOCSTRING) :]
                return [value.co_code, value.co_names, constants]
            case types.FunctionType():
                return self._get_function_parts(value)
            case types.MethodType():
                self._state.add_entry_point(value.__func__)
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case functools.cached_property():
                return [value.func]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case type():
                return self._get_class_parts(value)
            case types.ModuleType():
                return []
            case types.BuiltinFunctionType() | np.ufunc():
                return [value.__name__]
            case list() | tuple():
                return [type(value), *value]
            case set() | frozenset():
                return ["set", *sorted(self.hash_value(item, depth + 1) for item in value)]
            case dict():
                return ["dict", *value.items()]
            case gym.envs.registration.EnvSpec():
                return [
                    value.kwargs,
                    value.max_episode_steps,
                    value.entry_point if callable(value.entry_point) else None,
                ]
        if hasattr(type(value), "__array__") and not _is_user_class(type(value)):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # such as a JAX key
                array = np.asarray(value)
                content = (
                    array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).hexdigest()
                )
                return [array.dtype.name, array.shape, content]
        return self._get_instance_parts(value)

    def _get_function_parts(self, function: types.FunctionType) -> list[object]:
        code = function.__code__
        if _is_library_file(code.co_filename):
            return [code.co_qualname, getattr(function, "__wrapped__", None)]
        self.files.add(Path(code.co_filename))
        names = sorted({name for nested in iterate_code(code) for name in nested.co_names})
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                variables[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        # Attributes of the user's modules, as in `settings.LOAD` or `plant.settings.LOAD`.
        modules = [value for value in variables.values() if isinstance(value, types.ModuleType)]
        for index, module in enumerate(modules):
            if file := _get_user_file(module):
                self.files.add(Path(file))
                for name in filter(vars(module).__contains__, names):
                    variables[f"{index}.{name}"] = value = vars(module)[name]
                    if isinstance(value, types.ModuleType) and value not in modules:
                        modules.append(value)
        self._state.add_function(function, variables.values())
        # `settings.LOAD` can be assigned as that attribute, or as a global of its module.
        constants = self._select_constants(variables, self._state.shared_names, prefix="")
        return [code, function.__defaults__, function.__kwdefaults__, constants]

    def _get_class_parts(self, cls: type) -> list[object]:
        if _is_user_class(cls):
            if file := _get_user_file(sys.modules.get(cls.__module__)):
                self.files.add(Path(file))
            self._state.add_methods(vars(cls))
            return [cls.__bases__, self._select_constants(vars(cls), self._state.shared_names, prefix=".")]
        if issubclass(cls, gym.Env | gym.vector.VectorEnv):  # its methods assign attributes of a subclass
            for base in cls.__mro__:
                self._state.add_methods(vars(base))
        return [cls.__qualname__]

    def _get_instance_parts(self, instance: object) -> list[object]:
        attributes = getattr(instance, "__dict__", {})
        if _is_user_class(type(instance)) or isinstance(instance, gym.Env | types.SimpleNamespace):
            if dataclasses.is_dataclass(instance):
                attributes = {x.name: getattr(instance, x.name, None) for x in dataclasses.fields(instance)}
            return [type(instance), self._select_constants(attributes, self._state.episode_names, prefix=".")]
        return [type(instance), attributes.get("__wrapped__")]  # such as a function under `jax.jit`

    @staticmethod
    def _select_constants(
        variables: Mapping[str, object], state_names: set[str], prefix: str
    ) -> list[object]:
        def is_constant(name: str, value: object) -> bool:
            if inspect.isfunction(value) or inspect.isclass(value):
                return not name.startswith("__annotate")
            is_internal = name.startswith(("__", "_abc_", "_cached_", "_np_random"))
            _, dot, attribute = name.rpartition(".")
            return not is_internal and not {prefix + attribute, prefix + dot + attribute} & state_names

        names = sorted(name for name in variables if isinstance(name, str))
        return [(name, variables[name]) for name in names if is_constant(name, variables[name])]


def _is_user_class(cls: type) -> bool:
    # In a worker process `__main__` is the library's launcher, although the class is the script's.
    if cls.__module__ == "__main__" or (module := sys.modules.get(cls.__module__)) is None:
        return True
    return _get_user_file(module) is not None


def _get_user_file(module: object) -> str | None:
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return file if isinstance(file, str) and not _is_library_file(file) else None


@functools.cache
def _is_library_file(filename: str) -> bool:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    prefixes = (os.path.join(directory, "") for directory in (*directories, str(Path(__file__).parents[1])))
    return filename.startswith(("<frozen", *prefixes))
