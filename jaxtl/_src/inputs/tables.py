"""Reads tables of features: shapes, column names, finiteness and large offsets.

float32 cannot hold a column such as 1e6 + N(0, 1). A table is therefore held as an origin and its
rows less that origin, and a concrete table has the origin subtracted before it is narrowed.
"""

from __future__ import annotations

import functools
import math
from itertools import permutations, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.sparse import SparseRows, compacted, stacked, zeroed
from jaxtl._src.base.tracing import array_module, is_traced, off_host, stays_on_device
from jaxtl._src.base.warning_types import warn
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.frames import Columns, column_names
from jaxtl._src.inputs.padding import Padding, empty_rows
from jaxtl._src.inputs.rounding import made_constant, made_constant_in_both
from jaxtl._src.inputs.sparse import (
    as_rows,
    as_scipy,
    filled_columns,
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

    The origin of sparse rows is zero but in their full columns. If empty columns were dropped, the
    rest are at ``places``.
    """

    rows: Any
    origin: jax.Array
    mask: jax.Array | None
    columns: Columns
    given: Any  # The data, before it was centred and narrowed.
    places: jax.Array | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are."""
        return isinstance(self.rows, SparseRows)

    def compacted(self, *others: Any) -> tuple[Table, list[Any]]:
        """Less the columns that sparse rows and the ``others`` leave empty, if those are many."""
        parts = [self.rows, *others]
        if not self.is_sparse or 4 * sum(v._filled[1] for v in parts) > 3 * len(self.origin):
            return self, [*others]
        found, places = compacted([Padding.of(len(v))(v) for v in parts])
        pairs = zip(found, parts, strict=True)
        first, *rest = (v._replace(shape=(len(own), v.shape[1])) for v, own in pairs)
        return self._replace(rows=first, places=places), rest

    def widened(self, values: jax.Array, axis: int = 0) -> jax.Array:
        """Values for the columns that stayed, with zeros for the others."""
        if self.places is None:
            return values
        return _widened(values, self.places, axis=axis, width=len(self.origin))


@core
def _widened(values: jax.Array, places: jax.Array, *, axis: int, width: int) -> jax.Array:
    values = jnp.moveaxis(values, axis, 0)
    whole = jnp.zeros((width, *values.shape[1:]), values.dtype).at[places].set(values, mode="drop")
    return jnp.moveaxis(whole, 0, axis)


def read(
    name: str,
    x: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    center: bool = True,
    small: bool = False,
    sparse: bool = False,
) -> Table:
    """Checks a table. Without ``center``, the origin is zero.

    With ``small`` it is the usual value that is nearest zero, which suits parts on different
    scales. With ``sparse``, a wide sparse matrix stays so.
    """
    if sparse and stays_sparse(x):
        keep = checks.mask(mask, np.shape(x)[0])
        given: Any = x if is_traced(x) else as_scipy(name, x)
        origin = checks.narrow(np.zeros(np.shape(x)[1]))
        if not is_traced(x):  # Only a full column can have an offset, and it stays as sparse.
            used = given if keep is None or is_traced(keep) else given[np.asarray(keep)]
            columns = used[:, (full := filled_columns(used))].toarray()
            if center:
                origin[full] = _host_origin(columns, None)
            else:
                warn_if_narrowing_loses(name, columns, "subtract its mean first", places=full)
        return Table(read_sparse(name, given, keep, origin), origin, keep, None, given)
    array = _matrix(name, x)
    keep = checks.mask(mask, len(array))
    columns = column_names(x)
    if stays_on_device(array):
        origin = fetch(_origin(array, keep, small=small)) if center else None
        origin = checks.narrow(
            np.zeros(array.shape[1]) if origin is None else np.nan_to_num(origin)
        )
        centered = _subtract(name, array, origin, keep, columns)
        return Table(
            _made_constant(centered, origin, keep, dtype=array.dtype), origin, keep, columns, array
        )
    if not center:
        warn_if_narrowing_loses(name, array, "subtract its mean first", keep)
        origin = checks.narrow(np.zeros(array.shape[1]))
    elif is_traced(array):
        return Table(*_centered(array, keep, small=small), keep, columns, array)
    else:
        origin = _host_origin(array, keep, small)
    centered = _subtract(name, array, origin, keep, columns)
    return Table(made_constant(centered, origin, keep, array.dtype), origin, keep, columns, array)


def read_sparse(name: str, x: Any, mask: jax.Array | None = None, origin: Any = 0) -> SparseRows:
    """Checks any table as sparse rows, less a concrete origin. Masked rows become zero."""
    x = x if is_sparse(x) else _matrix(name, x)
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
    return found._replace(data=checks.finite(name, found.data))


def read_like(
    name: str, x: ArrayLike, other: str, origin: jax.Array, columns: Columns, sparse: bool = False
) -> Any:
    """Checks a table that must have the columns of ``other``, and subtracts its origin.

    ``sparse`` reads it as sparse rows, for an origin that is mostly zero.
    """
    if sparse:
        x = x if is_sparse(x) and len(np.shape(x)) == 2 else _matrix(name, x)
        _same_width(name, x, other, len(origin))
        return read_sparse(name, x, None, origin)
    array = _matrix(name, x)
    same_columns(name, column_names(x), other, columns)
    _same_width(name, array, other, len(origin))
    return _subtract(name, array, origin, None, column_names(x))


def read_pair(
    x_source: ArrayLike,
    x_target: ArrayLike,
    mask: ArrayLike | None = None,
    center: bool = True,
    sparse: bool = False,
) -> tuple[Table, Any]:
    """Checks both domains, and returns the source with the target's rows about the same origin."""
    if sparse and stays_sparse(x_source) and is_traced(x_target):
        center = False  # Traced sparse rows cannot gain entries.
    source = read("x_source", x_source, mask, center=center, sparse=sparse)
    like = "x_source", source.origin, source.columns, source.is_sparse
    target = read_like("x_target", x_target, *like)
    if source.is_sparse:
        source, (target,) = source.compacted(target)
        return source, target
    snap = _traced_in_both if off_host(source.rows, target) else made_constant_in_both
    first, target = snap(source.rows, target, source.origin, source.mask)
    return source._replace(rows=first, columns=source.columns or column_names(x_target)), target


def read_apart(x_source: ArrayLike, x_target: ArrayLike) -> tuple[Table, Table]:
    """Checks both domains, each about its own origin, however far apart they are."""
    source, target = read("x_source", x_source), read("x_target", x_target)
    same_columns("x_target", target.columns, "x_source", source.columns)
    _same_width("x_target", target.rows, "x_source", len(source.origin))
    return source, target


def concatenate(parts: dict[str, ArrayLike]) -> tuple[Any, list[int]]:
    """Stacks named tables of the same columns, not yet narrowed, and gives their lengths."""
    if any(map(stays_sparse, parts.values())):
        import scipy.sparse

        convert: Any = as_rows if is_traced(parts) else as_scipy
        found = {k: convert(k, x if is_sparse(x) else _matrix(k, x)) for k, x in parts.items()}
        for name, own in found.items():
            _same_width(name, own, first := next(iter(found)), found[first].shape[1])
        stack = (
            stacked if is_traced(parts) else functools.partial(scipy.sparse.vstack, format="csr")
        )
        return stack([*found.values()]), [own.shape[0] for own in found.values()]
    arrays = {name: checks.numeric(name, x, stay=True) for name, x in parts.items()}
    filled = {name: _matrix(name, a) for name, a in arrays.items() if a.shape[:1] != (0,)}
    first = next(iter(filled or parts))
    width = _matrix(first, arrays[first]).shape[1]
    named = next((name for name, x in parts.items() if column_names(x)), first)
    for name, array in filled.items():
        same_columns(name, column_names(parts[name]), named, column_names(parts[named]))
        _same_width(name, array, first, width)
    sizes = [len(array) for array in arrays.values()]
    if off_host(filled):
        return _stacked([checks.narrow(array) for array in filled.values()]), sizes
    return np.concatenate(list(filled.values())), sizes


@core
def _stacked(parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts)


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


def _same_width(name: str, array: Any, other: str, width: int) -> None:
    if array.shape[1] != width:
        one_row = " A 1-D array is one feature; one row has shape (1, d), as x[i : i + 1]."
        hint = one_row if array.shape[1] == 1 else ""
        raise ValueError(
            f"{name} has {array.shape[1]} features but {other} has {width}; "
            f"pass the same columns to both.{hint}"
        )


def _matrix(name: str, x: ArrayLike) -> Any:
    array = checks.numeric(name, x, stay=True)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}; pass (rows, features), and use jax.vmap for a batch."
        )
    if array.size == 0:
        raise ValueError(f"{name} is empty, with shape {array.shape}; pass at least one row.")
    return array.reshape(len(array), -1)


