"""How far apart two domains are, and what weighting does about it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import far_cells, reductions, rows, scaling
from jaxtl._src.base.design import as_design
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs import boundary, checks, frames
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains, read_domains
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.ratios.support import ADVICE, LOW_OVERLAP, Support, measure_overlap, measure_support
from jaxtl._src.running.cores import composite, core, is_direct
from jaxtl._src.running.devices import fetch

_SCREENED_ROWS, _CLEAR_OVERLAP = 256, 0.75  # So much overlap among so few rules out a warning.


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
    imbalance_before: jax.Array
    imbalance_after: jax.Array
    overlap: jax.Array
    unsupported: jax.Array
    _columns: frames.Columns = static_field(default=None)


@same_row_order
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
        ``effective_sample_size``, ``max_weight``, ``imbalance_before``, ``imbalance_after``,
        ``overlap`` and ``unsupported``.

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
        both = domains.source.sketched(), domains.target.sketched()
        if fetch(measure_overlap(*both, size=_SCREENED_ROWS)) < _CLEAR_OVERLAP:
            warn_if_low(measure_overlap(*both))


def warn_if_low(overlap: jax.Array) -> None:
    """Warns of a low overlap, unless it is traced."""
    if not is_traced(overlap) and (overlap := fetch(overlap)) < LOW_OVERLAP:
        warn(
            f"Only {overlap:.0%} of x_target lies near a row of x_source, and weights cannot stand "
            f"in for missing rows; {ADVICE}.",
            OverlapWarning,
        )


@composite
def diagnose(
    source: Sample, target: Sample, weights: jax.Array, support: Support | None = None
) -> ShiftDiagnostics:
    """Diagnostics of checked input."""
    support = measure_support(source, target) if support is None else support
    reach = far_cells.lone_reach((source, target), far_cells.reach_of((source, target)))
    moments = scaling.moments(source, target, reach=reach)
    return ShiftDiagnostics(**_balance(source, weights, moments, reach), **support._asdict())


@core
def _balance(source: Sample, weights: jax.Array, moments: Any, reach: jax.Array) -> dict[str, Any]:
    source_mean, target_mean, scale = scaling.means_and_pooled_scale(moments)
    relative = weights / reductions.largest(weights)
    counted = relative * rows.row_counts(weights, source.counts)
    x = source.rows
    x = as_design(x) if isinstance(x, SparseRows) else far_cells.bulk(x, reach)
    weighted_shift = counted / counted.sum() @ (x - source_mean)
    return {
        "effective_sample_size": counted.sum() ** 2 / (counted @ relative),
        "max_weight": weights.max(),
        "imbalance_before": jnp.abs(source_mean - target_mean) / scale,
        "imbalance_after": jnp.abs(source_mean - target_mean + weighted_shift) / scale,
    }
