"""Action distributions, as functions of a parameter vector in which the Fisher matrix is diagonal.

Shapes: `...` is any batch shape, O the number of parameters, and A the number of action elements. `sample` is
a deterministic function of the noise from `draw_noise`, and returns the mode for zero noise.
`select_actions` is `sample` for a network's outputs, and skips what a sample does not need. Every method
takes NumPy and JAX arrays.
"""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.inference.arrays import get_namespace, log_softmax, to_constant

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from surefoot.core.trajectory import Array

_STANDARD_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
#: The logit of an invalid action. It is finite so that 0·logit is 0.
MASKED_LOGIT = -1e30
#: Below this log standard deviation, float32 actions no longer resolve the noise.
MIN_LOG_STD = -8.0
#: Scales the network's log σ outputs, so that a truncated conjugate gradient solve moves μ before σ.
LOG_STD_OUTPUT_SCALE = 0.5

_MIN_LOG_STD, _LOG_STD_OUTPUT_SCALE = to_constant(MIN_LOG_STD), to_constant(LOG_STD_OUTPUT_SCALE)


@dataclass(frozen=True)
class Gaussian:
    """A diagonal normal distribution with the parameters [μ, log σ], so O = 2·A.

    Attributes:
        size: A.
        initial_std: σ where the network's outputs are 0.
    """

    size: int
    initial_std: float

    @property
    def parameter_count(self) -> int:
        return 2 * self.size

    def compute_parameters(
        self, outputs: Float[Array, "... O"], masks: Array | None
    ) -> Float[Array, "... O"]:
        """Convert a network's outputs to parameters. Continuous actions have no `masks`."""
        xp = get_namespace(outputs)
        mean, log_std_outputs = xp.split(outputs, 2, axis=-1)
        return xp.concatenate([mean, self._compute_log_std(log_std_outputs)], axis=-1)

    def select_actions(
        self, outputs: Float[Array, "... O"], masks: Array | None, noise: Float[Array, "... A"] | None
    ) -> Float[Array, "... A"]:
        mean = outputs[..., : self.size]
        if noise is None:
            return mean
        return mean + get_namespace(outputs).exp(self._compute_log_std(outputs[..., self.size :])) * noise

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Float[np.ndarray, "... A"]:
        return rng.standard_normal((*shape, self.size), np.float32)

    def sample(
        self, parameters: Float[Array, "... O"], noise: Float[Array, "... A"]
    ) -> Float[Array, "... A"]:
        """Return μ + σ·noise."""
        xp = get_namespace(parameters)
        mean, log_std = xp.split(parameters, 2, axis=-1)
        return mean + xp.exp(log_std) * noise

    def log_probability(
        self, parameters: Float[Array, "... O"], actions: Float[Array, "... A"]
    ) -> Float[Array, "..."]:
        """Return −Σ [½((a − μ)/σ)² + log σ], the log-density up to a constant."""
        xp = get_namespace(parameters)
        mean, log_std = xp.split(parameters, 2, axis=-1)
        return -(0.5 * ((actions - mean) * xp.exp(-log_std)) ** 2 + log_std).sum(axis=-1)

    def kl_divergence(self, old: Float[Array, "... O"], new: Float[Array, "... O"]) -> Float[Array, "..."]:
        """Return KL(old ‖ new) = Σ [½(r² − 1 + ((μ_old − μ_new)/σ_new)²) − log r], with r = σ_old/σ_new."""
        xp = get_namespace(old, new)
        mean_difference, log_std_ratio = xp.split(old - new, 2, axis=-1)
        squared_distance = (mean_difference * xp.exp(-new[..., self.size :])) ** 2
        return (0.5 * (xp.expm1(2 * log_std_ratio) + squared_distance) - log_std_ratio).sum(axis=-1)

    def entropy(self, parameters: Float[Array, "... O"]) -> Float[Array, "..."]:
        """Return the mean entropy per action element."""
        return _STANDARD_NORMAL_ENTROPY + parameters[..., self.size :].mean(axis=-1)

    def fisher_diagonal(self, parameters: Float[Array, "... O"]) -> Float[Array, "... O"]:
        """Return [1/σ², 2], the Fisher information of [μ, log σ]."""
        xp, log_std = get_namespace(parameters), parameters[..., self.size :]
        return xp.concatenate([xp.exp(-2 * log_std), xp.full_like(log_std, 2)], axis=-1)

    @functools.cached_property
    def _initial_log_std(self) -> Float[np.ndarray, ""]:
        return to_constant(math.log(self.initial_std))

    def _compute_log_std(self, outputs: Float[Array, "... A"]) -> Float[Array, "... A"]:
        return get_namespace(outputs).maximum(
            outputs * _LOG_STD_OUTPUT_SCALE + self._initial_log_std, _MIN_LOG_STD
        )


