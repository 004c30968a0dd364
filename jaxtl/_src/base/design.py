"""A design matrix that is only ever multiplied: sparse rows, or dense ones too wide to factor.

It takes the operators that the fits use on a dense array, and keeps a shift, a scale and a column
of ones beside the entries. So the same fit serves both, and centring fills nothing in.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.base import chunks
from jaxtl._src.base.chunks import Chunks
from jaxtl._src.base.floats import divide_or_zero, epsilon, sqrt_or_zero
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.sparse import SparseRows

T = TypeVar("T")

_WIDEST_FACTORED = 2048


class Design(Result):
    """``(entries - shift) / scale``, and then any column of ``ones``.

    Attributes:
        entries: A dense matrix, or the chunks of a sparse one's rows and of its columns.
        shift: What is subtracted from each column.
        scale: What divides each column.
        ones: The value in a last column, if there is one.
        num_rows: The number of rows.
        frozen: Whether the entries are constants, which allows quicker products.
    """

    entries: jax.Array | tuple[Chunks, Chunks]
    shift: jax.Array
    scale: jax.Array
    ones: jax.Array | None = None
    num_rows: int = static_field()
    frozen: bool = static_field(default=False)

    __array_ufunc__ = None

    @classmethod
    def of(cls, x: jax.Array | SparseRows) -> Self:
        """The rows as they are."""
        entries = chunks.of(x) if isinstance(x, SparseRows) else x
        shift, scale = jnp.zeros(x.shape[1]), jnp.ones(x.shape[1])
        return cls(entries=entries, shift=shift, scale=scale, num_rows=len(x))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, with any column of ones."""
        return self.num_rows, len(self.shift) + (self.ones is not None)

    @property
    def T(self) -> "_OnTheRight":
        """The transpose, for ``params @ design.T`` and ``design.T @ values``."""
        return _OnTheRight(lambda v: (self @ v.T).T, lambda u: (u.T @ self).T)

    def __len__(self) -> int:
        return self.num_rows

    def __add__(self, row: Any) -> Self:
        return self._replace(shift=self.shift - row * self.scale)

    def __sub__(self, row: Any) -> Self:
        return self + -row

    def __truediv__(self, row: Any) -> Self:
        return self._replace(scale=self.scale * row)

    def __pow__(self, power: int) -> "_OnTheRight":
        """Raises each cell to a power, for ``weights @ design**2``."""
        return _OnTheRight(lambda weights: self.column_sums(lambda v: v**power, weights))

    def __matmul__(self, params: jax.Array) -> jax.Array:
        columns, d = params.reshape(len(params), -1), len(self.shift)
        v = columns[:d] / self.scale[:, None]
        level = -self.shift @ v + (0 if self.ones is None else self.ones * columns[d])
        return (self._product(v, False) + level).reshape(-1, *params.shape[1:])

    def __rmatmul__(self, values: jax.Array) -> jax.Array:
        u = values.reshape(-1, len(self))
        totals = u.sum(axis=1, keepdims=True)
        found = (self._product(u.T, True).T - totals * self.shift) / self.scale
        found = found if self.ones is None else jnp.hstack([found, self.ones * totals])
        return found.reshape(*values.shape[:-1], -1)

    def _product(self, v: jax.Array, transposed: bool) -> jax.Array:
        if not isinstance(self.entries, tuple):
            return (v.T @ self.entries).T if transposed else self.entries @ v
        own, other = self.entries[:: -1 if transposed else 1]
        size = len(self.shift) if transposed else len(self)
        return chunks.frozen_product(own, other, v, size) if self.frozen else own.product(v, size)

    def column_sums(self, fn: Callable[[jax.Array], jax.Array], weights: jax.Array) -> jax.Array:
        """``weights @ fn(design)``, for a function of each cell."""
        if isinstance(self.entries, tuple):
            flat = weights.reshape(-1, len(self)).T
            sums = self.entries[1].sums(fn, flat, self.shift, self.scale).T
            sums = sums.reshape(*weights.shape[:-1], -1)
        else:
            sums = weights @ fn((self.entries - self.shift) / self.scale)
        if self.ones is None:
            return sums
        return jnp.concatenate([sums, fn(self.ones) * weights.sum(axis=-1, keepdims=True)], axis=-1)

    def moments(self, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each column's mean and deviation, which is exactly zero for a constant column."""
        mean = shares @ self
        # Long sums round. XLA must not add the correction's terms to the mean one by one.
        mean += jax.lax.optimization_barrier((self - mean).column_sums(lambda v: v, shares))
        deviation = sqrt_or_zero(shares @ (self - mean) ** 2)
        return mean, jnp.where(deviation <= 8 * epsilon() * jnp.abs(mean), 0, deviation)


@dataclasses.dataclass
class _OnTheRight:
    """Stands for a matrix in one product."""

    after: Callable[[jax.Array], jax.Array]
    before: Any = None
    __array_ufunc__ = None

    def __rmatmul__(self, other: jax.Array) -> jax.Array:
        return self.after(other)

    def __matmul__(self, other: jax.Array) -> jax.Array:
        return self.before(other)


def is_matrix_free(x: Any) -> bool:
    """Whether a fit of these rows uses products alone."""
    wide = x.shape[1] > max(_WIDEST_FACTORED, len(x))
    return wide or isinstance(x, SparseRows | Design)


def as_design(x: Any, always: bool = False) -> Any:
    """A :class:`Design` of such rows. Others stay as they are."""
    return Design.of(x) if (always or is_matrix_free(x)) and not isinstance(x, Design) else x


def frozen(tree: T) -> T:
    """A pytree with no gradient, whose designs know it."""
    tree = jax.lax.stop_gradient(tree)
    return jax.tree.map(
        lambda v: v._replace(frozen=True) if _is_design(v) else v, tree, is_leaf=_is_design
    )


def _is_design(node: Any) -> bool:
    return isinstance(node, Design)


def conditioner(curvature: jax.Array, penalty: jax.Array, num_rows: jax.Array) -> jax.Array:
    """A diagonal that stands in for the Hessian, given the diagonals of its two terms.

    Columns that occur together, as words do, are solved quickest halfway between the Hessian's own
    diagonal and the penalty. With fewer rows than columns, only the penalty settles what the rows
    leave open, and errors there would hide unless the diagonal were near a multiple of it.
    """
    used = curvature > 0  # Whatever their units: a price must not hide an indicator.
    typical = jnp.exp(jnp.nan_to_num(jnp.log(jnp.where(used, curvature, 1)).mean(where=used)))
    excess = 1 + jnp.where(penalty > 0, divide_or_zero(curvature, penalty), jnp.inf).clip(max=300)
    own = (jnp.where(used, curvature, 0) + penalty) / jnp.sqrt(excess)
    even = jnp.sqrt(excess) * jnp.maximum(penalty, typical / 300)
    even *= jnp.maximum(curvature / (1e4 * typical), 1)  # A column in far larger units.
    settled = (num_rows > used.sum(axis=-1, keepdims=True)) | ((penalty == 0) & penalty.any())
    return jnp.where(settled, own, even)


def by_diagonal(design: Design, curvatures: jax.Array, penalty: jax.Array) -> tuple[Any, jax.Array]:
    """A preconditioner for the Hessians of those curvatures and penalty, and their diagonals."""
    squares = curvatures @ design**2
    stand_in = conditioner(squares, penalty, jnp.sum(curvatures.any(axis=0)))
    return lambda v: divide_or_zero(v, stand_in), squares + penalty
