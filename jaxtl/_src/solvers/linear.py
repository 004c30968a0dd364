"""Dense symmetric systems: one matrix by Cholesky, or a path of ridges by one ``eigh``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.floats import divide_or_zero, epsilon, unit_of
from jaxtl._src.base.rows import entry
from jaxtl._src.running.cores import precise
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers.implicit import differentiable_root

_TINY = 12  # Up to this side, plain operations invert a matrix. Under vmap they become vector code.


def diagonal_of(matrix: jax.Array) -> jax.Array:
    """``jnp.diag`` of a matrix, as a strided slice."""
    return matrix.ravel()[:: len(matrix) + 1]


def as_diagonal(v: jax.Array) -> jax.Array:
    """``jnp.diag`` of a vector, by padding between its entries."""
    return jax.lax.pad(v, v.dtype.type(0), [(0, 0, len(v))]).reshape(len(v), -1)


def scaled_cholesky(matrix: jax.Array, jitter: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """The Cholesky factor of ``matrix / outer(scale, scale)``, and that scale."""
    scaled, scale = _unit_diagonal(matrix, jitter)
    return jax.lax.linalg.cholesky(scaled, symmetrize_input=False), scale


def _unit_diagonal(matrix: jax.Array, jitter: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """Scales a matrix, and raises its diagonal by a share. A zero row becomes the identity's."""
    empty = (diagonal := diagonal_of(matrix)) == 0
    scale = jnp.sqrt(diagonal + (filler := empty.astype(float)))
    return matrix / (scale * scale[:, None]) + as_diagonal(filler + jitter), scale


def invert_factor(lower: jax.Array, scale: jax.Array) -> jax.Array:
    """The whitening matrix of a scaled Cholesky factor."""
    return jax.lax.linalg.triangular_solve(
        lower, as_diagonal(1 / scale), left_side=True, lower=True
    )


@uses_lapack
def _inverse_cholesky(matrix: jax.Array, jitter: jax.Array) -> jax.Array:
    return invert_factor(*scaled_cholesky(matrix, jitter))


def jittered_whitening(matrix: jax.Array, jitter: jax.Array | float) -> jax.Array:
    """:func:`whitening` with the diagonal raised by a given share. NaN if that is too little."""
    if (d := len(matrix)) > _TINY:
        return _inverse_cholesky(matrix, jnp.asarray(jitter, float))

    def eliminate(rest: jax.Array, k: Any) -> tuple[jax.Array, jax.Array]:
        row = entry(rest, k)
        row /= jnp.sqrt(entry(row, k))
        return rest - row[:d, None] * row, row[d:]

    scaled, scale = _unit_diagonal(matrix, jitter)
    return jax.lax.scan(eliminate, jnp.hstack([scaled, as_diagonal(1 / scale)]), np.arange(d))[1]


@jax.custom_jvp
def whitening(matrix: jax.Array) -> jax.Array:
    """A triangular ``w`` with ``w.T @ w`` the inverse of a positive semi-definite matrix.

    The diagonal is first raised by just enough to survive rounding.
    """
    return jittered_whitening(matrix, rounding_jitter(matrix))


@whitening.defjvp
@precise
def _whitening_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    w, (change,) = whitening(*primals), tangents
    identity = jnp.eye(len(w))
    whitened = w @ (change * (1 + rounding_jitter(w) * identity)) @ w.T
    return w, -(whitened * (jnp.tri(len(w), dtype=float) - identity / 2)) @ w


def solve_ridged(matrix: jax.Array, ridge: jax.Array, b: jax.Array) -> jax.Array:
    """Solves ``(matrix + ridge * I) @ w = b``."""
    root = whitening(matrix + ridge * jnp.eye(len(matrix)))
    return root.T @ (root @ b)


def solve_blocks(roots: jax.Array, v: jax.Array) -> jax.Array:
    """Solves a block-diagonal system, given each block's :func:`whitening` and its row of ``v``."""
    return jax.vmap(lambda w, row: (w @ row) @ w)(roots, v)


def rounding_jitter(matrix: jax.Array) -> float:
    """The share of its diagonal that lets a semi-definite matrix survive Cholesky."""
    return (16 + len(matrix)) * epsilon()


@uses_lapack
def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ascending eigenvalues, and eigenvectors in columns."""
    # A TPU iterates until a sum of squares is small, which must neither overflow nor underflow.
    unit = unit_of(matrix)
    values, vectors = jnp.linalg.eigh(matrix / unit, symmetrize_input=False)
    return values * unit, vectors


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
    values, vectors = eigh(jax.lax.stop_gradient(matrix))
    resolved = values > 2 * epsilon() * (values[-1] + size)
    unresolved_anchor = vectors @ jnp.where(resolved[:, None], 0, vectors.T @ anchor)

    def solve_one(ridge: jax.Array) -> jax.Array:
        shifted = values + ridge
        w = _by_eigenpairs(b - ridge * anchor, jnp.where(resolved, shifted, 0), vectors)
        return differentiable_root(
            _ridge_equation,
            (matrix, b, ridge, anchor),
            w - unresolved_anchor,
            lambda _, rhs, pairs: _by_eigenpairs(rhs, *pairs),
            # A change in the rows does reach the directions that they leave open.
            (jnp.where(resolved, shifted, ridge), vectors),
        )

    return jax.vmap(solve_one)(ridges)


def _ridge_equation(w: jax.Array, data: tuple[jax.Array, ...]) -> jax.Array:
    matrix, b, ridge, anchor = data
    return matrix @ w + ridge * (anchor + w) - b


def _by_eigenpairs(b: jax.Array, values: jax.Array, vectors: jax.Array) -> jax.Array:
    return vectors @ (divide_or_zero(1.0, values)[:, None] * (vectors.T @ b))


def row_space(x: jax.Array) -> jax.Array:
    """For fewer rows than columns: about orthonormal columns, one for each row, that span them.

    A fit with an even ridge lies in that span, so it can be found on ``x @ row_space(x)``.
    """
    return x.T @ whitening(x @ x.T).T