@dataclass(frozen=True)
class Categorical:
    """Independent categorical distributions. The parameters are their concatenated log-probabilities.

    Attributes:
        category_counts: The number of values of each action element. Their sum is O, and their maximum M.
    """

    category_counts: tuple[int, ...]

    @property
    def parameter_count(self) -> int:
        return sum(self.category_counts)

    def compute_parameters(
        self, outputs: Float[Array, "... O"], masks: Bool[Array, "... O"] | None
    ) -> Float[Array, "... O"]:
        """Return the log-softmax of a network's outputs over the valid values of each element."""
        logits = self._to_matrix(self._apply_masks(outputs, masks))
        padded = log_softmax(logits).reshape(*outputs.shape[:-1], self._category_mask.size)
        return padded if self._has_equal_counts else padded[..., np.flatnonzero(self._category_mask)]

    def select_actions(
        self,
        outputs: Float[Array, "... O"],
        masks: Bool[Array, "... O"] | None,
        noise: Float[Array, "... O"] | None,
    ) -> Int[Array, "... A"]:
        logits = self._apply_masks(outputs if noise is None else outputs + noise, masks)
        return self._to_matrix(logits).argmax(axis=-1)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Float[np.ndarray, "... O"]:
        return rng.gumbel(size=(*shape, self.parameter_count)).astype(np.float32)

    def sample(self, parameters: Float[Array, "... O"], noise: Float[Array, "... O"]) -> Int[Array, "... A"]:
        """Return argmax(log p + noise) for each element (the Gumbel-max trick)."""
        return self._to_matrix(parameters + noise).argmax(axis=-1)

    def log_probability(
        self, parameters: Float[Array, "... O"], actions: Int[Array, "... A"]
    ) -> Float[Array, "..."]:
        one_hot = actions[..., None] == np.arange(max(self.category_counts))
        xp = get_namespace(parameters, actions)
        return xp.where(one_hot, self._to_matrix(parameters), 0).sum(axis=(-2, -1))

    def kl_divergence(self, old: Float[Array, "... O"], new: Float[Array, "... O"]) -> Float[Array, "..."]:
        """Return KL(old ‖ new) = Σ p_old·(log p_old − log p_new), summed over the elements."""
        return (get_namespace(old).exp(old) * (old - new)).sum(axis=-1)

    def entropy(self, parameters: Float[Array, "... O"]) -> Float[Array, "..."]:
        """Return the mean entropy per action element."""
        xp = get_namespace(parameters)
        return -(xp.exp(parameters) * parameters).sum(axis=-1) / len(self.category_counts)

    def fisher_diagonal(self, parameters: Float[Array, "... O"]) -> Float[Array, "... O"]:
        """Return p. With J the Jacobian of log p, the Fisher matrix is Jᵀ·diag(p)·J."""
        return get_namespace(parameters).exp(parameters)

    @functools.cached_property
    def _has_equal_counts(self) -> bool:
        return len(set(self.category_counts)) == 1

    @functools.cached_property
    def _category_mask(self) -> Bool[np.ndarray, "A M"]:
        return np.arange(max(self.category_counts)) < np.array(self.category_counts)[:, None]

    @staticmethod
    def _apply_masks(
        logits: Float[Array, "... O"], masks: Bool[Array, "... O"] | None
    ) -> Float[Array, "... O"]:
        return logits if masks is None else get_namespace(logits, masks).where(masks, logits, MASKED_LOGIT)

    def _to_matrix(self, logits: Float[Array, "... O"]) -> Float[Array, "... A M"]:
        """Return one row for each element, padded with `MASKED_LOGIT`."""
        if self._has_equal_counts:
            return logits.reshape(*logits.shape[:-1], len(self.category_counts), self.category_counts[0])
        indices = self._category_mask.cumsum().reshape(self._category_mask.shape) - 1
        return get_namespace(logits).where(self._category_mask, logits[..., indices], MASKED_LOGIT)


