"""Means of the return and of each limited quantity, from episodes or segments of steps.

The samples may be traced by JAX. Those of length 0 are padding.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.constraints.limit import Limits, get_constraints
from surefoot.core.arrays import divide_or_zero
from surefoot.core.trajectory import Array, EpisodeStatistics

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


class MeanEstimate(NamedTuple):
    """One entry for the return and one for each limit. Entries whose `sample_count` is 0 are undefined.

    Attributes:
        mean: The estimate.
        variance: The variance of one sample.
        sample_count: The number of samples.
        steps: The number of steps in those samples.
        variance_inflation: The design effect, from 1 to 2, of pairing environments by common random numbers.
    """

    mean: Float[Array, " K"]
    variance: Float[Array, " K"]
    sample_count: Float[Array, " K"]
    steps: Float[Array, " K"]
    variance_inflation: Float[Array, " K"]

    @property
    def step_variance(self) -> Float[Array, " K"]:
        """The variance per step: a mean over n steps has variance `step_variance` / n.

        This assumes independent samples, as in an evaluation. For paired environments, multiply it by
        `variance_inflation`.
        """
        return self.variance * self.steps / self.sample_count.clip(1)


def to_limit_units(samples: EpisodeStatistics, limits: Limits) -> Float[Array, "n columns"]:
    """Return `samples.values`, with the column of each limit per step divided by the sample's length."""
    per_step = [False, *(constraint.is_per_step for constraint in get_constraints(limits))]
    per_step += [False] * (samples.values.shape[1] - len(per_step))  # totals that are only logged
    xp = samples.values.__array_namespace__()
    return samples.values / xp.where(np.array(per_step), samples.lengths[:, None], 1)


def compute_influence_values(
    samples: EpisodeStatistics, per_step: Bool[np.ndarray, " K"]
) -> Float[Array, "n K"]:
    """Return values whose sample mean is each estimate, and whose sample variance gives its error.

    A mean per step is the ratio estimator m = Σ x_i / Σ T_i, which the delta method linearizes to
    m + (x_i - m T_i) / mean(T). The other columns are the samples themselves.
    """
    xp, lengths = samples.values.__array_namespace__(), samples.lengths[:, None]
    weights = xp.where(per_step, lengths, lengths > 0)
    mean = divide_or_zero(samples.values.sum(axis=0), weights.sum(axis=0), xp)
    inverse_mean_length = divide_or_zero((lengths > 0).sum(), lengths.sum(), xp)
    linearized = mean + (samples.values - mean * weights) * inverse_mean_length
    return xp.where(per_step & (lengths > 0), linearized, samples.values)


def estimate_means(samples: EpisodeStatistics, per_step: Bool[np.ndarray, " K"]) -> MeanEstimate:
    """Estimate each column's mean per sample or, where `per_step` is True, per step."""
    xp, is_sample = samples.values.__array_namespace__(), samples.lengths > 0
    values, count = compute_influence_values(samples, per_step), is_sample.sum() * np.ones(len(per_step))
    mean = divide_or_zero(values.sum(axis=0), count, xp)
    residuals = (values - mean) * is_sample[:, None]
    squared_sum = (residuals**2).sum(axis=0)
    # The cluster-robust variance of the mean, with pairs as clusters, over its i.i.d. variance.
    cross_sum = _sum_pair_products(residuals, xp.where(is_sample, samples.env_indices, -1))
    return MeanEstimate(
        mean=mean,
        variance=divide_or_zero(squared_sum, count - 1, xp),
        sample_count=count,
        steps=samples.lengths.sum() * np.ones(len(per_step)),
        variance_inflation=xp.maximum(1 + divide_or_zero(2 * cross_sum, squared_sum, xp), 1),
    )


def _sum_pair_products(residuals: Float[Array, "n K"], env_indices: Int[Array, " n"]) -> Float[Array, " K"]:
    """Sum the products of the k-th samples of environments 2i and 2i + 1, over each i and k."""
    xp = residuals.__array_namespace__()
    order = xp.argsort(env_indices, stable=True)
    residuals, envs = residuals[order], env_indices[order]
    starts = xp.searchsorted(envs, envs)
    partners = starts[starts - 1] + xp.arange(len(envs)) - starts  # of equal rank in the preceding block
    partners = xp.minimum(partners, len(envs) - 1)
    is_paired = (envs % 2 == 1) & (envs[partners] == envs - 1)
    return (is_paired[:, None] * residuals * residuals[partners]).sum(axis=0)
