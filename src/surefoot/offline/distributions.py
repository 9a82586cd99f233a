"""A policy's action distribution at each logged step, in NumPy and in the units of the log.

A value model is linear in features of the action, Q(s, a) = coefficients(s) · φ(a), so its mean under a
distribution is exact. φ is one-hot for discrete actions, and (1, a) for continuous ones.

Shapes: N steps, J joint discrete actions, A continuous coordinates, O features, M support points.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.offline.dataset import Batch
from surefoot.offline.kernels import MAX_WEIGHT

if TYPE_CHECKING:
    from jaxtyping import Float, Int

#: Draws from a Gaussian policy at each step, in antithetic pairs, so that a linear Q is averaged exactly.
GAUSSIAN_POINT_COUNT = 8
MAX_LOG_RATIO = math.log(MAX_WEIGHT)

type Coefficients = Float[np.ndarray, "N O"]


class SupportPoints(NamedTuple):
    """Actions whose mass-weighted mean of any function is unbiased for its mean under a policy π.

    Attributes:
        masses: The weight of each point.
        ratios: π / μ at each point, for the logging policy μ; infinite where μ is 0.
        actions: The points, or None if they are all discrete actions.
    """

    masses: Float[np.ndarray, "N M"]
    ratios: Float[np.ndarray, "N M"]
    actions: Float[np.ndarray, "N M A"] | None = None

    def compute_values(self, coefficients: Coefficients) -> Float[np.ndarray, "N M"]:
        if self.actions is None:
            return coefficients
        return coefficients[:, :1] + np.einsum("na,nma->nm", coefficients[:, 1:], self.actions)


class CategoricalSteps(NamedTuple):
    probabilities: Float[np.ndarray, "N J"]

    def compute_log_probabilities(self, actions: Int[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
        with np.errstate(divide="ignore"):
            return np.log(self.compute_action_values(self.probabilities, actions))

    def compute_action_values(
        self, coefficients: Coefficients, actions: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, " N"]:
        return coefficients[np.arange(len(actions)), actions]

    def compute_state_values(self, coefficients: Coefficients) -> Float[np.ndarray, " N"]:
        return np.einsum("nj,nj->n", self.probabilities, coefficients)

    def draw_points(self, logging: Distribution, rng: np.random.Generator) -> SupportPoints:
        assert isinstance(logging, CategoricalSteps)
        ratios = np.full(self.probabilities.shape, np.inf)
        np.divide(self.probabilities, logging.probabilities, out=ratios, where=logging.probabilities > 0)
        return SupportPoints(self.probabilities, ratios)


class GaussianSteps(NamedTuple):
    """The distribution of an action before it is clipped to its bounds."""

    mean: Float[np.ndarray, "N A"]
    std: Float[np.ndarray, "N A"]

    def compute_log_probabilities(self, actions: Float[np.ndarray, "*M N A"]) -> Float[np.ndarray, "*M N"]:
        noise = (actions - self.mean) / self.std
        normalizers = np.log(math.sqrt(2 * math.pi) * self.std).sum(axis=-1)
        return -0.5 * np.einsum("...a,...a->...", noise, noise) - normalizers

    def compute_action_values(
        self, coefficients: Coefficients, actions: Float[np.ndarray, "N A"]
    ) -> Float[np.ndarray, " N"]:
        return coefficients[:, 0] + np.einsum("na,na->n", coefficients[:, 1:], actions)

    def compute_state_values(self, coefficients: Coefficients) -> Float[np.ndarray, " N"]:
        return self.compute_action_values(coefficients, self.mean)

    def draw_points(self, logging: Distribution, rng: np.random.Generator) -> SupportPoints:
        noise = rng.standard_normal((GAUSSIAN_POINT_COUNT // 2, *self.mean.shape))
        actions = self.mean + self.std * np.concatenate([noise, -noise])
        log_ratios = self.compute_log_probabilities(actions) - logging.compute_log_probabilities(actions)
        ratios = np.exp(np.clip(log_ratios.T, -MAX_LOG_RATIO, MAX_LOG_RATIO), order="C")
        return SupportPoints(np.full(ratios.shape, 1 / GAUSSIAN_POINT_COUNT), ratios, actions.swapaxes(0, 1))


type Distribution = CategoricalSteps | GaussianSteps
#: A policy, bound to one dataset.
type ActionModel = Callable[[Batch], Distribution]