def _host_sample(array: np.ndarray, mask: Any) -> np.ndarray:
    """A few finite rows from across the table."""
    kept = np.arange(len(array)) if mask is None or is_traced(mask) else np.flatnonzero(mask)
    sample = array[kept[rows.evenly_spaced(len(kept), _ORIGIN_SAMPLE)]]
    finite = np.isfinite(sample).all(axis=1)
    if finite.any():
        return sample[finite]
    return array[np.isfinite(array).all(axis=1)][:_ORIGIN_SAMPLE]


def _host_origin(array: np.ndarray, mask: jax.Array | None, small: bool = False) -> jax.Array:
    """The median of a few rows: near the bulk of the data, whatever its outliers."""
    sample = np.sort(_host_sample(array, mask), axis=0)
    median = _usual(sample, len(sample), small) if len(sample) else np.zeros(array.shape[1])
    return np.nan_to_num(checks.narrow(median))


@core
def _centered(array: jax.Array, mask: jax.Array | None, *, small: bool) -> tuple[Any, jax.Array]:
    """What :func:`read` does to a traced table: its checked rows, and their origin."""
    origin = _origin(array, mask, small=small)
    centered = _subtract("", array, origin, mask, None)
    return made_constant(centered, origin, mask, array.dtype), origin


@core
def _origin(array: jax.Array, mask: jax.Array | None, *, small: bool) -> jax.Array:
    sample, real = rows.sample_rows(
        jax.lax.stop_gradient(checks.narrow(array)), mask, _ORIGIN_SAMPLE
    )
    return _usual(jnp.sort(jnp.where(real[:, None], sample, jnp.inf), axis=0), real.sum(), small)


