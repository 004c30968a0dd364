"""Reads ``y`` as values or, given a number of classes, as class ids."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import reductions
from jaxtl._src.base.results import Result, row_field, static_field
from jaxtl._src.base.sparse import SparseRows, zeroed
from jaxtl._src.base.tracing import array_module, off_host
from jaxtl._src.inputs import checks, frames, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import core

_HUGE = 1e4  # Times the largest value in use.


class Targets(Result):
    """Checked targets, as a pytree.

    Attributes:
        values: Shape ``(n,)`` or ``(n, k)``, less ``origin``; or class ids as floats.
        origin: What to add to a regression's outputs.
        num_classes: ``None`` for regression.
    """

    values: jax.Array = row_field()
    origin: jax.Array
    num_classes: int | None = static_field()

    def rescaled(self) -> tuple[Self, jax.Array]:
        """The values over a unit in which squared errors fit a float, and that unit."""
        if self.num_classes:
            return self, jnp.ones(())
        unit = jax.lax.stop_gradient(reductions.largest(jnp.abs(self.values).ravel()))
        unit = jnp.where(unit == 0, 1, unit)
        return self._replace(values=self.values / unit), unit


def read_targets(
    name: str,
    y: ArrayLike,
    num_rows: int,
    mask: jax.Array | None,
    num_classes: int | None = None,
    *,
    center: bool = True,
) -> Targets:
    """Checks the rows that the mask keeps. The others become zero."""
    if num_classes is not None:
        num_classes = checks.count("num_classes", num_classes, 2)
        ids = checks.labels(name, y, num_rows, num_classes, mask)
        return Targets(values=ids, origin=checks.narrow(np.zeros(())), num_classes=num_classes)
    array = checks.numeric(
        name, y, "for classes, use jaxtl.encode_labels and pass num_classes", stay=True
    )
    checks.same_rows(name, array, num_rows)
    table = tables.read(
        name, y if frames.column_names(y) else array, mask, center=center, small=True
    )
    values, origin = table.rows.reshape(array.shape), table.origin.reshape(array.shape[1:])
    return Targets(values=values, origin=origin, num_classes=None)


class Weighted(NamedTuple):
    """Checked rows with their targets, weights and mask."""

    x: jax.Array
    y: Targets
    weights: jax.Array
    mask: jax.Array | None

    def padded(self, padding: Padding | None = None) -> Weighted:
        """At the size class of the rows."""
        padding = padding or Padding.of(len(self.x))
        return Weighted(*padding((self.x, self.y, self.weights)), padding.mask(self.mask))


def read_weighted(
    table: tables.Table,
    y: ArrayLike,
    weights: ArrayLike | None,
    num_classes: int | None = None,
    *,
    center: bool = True,
    name: str = "y",
) -> Weighted:
    """Checks what a supervised fit takes beside its table."""
    n, mask = len(table.rows), table.mask
    targets = read_targets(name, y, n, mask, num_classes, center=center)
    data = Weighted(table.rows, targets, checks.optional_weights(weights, n, mask), mask)
    return data if weights is None else mask_huge_unweighted(data)


def mask_huge_unweighted(data: Weighted) -> Weighted:
    """Masks each row of weight zero that is so large that it would set the scales, or overflow.

    Other such rows stay, since they count toward the mean and have a gradient in their weight.
    """
    if off_host(data):
        return _traced_mask(data)
    used = data.weights != 0
    unused = ~used if data.mask is None else ~used & data.mask
    return data if not unused.any() else _masked(data, used, np.max, np.any)


@core
def _traced_mask(data: Weighted) -> Weighted:
    # Over a whole batch, so that its members can go on sharing the rows.
    return _masked(data, any_in_batch(data.weights != 0), reductions.largest, reductions.some)


def _masked(data: Weighted, used: Any, largest: Any, some: Any) -> Weighted:
    (x, y, weights, mask), xp = data, array_module(data)
    cells = x
    if isinstance(x, SparseRows):  # Each row's sum of magnitudes stands for its cells.
        cells = xp.asarray(x._replace(data=xp.abs(x.data)) @ np.ones((x.shape[1], 1)))
    sizes = xp.abs(cells if y.num_classes else xp.column_stack([cells, y.values]))
    usual = largest(xp.where(used[:, None], sizes, 0), 0)
    keep = ~some(sizes / _HUGE > xp.where(usual == 0, _HUGE, usual)[None], 1)
    y = y._replace(values=xp.where(keep.reshape(-1, *[1] * (y.values.ndim - 1)), y.values, 0))
    keep = keep if mask is None else keep & mask
    return Weighted(zeroed(x, keep), y, weights, keep)
