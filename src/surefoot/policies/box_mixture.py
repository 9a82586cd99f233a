"""Sampling from a mixture whose action space is a Box.

The noise has A + 1 standard normal values: A for the component's action, and one that selects the component.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float

    from surefoot.core.trajectory import Array

#: tanh(a·z + b·z³) is erf(z/√2) within 4e-4 (Page, 1977), and uses only operations that can be exported.
_ERF_LINEAR_COEFFICIENT, _ERF_CUBIC_COEFFICIENT = 0.7978845608, 0.0356774081


def sample_box_mixture(
    weights: Sequence[float],
    sample_component: Callable[[int, Float[Array, "N A"]], Float[Array, "N A"]],
    noise: Float[Array, "N A+1"],
    xp: ModuleType = np,
) -> Float[Array, "N A"]:
    """Return the encoded actions of one component for each row, drawn with the probabilities `weights`.

    The components partition |z| in order of decreasing weight, so zero noise selects the heaviest.

    Args:
        weights: The probability of each component.
        sample_component: From a component's index and the action noise to its encoded actions.
        noise: Standard normal values. The last column is z.
        xp: `numpy` or `jax.numpy`.
    """
    heaviest, *others = sorted(range(len(weights)), key=lambda index: -weights[index])
    action_noise, selector = noise[:, :-1], xp.abs(noise[:, -1:])
    actions = sample_component(heaviest, action_noise)
    for rank, index in enumerate(others):
        tail_probability = sum(weights[later] for later in others[rank:])
        threshold = -NormalDist().inv_cdf(tail_probability / 2)
        actions = xp.where(selector > threshold, sample_component(index, action_noise), actions)
    return actions


def normal_to_uniform(noise: Float[Array, "N A"], xp: ModuleType = np) -> Float[Array, "N A"]:
    """Map standard normal values to values that are uniform on [-1, 1], within 2e-4 in distribution."""
    return xp.tanh(noise * (_ERF_LINEAR_COEFFICIENT + _ERF_CUBIC_COEFFICIENT * noise * noise))
