"""Variance reduction for a batch whose environments belong to several scenarios.

The critic may know the scenario although the policy does not (an asymmetric actor-critic). A limit's column
has no cost in the other scenarios, so its true advantage there is 0, and any estimate is only noise.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from surefoot.jax_utils.arrays import safe_divide


class ScenarioLayout:
    """`env_counts` has the number of consecutive environments of each of S scenarios, and may be empty."""

    def __init__(self, env_counts: tuple[int, ...]) -> None:
        self.scenario_count = len(env_counts)
        self._indicators = np.repeat(np.eye(self.scenario_count, dtype=np.float32), env_counts, axis=0)

    def append_indicators(self, features: Float[Array, "*T N F"]) -> Float[Array, "*T N F+S"]:
        """Append the one-hot scenario of each environment."""
        if not self.scenario_count:
            return features
        indicators = jnp.broadcast_to(self._indicators, (*features.shape[:-1], self.scenario_count))
        return jnp.concatenate([features, indicators], axis=-1)

    def mask_advantages(
        self, advantages: Float[Array, "TN K"], sample_weights: Float[Array, " TN"]
    ) -> Float[Array, "TN K"]:
        """Center each limit's column within its own scenario, and set it to 0 in the others."""
        if not self.scenario_count:
            return advantages
        env_count, limit_count = len(self._indicators), (advantages.shape[1] - 1) // self.scenario_count
        env_masks = np.hstack([np.ones((env_count, 1), np.float32), self._indicators.repeat(limit_count, 1)])
        masks = jnp.tile(env_masks, (len(advantages) // env_count, 1))
        return masks * (
            advantages - safe_divide(sample_weights @ (masks * advantages), sample_weights @ masks)
        )
