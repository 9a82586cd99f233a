"""Exported C files, compiled with every warning as an error and called through ctypes."""

import ctypes
import shutil
import subprocess

import numpy as np

COMPILER = shutil.which("cc") or "cc"
FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wvla", "-Wdouble-promotion", "-Werror"]


class CompiledPolicy:
    def __init__(self, source_path, policy, optimization="-O2"):
        self.library_path, self._action_size = source_path.with_suffix(".so"), policy.actions.size
        command = [
            COMPILER,
            *FLAGS,
            optimization,
            "-shared",
            "-fPIC",
            source_path,
            "-o",
            self.library_path,
            "-lm",
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        self.library = ctypes.CDLL(str(self.library_path))
        self.state = np.full(policy.memory_size, np.nan, np.float32) if policy.has_memory else None

    def reset(self):
        self.library.policy_reset(self.state.ctypes)

    def act(self, observation, mask=None, noise=None, entry_point="policy_act"):
        """Return the status and the action, which is NaN where nothing was written."""
        action = np.full(self._action_size, np.nan, np.float32)
        dtypes = (
            np.float32,
            np.float64 if entry_point == "policy_act_double" else np.float32,
            np.int8,
            np.float32,
        )
        values = zip((self.state, observation, mask, noise), dtypes, strict=True)
        arrays = [np.ascontiguousarray(value, dtype) for value, dtype in values if value is not None]
        return getattr(self.library, entry_point)(*(array.ctypes for array in [*arrays, action])), action
