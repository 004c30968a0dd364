"""Optimal transport of the source's rows onto the target: entropic, and linear."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import boundary, checks, limits
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.running.cores import core
from jaxtl._src.solvers import sinkhorn
from jaxtl._src.solvers.spectral import transport_matrix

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


def fit_transport(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    epsilon: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = 10_000,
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

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_transport([0.0, 1.0, 2.0], [30.0, 10.0, 20.0], epsilon=1e-3)
        >>> fit.transform_source([0.0, 2.0]).round(1).tolist()
        [[10.0], [30.0]]
    """
    sides, samples = maps.read_onto_target(x_source, x_target, _limit_pairs, robust=True, fine=True)
    result = boundary.run(
        _entropic,
        *samples,
        (sides[0].origin, sides[1].origin),
        checks.optional_setting("epsilon", epsilon, positive=True),
        checks.tolerance(tol),
        max_steps=checks.count("max_steps", max_steps),
    )
    fix = "raise epsilon or max_steps, or enable float64"
    return boundary.finish("fit_transport", result, maps.onto_target(*sides), fix)


def fit_linear_transport(
    x_source: ArrayLike, x_target: ArrayLike, *, ridge: ArrayLike | None = None
) -> FeatureAlignment:
    """Gives the source the target's mean and covariance, by the map that moves its rows least.

    That is ``x ↦ m_T + A (x - m_S)`` with ``A = C_S^-½ (C_S^½ C_T C_S^½)^½ C_S^-½``, the optimal
    transport between two Gaussians. The target stays as it is. Covariances divide by ``n``.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        ridge: Added to both covariances, in the features' squared units. ``None`` raises each
            variance by a share ``(d - 1) / min(n_source, n_target)`` of itself.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_linear_transport([-1.0, 0.0, 1.0], [7.0, 10.0, 13.0])
        >>> round(fit.transform_source([2.0]).item(), 3)
        16.0
    """
    sides, samples = maps.read_onto_target(
        x_source, x_target, maps.limit_covariances, robust=ridge is None
    )
    ridge = checks.optional_setting("ridge", ridge)
    result = boundary.run(_linear, *samples, sides[1].origin, ridge)
    fix = f"raise ridge, {maps.FIX}"
    return boundary.finish("fit_linear_transport", result, maps.onto_target(*sides), fix)


def _limit_pairs(source: tuple[int, ...], target: tuple[int, ...]) -> None:
    fix = "fit on a subsample, which then moves every row, or use fit_linear_transport"
    name = "x_source, with x_target,"
    limits.at_most(name, source[0] * target[0], "pairs of rows to compare", _MOST_PAIRS, fix)


def _common_unit(*samples: Sample) -> jax.Array:
    largest = jnp.stack([jnp.abs(sample.rows).max() for sample in samples]).max()
    return jax.lax.stop_gradient(jnp.where(largest == 0, 1, largest))


@core
def _entropic(
    source: Sample,
    target: Sample,
    origins: tuple[jax.Array, jax.Array],
    epsilon: jax.Array | None,
    tol: jax.Array,
    *,
    max_steps: int,
) -> FeatureAlignment:
    # Of the cost, only the inner product of the centred rows decides the plan.
    (source_mean, source), (target_mean, target) = maps.centered(source), maps.centered(target)
    unit = _common_unit(source, target)
    x, z = source.rows / unit, target.rows / unit
    cost = source.shares @ jnp.vecdot(x, x) + target.shares @ jnp.vecdot(z, z)
    gap = (origins[1] - origins[0] + (target_mean - source_mean)) / unit
    blur = _EPSILON * cost if epsilon is None else epsilon * (cost + gap @ gap)
    sharpness = divide_or_zero(2.0, blur)
    problem = sinkhorn.Problem(sharpness * x, z, source.shares, target.shares)
    potential, info = sinkhorn.solve(problem, tol, max_steps)
    moved = TransportMap(
        mean=source_mean,
        unit=unit,
        sharpness=sharpness,
        rows=z,
        potential=jnp.where(target.keep, potential, sinkhorn.NEVER),
        level=origins[1] + target_mean,
    )
    fit = FeatureAlignment._from_maps(moved, FeatureMap.identity(x.shape[1]))
    return fit._replace(info=info._and(fit.info.converged))


@core
def _linear(
    source: Sample, target: Sample, origin: jax.Array, ridge: jax.Array | None
) -> FeatureAlignment:
    (source_mean, source), (target_mean, target) = maps.centered(source), maps.centered(target)
    d, unit = len(origin), _common_unit(source, target)

    def covariance(x: Sample) -> jax.Array:
        plain = blocks.gram(x.rows / unit, x.shares)
        share = (d - 1) / jnp.minimum(source.total, target.total)
        return plain + jnp.eye(d) * (share * plain if ridge is None else ridge / unit / unit)

    first, second = covariance(source), covariance(target)
    matrix = transport_matrix(first, second)
    moved = FeatureMap.create(source_mean, matrix)._replace(level=origin + target_mean)
    fit = FeatureAlignment._from_maps(moved, FeatureMap.identity(d))
    # No map gives spread to a column that the source holds constant.
    scale = jnp.sqrt(jax.lax.stop_gradient(jnp.where(jnp.diag(first) > 0, jnp.diag(second), 0)))
    mismatch = divide_or_zero(matrix.T @ first @ matrix - second, jnp.outer(scale, scale))
    return fit._replace(info=fit.info._and(jnp.abs(mismatch).max() <= _MISMATCH))
