"""Optimal transport of the source's rows onto the target: entropic, and linear."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import divide_or_zero, unit_of
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.solvers import sinkhorn
from jaxtl._src.solvers.linear import diagonal_of
from jaxtl._src.solvers.spectral import transport_matrix

MAX_STEPS = 10_000
_EPSILON = 0.1
_MOST_PAIRS = 4 * 10**9  # Every step compares them all.
_MISMATCH = 0.01  # In the moved source's correlations. Beyond it, rounding has spoiled the map.


class TransportMap(RowFunction, tag="jaxtl/transport-map"):
    """A mean of the target's centred rows, weighted by a softmax of their similarities."""

    mean: jax.Array
    unit: jax.Array
    sharpness: jax.Array
    rows: jax.Array
    potential: jax.Array
    level: jax.Array

    def _apply(self, x: jax.Array) -> jax.Array:
        def move(block: jax.Array) -> jax.Array:
            logits = block @ self.rows.T + self.potential
            weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=1, keepdims=True)))
            sums = weights @ rows.with_ones(self.rows)
            return sums[:, :-1] / sums[:, -1:]

        x = (x - self.mean) / self.unit * self.sharpness
        return self.unit * blocks.map_rows(move, blocks.size(len(self.rows)), x) + self.level


def _limit_pairs(call: Call) -> None:
    fix = "fit on a subsample, which then moves every row, or use fit_linear_transport"
    count = call.num_rows * call.length("x_target")
    limits.at_most("x_source, with x_target,", count, "pairs of rows to compare", _MOST_PAIRS, fix)


@public(
    Rows(separate=True, quadratic=True),
    check=partial(maps.check_onto_target, limit=_limit_pairs),
    fix="raise epsilon or max_steps, or enable float64",
)
def fit_transport(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    epsilon: ArrayLike | None = None,
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> FeatureAlignment:
    """Moves each source row to the mean of the target rows that entropic transport sends it to.

    The cost is the squared distance over its mean, in the features as given, so standardise mixed
    units first. New source rows move by the same rule, and the result holds the target's rows for
    that. The target stays as it is.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        epsilon: The weight of the entropy. A smaller one keeps more of the target's spread, and
            takes more steps. ``None`` is 0.1, with the gap between the means left out of the mean
            cost, since it changes no plan.
        tol: The share of the mass that may reach the wrong rows. ``None`` suits the float type.
        max_steps: The most Sinkhorn steps to take.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: What each source row counts for. A weight of 2 is two copies of the row.
        target_weights: What each target row counts for.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_transport([0.0, 1.0, 2.0], [30.0, 10.0, 20.0], epsilon=1e-3)
        >>> fit.transform_source([0.0, 2.0]).round(1).tolist()
        [[10.0], [30.0]]
    """
    return transport(x_source, x_target, epsilon, tol, max_steps)


def transport(
    x_source: Sample, x_target: Sample, epsilon: jax.Array | None, tol: jax.Array, max_steps: int
) -> FeatureAlignment:
    """Fits :func:`fit_transport` to samples that the boundary has read."""
    # Of the cost, only the inner product of the centred rows decides the plan.
    (source_mean, source), (target_mean, target) = (
        maps.centered(v, True) for v in (x_source, x_target)
    )
    unit = unit_of(jnp.concatenate([source.rows, target.rows]))
    x, z = source.rows / unit, target.rows / unit
    cost = source.shares @ jnp.vecdot(x, x) + target.shares @ jnp.vecdot(z, z)
    gap = (target.origin - source.origin + (target_mean - source_mean)) / unit
    blur = _EPSILON * cost if epsilon is None else epsilon * (cost + gap @ gap)
    sharpness = divide_or_zero(2.0, blur)
    potential, info = sinkhorn.solve(
        sinkhorn.Problem(sharpness * x, z, source.shares, target.shares), tol, max_steps
    )
    moved = TransportMap(
        origin=source.origin,
        mean=source_mean,
        unit=unit,
        sharpness=sharpness,
        rows=z,
        potential=target.masked(potential, sinkhorn.NEVER),
        level=target.origin + target_mean,
    )
    fit = FeatureAlignment._from_maps(moved)
    return fit._replace(info=info._and(fit.info.converged))


@public(Rows(separate=True), check=maps.check_onto_target, fix=f"raise ridge, {maps.FIX}")
def fit_linear_transport(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> FeatureAlignment:
    """Gives the source the target's mean and covariance, by the map that moves its rows least.

    That is ``x ↦ m_T + A (x - m_S)`` with ``A = C_S^-½ (C_S^½ C_T C_S^½)^½ C_S^-½``, the optimal
    transport between two Gaussians. The target stays as it is. Covariances divide by ``n``.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        ridge: Added to both covariances, in the features' squared units. ``None`` raises each
            variance by a share ``(d - 1) / min(n_source, n_target)`` of itself.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: What each source row counts for. A weight of 2 is two copies of the row.
        target_weights: What each target row counts for.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_linear_transport([-1.0, 0.0, 1.0], [7.0, 10.0, 13.0])
        >>> round(fit.transform_source([2.0]).item(), 3)
        16.0
    """
    (source_mean, source), (target_mean, target) = (
        maps.centered(v, ridge is None) for v in (x_source, x_target)
    )
    d, unit = len(source_mean), unit_of(jnp.concatenate([source.rows, target.rows]))

    def covariance(x: Sample) -> jax.Array:
        plain = blocks.gram(x.rows / unit, x.shares)
        share = (d - 1) / jnp.minimum(source.total, target.total)
        return plain + jnp.eye(d) * (share * plain if ridge is None else ridge / unit / unit)

    first, second = covariance(source), covariance(target)
    matrix = transport_matrix(first, second)
    fit = FeatureAlignment._from_maps(
        FeatureMap.create(source.origin, source_mean, matrix, target.origin + target_mean)
    )
    # No map gives spread to a column that the source holds constant.
    scale = jnp.sqrt(
        jax.lax.stop_gradient(jnp.where(diagonal_of(first) > 0, diagonal_of(second), 0))
    )
    mismatch = divide_or_zero(matrix.T @ first @ matrix - second, jnp.outer(scale, scale))
    return fit._replace(info=fit.info._and(jnp.abs(mismatch).max() <= _MISMATCH))
