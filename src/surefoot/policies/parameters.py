"""The values of a network policy that training changes."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.core.stored_keys import stored_as
from surefoot.policies.normalization import NormalizerParameters

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.core.trajectory import Array


@stored_as(weights="weights", normalizer="scaling")
class PolicyParameters(NamedTuple):
    weights: Float[Array, " P"]  # the network's P weights, flattened
    normalizer: NormalizerParameters

    def to_numpy(self) -> PolicyParameters:
        return PolicyParameters(
            np.asarray(self.weights), NormalizerParameters(*map(np.asarray, self.normalizer))
        )
