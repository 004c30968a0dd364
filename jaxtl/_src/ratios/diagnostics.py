"""How far apart two domains are, and what weighting does about it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import far_cells, reductions, rows, scaling
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import boundary, checks, frames
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains, read_domains
from jaxtl._src.running.cores import composite, core, is_direct

_OVERLAP_ROWS = 1024  # Of each domain.
LOW_OVERLAP = 0.25
_SCREENED_ROWS, _CLEAR_OVERLAP = 256, 0.75  # So much overlap among so few rules out a warning.
_MOST_COPIES = 10  # A row that recurs more often is a discrete value, with no surroundings.


class ShiftDiagnostics(Result, tag="jaxtl/shift-diagnostics"):
    """A summary of a shift and of its correction.

    Attributes:
        effective_sample_size: How many equally weighted rows the weights are worth.
        max_weight: The largest weight.
        imbalance_before: For each feature, the absolute gap between the domains' means, in pooled
            standard deviations: ``sqrt((var_source + var_target) / 2)``.
            A lone far cell does not count.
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
    x_source: ArrayLike,
    x_target: ArrayLike,
    weights: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> ShiftDiagnostics:
    """Measures a shift, and how well and at what cost the weights correct it.

    The overlap is a count, so it has no gradient. Below 0.25 it gives an ``OverlapWarning``.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        weights: For the source rows, shape ``(n_source,)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`. ``weights`` is the ratio alone.
        target_weights: Likewise.

    Returns:
        ``effective_sample_size``, ``max_weight``, ``imbalance_before``, ``imbalance_after`` and
        ``overlap``.

    Example:
        >>> report = jaxtl.shift_diagnostics([0, 0, 0, 1], [0, 1], [1, 1, 1, 3])
        >>> [round(v.item(), 2) for v in (report.imbalance_before, report.imbalance_after)]
        [0.53, 0.0]
    """
    domains = read_domains(x_source, x_target, mask, (source_weights, target_weights))
    weights = domains.padding(checks.weights("weights", weights, domains.num_source, domains.kept))
    result = boundary.run(diagnose, domains.source, domains.target, weights)
    warn_if_low(result.overlap)
    return result._replace(_columns=domains.table.columns)


def warn_if_disjoint(domains: Domains) -> None:
    """Measures the overlap and warns if it is low. Under a transformation it is not measured."""
    if is_direct():
        both = domains.source, domains.target
        if float(share_near(*both, size=_SCREENED_ROWS)) < _CLEAR_OVERLAP:
            warn_if_low(share_near(*both))


def warn_if_low(overlap: jax.Array) -> None:
    """Warns of a low overlap, unless it is traced."""
    if not is_traced(overlap) and float(overlap) < LOW_OVERLAP:
        warn(
            f"Only {overlap:.0%} of x_target lies near a row of x_source, and weights cannot stand "
            "in for missing rows; drop features that identify the domain, or label target rows.",
            OverlapWarning,
        )


@composite
def diagnose(
    source: Sample, target: Sample, weights: jax.Array, overlap: jax.Array | None = None
) -> ShiftDiagnostics:
    """Diagnostics of checked input."""
    overlap = share_near(source, target) if overlap is None else overlap
    reach = far_cells.lone_reach((source, target), far_cells.reach_of((source, target)))
    moments = scaling.moments(source, target, reach=reach)
    return ShiftDiagnostics(**_balance(source, weights, moments, reach), overlap=overlap)


@core
def _balance(source: Sample, weights: jax.Array, moments: Any, reach: jax.Array) -> dict[str, Any]:
    source_mean, target_mean, scale = means_and_pooled_scale(moments)
    relative = weights / reductions.largest(weights)
    counted = relative * rows.row_counts(weights, source.counts)
    weighted_shift = counted / counted.sum() @ (far_cells.bulk(source.rows, reach) - source_mean)
    return {
        "effective_sample_size": counted.sum() ** 2 / (counted @ relative),
        "max_weight": weights.max(),
        "imbalance_before": jnp.abs(source_mean - target_mean) / scale,
        "imbalance_after": jnp.abs(source_mean - target_mean + weighted_shift) / scale,
    }


def means_and_pooled_scale(moments: Any) -> tuple[jax.Array, ...]:
    """The scale is within the domains: that of the stacked rows grows with the gap."""
    (source_mean, source_spread), (target_mean, target_spread) = moments
    scale = jnp.hypot(source_spread, target_spread) / 2**0.5
    # A feature that is constant in each domain, but not across them, gets a large finite gap.
    scale = jnp.where(scale == 0, 1e-6 * jnp.abs(source_mean - target_mean), scale)
    return source_mean, target_mean, jnp.where(scale == 0, 1, scale)


@composite
def share_near(source: Sample, target: Sample, *, size: int = _OVERLAP_ROWS) -> jax.Array:
    """The overlap of checked input, among so many rows of each domain."""
    source, target = (v._replace(groups=None).at_most(size) for v in (source, target))
    reach = far_cells.reach_of((source, target))
    return _share_near(source, target, scaling.moments(source, target, reach=reach), reach)


@core
def _share_near(first: Sample, target: Sample, moments: Any, reach: jax.Array) -> jax.Array:
    first, target, moments = jax.lax.stop_gradient((first, target, moments))
    scale = means_and_pooled_scale(moments)[2]
    source, real = scaling.standardized(first.rows, 0, scale), first.keep

    def squared_distances(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """To each source row, and their rounding error."""
        squares = kernels.rough_squared_distances(x, source, real)
        return squares, 16 * epsilon() * (jnp.vecdot(x, x)[:, None] + 1)

    squares, rounding = squared_distances(source)
    copies = squares <= rounding
    nearest = jnp.min(squares, axis=1, where=~copies, initial=jnp.inf)
    nearest = jnp.where((copies.sum(axis=1) > _MOST_COPIES) | jnp.isinf(nearest), 0, nearest)
    usual = far_cells.without_far_rows(first, reach).keep
    farthest, _ = jax.lax.top_k(jnp.where(usual, nearest, 0), min(len(real), _OVERLAP_ROWS // 64))
    rank = 0.01 * (real.sum(dtype=float) - 1)  # Of the 99th percentile, from the top.
    radius = jnp.sqrt(farthest) @ jnp.maximum(
        1 - jnp.abs(jnp.arange(float(len(farthest))) - rank), 0
    )
    squares, rounding = squared_distances(scaling.standardized(target.rows, 0, scale))
    within = squares.min(axis=1) <= radius**2 + rounding[:, 0]
    return rows.row_counts(within, target.counts) @ within.astype(float) / target.total
