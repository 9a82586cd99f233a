"""Reinforcement learning that stays within limits and shows evidence of it."""

import importlib
from types import ModuleType

import lazy_loader
import wrapt

# Importing the package does not import JAX.
_get_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    return _get_public_name(name)


def _register_tasks(gymnasium: ModuleType) -> None:
    importlib.import_module(f"{__name__}.tasks.registry").register(gymnasium)


wrapt.register_post_import_hook(_register_tasks, "gymnasium")
