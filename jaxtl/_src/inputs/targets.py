"""Reads ``y`` as values or, given a number of classes, as class ids."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.floats import unit_of
from jaxtl._src.base.results import Result, row_field, static_field
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.inputs import checks, frames, tables
from jaxtl._src.inputs.checks import ArrayLike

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

    @property
    def columns(self) -> jax.Array:
        """Shape ``(n, k)``: the values, or one-hot labels."""
        if self.num_classes:
            return (self.values[:, None] == jnp.arange(self.num_classes, dtype=float)).astype(float)
        return self.values.reshape(len(self.values), -1)

    @property
    def by_output(self) -> jax.Array:
        """The class ids, shape ``(n,)``; or a row of values for each output, shape ``(k, n)``."""
        return self.values if self.num_classes else self.columns.T

    @property
    def strata(self) -> jax.Array | None:
        """The class ids as integers, by which to deal folds."""
        return self.values.astype(jnp.int32) if self.num_classes else None

    def rescaled(self) -> tuple[Self, jax.Array]:
        """Gives the values, with no origin, in a unit where squares fit a float; and that unit."""
        if self.num_classes:
            return self, jnp.ones(())
        unit = unit_of(self.values)
        return self._replace(values=self.values / unit, origin=0 * self.origin), unit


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
        array = checks.vector(name, checks.numeric(name, y, checks.ENCODE), num_rows)
        ids = checks.class_ids(name, array, num_classes, mask)
        return Targets(values=ids, origin=checks.narrow(np.zeros(())), num_classes=num_classes)
    fix = "for classes, use jaxtl.encode_labels and pass num_classes"
    given = checks.numeric(name, y, fix, stay=True)
    checks.same_rows(name, given, num_rows)
    array = tables.matrix(name, given)
    origin = checks.narrow(np.zeros(array.shape[1]))
    if not center:
        tables.warn_if_narrowing_loses(name, array, "subtract its mean first", mask)
    elif isinstance(array, np.ndarray):  # Any other has been narrowed, so it has no more to lose.
        origin = tables.host_origin(array, mask, small=True)
    values = tables.less_origin(name, array, origin, mask, frames.column_names(y))
    return Targets(
        values=values.reshape(given.shape), origin=origin.reshape(given.shape[1:]), num_classes=None
    )


def ordinary_rows(x: Any, y: Targets, weights: np.ndarray) -> np.ndarray:
    """On the host, all but the rows of weight zero that are so large that they would overflow.

    Other rows of weight zero stay, since they count toward a mean.
    """
    if isinstance(x, SparseRows):  # Each row's sum of magnitudes stands for its cells.
        x = np.asarray(x._replace(data=np.abs(x.data)) @ np.ones((x.shape[1], 1)))
    sizes = np.abs(x if y.num_classes else np.column_stack([x, y.values]))
    usual = sizes[weights != 0].max(axis=0)
    return ~np.any(sizes / _HUGE > np.where(usual == 0, _HUGE, usual), axis=1)