@dataclass(frozen=True)
class Hybrid:
    """The product of a `Gaussian` and a `Categorical`, for actions with continuous and discrete elements.

    Parameters, noise, masks and actions are the Gaussian's columns followed by the categorical's. Actions are
    floating-point, and the masks of the Gaussian's columns are ignored.
    """

    gaussian: Gaussian
    categorical: Categorical

    @property
    def parameter_count(self) -> int:
        return self.gaussian.parameter_count + self.categorical.parameter_count

    def compute_parameters(
        self, outputs: Float[Array, "... O"], masks: Bool[Array, "... Z"] | None
    ) -> Float[Array, "... O"]:
        continuous, discrete = self._split_parameters(outputs)
        return _concatenate(
            self.gaussian.compute_parameters(continuous, None),
            self.categorical.compute_parameters(discrete, self._split_elements(masks)[1]),
        )

    def select_actions(
        self,
        outputs: Float[Array, "... O"],
        masks: Bool[Array, "... Z"] | None,
        noise: Float[Array, "... Z"] | None,
    ) -> Float[Array, "... A"]:
        continuous, discrete = self._split_parameters(outputs)
        normal, gumbel = self._split_elements(noise)
        return _concatenate(
            self.gaussian.select_actions(continuous, None, normal),
            self.categorical.select_actions(discrete, self._split_elements(masks)[1], gumbel),
        )

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Float[np.ndarray, "... Z"]:
        return _concatenate(self.gaussian.draw_noise(rng, shape), self.categorical.draw_noise(rng, shape))

    def sample(
        self, parameters: Float[Array, "... O"], noise: Float[Array, "... Z"]
    ) -> Float[Array, "... A"]:
        continuous, discrete = self._split_parameters(parameters)
        normal, gumbel = self._split_elements(noise)
        return _concatenate(
            self.gaussian.sample(continuous, normal), self.categorical.sample(discrete, gumbel)
        )

    def log_probability(
        self, parameters: Float[Array, "... O"], actions: Float[Array, "... A"]
    ) -> Float[Array, "..."]:
        continuous, discrete = self._split_parameters(parameters)
        values, indices = self._split_elements(actions)
        log_density = self.gaussian.log_probability(continuous, values)
        return log_density + self.categorical.log_probability(discrete, indices)

    def kl_divergence(self, old: Float[Array, "... O"], new: Float[Array, "... O"]) -> Float[Array, "..."]:
        continuous, discrete = zip(self._split_parameters(old), self._split_parameters(new), strict=True)
        return self.gaussian.kl_divergence(*continuous) + self.categorical.kl_divergence(*discrete)

    def entropy(self, parameters: Float[Array, "... O"]) -> Float[Array, "..."]:
        """Return the sum of the two factors' mean entropies per element."""
        continuous, discrete = self._split_parameters(parameters)
        return self.gaussian.entropy(continuous) + self.categorical.entropy(discrete)

    def fisher_diagonal(self, parameters: Float[Array, "... O"]) -> Float[Array, "... O"]:
        continuous, discrete = self._split_parameters(parameters)
        return _concatenate(
            self.gaussian.fisher_diagonal(continuous), self.categorical.fisher_diagonal(discrete)
        )

    def _split_parameters(self, parameters: Float[Array, "... O"]) -> tuple[Array, Array]:
        count = self.gaussian.parameter_count
        return parameters[..., :count], parameters[..., count:]

    def _split_elements(self, array: Array | None) -> tuple[Array, Array]:
        if array is None:
            return None, None
        return array[..., : self.gaussian.size], array[..., self.gaussian.size :]


def create_distribution(actions: ActionSpec, initial_std: float) -> Gaussian | Categorical | Hybrid:
    gaussian = Gaussian(actions.continuous_size, initial_std)
    if actions.is_continuous:
        return gaussian
    categorical = Categorical(actions.discrete_category_counts)
    return Hybrid(gaussian, categorical) if actions.continuous_size else categorical


def _concatenate(continuous: Float[Array, "... X"], discrete: Array) -> Float[Array, "... Y"]:
    xp = get_namespace(continuous, discrete)
    return xp.concatenate([continuous, discrete.astype(continuous.dtype)], axis=-1)
