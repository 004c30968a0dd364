"""How far apart two domains are, and what weighting does about it."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base import far_cells, scaling
from jaxtl._src.base.design import as_design
from jaxtl._src.base.results import Result, column_field, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.inputs import frames
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.ratios.support import Support, measure_support, warn_if_low
from jaxtl._src.running.cores import composite, core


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
        unsupported: The share of target rows that no source row is like. They lie well beyond that
            distance, or over a deviation outside the source's range: in a column, as a new category
            does, or along the gap between the means. ``None`` before format 4.
    """

    effective_sample_size: jax.Array
    max_weight: jax.Array
    imbalance_before: jax.Array = column_field()
    imbalance_after: jax.Array = column_field()
    overlap: jax.Array
    unsupported: jax.Array
    _columns: frames.Columns = static_field(default=None)


@public(Rows(scaled=True), report=lambda _, result: warn_if_low(result.overlap), jit=composite)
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
        target_weights: Survey weights for the target's rows.

    Returns:
        ``effective_sample_size``, ``max_weight``, ``imbalance_before``, ``imbalance_after``,
        ``overlap`` and ``unsupported``.

    Example:
        >>> report = jaxtl.shift_diagnostics([0, 0, 0, 1], [0, 1], [1, 1, 1, 3])
        >>> [round(v.item(), 2) for v in (report.imbalance_before, report.imbalance_after)]
        [0.53, 0.0]
    """
    return diagnose(x_source, x_target, weights, measure_support(x_source, x_target))


def gap_moments(source: Sample, target: Sample) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gaps between the means, their scale, and the bound beyond which cells did not count.

    A far subgroup counts, but no lone far cell does.
    """
    bound = far_cells.lone_bound(source, target)
    own, other = (scaling.mean_and_deviation(v.rows, v.used, bound) for v in (source, target))
    return other.mean - own.mean, scaling.within_scale(own, other), bound


@core
def diagnose(
    source: Sample, target: Sample, weights: jax.Array, support: Support
) -> ShiftDiagnostics:
    """Diagnoses samples that have their scales."""
    gap, scale, bound = gap_moments(source, target)
    relative = weights / weights.max()
    counted = relative * source.counts
    x = source.rows
    x = as_design(x) if isinstance(x, SparseRows) else far_cells.bulk(x, bound)
    closed = (counted / counted.sum() - source.shares) @ (x - source.scales.mean)
    return ShiftDiagnostics(
        effective_sample_size=counted.sum() ** 2 / (counted @ relative),
        max_weight=weights.max(),
        imbalance_before=jnp.abs(gap) / scale,
        imbalance_after=jnp.abs(gap - closed) / scale,
        **support._asdict(),
    )
