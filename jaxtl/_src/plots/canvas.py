"""What every plot needs. matplotlib is imported at the first plot, not with jaxtl."""

from __future__ import annotations

import importlib
from typing import Any, TypeAlias

Axes: TypeAlias = Any


def matplotlib(module: str) -> Any:
    """Imports one of its modules."""
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError as error:
        raise ImportError(
            "jaxtl.plot needs matplotlib; install the extra jaxtl[plot], as with "
            "pip install '.[plot]' in the clone."
        ) from error


def axes(ax: Axes | None, height: float = 4, width: float = 6) -> Axes:
    """The given axes, or those of a new figure."""
    if ax is not None:
        return ax
    return matplotlib("pyplot").subplots(figsize=(width, height), layout="constrained")[1]


def as_typed(ax: Axes) -> Axes:
    """Stops the title, axis labels and legend, which may hold a user's ``$``, being read as TeX."""
    legend = ax.get_legend()
    entries = [*legend.get_texts(), legend.get_title()] if legend else []
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label, *entries):
        text.set_parse_math(False)
    return ax


def expect(value: Any, kind: type, source: str) -> Any:
    """Requires a result of one type."""
    if not isinstance(value, kind):
        raise TypeError(f"result is a {type(value).__name__}; pass what {source} returns.")
    return value


def single(name: str, array: Any, ndim: int) -> Any:
    """Refuses an array that has batch axes."""
    if array.ndim > ndim:
        raise ValueError(
            f"{name} is batched, with shape {array.shape}; pick one member, with a sweep's sel or "
            "with jax.tree.map."
        )
    return array
