"""Reads tables of features: shapes, column names, finiteness and large offsets.

float32 cannot hold a column such as 1e6 + N(0, 1). A table is therefore held as an origin and its
rows less that origin, and a concrete table has the origin subtracted before it is narrowed.
"""

from __future__ import annotations

import math
from itertools import permutations, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows, stacked, zeroed
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import warn
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.frames import Columns, column_names
from jaxtl._src.inputs.padding import empty_rows
from jaxtl._src.inputs.sparse import (
    as_rows,
    as_scipy,
    filled_columns,
    is_scipy,
    is_sparse,
    less,
    stays_sparse,
)
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

_ORIGIN_SAMPLE = 31
_NAMED = 10  # Columns in one error.
_ROWS_AT_ONCE = 240
_COARSEST_ROUNDING = 1e-3  # As a share of a column's standard deviation.


class Table(NamedTuple):
    """A checked table: ``rows + origin`` is the data, but masked rows are zero.

    Attributes:
        name: What errors call it.
        rows: Dense or sparse. The origin of sparse rows is zero but in their full columns.
        origin: A point amid the rows.
        mask: The rows that are present, or ``None`` for all.
        columns: Their names, if they have any.
        given: The data, before it was centred and narrowed.
    """

    name: str
    rows: Any
    origin: jax.Array
    mask: jax.Array | None = None
    columns: Columns = None
    given: Any = None

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are sparse."""
        return isinstance(self.rows, SparseRows)


def matrix(name: str, x: ArrayLike, sparse: bool = False) -> Any:
    """Gives shape ``(n, d)``, not yet narrowed. With ``sparse``, a wide sparse matrix stays so."""
    if sparse and stays_sparse(x):
        return x if is_traced(x) else as_scipy(name, x)
    array = checks.numeric(name, x, stay=True)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}; pass (rows, features), and use jax.vmap for a batch."
        )
    if array.size == 0:
        raise ValueError(f"{name} is empty, with shape {array.shape}; pass at least one row.")
    return array.reshape(len(array), -1)


def read(
    name: str,
    array: Any,
    mask: jax.Array | None = None,
    columns: Columns = None,
    *,
    center: bool = True,
) -> Table:
    """Checks a :func:`matrix` about an origin of its own, which without ``center`` is zero."""
    origin = checks.narrow(np.zeros(array.shape[1]))
    if is_scipy(array):  # Only a full column can have an offset, and it stays as sparse.
        used = array if mask is None or is_traced(mask) else array[np.asarray(mask)]
        dense = used[:, (full := filled_columns(used))].toarray()
        if center:
            origin[full] = host_origin(dense, None)
        else:
            warn_if_narrowing_loses(name, dense, "subtract its mean first", places=full)
    elif not center:
        warn_if_narrowing_loses(name, array, "subtract its mean first", mask)
    elif isinstance(array, np.ndarray):
        origin = host_origin(array, mask)
    elif not is_sparse(array):
        origin = fetch(_device_origin(array, mask))
        origin = origin if is_traced(origin) else np.nan_to_num(origin)
    return Table(
        name, less_origin(name, array, origin, mask, columns), origin, mask, columns, array
    )


def read_like(name: str, x: ArrayLike, other: Table) -> Table:
    """Checks a table that must have another's columns. It takes that one's origin and form."""
    columns = column_names(x)
    array = x if other.is_sparse and is_sparse(x) and len(np.shape(x)) == 2 else matrix(name, x)
    same_features(name, array, columns, other)
    rows = (
        read_sparse(name, array, None, other.origin)
        if other.is_sparse
        else less_origin(name, array, other.origin, None, columns)
    )
    return Table(name, rows, other.origin, None, columns, array)


def read_sparse(name: str, x: Any, mask: jax.Array | None = None, origin: Any = 0) -> SparseRows:
    """Checks any table as sparse rows, less a concrete origin. Masked rows become zero."""
    x = x if is_sparse(x) else matrix(name, x)
    if np.any(origin) and is_traced(x):
        raise TypeError(f"{name} is traced beside concrete sparse rows; pass both as sparse_rows.")
    found = as_rows(name, less(as_scipy(name, x), origin) if np.any(origin) else x)
    found = found if mask is None else zeroed(found, mask)
    if not is_traced(found):
        for i in np.flatnonzero(~np.isfinite(data := fetch(found.data)))[:1]:
            row, column = fetch((found._rows, found._columns))
            raise ValueError(
                f"{name} has {data[i]:g} at row {row[i]}, column {column[i]}; every value must be "
                "finite, so fill it or drop that row."
            )
    return found


def concatenate(parts: dict[str, ArrayLike]) -> tuple[Any, list[int]]:
    """Stacks named tables of the same columns, not yet narrowed, and gives their lengths."""
    sparse = any(map(stays_sparse, parts.values()))
    arrays = {
        name: x if sparse and is_sparse(x) else checks.numeric(name, x, stay=True)
        for name, x in parts.items()
    }
    sizes = [sum(np.shape(x)[:1]) for x in arrays.values()]
    filled = [name for name, size in zip(parts, sizes, strict=True) if size or not any(sizes)]
    arrays = {name: x if is_sparse(x := arrays[name]) else matrix(name, x) for name in filled}
    named = next((name for name in filled if column_names(parts[name])), filled[0])
    first = Table(named, None, np.zeros(arrays[named].shape[1]), None, column_names(parts[named]))  # type: ignore[arg-type]
    for name, array in arrays.items():
        same_features(name, array, column_names(parts[name]), first)
    if sparse and not is_traced(parts):
        import scipy.sparse

        return scipy.sparse.vstack([as_scipy(*item) for item in arrays.items()], "csr"), sizes
    if sparse:
        return stacked([as_rows(*item) for item in arrays.items()]), sizes
    if checks.off_host(arrays):
        return _stacked([*map(checks.narrow, arrays.values())]), sizes
    return np.concatenate([*arrays.values()]), sizes


_stacked = core(stacked)


def same_columns(name: str, columns: Columns, other: str, expected: Columns) -> None:
    """Requires equal column names, where both tables have them."""
    if not columns or not expected or columns == expected:
        return
    extra, absent = ([c for c in a if c not in b] for a, b in permutations([columns, expected]))
    if not extra and not absent:
        moved = [i for i, (a, b) in enumerate(zip_longest(columns, expected)) if a != b]
        extra, absent = (list(names[moved[0] : moved[-1] + 1]) for names in (columns, expected))
    problem = f"has columns {extra[:_NAMED]} where {other} has {absent[:_NAMED]}"
    if not extra or not absent:
        problem = f"and {other} do not both have columns {(extra or absent)[:_NAMED]}"
    raise ValueError(f"{name} {problem}; pass the same columns in the same order.")


def warn_if_narrowing_loses(
    name: str, array: Any, fix: str, mask: Any = None, places: Any = None
) -> None:
    """Warns of a column whose offset is too large for the working float type.

    ``places`` are those of the columns in the user's table, if it has others.
    """
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or array.size == 0:
        return
    sample = _host_sample(array.reshape(len(array), -1), mask).astype(np.float64)
    if len(sample) and np.abs(sample).max() < np.finfo(np.float32).max:
        rounding = np.abs(checks.narrow(sample) - sample).max(axis=0)
        spread = (sample - sample[0]).std(axis=0)
        lost = np.flatnonzero((rounding > _COARSEST_ROUNDING * spread) & (spread > 0))
        if lost.size:
            lost = lost if places is None else places[lost]
            warn(
                f"Column {lost[0]} of {name} has an offset too large for float32 to hold its "
                f"spread; {fix}, or enable float64.",
                UserWarning,
            )


def same_features(name: str, array: Any, columns: Columns, other: Table) -> None:
    """Requires the width of another table, and its column names where both have any."""
    same_columns(name, columns, other.name, other.columns)
    if array.shape[1] != len(other.origin):
        one_row = " A 1-D array is one feature; one row has shape (1, d), as x[i : i + 1]."
        hint = one_row if array.shape[1] == 1 else ""
        raise ValueError(
            f"{name} has {array.shape[1]} features but {other.name} has {len(other.origin)}; "
            f"pass the same columns to both.{hint}"
        )


def _host_sample(array: np.ndarray, mask: Any) -> np.ndarray:
    """A few finite rows from across the table."""
    kept = np.arange(len(array)) if mask is None or is_traced(mask) else np.flatnonzero(mask)
    sample = array[kept[rows.evenly_spaced(len(kept), _ORIGIN_SAMPLE)]]
    finite = np.isfinite(sample).all(axis=1)
    if finite.any():
        return sample[finite]
    return array[np.isfinite(array).all(axis=1)][:_ORIGIN_SAMPLE]


def host_origin(array: np.ndarray, mask: jax.Array | None, small: bool = False) -> jax.Array:
    """The median of a few rows: near the bulk of the data, whatever its outliers.

    With ``small`` it is the usual value that is nearest zero, which suits parts on different
    scales.
    """
    sample = np.sort(_host_sample(array, mask), axis=0)
    if not (count := len(sample)):
        return checks.narrow(np.zeros(array.shape[1]))
    usual = np.clip(0, sample[count // 8], sample[-1 - count // 8]) if small else sample[count // 2]
    return np.nan_to_num(checks.narrow(usual))


@core
def _device_origin(array: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The median of a few rows, by counting. Under ``vmap``, a sort would be far slower."""
    few = Sample(array, mask).at_most(_ORIGIN_SAMPLE)
    values = few.masked(checks.narrow(jax.lax.stop_gradient(few.rows)), jnp.inf).T
    ranks = jnp.sum(values[:, :, None] <= values[:, None], axis=1, dtype=float)
    return values.min(axis=1, where=2 * ranks > few.total, initial=jnp.inf)


@core
def _less(array: jax.Array, origin: jax.Array) -> jax.Array:
    return checks.narrow(array) - origin


def less_origin(
    name: str, array: Any, origin: Any, mask: jax.Array | None, columns: Columns = None
) -> Any:
    """Subtracts the origin at the input's own precision, and requires finite rows."""
    if is_sparse(array):
        return read_sparse(name, array, mask, origin)
    if checks.off_host(array):
        moved = _less(array, origin) if is_traced(origin) or origin.any() else array
        return checks.finite(name, moved, mask, columns)
    if is_traced(origin):
        near = host_origin(array, mask)
        return less_origin(name, array, near, mask, columns) + (near - origin)[None]
    narrowed = empty_rows(array.shape, jnp.result_type(float))
    with np.errstate(over="ignore"):  # Subtracts with no wide copy.
        # NumPy is slow to broadcast a short row, so it is given several at once.
        group = math.gcd(len(array), _ROWS_AT_ONCE) if array.flags.c_contiguous else 1
        wide, out = (v.reshape(-1, group * v.shape[1]) for v in (array, narrowed))
        np.subtract(wide, np.tile(np.asarray(origin), group), out=out, casting="unsafe")
    return checks.finite(name, narrowed, mask, columns)
