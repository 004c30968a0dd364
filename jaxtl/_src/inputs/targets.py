"""Reads ``y`` as values or, given a number of classes, as class ids."""

from __future__ import annotations

import jax
import numpy as np

from jaxtl._src.base.results import Result, static_field
from jaxtl._src.inputs import checks, tables
from jaxtl._src.inputs.checks import ArrayLike


class Targets(Result):
    """Checked targets, as a pytree.

    Attributes:
        values: Shape ``(n,)`` or ``(n, k)``, less ``origin``; or class ids as floats.
        origin: What to add to a regression's outputs.
        num_classes: ``None`` for regression.
    """

    values: jax.Array
    origin: jax.Array
    num_classes: int | None = static_field()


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
    array = checks.numeric(name, y, "for classes, use jaxtl.encode_labels and pass num_classes")
    checks.same_rows(name, array, num_rows)
    table = tables.read(name, array, mask, center=center)
    values, origin = table.rows.reshape(array.shape), table.origin.reshape(array.shape[1:])
    return Targets(values=values, origin=origin, num_classes=None)
