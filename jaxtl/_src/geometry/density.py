"""Kernel density estimation."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import limits, tables
from jaxtl._src.inputs.checks import ArrayLike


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
    width = None if bandwidth is None else kernels.check_bandwidth(bandwidth, table)
    return log_density(queries, table.rows, width)


@compiled
def log_density(
    x: jax.Array, samples: jax.Array, bandwidth: jax.Array | None, mask: jax.Array | None = None
) -> jax.Array:
    """The log density at checked rows. A mask on the samples needs a given bandwidth."""
    m, d = samples.shape
    limits.pairs("The density estimate", len(x), m, "estimate it from a subsample")
    count = rows.row_count(samples, mask)
    width = _scott_bandwidth(samples) if bandwidth is None else bandwidth

    @jax.checkpoint
    def log_sums(block: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(kernels.log_rbf(block, samples, width), axis=1, where=mask)

    log_volume = d * (jnp.log(width).mean() + math.log(2 * math.pi) / 2)
    return rows.map_blocks(log_sums, rows.block_rows(m), x) - jnp.log(count) - log_volume


def _scott_bandwidth(samples: jax.Array) -> jax.Array:
    _, deviation = scaling.mean_and_deviation(samples, None)
    factor = float(len(samples)) ** (-1 / (jnp.sum(deviation > 0, dtype=float) + 4))
    return jnp.where(deviation == 0, 1, factor * deviation)
