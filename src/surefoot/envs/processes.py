"""Child processes that inherit the parent's settings and never outlive it.

loky starts a fresh interpreter, which is safe beside JAX's threads and needs no `__main__` guard. A fresh
interpreter misses what the program changed after its imports, so `ProcessState` transfers that.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType

import cloudpickle
import gymnasium as gym
import numpy as np
import wrapt
from loky.backend import get_context, reduction

from surefoot.envs.module_state import ModuleState, capture_module_states, restore_module_state

PARENT_POLL_INTERVAL_SECONDS = 0.5

_start_lock = threading.Lock()
# Module states that this process received for modules that it has not imported. Its children need them too.
_pending_module_states: dict[str, ModuleState] = {}


@dataclasses.dataclass(frozen=True)
class ProcessState:
    """The state of a process that a fresh interpreter would miss. Unpickling it imports no user code."""

    module_states: dict[str, ModuleState] = dataclasses.field(default_factory=dict)
    env_specs: dict[str, bytes] = dataclasses.field(default_factory=dict)  # id -> pickled EnvSpec

    def apply(self) -> None:
        """Register the Gymnasium ids, and restore each module's state as soon as it is imported."""
        # A module that registers an id on import repeats a registration that is made here.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        _pending_module_states.update(self.module_states)
        specs: dict[str, gym.envs.registration.EnvSpec] = {}

        def restore(name: str, module: ModuleType) -> None:
            restore_module_state(module, _pending_module_states.pop(name, {}))
            gym.registry.update(specs)

        for name in self.module_states:
            wrapt.register_post_import_hook(functools.partial(restore, name), name)
        for env_id, pickled in self.env_specs.items():
            with contextlib.suppress(Exception):  # an id that cannot be loaded here stays unknown
                specs[env_id] = pickle.loads(pickled)
        gym.registry.update(specs)


def capture_process_state() -> ProcessState:
    """Capture the plain data of the user's modules and the Gymnasium registry.

    Call it before making any environment, so that a flag such as "an instance exists" is not copied.
    """
    env_specs = {}
    for env_id, spec in list(gym.registry.items()):
        with contextlib.suppress(Exception):  # an id that cannot be pickled is unknown in the child
            if callable(spec.entry_point) and not isinstance(spec.entry_point, _LazyEntryPoint):
                entry_point = _LazyEntryPoint(env_id, cloudpickle.dumps(spec.entry_point))
                spec = dataclasses.replace(spec, entry_point=entry_point)
            env_specs[env_id] = cloudpickle.dumps(spec)
    return ProcessState(_pending_module_states | capture_module_states(), env_specs)


def start_process(
    target: Callable[..., object], arguments: tuple[object, ...], state: ProcessState
) -> BaseProcess:
    """Start a process that applies `state`, unpickles `target` and `arguments`, and calls the target.

    `arguments` may hold pipe connections. A pickling error is raised here. The global generators are
    reseeded before the call. The process is killed when this one ends, and this one may be daemonic.
    """
    context = get_context("loky")
    reader, writer = context.Pipe(duplex=False)
    call = _PickledAtSpawn((target, arguments))
    # daemon=True terminates the child at interpreter exit, where a non-daemonic child would be awaited.
    process = context.Process(target=_run_child, args=(reader, os.getpid(), state, call), daemon=True)
    current = multiprocessing.current_process()
    with _start_lock, reader:
        # multiprocessing forbids children of a daemonic process because they could be orphaned. These cannot.
        config = current._config  # type: ignore[attr-defined]
        was_daemonic, config["daemon"] = current.daemon, False
        try:
            process.start()
        finally:
            config["daemon"] = was_daemonic
    process.parent_pipe = writer  # closing it kills the child
    return process


def kill_process(process: BaseProcess) -> None:
    """Kill `process` if it is running, and wait for it. loky does not implement `Process.kill`."""
    if process.pid is not None and process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    process.join()


def reseed_global_generators() -> None:
    """Seed the global NumPy and `random` generators from the operating system's entropy."""
    np.random.seed()
    random.seed()


@dataclasses.dataclass(frozen=True)
class _LazyEntryPoint:
    """An entry point that is unpickled at its first call, so that its module is imported only if needed."""

    env_id: str
    pickled: bytes

    def __call__(self, **kwargs: object) -> gym.Env:
        entry_point = pickle.loads(self.pickled)
        # The registry then equals the parent's, and so does a fingerprint of the environment's code.
        if (spec := gym.registry.get(self.env_id)) and spec.entry_point == self:
            spec.entry_point = entry_point
        return entry_point(**kwargs)


@dataclasses.dataclass(frozen=True)
class _PickledAtSpawn:
    """Arrives in the child as the pickle of `value`. Connections can be pickled only during the spawn."""

    value: object

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(reduction.dumps(self.value)),)


def _run_child(parent_pipe: Connection, parent_pid: int, state: ProcessState, call: bytes) -> None:
    _exit_with_parent(parent_pipe, parent_pid)
    multiprocessing.current_process()._config["daemon"] = False  # type: ignore[attr-defined]
    state.apply()
    target, arguments = pickle.loads(call)
    reseed_global_generators()  # after the user's imports, which may have set a fixed seed
    target(*arguments)


def _exit_with_parent(parent_pipe: Connection, parent_pid: int) -> None:
    """End this process when the parent's end of `parent_pipe` closes or `parent_pid` is gone."""
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal, so this works during a native call that holds the GIL. Unlike
        # PR_SET_PDEATHSIG, it does not fire when only the thread that started this process ends.
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def wait_for_parent_exit() -> None:
        # A fork of the parent can keep the pipe open, so the parent's pid is checked too.
        with contextlib.suppress(OSError):
            while not parent_pipe.poll() and (os.name != "posix" or os.getppid() == parent_pid):
                time.sleep(PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
