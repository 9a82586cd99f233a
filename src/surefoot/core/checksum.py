"""The checksum of a checkpoint's arrays."""

import hashlib

import numpy as np


def compute_checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for key in sorted(arrays):
        digest.update(arrays[key].tobytes())
    return digest.hexdigest()
