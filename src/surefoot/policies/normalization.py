"""Observation normalization: running moments, and the features that a network receives.

Shapes: N packed observations of size D, and F features.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.core.arrays import divide_or_zero
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.stored_keys import stored_as
from surefoot.inference.arrays import get_namespace, to_constant

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

    from surefoot.core.trajectory import Array

#: Standardized inputs are clipped to this many standard deviations.
MAX_NORMALIZED_INPUT = 10.0
#: An entry with a smaller variance counts as constant, which keeps 1 / std finite in float32.
MIN_VARIANCE = 1e-70
#: Slices are faster than one gather, but a program's compilation time grows with their number.
MAX_FEATURE_BLOCKS = 8

_LOWER_CLIP, _UPPER_CLIP = to_constant(-MAX_NORMALIZED_INPUT), to_constant(MAX_NORMALIZED_INPUT)


@stored_as(mean="mean", inverse_std="gain")
class NormalizerParameters(NamedTuple):
    """The map (x − mean)·inverse_std. `inverse_std` is 0 for an entry that has been constant."""

    mean: Float[Array, " D"]
    inverse_std: Float[Array, " D"]

    def fill_unset_from(self, newer: NormalizerParameters) -> NormalizerParameters:
        """Return these parameters, with those of `newer` where `inverse_std` is 0."""
        xp = get_namespace(*self, *newer)
        return NormalizerParameters(
            *(xp.where(self.inverse_std > 0, *pair) for pair in zip(self, newer, strict=True))
        )


@stored_as(sample_count="seen", mean="mean", variance="variance")
class ObservationMoments(NamedTuple):
    """The running mean and variance of packed observations, in float64."""

    sample_count: int
    mean: Float[Array, " D"]
    variance: Float[Array, " D"]

    @staticmethod
    def empty(spec: ObservationSpec) -> ObservationMoments:
        return ObservationMoments(sample_count=0, mean=np.zeros(spec.size), variance=np.zeros(spec.size))

    def update(self, packed: Shaped[np.ndarray, "N D"]) -> ObservationMoments:
        """Return the moments with the batch `packed` included (the parallel algorithm of Chan et al.).

        With f the batch's fraction of all samples and δ = batch mean − mean:

            mean' = mean + f·δ,    variance' = (1 − f)·(variance + f·δ²) + f·batch variance.
        """
        if not len(packed):
            return self
        packed, sample_count = packed.astype(np.float64), self.sample_count + len(packed)
        fraction, delta = len(packed) / sample_count, packed.mean(axis=0) - self.mean
        variance = (1 - fraction) * (self.variance + fraction * delta**2) + fraction * packed.var(axis=0)
        return ObservationMoments(sample_count, self.mean + fraction * delta, variance)

    def to_normalizer(self, spec: ObservationSpec) -> NormalizerParameters:
        xp = get_namespace(self.variance)
        # An embedding at unit variance would fill the trust region with its gradient noise.
        factors = [leaf.size if leaf.kind == "embedding" else 1 for leaf in spec.leaves]
        variance = self.variance * np.repeat(factors, [leaf.size for leaf in spec.leaves])
        for leaf, columns in zip(spec.leaves, spec.columns, strict=True):
            if leaf.kind == "image":  # a scale per pixel would amplify the noise of nearly constant pixels
                is_pixel = np.zeros(spec.size, bool)
                is_pixel[columns] = True
                variance = xp.where(is_pixel, variance[columns].mean(), variance)
        inverse_std = divide_or_zero(1, xp.sqrt(variance) * (variance > MIN_VARIANCE), xp)
        return NormalizerParameters(self.mean.astype(np.float32), inverse_std.astype(np.float32))


def compute_features(
    spec: ObservationSpec, normalizer: NormalizerParameters, packed: Shaped[Array, "... D"]
) -> Float[Array, "... F"]:
    """Return a network's inputs: real values standardized and clipped, and categories one-hot encoded."""
    standardized = ((packed - normalizer.mean) * normalizer.inverse_std).clip(_LOWER_CLIP, _UPPER_CLIP)
    if not spec.has_categories:
        return standardized
    if len(spec.feature_blocks) > MAX_FEATURE_BLOCKS:
        sources, tested = spec.feature_sources
        one_hot = (packed[..., sources] == tested).astype(standardized.dtype)
        return get_namespace(standardized).where(tested < 0, standardized[..., sources], one_hot)
    blocks = [
        standardized[..., columns]
        if values is None
        else (packed[..., columns] == values).astype(standardized.dtype)
        for columns, values in spec.feature_blocks
    ]
    return get_namespace(standardized).concatenate(blocks, axis=-1)
