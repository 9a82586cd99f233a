"""`load`, which imports no JAX unless the policy has a user's network."""

import os
from collections.abc import Callable
from typing import Any

from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_path
from surefoot.policies.base import Policy
from surefoot.policies.decoding import decode_policy
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.file_names import POLICY_FILE


def load(
    path: str | os.PathLike[str],
    seed: int | None = None,
    network: NetworkFactory | None = None,
    start_policy: Callable[[Any], Any] | None = None,
) -> Policy:
    """Load a saved policy. No code that the run's files name is imported.

    Args:
        path: A run directory or a policy file.
        seed: Seeds the policy's action sampling.
        network: The run's `network=`, if it had one.
        start_policy: The function from which the run or CPI started, if the policy is or contains it.
    """
    file = validate_path("path", path)
    file = file / POLICY_FILE if file.is_dir() else file
    try:
        return decode_policy(file.read_bytes(), seed, network, start_policy)
    except (OSError, BadInput) as error:
        raise BadInput(f"Cannot load {file}: {getattr(error, 'strerror', error)}") from error.__cause__
