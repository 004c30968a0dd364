"""Reads pandas, polars and Arrow tables and columns, through narwhals."""

import decimal
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.tracing import is_traced

Columns: TypeAlias = tuple[str, ...] | None

_REAL = numbers.Real, decimal.Decimal, np.bool_


def as_frame(name: str, value: Any) -> nw.DataFrame[Any] | None:
    """A table, or a column as a table of one; ``None`` for anything else."""
    if isinstance(value, np.ndarray | numbers.Number):  # narwhals is slow to rule them out.
        return None
    value = _whole(value)
    if nw.dependencies.is_pandas_like_dataframe(value):  # Only pandas lets names repeat.
        value = value.set_axis(range(value.shape[1]), axis=1)
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy table; collect it first.")
    if isinstance(wrapped, nw.Series):
        return wrapped.alias("value").to_frame()
    return wrapped if isinstance(wrapped, nw.DataFrame) else None


def column_names(x: Any) -> Columns:
    """A table's column names; ``None`` for anything else."""
    if not nw.dependencies.is_into_dataframe(x := _whole(x)):
        return None
    pandas = nw.dependencies.is_pandas_like_dataframe(x)
    return tuple(map(str, x.columns if pandas else nw.from_native(x).columns))


def as_row(value: Any, labels: list[str]) -> dict[str, Any] | None:
    """The cells of a dict, or of a pandas Series that is a row of such columns."""
    if nw.dependencies.is_pandas_like_series(value):
        is_row = len(labels) > 1 or [*map(str, value.index[:2])] == labels
        value = value.to_dict() if is_row else None
    return {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else None


def to_numbers(name: str, value: Any, fix: str) -> np.ndarray | None:
    """The numbers in a table or a column, with NaN where missing; ``None`` for anything else."""
    frame = as_frame(name, value)
    if frame is None:
        return None
    names = column_names(value)
    columns: list[Any] = [column_numbers(column) for column in frame.iter_columns()]
    if text := [i for i, column in enumerate(columns) if column is None]:
        where = f" in columns {[names[i] for i in text]}" if names else ""
        raise ValueError(f"{name} is not numeric{where}; {fix}.")
    if names is None:
        return columns[0]
    return np.array(columns).reshape(len(columns), len(frame)).T


def to_objects(name: str, value: Any) -> np.ndarray:
    """Values of any kind, as Python objects. In a table or a column, a missing one is ``None``."""
    frame = as_frame(name, value)
    if frame is None:
        return np.asarray(value, dtype=object)
    values = np.empty(frame.shape, object)
    for i, column in enumerate(frame.iter_columns()):
        values[:, i] = column.to_list()
        values[column.is_null().to_numpy(), i] = None
    return values


def is_missing(value: Any) -> bool:
    """Whether an object is ``None``, NaN or pandas' ``NA``."""
    return value is None or str(value == value) != "True"


def with_columns(array: Any, tables: Iterable[Any]) -> Any:
    """Makes a concrete array a table like the first in ``tables`` that has column names, if any."""
    like = next((x for x in tables if column_names(x)), None)
    if like is None or is_traced(array):
        return array
    if nw.dependencies.is_pandas_like_dataframe(like):
        return type(like)(array, columns=like.columns)
    frame = nw.from_native(_whole(like), eager_only=True)
    return nw.from_numpy(array, frame.columns, backend=frame.implementation).to_native()


def _whole(value: Any) -> Any:
    """An Arrow record batch as a table, which narwhals takes. Anything else stays as it is."""
    arrow = nw.dependencies.get_pyarrow()
    return arrow.table(value) if arrow and isinstance(value, arrow.RecordBatch) else value


def column_numbers(column: Any) -> np.ndarray | None:
    """A column's values, or ``None`` if they are text, times or anything else but numbers."""
    if column.dtype.is_temporal():
        return None
    missing = column.is_null().to_numpy()
    present = (column.drop_nulls() if missing.any() else column).to_numpy()
    if present.dtype.kind == "O" and all(isinstance(v, _REAL) for v in present):
        present = present.astype(np.float64)
    if present.dtype.kind not in "biuf":
        return None
    if not missing.any():
        return present
    values = np.full(len(missing), np.nan)
    values[~missing] = present
    return values
