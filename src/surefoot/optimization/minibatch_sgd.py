"""Minibatch Adam (Kingma and Ba, 2015) on a flat weight vector, as one `lax.scan`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

type Weights = Float[Array | np.ndarray, " P"]

REGRESSION_MINIBATCH_SIZE = 256
REGRESSION_STEPS_PER_CALL = 100  # the fixed length of the compiled scan
REGRESSION_LEARNING_RATE = 3e-3  # initial; it decays linearly to 0


@dataclass(frozen=True)
class MinibatchAdam:
    """Adam, with gradients clipped to the global norm `max_gradient_norm` unless that is None."""

    max_gradient_norm: float | None = None

    def init(self, weights: Weights) -> optax.OptState:
        """Return the initial state, which is all zeros, without compiling anything."""
        shapes = jax.eval_shape(self._build_transformation().init, weights)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def minimize(
        self,
        compute_loss: Callable[[Weights, PyTree], Float[Array, ""]],
        weights: Weights,
        state: optax.OptState,
        minibatches: PyTree,
        *,
        learning_rate: ArrayLike,
    ) -> tuple[Weights, optax.OptState]:
        """Take one step for each minibatch. Call it inside a compiled function.

        Args:
            compute_loss: The scalar loss of `(weights, minibatch)`.
            weights: The initial weights.
            state: From `init` or from an earlier call.
            minibatches: Arrays whose leading axis is the step: row indices, or the rows themselves.
            learning_rate: A scalar, which may be traced.

        Returns:
            The weights and the optimizer's state after the last step.
        """
        transformation = self._build_transformation()

        def take_step(
            carry: tuple[Weights, optax.OptState], minibatch: PyTree
        ) -> tuple[tuple[Weights, optax.OptState], None]:
            weights, state = carry
            direction, state = transformation.update(jax.grad(compute_loss)(weights, minibatch), state)
            return (weights - learning_rate * direction, state), None

        return jax.lax.scan(take_step, (weights, state), minibatches)[0]

    def _build_transformation(self) -> optax.GradientTransformation:
        # An element's position in the chain is part of its key in checkpoints.
        if self.max_gradient_norm is None:
            return optax.chain(optax.scale_by_adam())
        return optax.chain(optax.clip_by_global_norm(self.max_gradient_norm), optax.scale_by_adam())


class Regression:
    """Supervised fitting to a dataset on the host. It compiles once, whatever the dataset's size.

    `compute_loss(weights, constants, *columns)` is the mean loss over a minibatch of rows.
    """

    def __init__(self, compute_loss: Callable[..., Float[Array, ""]], rng: np.random.Generator) -> None:
        self._compute_loss, self._rng, self._adam = compute_loss, rng, MinibatchAdam()
        self._compiled_minimize = jax.jit(self._minimize)

    def fit(
        self, weights: Weights, constants: PyTree, columns: tuple[np.ndarray | None, ...], steps: int
    ) -> Float[np.ndarray, " P"]:
        """Return the weights after about `steps` steps on rows of `columns`, sampled with replacement."""
        call_count = max(steps // REGRESSION_STEPS_PER_CALL, 1)
        row_count = len(jax.tree.leaves(columns)[0])
        state = self._adam.init(weights)
        for decay in np.linspace(1, 0, call_count, endpoint=False, dtype=np.float32):
            rows = self._rng.integers(row_count, size=(REGRESSION_STEPS_PER_CALL, REGRESSION_MINIBATCH_SIZE))
            minibatches = tuple(None if column is None else column[rows] for column in columns)
            weights, state = self._compiled_minimize(
                weights, state, constants, minibatches, REGRESSION_LEARNING_RATE * decay
            )
        return np.asarray(weights)

    def _minimize(
        self,
        weights: Weights,
        state: optax.OptState,
        constants: PyTree,
        minibatches: PyTree,
        learning_rate: Float[Array, ""],
    ) -> tuple[Weights, optax.OptState]:
        return self._adam.minimize(
            lambda weights, columns: self._compute_loss(weights, constants, *columns),
            weights,
            state,
            minibatches,
            learning_rate=learning_rate,
        )
