"""How far apart two domains are, and what weighting does about it."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs import boundary, checks, frames, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.objectives.weights import effective_size

_SOURCE_ROWS = 1024
_TARGET_ROWS = 512
_LOW_OVERLAP = 0.25
_MOST_COPIES = 10  # A row that recurs more often is a discrete value, with no surroundings.


class ShiftDiagnostics(Result, tag="jaxtl/shift-diagnostics"):
    """A summary of a shift and of its correction.

    Attributes:
        effective_sample_size: How many equally weighted rows the weights are worth.
        max_weight: The largest weight.
        imbalance_before: For each feature, the absolute gap between the domains' means, in pooled
            standard deviations: ``sqrt((var_source + var_target) / 2)``.
        imbalance_after: The same gap from the weighted source mean.
        overlap: The share of target rows whose nearest source row is within the 99th percentile of
            the source's own nearest-neighbour distances, on a standardised subsample. A row's
            copies are not its neighbours, unless it occurs more than ten times.
    """

    effective_sample_size: jax.Array
    max_weight: jax.Array
    imbalance_before: jax.Array
    imbalance_after: jax.Array
    overlap: jax.Array
    _columns: frames.Columns = static_field(default=None)


def shift_diagnostics(
    x_source: ArrayLike, x_target: ArrayLike, weights: ArrayLike, *, mask: ArrayLike | None = None
) -> ShiftDiagnostics:
    """Measures a shift, and how well and at what cost the weights correct it.

    The overlap is a count, so it has no gradient. Below 0.25 it gives an ``OverlapWarning``.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        weights: For the source rows, shape ``(n_source,)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.

    Returns:
        ``effective_sample_size``, ``max_weight``, ``imbalance_before``, ``imbalance_after`` and
        ``overlap``.

    Example:
        >>> report = jaxtl.shift_diagnostics([0, 0, 0, 1], [0, 1], [1, 1, 1, 3])
        >>> [round(v.item(), 2) for v in (report.imbalance_before, report.imbalance_after)]
        [0.53, 0.0]
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    weights = checks.weights("weights", weights, len(source.rows), source.mask)
    result = boundary.run(diagnose, source.rows, target, weights, source.mask)
    warn_if_low(result.overlap)
    return result._replace(_columns=source.columns)


def warn_if_disjoint(source: tables.Table, target: jax.Array) -> None:
    """Measures the overlap and warns if it is low. Traced input is not measured."""
    if not is_traced(source.rows, target):
        warn_if_low(_overlap(source.rows, target, source.mask))


def warn_if_low(overlap: jax.Array) -> None:
    """Warns of a low overlap, unless it is traced."""
    if not is_traced(overlap) and overlap < _LOW_OVERLAP:
        warn(
            f"Only {overlap:.0%} of x_target lies near a row of x_source, and weights cannot stand "
            "in for missing rows; drop features that identify the domain, or label target rows.",
            OverlapWarning,
        )


@compiled
def diagnose(
    source: jax.Array, target: jax.Array, weights: jax.Array, mask: jax.Array | None
) -> ShiftDiagnostics:
    """Diagnostics of checked input."""
    source_mean, target_mean, scale = _means_and_pooled_scale(source, target, mask)
    weighted_shift = weights / weights.sum() @ (source - source_mean)
    return ShiftDiagnostics(
        effective_sample_size=effective_size(weights),
        max_weight=weights.max(),
        imbalance_before=jnp.abs(source_mean - target_mean) / scale,
        imbalance_after=jnp.abs(source_mean - target_mean + weighted_shift) / scale,
        overlap=_overlap(source, target, mask, scale),
    )


def _means_and_pooled_scale(
    source: jax.Array, target: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    # The spread within the domains: that of the stacked rows grows with the gap, and would hide it.
    source_mean, source_spread = scaling.mean_and_deviation(source, mask)
    target_mean, target_spread = scaling.mean_and_deviation(target, None)
    scale = jnp.hypot(source_spread, target_spread) / 2**0.5
    # A feature that is constant in each domain, but not across them, gets a large finite gap.
    scale = jnp.where(scale == 0, 1e-6 * jnp.abs(source_mean - target_mean), scale)
    return source_mean, target_mean, jnp.where(scale == 0, 1, scale)


@compiled
def _overlap(
    source: jax.Array, target: jax.Array, mask: jax.Array | None, scale: jax.Array | None = None
) -> jax.Array:
    source, real = rows.sample_rows(source, mask, _SOURCE_ROWS)
    target, _ = rows.sample_rows(target, None, _TARGET_ROWS)
    scale = _means_and_pooled_scale(source, target, real)[2] if scale is None else scale
    source, target = jax.lax.stop_gradient((source / scale, target / scale))

    def squared_distances(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """To each source row, by a product, which is far faster than differences; and its error."""
        norms = jnp.vecdot(x, x)[:, None]
        squares = norms + jnp.where(real, jnp.vecdot(source, source), jnp.inf) - 2 * x @ source.T
        return squares, 16 * epsilon() * (norms + 1)

    squares, rounding = squared_distances(source)
    copies = squares <= rounding
    nearest = jnp.min(squares, axis=1, where=~copies, initial=jnp.inf)
    nearest = jnp.where((copies.sum(axis=1) > _MOST_COPIES) | jnp.isinf(nearest), 0, nearest)
    reach = jnp.nanquantile(jnp.where(real, jnp.sqrt(nearest), jnp.nan), 0.99)
    squares, rounding = squared_distances(target)
    return jnp.mean(squares.min(axis=1) <= reach**2 + rounding[:, 0], dtype=float)
