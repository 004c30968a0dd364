"""The base of results that are evaluated at new rows, alone or as a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import numpy as np

from jaxtl._src.base.design import Design
from jaxtl._src.base.results import Result, given_field, over_batch, static_field
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import array_module, is_traced
from jaxtl._src.inputs import checks, frames, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.sparse import as_scipy, filled_columns, stays_sparse
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

F = TypeVar("F", bound="RowFunction")


class RowFunction(Result):
    """A result that is evaluated at new rows.

    Attributes:
        origin: A point amid the training rows. It is subtracted from new rows before they are
            narrowed to float32, so that large offsets cost no accuracy.
    """

    # The boundary fills these in, once a core has run.
    origin: jax.Array = given_field(default=None)
    _columns: frames.Columns = static_field(default=None)

    _takes_sparse: ClassVar[bool] = False

    def _evaluate(
        self, fn: Callable[..., jax.Array], x: ArrayLike, *others: Callable[[int], jax.Array]
    ) -> jax.Array:
        """Checks ``x`` and computes ``fn(self, x - origin, ...)`` for each member of a batch.

        Each of ``others`` checks and returns a further argument, given the number of rows.
        """
        origin = fetch(self.origin)
        first = array_module(origin).nan_to_num(origin.reshape(-1, origin.shape[-1])[0])
        like = tables.Table("the training data", None, first, None, self._columns)
        if self._takes_sparse and stays_sparse(x):
            whole, first = first, checks.narrow(np.zeros(len(first)))
            if not is_traced(x, whole) and whole.any() and np.shape(x)[1] == len(whole):
                full = filled_columns(as_scipy("x", x))  # The others would fill in.
                first[full] = whole[full]
            tables.same_features("x", x, None, like)
            rows = tables.read_sparse("x", x, None, first)
        else:
            rows = tables.read_like("x", x, like).rows
        padding, extra = Padding.of(len(rows)), [check(len(rows)) for check in others]
        # Its own per-row outputs are not read, and their length would fix the program's shape.
        bare = self._replace(**dict.fromkeys(self._fields_marked("rows")))
        found = _evaluate_batch(bare, padding(rows), first, padding(extra), fn=fn)
        return padding.trim(found, axis=self.origin.ndim - 1)

    def _at_origin(self, offset: jax.Array, rows: jax.Array) -> tuple[Self, jax.Array]:
        """The result and rows to pass on, given rows about a point ``offset`` from the origin."""
        return self, rows + offset

    def _mean(self, axis: int) -> Self:
        raise TypeError(
            f"The parameters of a {type(self).__name__} cannot be averaged; "
            "return its outputs from the swept function instead."
        )


@core
def _evaluate_batch(
    result: F, rows: Any, first: jax.Array, others: list[jax.Array], *, fn: Callable[..., jax.Array]
) -> jax.Array:
    # A traced row may hold infinity, which this makes NaN.
    if isinstance(rows, SparseRows):
        rows = Design.of(rows._replace(data=rows.data + 0 * rows.data))
    else:
        rows += 0 * rows

    def evaluate(member: F) -> jax.Array:
        return fn(*member._at_origin(first - member.origin, rows), *others)

    return over_batch(evaluate, result.origin.ndim - 1)(result)
