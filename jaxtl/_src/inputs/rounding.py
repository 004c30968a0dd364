"""Columns that vary only by rounding, such as a sum of shares. Standardising would magnify them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import shards
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.base.tracing import array_module

_SAMPLE_ROWS = 32
_UNITS = 4  # Of rounding, by which such a column strays.
_EPS32, _EPS64 = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)


def made_constant(rows: Any, origin: Any, mask: Any, dtype: Any) -> Any:
    """Zeroes, in rows less their origin, what is only the rounding of the type they came in."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return rows
    eps = min(float(jnp.finfo(dtype).eps), _EPS32)
    return _snapped(rows, origin, _within(_spread(rows, mask), origin, eps), eps)


def made_constant_in_both(source: Any, target: Any, origin: Any, mask: Any) -> tuple[Any, Any]:
    """A column that is constant in one domain may have been rounded to float32 in the other."""
    xp, spreads = array_module(source, target), (_spread(source, mask), _spread(target, None))
    columns = _within(xp.minimum(*spreads), origin, _EPS64) & _within(
        xp.maximum(*spreads), origin, _EPS32
    )
    return _snapped(source, origin, columns, _EPS32), _snapped(target, origin, columns, _EPS32)


def _spread(rows: Any, mask: Any) -> Any:
    xp = array_module(rows)
    kept = np.arange(len(rows)) if mask is None or xp is jnp else np.flatnonzero(mask)
    spaced = kept[evenly_spaced(len(kept), _SAMPLE_ROWS)]
    return xp.abs(rows[spaced] if xp is np else shards.take(rows, spaced)).max(axis=0)


def _within(spread: Any, origin: Any, eps: float) -> Any:
    return (spread <= _UNITS * eps * abs(origin)) & (origin != 0)


def _snapped(rows: Any, origin: Any, columns: Any, eps: float) -> Any:
    xp = array_module(rows, origin, columns)
    if xp is np and not columns.any():
        return rows
    reach = xp.where(columns, 2 * _UNITS * eps * xp.abs(origin), 0)
    noise = xp.where(xp.abs(rows) <= reach[None], rows, 0)
    return rows - (noise if xp is np else jax.lax.stop_gradient(noise))