@core
def _made_constant(rows: jax.Array, origin: jax.Array, mask: Any, *, dtype: Any) -> jax.Array:
    return made_constant(rows, origin, mask, dtype)


@core
def _less(array: jax.Array, origin: jax.Array) -> jax.Array:
    return checks.narrow(array) - origin


_traced_in_both = core(made_constant_in_both)


def _usual(ordered: Any, count: Any, small: bool) -> Any:
    if not small:
        return ordered[count // 2]
    return array_module(ordered).clip(0, ordered[count // 8], ordered[count - 1 - count // 8])


def _subtract(
    name: str, array: Any, origin: Any, mask: jax.Array | None, columns: Columns
) -> jax.Array:
    if is_traced(array):
        return checks.finite(name, checks.narrow(array) - origin[None], mask)
    if stays_on_device(array):
        return checks.finite(name, _less(array, origin), mask, columns)
    if is_traced(origin):
        near = _host_origin(array, mask)
        return _subtract(name, array, near, mask, columns) + (near - origin)[None]
    narrowed = empty_rows(array.shape, jnp.result_type(float))
    with np.errstate(over="ignore"):  # Subtracts at the input's precision, with no wide copy.
        # NumPy is slow to broadcast a short row, so it is given several at once.
        group = math.gcd(len(array), _ROWS_AT_ONCE) if array.flags.c_contiguous else 1
        wide, out = (v.reshape(-1, group * v.shape[1]) for v in (array, narrowed))
        np.subtract(wide, np.tile(np.asarray(origin), group), out=out, casting="unsafe")
    return checks.finite(name, narrowed, mask, columns)
