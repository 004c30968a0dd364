"""Dense symmetric systems: one matrix by Cholesky, or a path of ridges by one ``eigh``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxtl._src.core.tracing import divide_or_zero, epsilon
from jaxtl._src.solvers.implicit import differentiable_root


class Factor(NamedTuple):
    """A matrix as ``diag(scale) @ lower @ lower.T @ diag(scale)``."""

    lower: jax.Array
    scale: jax.Array

    def whiten(self, b: jax.Array) -> jax.Array:
        """Half a solve: for columns ``b``, ``whiten(b).T @ whiten(b)`` is ``b.T @ solve(b)``."""
        return solve_triangular(self.lower, (b.T / self.scale).T, lower=True)

    def solve(self, b: jax.Array) -> jax.Array:
        """Applies the inverse to a vector or to columns."""
        return (solve_triangular(self.lower, self.whiten(b), lower=True, trans=1).T / self.scale).T


def cholesky(matrix: jax.Array, diagonal: jax.Array, jitter: float) -> Factor:
    """Factors in the units where ``diagonal`` is one. A zero row is treated as the identity's."""
    empty = diagonal == 0
    scale = jnp.sqrt(jnp.where(empty, 1, diagonal))
    scaled = matrix / scale / scale[:, None] + jnp.diag(jnp.where(empty, 1.0, jitter))
    return Factor(jnp.linalg.cholesky(scaled, symmetrize_input=False), scale)


def jittered_cholesky(matrix: jax.Array) -> Factor:
    """Factors a positive semi-definite matrix, with enough jitter to survive rounding."""
    return cholesky(matrix, jnp.diag(matrix), (16 + len(matrix)) * epsilon())


def ridge_path(
    matrix: jax.Array, b: jax.Array, ridges: jax.Array, anchor: jax.Array, size: jax.Array
) -> jax.Array:
    """Solves ``matrix @ w + ridge * (anchor + w) = b`` for every ridge, from one ``eigh``.

    This is accurate on standardised features only. Along directions whose eigenvalue is rounding
    error, ``anchor + w`` is zero.

    Args:
        matrix: Positive semi-definite, shape ``(d, d)``.
        b: Shape ``(d, k)``.
        ridges: Shape ``(r,)``.
        anchor: Shape ``(d, k)``.
        size: Of any term that was cancelled in forming the matrix, whose rounding error remains.

    Returns:
        Shape ``(r, d, k)``.
    """
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
    resolved = values > 2 * epsilon() * (values[-1] + size)
    unresolved_anchor = vectors @ jnp.where(resolved[:, None], 0, vectors.T @ anchor)

    def solve_one(ridge: jax.Array) -> jax.Array:
        inverse = divide_or_zero(1.0, jnp.where(resolved, values + ridge, 0))

        def solve(rhs: jax.Array) -> jax.Array:
            return vectors @ (inverse[:, None] * (vectors.T @ rhs))

        return differentiable_root(
            lambda w: matrix @ w + ridge * (anchor + w) - b,
            solve(b - ridge * anchor) - unresolved_anchor,
            lambda _, rhs: solve(rhs),
        )

    return jax.vmap(solve_one)(ridges)
