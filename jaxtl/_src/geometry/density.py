"""Kernel density estimation."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, far_cells, reductions, rows, scaling
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.custom_kernel import CustomKernel
from jaxtl._src.inputs import limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import padded_sample, row_by_row
from jaxtl._src.running.cores import core


def kde_log_density(
    x: ArrayLike, samples: ArrayLike, *, bandwidth: ArrayLike | None = None
) -> jax.Array:
    """The log of a Gaussian kernel density estimate, normalised, and finite far from the samples.

    Args:
        x: Where to evaluate it, shape ``(n, d)``.
        samples: Shape ``(m, d)``.
        bandwidth: One width, or one for each feature. ``None`` is Scott's rule, each feature's
            standard deviation times ``m ** (-1 / (d + 4))``: the median distance that other kernels
            default to would blur a density. A constant feature gets width 1, and leaves ``d``.

    Returns:
        Shape ``(n,)``.

    Example:
        >>> round(jaxtl.kde_log_density([0.0], [0.0], bandwidth=1.0).item(), 4)
        -0.9189
    """
    table = tables.read("samples", samples)
    queries = tables.read_like("x", x, "samples", table.origin, table.columns)
    limits.pairs("kde_log_density", len(queries), len(table.rows), "estimate it from a subsample")
    sample = padded_sample(table.rows)
    return row_by_row(log_density, (queries,), sample, choose_width(bandwidth, table, sample))


def choose_width(bandwidth: ArrayLike | None, table: tables.Table, *samples: Sample) -> jax.Array:
    """Checks a bandwidth, or takes Scott's rule over the samples together."""
    if bandwidth is None:
        return _scott_bandwidth(samples, far_cells.reach_of(samples))
    return kernels.check_bandwidth(bandwidth, table)


@core
def log_density(x: jax.Array, sample: Sample, width: jax.Array) -> jax.Array:
    """The log density at checked rows."""
    m, d = sample.rows.shape

    counts = rows.row_counts(sample.rows, sample.counts)
    logs = jnp.where(counts == 0, -jnp.inf, jnp.log(jnp.where(counts == 0, 1, counts)))

    @jax.checkpoint
    def log_sums(block: jax.Array) -> jax.Array:
        terms = kernels.log_rbf(block, sample.rows, width) + logs
        top = reductions.largest(terms, 1)
        # Far from every sample the terms are huge, and each use may round them differently.
        gaps = terms - top[:, None]
        total = jnp.exp(gaps - jax.lax.stop_gradient(jnp.maximum(gaps, 0))).sum(axis=1)
        return top + jnp.log(jnp.where(total == 0, 1, total))

    custom = isinstance(width, CustomKernel)  # Its volume is unknown, and cancels in a ratio.
    log_volume = 0 if custom else d * (jnp.log(width).mean() + math.log(2 * math.pi) / 2)
    return blocks.map_rows(log_sums, blocks.size(m), x) - jnp.log(sample.total) - log_volume


@core
def _scott_bandwidth(samples: tuple[Sample, ...], reach: jax.Array) -> jax.Array:
    sample = functools.reduce(rows.pool, samples)
    _, deviation = scaling.mean_and_deviation(sample.rows, sample.counts, reach)
    factor = sample.total ** (-1 / (jnp.sum(deviation > 0, dtype=float) + 4))
    return jnp.where(deviation == 0, 1, factor * deviation)
