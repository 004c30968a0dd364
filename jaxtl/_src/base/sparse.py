"""A sparse matrix as a pytree: its entries, in the order of their rows."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.tracing import array_module
from jaxtl._src.running.cores import core

_SKETCH_WIDTH = 128


class SparseRows(Result, tag="jaxtl/sparse-rows"):
    """What :func:`sparse_rows` returns. It has ``shape``, ``T``, and ``@`` with a dense array.

    Attributes:
        shape: The numbers of rows and columns.
        data: The entries. A few zeros among them let like matrices share compiled programs.
    """

    shape: tuple[int, int] = static_field()
    data: jax.Array
    _rows: jax.Array
    _columns: jax.Array
    _by_column: jax.Array  # The entries' order by column.
    _filled: tuple[int, int] = static_field()  # At most how many rows, and columns, have an entry.

    ndim, __array_ufunc__ = 2, None  # So that NumPy leaves a product to this class.

    @classmethod
    def _of(cls, data: Any, rows: Any, columns: Any, shape: Any, filled: Any) -> Self:
        """Builds the matrix from entries that are in the order of their rows."""
        order = array_module(columns).argsort(columns, stable=True).astype(np.int32)
        ids = {"_rows": rows, "_columns": columns, "_by_column": order}
        return cls(shape=shape, data=data, **ids, _filled=(*map(min, filled, shape),))

    def __len__(self) -> int:
        return self.shape[0]

    def _padded_to(self, padding: Any) -> Self:
        return self._replace(shape=(padding.size, self.shape[1]))

    @property
    def T(self) -> "SparseRows":
        """The transpose."""
        return _transposed(self)

    def __matmul__(self, other: Any) -> jax.Array:
        return _product(self, self._operand(other, 0, 1))

    def __rmatmul__(self, other: Any) -> jax.Array:
        return _left_product(self._operand(other, -1, 0), self)

    def toarray(self) -> Any:
        """The dense matrix."""
        if array_module(self) is jnp:
            return (
                jnp.zeros(self.shape, self.data.dtype).at[self._rows, self._columns].add(self.data)
            )
        dense = np.zeros(self.shape, self.data.dtype)
        np.add.at(dense, (np.asarray(self._rows), np.asarray(self._columns)), np.asarray(self.data))
        return dense

    def _operand(self, other: Any, axis: int, own: int) -> Any:
        shape = () if isinstance(other, SparseRows) else np.shape(other)
        if len(shape) not in (1, 2) or shape[axis] != self.shape[own]:
            raise ValueError(
                f"Sparse rows of shape {self.shape} cannot multiply shape {shape}; pass a dense "
                f"vector or matrix with {self.shape[own]} entries along the product."
            )
        return other if isinstance(other, jax.Array) else np.asarray(other, jnp.result_type(float))

    def _row_sums(self, terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, self._rows, len(self), indices_are_sorted=True)

    def _row_maxima(self, terms: jax.Array) -> jax.Array:
        return jax.ops.segment_max(terms, self._rows, len(self), indices_are_sorted=True)


@core
def _transposed(x: SparseRows) -> SparseRows:
    order = x._by_column
    return SparseRows(
        shape=x.shape[::-1],
        data=x.data[order],
        _rows=x._columns[order],
        _columns=x._rows[order],
        _by_column=jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype)),
        _filled=x._filled[::-1],
    )


@core
def _product(x: SparseRows, v: jax.Array) -> jax.Array:
    return x._row_sums((x.data * v.astype(x.data.dtype)[x._columns].T).T)


@core
def _left_product(u: jax.Array, x: SparseRows) -> jax.Array:
    terms = u.astype(x.data.dtype)[..., x._rows] * x.data
    return jax.ops.segment_sum(terms.T, x._columns, x.shape[1]).T


def zeroed(x: Any, keep: Any) -> Any:
    """Dense or sparse rows, with zeros in those that are not kept."""
    xp = array_module(x, keep)
    if isinstance(x, SparseRows):
        return x._replace(data=xp.where(xp.asarray(keep)[x._rows], x.data, 0))
    return xp.where(keep[:, None], x, 0)


def stacked(parts: Sequence[Any]) -> Any:
    """Puts dense or sparse rows one above another."""
    xp, starts = array_module(parts), np.cumsum([0, *map(len, parts)]).tolist()
    if not isinstance(parts[0], SparseRows):
        return xp.concatenate(parts)
    return SparseRows._of(
        xp.concatenate([v.data for v in parts]),
        xp.concatenate([xp.asarray(v._rows) + i for v, i in zip(parts, starts, strict=False)]),
        xp.concatenate([v._columns for v in parts]),
        (starts[-1], parts[0].shape[1]),
        [sum(v._filled[axis] for v in parts) for axis in (0, 1)],
    )


@core
def compacted(parts: list[SparseRows]) -> tuple[list[SparseRows], jax.Array]:
    """Without most of the columns that they all leave empty; and the places of those that stay.

    A spare column has a place beyond the last.
    """
    d, width = parts[0].shape[1], sum(v._filled[1] for v in parts)
    used = jnp.zeros(d, bool).at[jnp.concatenate([v._columns for v in parts])].set(True)
    places = jnp.cumsum(used, dtype=jnp.int32) - 1
    kept = jnp.full(width, d, jnp.int32)
    for part in parts:
        kept = kept.at[places[part._columns]].set(part._columns)
    return [v._replace(shape=(len(v), width), _columns=places[v._columns]) for v in parts], kept


@core
def sketch(x: SparseRows) -> jax.Array:
    """A few dense columns, in which distances are roughly kept and only copies are equal."""
    first, second = jax.random.split(jax.random.key(0))
    slots = jax.random.randint(first, (x.shape[1],), 0, _SKETCH_WIDTH, jnp.int32)[x._columns]
    factors = jax.random.normal(second, (x.shape[1],), jnp.float32).astype(float)[x._columns]
    terms = jax.lax.stop_gradient(x.data) * (jnp.sign(factors) + factors / 10)
    return jnp.zeros((len(x), _SKETCH_WIDTH)).at[x._rows, slots].add(terms)
