"""Principal directions and matrix means, which have gradients at repeated eigenvalues too."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks
from jaxtl._src.base.floats import divide_or_zero, epsilon, sqrt_or_zero, unit_of
from jaxtl._src.base.rows import Sample
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import precise
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers import linear

_HALVINGS = 80  # Two for each doubling of the ratio between two columns' units.


def principal_directions(sample: Sample, count: int) -> jax.Array:
    """The top right singular vectors of weighted rows, in columns whose largest entry is positive.

    With fewer rows than features, the directions beyond the rank vanish.
    """
    x = sample.rows / unit_of(sample.rows) * sqrt_or_zero(sample.counts)[:, None]
    wide = x.shape[1] > len(x)
    tall = x.T if wide else x
    values, vectors = _eigenpairs(blocks.gram(tall, jnp.ones(len(tall))))
    directions = vectors[:, :count]
    floor = epsilon() * jnp.maximum(values[0], 1)
    if wide:
        directions = x.T @ directions / jnp.sqrt(jnp.maximum(values[:count], floor))
    else:
        directions = jnp.where(
            (x.shape[1] > sample.total) & (values[:count] < 4 * floor), 0, directions
        )
    return directions * jnp.where(directions.max(axis=0) < -directions.min(axis=0), -1, 1.0)


@jax.custom_jvp
def _eigenpairs(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Descending eigenvalues, and eigenvectors in columns."""
    order = jnp.argsort(-jnp.diag(matrix))  # Large entries first keep small eigenvalues accurate.
    values, vectors = linear.eigh(matrix[order][:, order])
    return values[::-1], vectors[jnp.argsort(order), ::-1]


@_eigenpairs.defjvp
@precise
def _eigenpairs_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    # Turning the vectors of a repeated eigenvalue among themselves changes no subspace.
    (values, vectors), (change,) = _eigenpairs(*primals), tangents
    rotated = vectors.T @ change @ vectors
    gaps = values - values[:, None]
    distinct = jnp.abs(gaps) > epsilon() * (jnp.abs(values) + epsilon() * values[0])
    turn = rotated * divide_or_zero(1.0, jnp.where(distinct, gaps, 0))
    return (values, vectors), (jnp.diag(rotated), vectors @ turn)


@jax.custom_jvp
def shrink_singular_values(matrix: jax.Array, by: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix with its singular values lowered ``by`` so much, or to zero; and what is lost."""
    u, s, vt = uses_lapack(lambda a: tuple(jnp.linalg.svd(a, full_matrices=False)))(matrix)
    return (u * jnp.maximum(s - by, 0)) @ vt, (u * jnp.minimum(s, by)) @ vt


@shrink_singular_values.defjvp
@precise
def _shrink_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # The result is A f(A'A), whose derivative takes the divided differences of f.
    (a, by), (da, d_by) = primals, tangents
    wide = a.shape[1] > len(a)
    tall, change = (a.T, da.T) if wide else (a, da)
    values, vectors = _eigenpairs(tall.T @ tall)
    kept = values > by**2
    roots = jnp.sqrt(jnp.where(kept, values, 1))
    factors = jnp.where(kept, 1 - by / roots, 0)
    slopes = jnp.where(
        kept & kept[:, None],
        by / (roots * roots[:, None] * (roots + roots[:, None])),
        divide_or_zero(factors - factors[:, None], values - values[:, None]),
    )
    turned, moved = tall @ vectors, change @ vectors
    inner = slopes * (turned.T @ moved + moved.T @ turned)
    total = (
        moved * factors + turned @ inner - turned * jnp.where(kept, d_by / roots, 0)
    ) @ vectors.T
    total = total.T if wide else total
    return shrink_singular_values(a, by), (total, da - total)


def transport_matrix(first: jax.Array, second: jax.Array) -> jax.Array:
    """The symmetric ``a`` with ``a @ first @ a = second``, for semi-definite matrices.

    It is the geometric mean of ``second`` and the inverse of ``first``, found by the iteration of
    Denman and Beavers. That needs only scaled Cholesky inverses, which lose nothing to the columns'
    units, where eigenvalues would span the fourth power of their ratio. A column that is constant
    on either side gets zeros.
    """
    varies = (jnp.diag(first) > 0) & (jnp.diag(second) > 0)
    both, identity = varies & varies[:, None], jnp.eye(len(first))

    def inverse(matrix: jax.Array) -> jax.Array:
        root = linear.whitening(matrix)
        return root.T @ root

    def step(state: jax.Array) -> tuple[jax.Array, jax.Array]:
        new = (state + jax.vmap(inverse)(state[::-1])) / 2
        change = jnp.diagonal(new - state, axis1=1, axis2=2) / jnp.diagonal(new, axis1=1, axis2=2)
        return new, jnp.abs(change).max() > 16 * linear.rounding_jitter(first)

    def turn(carry: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, None]:
        state, moving = carry
        return jax.lax.cond(any_in_batch(moving), step, lambda _: carry, state), None

    start = jnp.where(both, jnp.stack([second, first]), identity), jnp.array(True)
    (state, _), _ = jax.lax.scan(turn, start, length=_HALVINGS)
    return jnp.where(both, step(state)[0][0], 0)
