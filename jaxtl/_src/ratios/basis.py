"""The Gaussian bumps on target rows from which RuLSIF and KLIEP build a ratio."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike

# What cross-validation tries, as multiples of the default bandwidth. The widest gives a flat ratio.
WIDTH_FACTORS = np.array([32, 4, 2, 1, 0.6, 0.4, 0.27, 0.18, 0.1])


@reads("centers")
def _read_centers(name: str, value: int | ArrayLike, call: Call) -> int | jax.Array:
    """Reads a number of target rows to draw, or given centres, about the source's origin."""
    if checks.numeric(name, value).ndim:
        given = tables.read_like(name, value, call.table).rows
        limits.centers(name, len(given), call.all_rows)
        return given
    count = checks.count(name, value)
    limits.centers(name, min(count, call.length("x_target")), call.all_rows)
    return count


def choose_centers(centers: int | jax.Array, target: Sample, key: jax.Array) -> Sample:
    """Draws centres. If the target has too few rows, masked copies of the first fill in."""
    if not isinstance(centers, int):
        return Sample(centers)
    drawn = Sample(target.rows, target.used).at_most(centers, key)
    return drawn._replace(rows=drawn.masked(drawn.rows, drawn.rows[0]))


def sits_on(exponents: jax.Array) -> jax.Array:
    """Whether each row is at each centre.

    A held-out row must not be scored by its own centre, which would favour narrow bumps.
    """
    return exponents > -1e-10  # Not equality: a compiler may round a row differently in two places.


def own_centers(exponents: jax.Array) -> jax.Array:
    """For each row, the first centre that sits on it, or the number of centres if none does."""
    count = exponents.shape[1]
    return jnp.min(jnp.where(sits_on(exponents), jnp.arange(count), count), axis=1)
