"""Kernel density estimation."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.custom_kernel import CustomKernel
from jaxtl._src.inputs import limits, tables
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.tables import Table


def _read_queries(name: str, value: ArrayLike, call: Call) -> Table:
    return tables.read_like(name, value, call["samples"])


def _limit_pairs(call: Call) -> None:
    limits.pairs(call.name, call.length("x"), call.num_rows, "estimate it from a subsample")


@public(check=_limit_pairs, returns=("x",), x=_read_queries)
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
    return log_density(x.rows, samples, scott_or_given(bandwidth, samples))


def scott_or_given(bandwidth: jax.Array | None, *samples: Sample) -> jax.Array:
    """The given bandwidth, or else Scott's rule over the samples together."""
    if bandwidth is not None:
        return bandwidth
    deviation, total = (
        with_scales(*samples)[0].scales.pooled_deviation,
        sum(v.total for v in samples),
    )
    return one_if_zero(deviation * total ** (-1 / (jnp.sum(deviation > 0, dtype=float) + 4)))


def log_density(x: jax.Array, sample: Sample, width: jax.Array) -> jax.Array:
    """The log density at checked rows."""
    (m, d), shares = sample.rows.shape, sample.shares
    logs = rows.masked(jnp.log(one_if_zero(shares)), sample.used, -jnp.inf)

    @jax.checkpoint
    def log_sums(block: jax.Array) -> jax.Array:
        terms = kernels.log_rbf(block, sample.rows, width) + logs
        top = jax.lax.stop_gradient(terms.max(axis=1))
        # Far from every sample the terms are huge, and each use may round them differently.
        gaps = terms - top[:, None]
        total = jnp.exp(gaps - jax.lax.stop_gradient(jnp.maximum(gaps, 0))).sum(axis=1)
        return top + jnp.log(one_if_zero(total))

    custom = isinstance(width, CustomKernel)  # Its volume is unknown, and cancels in a ratio.
    log_volume = 0 if custom else d * (jnp.log(width).mean() + math.log(2 * math.pi) / 2)
    return blocks.map_rows(log_sums, blocks.size(m), x) - log_volume
