"""Columns that vary only by rounding, such as a sum of shares. Standardising would magnify them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import shards
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.base.tracing import array_module, is_traced

_SAMPLE_ROWS = 32
_UNITS = 4  # Of rounding, by which such a column strays.
_EPS32 = float(np.finfo(np.float32).eps)


def made_constant(tables: list[Any], origin: Any, mask: Any, dtype: Any) -> list[Any]:
    """Zeroes, in tables less their origin, what is only the rounding of the type they came in.

    A column that is constant in one table may have been rounded to float32 in another. The mask is
    the first table's.
    """
    xp, unit = array_module(tables), _UNITS * abs(origin)
    eps = min(float(jnp.finfo(dtype).eps), _EPS32) if jnp.issubdtype(dtype, jnp.floating) else 0
    loosest = _EPS32 if tables[1:] else eps
    spreads = [_spread(rows, None if i else mask) for i, rows in enumerate(tables)]
    least, most = (functools.reduce(pick, spreads) for pick in (xp.minimum, xp.maximum))
    noise = xp.where((least <= eps * unit) & (most <= loosest * unit), 2 * loosest * unit, 0)
    if xp is np and not noise.any():
        return tables
    errors = [xp.where(abs(rows) <= noise[None], rows, 0) for rows in tables]
    return [*map(operator.sub, tables, errors if xp is np else jax.lax.stop_gradient(errors))]


def _spread(rows: Any, mask: Any) -> Any:
    if is_traced(rows):
        return abs(shards.take(rows, evenly_spaced(len(rows), _SAMPLE_ROWS))).max(axis=0)
    kept = np.arange(len(rows)) if mask is None else np.flatnonzero(mask)
    return abs(rows[kept[evenly_spaced(len(kept), _SAMPLE_ROWS)]]).max(axis=0)
