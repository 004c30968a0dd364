"""The Gaussian bumps on target rows from which RuLSIF and KLIEP build a ratio."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike

# What cross-validation tries, as multiples of the default bandwidth. The widest gives a flat ratio.
WIDTH_FACTORS = np.array([32, 4, 2, 1, 0.6, 0.4, 0.27, 0.18, 0.1])


def choose_centers(
    centers: int | ArrayLike, source: tables.Table, target: jax.Array, key: jax.Array
) -> jax.Array:
    """Draws a number of target rows, or checks given centres, about the source's origin."""
    if checks.numeric("centers", centers).ndim:
        chosen = tables.read_like("centers", centers, "x_source", source.origin, source.columns)
    else:
        chosen = _draw(target, key, count=checks.count("centers", centers))
    limits.centers("centers", len(chosen), len(source.rows) + len(target))
    return chosen


@compiled
def _draw(target: jax.Array, key: jax.Array, *, count: int) -> jax.Array:
    return rows.sample_rows(target, None, count, key)[0]


def own_centers(exponents: jax.Array) -> jax.Array:
    """For each row, the first centre that sits on it, or the number of centres if none does.

    A held-out row must not be scored by its own centre, which would favour narrow bumps.
    """
    count = exponents.shape[1]
    # Not equality: a compiler may round the same row differently in two places.
    return jnp.min(jnp.where(exponents > -1e-10, jnp.arange(count), count), axis=1)
