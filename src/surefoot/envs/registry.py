"""The adapters, and opening an environment with the one that accepts it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from surefoot.core.errors import BadInput
from surefoot.envs.adapters.brax_env import BraxEnvFactory, make_brax_env, make_playground_env
from surefoot.envs.adapters.envpool_env import EnvPoolFactory, make_envpool
from surefoot.envs.adapters.gymnasium_single import SingleEnvFactory
from surefoot.envs.adapters.gymnasium_sync_vector import SyncVectorEnvFactory
from surefoot.envs.adapters.gymnasium_vector import VectorEnvFactory
from surefoot.envs.adapters.gymnax_env import GymnaxEnvFactory, make_gymnax_env
from surefoot.envs.adapters.jax_functions import JaxEnvFactory
from surefoot.envs.adapters.native_batch import NativeBatchEnvFactory
from surefoot.envs.factory import ENV_ATTRIBUTES, EnvFactory
from surefoot.envs.instance import EnvInstance
from surefoot.envs.loading import FileReference, import_id_module, is_factory, make_env, resolve_registered_id
from surefoot.envs.processes import ProcessState, capture_process_state

# The first that accepts an environment adapts it.
ADAPTERS: list[type[EnvFactory]] = [
    NativeBatchEnvFactory,
    GymnaxEnvFactory,
    BraxEnvFactory,
    EnvPoolFactory,
    SyncVectorEnvFactory,
    VectorEnvFactory,
    JaxEnvFactory,
    SingleEnvFactory,
]
# The packages whose ids, as in `package:Id`, are not in Gymnasium's registry.
ID_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "brax": make_brax_env,
    "envpool": make_envpool,
    "gymnax": make_gymnax_env,
    "mujoco_playground": make_playground_env,
}


def open_env_factory(
    env: Any, env_kwargs: dict[str, Any], other_ids: Iterable[str] = (), label: str | None = None
) -> EnvFactory:
    """Make one instance of `env` if necessary, and return it in its adapter.

    Args:
        env: An id, `file.py:name`, a class, a function or an instance.
        env_kwargs: Arguments of its constructor.
        other_ids: Suggested, beside Gymnasium's own, for an id that is not found.
        label: The name in messages, if `env` is not text.
    """
    time_limit = None
    if not isinstance(env, str | Path):
        name = label or _get_name(env)
    elif (name := str(env)).rpartition(":")[0].endswith(".py"):
        reference = FileReference(name)
        env = reference if is_factory(reference.load()) else reference.load()
    elif constructor := ID_CONSTRUCTORS.get(name.rpartition(":")[0]):
        env = functools.partial(constructor, import_id_module(name))
    else:
        env, time_limit, env_kwargs = resolve_registered_id(name, env_kwargs, other_ids)
    if is_factory(env):
        factory, process_state = env, capture_process_state()
        instance = EnvInstance.create(functools.partial(make_env, name, factory, env_kwargs))
    elif env_kwargs:
        raise BadInput("env_kwargs needs an id, a class or a function; this environment is already made.")
    else:
        factory, process_state, instance = None, ProcessState(), EnvInstance(env, None, owned=False)
    for adapter in ADAPTERS:
        if adapter.accepts(instance.env):
            return adapter(name, instance, time_limit, process_state, factory)
    missing = next(attribute for attribute in ENV_ATTRIBUTES if not hasattr(instance.env, attribute))
    raise BadInput(f"{name} is not an environment: {type(instance.env).__name__} has no `{missing}`.")


def _get_name(env: Any) -> str:
    named = (
        env
        if inspect.isclass(env)
        else env.func
        if isinstance(env, functools.partial)
        else getattr(env, "unwrapped", env)
    )
    return str(getattr(named, "__name__", type(named).__name__))
