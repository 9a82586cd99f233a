"""Batched conjugate gradients (Hestenes and Stiefel, 1952), on NumPy or JAX arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float

#: K vectors of P entries, one per row.
type VectorBatch = Float[np.ndarray | Array, "K P"]


class ConjugateGradient(NamedTuple):
    """The iteration state for H·x = b, with one right-hand side b per row. The caller runs the loop.

    Attributes:
        solution: The current iterate x.
        residual: r = b − H·x.
        direction: The search direction p.
    """

    solution: VectorBatch
    residual: VectorBatch
    direction: VectorBatch

    @staticmethod
    def initialize(right_hand_sides: VectorBatch) -> ConjugateGradient:
        """Return the state at x = 0."""
        return ConjugateGradient(
            solution=0 * right_hand_sides, residual=right_hand_sides, direction=right_hand_sides
        )

    def step(
        self, matvec: Callable[[VectorBatch], VectorBatch], squared_tolerance: float
    ) -> ConjugateGradient:
        """Run one iteration, without branches so that JAX can trace it.

            α = r·r / pᵀHp,  x′ = x + αp,  r′ = r − αHp,  β = r′·r′ / r·r,  p′ = r′ + βp

        Args:
            matvec: Multiplies each row by the symmetric positive definite H.
            squared_tolerance: A row has converged, and its x is kept, once r·r is at most this.

        Returns:
            The next state.
        """
        product = matvec(self.direction)
        squared_residual = _dot_rows(self.residual, self.residual)
        curvature = _dot_rows(self.direction, product)
        active = (squared_residual > squared_tolerance) & (curvature > 0)
        alpha = active * squared_residual / (active * curvature + ~active)
        residual = self.residual - alpha * product
        beta = active * _dot_rows(residual, residual) / (squared_residual + ~active)
        return ConjugateGradient(
            solution=self.solution + alpha * self.direction,
            residual=residual,
            direction=residual + beta * self.direction,
        )


def _dot_rows(left: VectorBatch, right: VectorBatch) -> Float[np.ndarray | Array, "K 1"]:
    return (left * right).sum(axis=1, keepdims=True)
