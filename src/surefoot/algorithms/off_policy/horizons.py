"""The discount follows the plant: a long horizon counts as far as the twin critics agree on its effect.

With Q₁ at a short horizon and Q₂ at a long one, the policy follows

    Q = Q₁ + clip(2ρ, 0, 1)·(Q₂ − Q₁)

ρ is the correlation between the twins' estimates of how an action changes Q₂ − Q₁. In a plant that settles
in a few steps that change is estimation noise, and ρ is near 0. Where actions have late effects, the twins
agree on them. Costs always use Q₂, since a short-sighted gradient can leave a limit violated.

Shapes: S states, G discounts and K signals.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.config import AlgorithmConfig
from surefoot.core.trajectory import Array
from surefoot.jax_utils.arrays import safe_divide

HORIZONS = np.array([10, 100])  # 1/(1 − γ), in steps
HORIZON_COUNT = len(HORIZONS)
FULL_RELIABILITY = 0.5


def choose_discounts(
    config: AlgorithmConfig, is_discounted: Bool[np.ndarray, " K"], max_episode_steps: int
) -> Float[np.ndarray, "G K"]:
    """Return each output's γ. `config.discount` fixes the reward's, and a discounted limit has its own.

    A certificate scores undiscounted totals, so the last γ approaches 1 where episodes are shorter than its
    horizon h: 1 − γ = min(`max_episode_steps`/h, 1)²/h.
    """
    rates = 1 / HORIZONS
    if max_episode_steps:
        rates[-1] *= min(max_episode_steps * rates[-1], 1) ** 2
    is_fixed = np.append(config.discount is not None, is_discounted[1:])
    return np.where(is_fixed, config.limit_discount, 1 - rates[:, None]).astype(np.float32)


def measure_reliability(action_effects: Float[Array, "2 S G K"]) -> Float[Array, "G-1 K"]:
    """Return ρ = 2·Σ d₁d₂ / Σ(d₁² + d₂²), where dᵢ is the part of twin i's effects that a horizon adds."""
    added = jnp.diff(action_effects, axis=2)
    added = safe_divide(added, jnp.abs(added).max(axis=(0, 1)))
    return safe_divide(2 * (added[0] * added[1]).sum(axis=0), (added**2).sum(axis=(0, 1)))


def get_horizon_weights(reliabilities: Float[Array, "G-1 K"]) -> Float[Array, "G-1 K"]:
    is_reward = np.arange(reliabilities.shape[-1]) == 0
    return (reliabilities / FULL_RELIABILITY).clip(0, 1) * is_reward + ~is_reward


def blend_horizons(
    values: Float[Array, "... G K"], reliabilities: Float[Array, "G-1 K"]
) -> Float[Array, "... K"]:
    return values[..., 0, :] + (get_horizon_weights(reliabilities) * jnp.diff(values, axis=-2)).sum(axis=-2)
