"""A sweep's cells as rows: records for a DataFrame, an xarray, and HTML for a notebook."""

import html
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import Info, summary

_SHOWN_ROWS = 20


def records(
    labels: dict[str, np.ndarray], value: Any, cells: Iterable[tuple[int, ...]]
) -> list[dict[str, Any]]:
    """For each cell, its label along each axis and its entry of each leaf."""
    columns = {f"value.{k}" if k in labels else k: v for k, v in _columns(value).items()}
    return [
        {name: _plain(axis[i]) for (name, axis), i in zip(labels.items(), cell, strict=True)}
        | {name: _plain(leaf[cell]) for name, leaf in columns.items()}
        for cell in cells
    ]


def as_xarray(labels: dict[str, np.ndarray], value: Any) -> Any:
    """A variable for each leaf. Its own further axes are named after it."""
    try:
        import xarray
    except ImportError as error:
        raise ImportError("to_xarray needs xarray; install the extra jaxtl[xarray].") from error
    variables = {}
    for name, leaf in _columns(value).items():
        own = [f"{name}_{i}" for i in range(leaf.ndim - len(labels))]
        variables[f"value.{name}" if name in labels else name] = [*labels, *own], leaf
    coords = {k: v if v.dtype == object else list(map(_plain, v)) for k, v in labels.items()}
    dataset = xarray.Dataset(variables, coords)
    return dataset[next(iter(variables))] if isinstance(value, jax.Array | np.ndarray) else dataset


def as_html(labels: dict[str, np.ndarray], value: Any) -> str:
    """A table of every cell, or of the first and last few."""
    shape, half = tuple(map(len, labels.values())), _SHOWN_ROWS // 2
    size = math.prod(shape)
    shown = range(size) if size <= _SHOWN_ROWS else [*range(half), *range(size - half, size)]
    found = records(labels, value, (tuple(map(int, np.unravel_index(i, shape))) for i in shown))
    rows = [_row("td", map(_text, record.values())) for record in found]
    if size > _SHOWN_ROWS:
        rows.insert(half, _row("td", ["…"] * len(found[0])))
    sizes = " by ".join(f"{n} {name}" for name, n in zip(labels, shape, strict=True))
    return (
        f"<table><caption>{html.escape(sizes)}</caption><thead>{_row('th', found[0])}</thead>"
        f"<tbody>{''.join(rows)}</tbody></table>"
    )


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _text(entry: Any) -> str:
    if isinstance(entry, np.ndarray):
        return summary(entry)
    return f"{entry:.4g}" if isinstance(entry, float) else str(entry)


def _columns(tree: Any) -> dict[str, Any]:
    """Names each leaf by its path, leaving out the private fields of results."""
    if type(tree) is tuple and len(tree) == 2 and isinstance(tree[1], Info):
        return _columns(tree[0]) | _columns({"info": tree[1]})
    columns = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not any(getattr(step, "name", "").startswith("_") for step in path):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "value"
            columns[name] = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return columns


def _plain(entry: Any) -> Any:
    """A scalar as a Python number, by its shortest decimal: a float32 0.1 reads 0.1."""
    if not isinstance(entry, np.generic):
        return entry
    return float(str(entry)) if entry.dtype.kind == "f" else entry.item()
