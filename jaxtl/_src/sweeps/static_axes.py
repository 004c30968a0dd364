"""A sweep's axes of text, functions and counts, which are looped over in Python."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.running.cores import core

_SCALARS = str, bool, int, float, type(None)


class StaticAxis(Result, tag="jaxtl/static-axis"):
    """An axis of Python values. Its one array stands for them wherever arrays are indexed."""

    positions: jax.Array
    values: tuple[Any, ...] = static_field()
    labels: tuple[Any, ...] = static_field()  # Text, numbers or None.

    @classmethod
    def create(cls, name: str, values: Any) -> Self:
        """Builds an axis from a sequence, or from a mapping of labels to values."""
        if is_traced(values) or isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(
                f"{name} is static, so pass a list of Python values, not {shown(values)}."
            )
        items = values.values() if isinstance(values, Mapping) else values
        items = tuple(v.item() if getattr(v, "shape", None) == () else v for v in items)
        labels = tuple(map(_label, values if isinstance(values, Mapping) else items))
        if not items:
            raise ValueError(f"{name} is empty; pass at least one value.")
        if len(set(labels)) < len(labels):
            labels = tuple(f"{label} [{i}]" for i, label in enumerate(labels))
        return cls(
            positions=cast(Any, np.arange(len(items), dtype=np.int32)), values=items, labels=labels
        )

    def find(self, name: str, value: Any) -> int:
        """The position of a value, or of a label."""
        for known in (self.values, self.labels):
            if value in known:
                return known.index(value)
        raise ValueError(
            f"The sweep has no {name}={shown(value)}; choose from {list(self.labels)}."
        )

    def at(self, position: jax.Array) -> Any:
        """The value there. Under ``jit``, or for a batch, the position has to stand for it."""
        return position if is_traced(position) or position.ndim else self.values[int(position)]

    def _for_saving(self) -> Self:
        plain = all(isinstance(value, _SCALARS) for value in self.values)
        return self if plain else self._replace(values=self.labels)


def combinations(axes: dict[str, StaticAxis]) -> Iterator[dict[str, Any]]:
    """The settings of each, the last axis fastest."""
    for values in itertools.product(*(axis.values for axis in axes.values())):
        yield dict(zip(axes, values, strict=True))


def covering(axes: dict[str, StaticAxis]) -> list[dict[str, Any]]:
    """As few combinations as hold every value of every axis."""
    count = max((len(axis.values) for axis in axes.values()), default=1)
    return [{k: v.values[i % len(v.values)] for k, v in axes.items()} for i in range(count)]


def require_same_shapes(cells: list[dict[str, Any]], outputs: list[Any], rank: int) -> None:
    """Requires results that can be stacked. Their first ``rank`` axes are the vmapped ones."""
    shapes = [
        (jax.tree.structure(v), [jnp.shape(leaf)[rank:] for leaf in jax.tree.leaves(v)])
        for v in outputs
    ]
    for cell, found in zip(cells, shapes, strict=True):
        if found != shapes[0]:
            name = next(k for k in cell if cell[k] is not cells[0][k])
            differ = 1 if found[1] != shapes[0][1] else 0
            raise ValueError(
                f"fn returns shapes {shapes[0][differ]} at {name}={_label(cells[0][name])!r} but "
                f"{found[differ]} at {name}={_label(cell[name])!r}; return one shape along "
                "a static axis, such as a loss."
            )


def stacked(values: list[Any], axes: dict[str, Any]) -> Any:
    """The values of all static combinations, with every axis in the grid's order."""
    looped = [(i, len(v.values)) for i, v in enumerate(axes.values()) if isinstance(v, StaticAxis)]
    return _stacked(values, axes=tuple(looped)) if looped else values[0]


@core
def _stacked(values: list[Any], *, axes: tuple[tuple[int, int], ...]) -> Any:
    positions, sizes = zip(*axes, strict=True)

    def stack(*leaves: jax.Array) -> jax.Array:
        block = jnp.stack(leaves).reshape(*sizes, *leaves[0].shape)
        return jnp.moveaxis(block, range(len(sizes)), positions)

    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(stack, *values)


def _label(value: Any) -> Any:
    if isinstance(value, functools.partial):
        settings = ", ".join(f"{k}={_label(v)}" for k, v in value.keywords.items())
        return f"{_label(value.func)}({settings})"
    if isinstance(value, _SCALARS):
        return value
    return getattr(value, "__name__", None) or repr(value)
