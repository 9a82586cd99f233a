"""The running moments of the observations, from every step of each batch."""

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from surefoot.core.arrays import divide_or_zero
from surefoot.core.trajectory import RolloutBatch
from surefoot.inference.arrays import get_namespace
from surefoot.jax_utils.arrays import flatten_time_axis, get_chunk_row_count, map_chunks, to_float64
from surefoot.jax_utils.compiled_function import jit_if_large
from surefoot.policies.normalization import ObservationMoments

#: A batch's weight grows as its index to this power, so that the states of the first policies are forgotten.
RECENCY_EXPONENT = 2


def update_observation_moments(moments: ObservationMoments, batch: RolloutBatch) -> ObservationMoments:
    """Include the n valid steps of `batch`, after N earlier steps, by polynomial-decay averaging.

    With η = 1 + `RECENCY_EXPONENT`, f = ηn/(N + ηn) and δ = batch mean − mean:

        mean' = mean + f·δ,    variance' = (1 − f)·(variance + f·δ²) + f·batch variance.
    """
    count, origin, total, squared_total = map(to_float64, _sum_deviations(batch.obs, batch.valid))
    xp, weight = get_namespace(count), (1 + RECENCY_EXPONENT) * count
    offset = divide_or_zero(total, count, xp)
    variance = xp.maximum(divide_or_zero(squared_total, count, xp) - offset**2, 0)
    fraction, delta = (
        divide_or_zero(weight, moments.sample_count + weight, xp),
        origin + offset - moments.mean,
    )
    return ObservationMoments(
        sample_count=moments.sample_count + count.astype(np.int64),
        mean=moments.mean + fraction * delta,
        variance=(1 - fraction) * (moments.variance + fraction * delta**2) + fraction * variance,
    )


@jit_if_large
def _sum_deviations(
    obs: Shaped[Array, "T N D"], valid: Bool[Array, "T N"]
) -> tuple[Int[Array, ""], Float[Array, " D"], Float[Array, " D"], Float[Array, " D"]]:
    """Return the count, a valid row, and the sums of the deviations from that row and of their squares.

    Subtracting the row gives a constant entry a variance of exactly 0.
    """
    xp = get_namespace(obs)
    rows, is_valid = flatten_time_axis(obs), flatten_time_axis(valid)
    origin = xp.where(is_valid.any(), rows[is_valid.argmax()], 0).astype(np.float64)

    def sum_chunk(chunk: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        deviations = xp.where(chunk[1][:, None], chunk[0] - origin, 0)
        return (deviations.sum(axis=0), (deviations**2).sum(axis=0)), None

    chunk_size = len(rows) if xp is np else get_chunk_row_count(rows.shape[1])
    (total, squared_total), _ = map_chunks(sum_chunk, (rows, is_valid), chunk_size)
    return is_valid.sum(), origin, total, squared_total
