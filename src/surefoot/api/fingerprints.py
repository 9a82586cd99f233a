"""Fingerprints of an evaluated task: the environment's behavior, code and arguments, and the limits."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from surefoot.api.code_fingerprint import get_code_fingerprint
from surefoot.api.environments import open_env
from surefoot.api.run import UserCallables
from surefoot.constraints.limit import Limits, get_limits_fingerprint
from surefoot.data.runner_factory import build_env_spec
from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import EnvFactory
from surefoot.envs.jax_env import parse_jax_reset_result, parse_jax_step_result, wrap_key_bits
from surefoot.envs.reward_cost import Step
from surefoot.evaluation.scenario_results import merge_fingerprints
from surefoot.jax_utils.runtime import configure_jax
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.identity_file import Fingerprints
from surefoot.tasks.registry import TASKS, find_task


class TaskIdentity(NamedTuple):
    fingerprints: Fingerprints
    source_files: set[Path]  # whose contents the environment depends on, if it is named by a string


def compute_fingerprints(definition: RunDefinition, callables: UserCallables) -> Fingerprints:
    """Open the environment, and return the fingerprints that this run would record."""
    configure_jax()
    env, env_kwargs = definition.env, definition.env_kwargs
    with contextlib.closing(open_env(env, env_kwargs, definition.scenarios)) as factory:
        env_spec = build_env_spec(factory, callables.get_signal_reader(definition), definition.run_config)
        return get_task_identity(env, env_kwargs, definition.limits, factory, env_spec).fingerprints


def get_task_identity(
    env: object, env_kwargs: dict[str, object], limits: Limits, factory: EnvFactory, env_spec: EnvSpec
) -> TaskIdentity:
    """`env` is as the user gave it. There is no "behavior" entry for a simulator that is not reproducible."""
    if not factory.scenarios:
        return _get_single_identity(env, env_kwargs, limits, factory, env_spec)
    identities = {
        name: _get_single_identity(env, scenario.env_kwargs, limits, scenario.factory, env_spec)
        for name, scenario in factory.scenarios.items()
    }
    return TaskIdentity(
        merge_fingerprints({name: identity.fingerprints for name, identity in identities.items()}),
        set().union(*(identity.source_files for identity in identities.values())),
    )


def _get_single_identity(
    env: object, env_kwargs: dict[str, object], limits: Limits, factory: EnvFactory, env_spec: EnvSpec
) -> TaskIdentity:
    functions = (env_spec.signals.cost, env_spec.signals.reward)
    source_files: set[Path] = set()
    if task := find_task(env):
        task_id = next(name for name, other in TASKS.items() if other is task)
        env_kwargs = {"physics": env_kwargs.get("physics") or task.default_physics}
        code = get_code_fingerprint(*functions)
        behavior: str | None = get_code_fingerprint(task_id, env_kwargs).digest
    else:
        # The attributes of a constructed instance follow from its arguments, and may hold a process id.
        code_roots = (
            [factory.env] if factory.make is None else [factory.user_factory, *_get_classes(factory.env)]
        )
        code = get_code_fingerprint(*code_roots, *functions)
        behavior = _get_behavior_fingerprint(factory, env_spec)
        if isinstance(env, str | Path):
            source_files = get_code_fingerprint(*code_roots, env_kwargs).find_dependencies()
    arguments = (
        sorted(env_kwargs.items()),
        env_spec.max_episode_steps,
        factory.declared_length,
        env_spec.uses_masks,
    )
    fingerprints = {
        "behavior": behavior,
        "code": code.digest,
        "arguments": get_code_fingerprint(arguments).digest,
        "limits": get_limits_fingerprint(limits),
    }
    return TaskIdentity({name: digest for name, digest in fingerprints.items() if digest}, source_files)


def _get_classes(env: object) -> Iterator[type]:
    yield type(env)
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _get_classes(env.env)
    elif isinstance(env, gym.vector.SyncVectorEnv):
        yield from _get_classes(env.envs[0])


def _get_behavior_fingerprint(factory: EnvFactory, env_spec: EnvSpec) -> str | None:
    if factory.jax_env is not None:
        return _get_jaxpr_fingerprint(factory.jax_env, env_spec)
    return factory.get_behavior_fingerprint(env_spec)


def _get_jaxpr_fingerprint(jax_env: Any, env_spec: EnvSpec) -> str | None:
    """Hash the jaxpr of one reset and one step, with its constants: for a finite model, its arrays."""

    def run_step(bits: jax.Array, action: jax.Array) -> list[object]:
        action = env_spec.actions.to_structure(action, jax.numpy)
        state, obs, _ = parse_jax_reset_result(jax_env.reset(wrap_key_bits(bits)))
        result = parse_jax_step_result(jax_env.step(state, action, wrap_key_bits(~bits)))
        outputs: list[object] = [state, obs, result]
        # A cost= or reward= that cannot be traced runs in Python, and the code fingerprint covers it.
        with contextlib.suppress(Exception):
            step = Step(obs, action, result[2], result[1], result[5])
            outputs += [
                function(step) for function in (env_spec.signals.cost, env_spec.signals.reward) if function
            ]
        return [leaf for leaf in jax.tree.leaves(outputs) if not isinstance(leaf, str)]

    action = jax.ShapeDtypeStruct(
        env_spec.actions.shape, jax.dtypes.canonicalize_dtype(env_spec.actions.dtype)
    )
    try:
        jaxpr = jax.make_jaxpr(run_step)(jax.ShapeDtypeStruct((2,), np.uint32), action)
    except Exception:  # sampling reports the error, with its location
        return None
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(jaxpr)).encode())
    for constant in _iterate_constants(jaxpr):
        is_key = jax.dtypes.issubdtype(getattr(constant, "dtype", np.float32), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def _iterate_constants(node: object) -> Iterator[jax.typing.ArrayLike]:
    """The constants and literals of a jaxpr and of those nested in it. Its text omits array values."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from _iterate_constants(item)
    elif isinstance(node, Literal):
        yield node.val
    elif isinstance(node, ClosedJaxpr | Jaxpr):
        yield from getattr(node, "consts", ())
        for equation in node.eqns:
            yield from _iterate_constants([*equation.invars, *equation.params.values()])
        yield from _iterate_constants(getattr(node, "jaxpr", node).outvars)
