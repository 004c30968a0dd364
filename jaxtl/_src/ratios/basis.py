"""The Gaussian bumps on target rows from which RuLSIF and KLIEP build a ratio."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains
from jaxtl._src.running.cores import core

# What cross-validation tries, as multiples of the default bandwidth. The widest gives a flat ratio.
WIDTH_FACTORS = np.array([32, 4, 2, 1, 0.6, 0.4, 0.27, 0.18, 0.1])


def choose_centers(
    centers: int | ArrayLike, domains: Domains, target: Sample, key: jax.Array
) -> Sample:
    """Draws a number of target rows, or checks given centres, about the source's origin.

    If the rows are too few, the other places are masked, and repeat the first centre.
    """
    num_rows, table = domains.num_source + domains.num_target, domains.table
    if checks.numeric("centers", centers).ndim:
        given = tables.read_like("centers", centers, "x_source", table.origin, table.columns)
        limits.centers("centers", len(given), num_rows)
        return Sample(given)
    count = checks.count("centers", centers)
    limits.centers("centers", min(count, domains.num_target), num_rows)
    return _draw(target, key, count=count)


@core
def _draw(target: Sample, key: jax.Array, *, count: int) -> Sample:
    drawn, real = rows.sample_rows(target.rows, target.counts, count, key)
    return Sample(jnp.where(real[:, None], drawn, drawn[0]), real)


def sits_on(exponents: jax.Array) -> jax.Array:
    """Whether each row is at each centre.

    A held-out row must not be scored by its own centre, which would favour narrow bumps.
    """
    return exponents > -1e-10  # Not equality: a compiler may round a row differently in two places.


def own_centers(exponents: jax.Array) -> jax.Array:
    """For each row, the first centre that sits on it, or the number of centres if none does."""
    count = exponents.shape[1]
    return jnp.min(jnp.where(sits_on(exponents), jnp.arange(count), count), axis=1)
