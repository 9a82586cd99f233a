"""Data parallelism for one run: environments and observations are sharded over devices and hosts.

Every host runs the same Python program (SPMD) on replicated small arrays, and JAX inserts the collectives.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, PyTree

from surefoot.core.errors import BadInput, RunFailed
from surefoot.core.validation import NonNegativeInt, PositiveInt, validate_value

_local = threading.local()


def join_hosts(coordinator: str, hosts: int, index: int) -> None:
    """Make this process one of `hosts` that share each run. Call it in each, before anything else uses JAX.

    Args:
        coordinator: The HOST:PORT on which the process with `index` 0 listens. No cluster is auto-detected.
        hosts: The number of processes.
        index: This process's index, from 0 to `hosts` - 1.
    """
    if validate_value("index", index, NonNegativeInt) >= validate_value("hosts", hosts, PositiveInt):
        raise BadInput(f"The index of a host runs from 0 to {hosts - 1}, not {index}.")
    if not validate_value("coordinator", coordinator, str).rpartition(":")[2].isdecimal():
        raise BadInput(f"The coordinator must be HOST:PORT, not {coordinator!r}.")
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    except RuntimeError as error:
        raise RunFailed(f"Cannot join the hosts at {coordinator}: {error}") from None


@contextlib.contextmanager
def use_devices(count: int | None) -> Iterator[None]:
    """Set this thread's mesh to `count` devices: by default one, or all of them after `join_hosts`."""
    available = jax.device_count()
    count = count or (available if jax.process_count() > 1 else 1)
    if count > available or (jax.process_count() > 1 and count < available):
        raise BadInput(
            f"devices={count} was asked for, and there {'is' if available == 1 else 'are'} {available}."
        )
    previous = get_mesh()
    _local.mesh = Mesh(np.array(jax.devices()[:count]), ("envs",)) if count > 1 else None
    try:
        yield
    finally:
        _local.mesh = previous


def get_mesh() -> Mesh | None:
    return getattr(_local, "mesh", None)


def shard_array(array: Array, axis: int = 0) -> Array:
    """Shard `axis` over the mesh, inside a compiled function. The array stays sharded if it is returned."""
    if (mesh := get_mesh()) is None or array.shape[axis] % mesh.size:
        return array
    array = jax.lax.with_sharding_constraint(
        array, NamedSharding(mesh, PartitionSpec(*[None] * axis, "envs"))
    )
    _local.sharded.append(array)
    return array


def replicate_outputs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wrap `function` to replicate each output that `shard_array` did not shard, so every host can read it.

    The wrapper's first argument is the mesh, so that `jax.jit` compiles it once for each mesh.
    """

    def wrapper(mesh: Mesh | None, *arguments: PyTree) -> PyTree:
        _local.sharded = []
        results, sharded, _local.sharded = function(*arguments), _local.sharded, []
        if mesh is None:
            return results
        replicated = NamedSharding(mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: x if any(x is y for y in sharded) else jax.lax.with_sharding_constraint(x, replicated),
            results,
        )

    wrapper.__name__ = function.__name__
    return wrapper


def gather_array(array: ArrayLike) -> np.ndarray:
    """Copy the whole of `array` to this host, even if other hosts hold some of its shards."""
    return np.asarray(
        array
        if getattr(array, "is_fully_addressable", True)
        else multihost_utils.process_allgather(array, tiled=True)
    )
