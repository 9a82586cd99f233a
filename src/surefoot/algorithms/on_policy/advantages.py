"""Advantage estimators, for the reward and all costs at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from surefoot.algorithms.on_policy.advantage_config import AdvantageConfig
from surefoot.core.trajectory import RolloutBatch, StepAnnotations
from surefoot.jax_utils.arrays import compute_moments, flatten_time_axis, get_unroll_factor, safe_divide

MAX_FINAL_DEVIATION = 4.0  # root mean square over the truncating steps, in standard deviations of all steps


def select_bootstraps(
    signals: Float[Array, "TN K"],
    truncated: Bool[Array, " TN"],
    sample_weights: Float[Array, " TN"],
    config: AdvantageConfig,
) -> Bool[Array, " K"]:
    """Return whether each signal is bootstrapped at this batch's truncations.

    Ending a sum at a truncation gives the last steps TD errors as large as the values, whose noise can exceed
    that of all the other steps. In a long episode the bias of bootstrapping is smaller than that noise,
    unless the truncating step pays for the final state, as a harvest does. Such a step is an outlier.
    """
    mean, std = compute_moments(signals, sample_weights)
    final_weights = safe_divide(sample_weights * truncated, sample_weights @ truncated)
    squared_deviations = final_weights @ safe_divide(signals - mean, std) ** 2
    return config.bootstraps | (config.may_bootstrap & (squared_deviations <= MAX_FINAL_DEVIATION**2))


def compute_td_errors(
    signals: Float[Array, "T N K"],
    values: Float[Array, "T N K"],
    final_values: Float[Array, "T N K"],
    terminated: Bool[Array, "T N"],
    truncated: Bool[Array, "T N"],
    discounts: Float[Array | np.ndarray, " K"],
    bootstraps: Bool[Array | np.ndarray, " K"],
) -> Float[Array, "T N K"]:
    """Return the temporal-difference errors δ_t = signal_t + γ·V(s_{t+1}) − V(s_t).

    Args:
        signals: The reward and the costs of each step.
        values: V(s_t).
        final_values: V(s_{t+1}), which is read only at truncations and in the last row.
        terminated: V(s_{t+1}) is 0 for every signal.
        truncated: V(s_{t+1}) is 0 for the signals that do not bootstrap.
        discounts: γ.
        bootstraps: Whether each signal's sum continues past a truncation.
    """
    terminated, truncated = terminated[..., None], truncated[..., None]
    next_values = jnp.concatenate([values[1:], final_values[-1:]])
    next_values = jnp.where(terminated, 0, jnp.where(truncated, final_values * bootstraps, next_values))
    return signals + discounts * next_values - values


def compute_centered_td_errors(
    values: Float[Array, "T N K"],
    final_values: Float[Array, "T N K"],
    sample_weights: Float[Array, " TN"],
    batch: RolloutBatch,
    annotations: StepAnnotations,
    config: AdvantageConfig,
) -> Float[Array, "T N K"]:
    """Return the TD errors of V + β·h, with each signal's offset β chosen so that their mean is 0.

    The mean value changes with every policy step, and a network that has to track it fits the differences
    between states poorly. TD errors are linear in the values, so β = −mean δ(V) / mean δ(h). The profile h
    is 1, or 1 − γ^(remaining steps) for a sum that ends at the time limit.

    For a limit per step (`config.is_differential`), the batch's mean cost is first subtracted from each
    step's cost. That gives differential TD errors, as in average-reward RL.
    """

    def compute_errors(signals: Array, values: Array, final_values: Array) -> Array:
        return compute_td_errors(
            signals,
            values,
            final_values,
            terminated=batch.terminated,
            truncated=batch.truncated,
            discounts=config.discounts,
            bootstraps=config.bootstraps,
        )

    def compute_offset_profile(elapsed: Int[Array, "T N"]) -> Float[Array, "T N K"]:
        remaining = jnp.maximum(config.horizon - elapsed, 0)[..., None]
        time_weight = jnp.where(config.bootstraps, 0, config.time_feature_weight)
        return 1 - time_weight - time_weight * jnp.expm1(remaining * jnp.log(config.discounts))

    increments, elapsed = annotations.increments, annotations.elapsed
    signals = increments - config.is_differential * (sample_weights @ flatten_time_axis(increments))
    errors = compute_errors(signals, values, final_values)
    profile_errors = compute_errors(
        jnp.zeros_like(signals), compute_offset_profile(elapsed), compute_offset_profile(elapsed + 1)
    )
    value_offsets = safe_divide(
        sample_weights @ flatten_time_axis(errors), -sample_weights @ flatten_time_axis(profile_errors)
    )
    return errors + profile_errors * value_offsets


def compute_gae(
    td_errors: Float[Array, "T N K"], ended: Bool[Array, "T N"], decays: Float[Array, " K"]
) -> Float[Array, "T N K"]:
    """Return generalized advantage estimates (Schulman et al., 2016), A_t = Σ_j (γλ)ʲ·δ_{t+j}.

    Args:
        td_errors: δ.
        ended: The last step of each episode, at which the sum stops.
        decays: γλ.
    """

    def accumulate(next_advantage: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, decay = row
        advantage = td_error + decay * next_advantage
        return advantage, advantage

    rows = td_errors, jnp.where(ended[..., None], 0, decays)
    initial = jnp.zeros_like(td_errors[0])
    return jax.lax.scan(accumulate, initial, rows, reverse=True, unroll=get_unroll_factor())[1]


def subtract_paired_control_variate(
    advantages: Float[Array, "TN K"], sample_weights: Float[Array, " TN"], num_envs: int
) -> Float[Array, "TN K"]:
    """Return A − β·A′, where the control variate A′ is the centered advantage of the paired environment.

    Environments 2i and 2i + 1 use common random numbers and independent action noise (the setting `twins`).
    A′ is therefore correlated with the environment's noise and independent of the action, and subtracting it
    reduces variance without bias. β = Cov(A, A′)/Var(A′), clipped to [0, 1]. An unpaired environment has
    A′ = 0.
    """
    centered = jnp.where(sample_weights[:, None] > 0, advantages - sample_weights @ advantages, 0)
    by_env = centered.reshape(-1, num_envs, centered.shape[1])
    padded = jnp.pad(by_env, [(0, 0), (0, num_envs % 2), (0, 0)])
    controls = padded[:, np.arange(num_envs) ^ 1].reshape(centered.shape)
    scaled = safe_divide(controls, jnp.abs(controls).max(axis=0))  # squares of raw values could overflow
    coefficients = safe_divide(sample_weights @ (scaled * centered), sample_weights @ (scaled * controls))
    return advantages - jnp.clip(coefficients, 0, 1) * controls
