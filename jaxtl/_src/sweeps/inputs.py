"""Reads a sweep's grid, chunk sizes and data into pytrees of arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, frames, limits, tables, trees
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.row_order import require_same_order
from jaxtl._src.sweeps.static_axes import StaticAxis

_MAX_CELLS = 10**8
_MAX_COMBINATIONS = 10_000  # Each is traced, and most compile something.


def read_grid(grid: Mapping[str, Any], static: str | Sequence[str]) -> dict[str, Any]:
    """Checks that each axis is an array, or a pytree of arrays, with one leading length."""
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(k, str) for k in grid):
        raise ValueError("grid must map at least one keyword name of fn to its values.")
    static = [static] if isinstance(static, str) else list(static)
    for name in set(static) - grid.keys():
        raise ValueError(f"static names {name!r}, which is no axis; choose from {list(grid)}.")
    axes: dict[str, Any] = {}
    for name, values in grid.items():
        label = f"grid[{name!r}]"
        if isinstance(values, range):  # Before a long range is gone through.
            fix = "coarsen it, or split the sweep"
            limits.at_most(
                label,
                len(values),
                "values",
                _MAX_COMBINATIONS if name in static else _MAX_CELLS,
                fix,
            )
            values = values if name in static else np.arange(values.start, values.stop, values.step)
        text = isinstance(values, np.ndarray) and values.dtype.kind == "U"
        if (
            name in static
            or text
            or any(isinstance(v, str) or callable(v) for v in jax.tree.leaves(values))
        ):
            axes[name] = StaticAxis.create(label, values)
            continue
        if isinstance(values, list) and _is_stack(values):
            values = jnp.stack(values)
        _require_numbers(name, values)
        axes[name] = jax.tree.map(checks.batchable, trees.as_arrays(label, values))
        trees.leading_length(label, axes[name], ", and bind a fixed setting with functools.partial")
    looped = math.prod(len(v.values) for v in axes.values() if isinstance(v, StaticAxis))
    fix = "make only counts, text and functions static, or split the sweep"
    limits.at_most("grid", looped, "static combinations", _MAX_COMBINATIONS, fix)
    cells = math.prod(len(jax.tree.leaves(axis)[0]) for axis in axes.values())
    fix = "coarsen it, or draw settings at random and pass them as one axis, a dict of arrays"
    limits.at_most("grid", cells, "cells", _MAX_CELLS, fix)
    return axes


def read_chunk(chunk: Mapping[str, int] | None, grid: Mapping[str, Any]) -> tuple[int | None, ...]:
    """The chunk size of each axis, in the grid's order."""
    chunk = {} if chunk is None else chunk
    if not isinstance(chunk, Mapping):
        raise TypeError(f"chunk is {shown(chunk)}; pass a dict from axis name to size.")
    for name in chunk.keys() - grid.keys():
        raise ValueError(
            f"chunk names {name!r}, which is no axis that is vmapped; choose from {list(grid)}."
        )
    return tuple(checks.count(f"chunk[{k!r}]", chunk[k]) if k in chunk else None for k in grid)


def read_devices(devices: Any) -> tuple[Any, ...] | None:
    """Checks the devices that share the first axis."""
    if devices is None:
        return None
    fix = "pass a list such as jax.devices(), or None"
    found = tuple(np.ravel(np.array(devices, object)))
    if not found:
        raise ValueError(f"devices is empty; {fix}.")
    if not all(isinstance(device, jax.Device) for device in found):
        raise TypeError(f"devices is {shown(devices)}; {fix}.")
    if len(set(found)) < len(found) or len({device.platform for device in found}) > 1:
        raise ValueError(f"devices is {list(found)}; pass distinct devices of one platform.")
    if all(device.process_index != jax.process_index() for device in found):
        raise ValueError(f"devices holds none of this process's own; {fix}.")
    return found


def read_data(data: tuple[Any, ...]) -> tuple[Any, ...]:
    """Converts the data, first checking what cannot be seen once it is narrowed and traced."""
    named = [(f"argument {i}", value) for i, value in enumerate(data)]
    columns = [(name, frames.column_names(value) or ()) for name, value in named]
    for (first, expected), (second, found) in itertools.combinations(columns, 2):
        if set(found) == set(expected):
            tables.same_columns(second, found, first, expected)
    for (first, table), (second, value) in itertools.pairwise(named):
        if not frames.column_names(value):  # A column is taken to be of the table before it.
            require_same_order({first: table, second: value})
    return tuple(trees.as_arrays(name, value, sparse=True) for name, value in named)


def with_columns(value: Any, data: tuple[Any, ...]) -> Any:
    """Gives each model the column names of the tables of its width, which tracing drops."""
    names = set(filter(None, map(frames.column_names, jax.tree.leaves(data))))

    def named(node: Any) -> Any:
        if not isinstance(node, RowFunction) or node._columns or node.origin is None:
            return node
        fitting = [columns for columns in names if len(columns) == node.origin.shape[-1]]
        return node._replace(_columns=fitting[0]) if len(fitting) == 1 else node

    return jax.tree.map(named, value, is_leaf=lambda node: isinstance(node, RowFunction))


def _require_numbers(name: str, values: Any) -> None:
    """Refuses an axis that arrays would not hold as it was given."""
    fix = f"pass static=[{name!r}] to sweep, which loops over them"
    if type(values) in (list, tuple):
        forms = {"()" if np.isscalar(v) else str(jax.tree.map(np.shape, v)) for v in values}
        # A list is one value for each step. A tuple of arrays may also be a pytree of axes.
        records = type(values) is list and any(isinstance(v, Mapping | Result) for v in values)
        ragged = len(forms) > 1 and not all(isinstance(v, jax.Array | np.ndarray) for v in values)
        if records or (ragged and not is_traced(values)) or any(v is None for v in values):
            raise ValueError(f"grid[{name!r}] has values that do not form one array; {fix}.")
    whole = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    for leaf in (
        v for v in jax.tree.leaves(values) if isinstance(v, int | np.integer | np.ndarray)
    ):
        signed = isinstance(leaf, int) or (leaf.dtype.kind in "iu" and leaf.dtype != np.uint32)
        if signed and np.any((leaf > whole.max) | (leaf < whole.min)):
            raise ValueError(f"grid[{name!r}] has integers beyond {whole.bits} bits; {fix}.")


def _is_stack(values: list[Any]) -> bool:
    """Whether a list holds arrays of one shape, such as masks or keys."""
    arrays = all(isinstance(value, jax.Array | np.ndarray) for value in values)
    return arrays and len({value.shape for value in values}) == 1
