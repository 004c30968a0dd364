"""Size classes, so that a direct call's program does not depend on its exact number of rows.

Rows are padded with zeros and masked, after they are checked, so errors name the user's own rows.
On a device, each padding or slice compiles, so whatever is on the host is padded there.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import Result, is_result
from jaxtl._src.running.cores import core, is_direct
from jaxtl._src.running.devices import Staged, is_resident, placed_with

T = TypeVar("T")

_SMALL_CLASSES = 64, 256, 1024, 2048, 3072, 4096
_ALIGNMENT = 64  # Bytes. JAX uses such an array on a CPU where it lies, with no copy.


def size_class(count: int, fine: bool = False) -> int:
    """The padded size. It adds under a quarter beyond 4,096 rows, and a sixteenth beyond 8,192.

    ``fine`` adds under a quarter from 64 rows on, for work that is quadratic in them.
    """
    if count <= _SMALL_CLASSES[0 if fine else -1]:
        return next(size for size in _SMALL_CLASSES if size >= count)
    step = 1 << ((count - 1).bit_length() - (3 if count <= 8192 else 5))
    return count + -count % step


class Padding(NamedTuple):
    """Takes ``count`` rows to ``size`` and back. Under a transformation it changes nothing."""

    num_rows: int
    size: int
    active: bool

    @classmethod
    def of(cls, count: int, other: int = 0, *, fine: bool = False) -> Self:
        """The padding for some rows. Two small tables side by side share the larger's class."""
        if not is_direct():
            return cls(count, count, False)
        shared = not fine and other <= _SMALL_CLASSES[-1]
        return cls(count, size_class(max(count, other) if shared else count, fine), True)

    def scaled(self, count: int) -> Self:
        """The padding for things, such as edges, whose number is in proportion to the rows'."""
        if not self.active or self.size > _SMALL_CLASSES[-1]:
            return self.of(count)
        each = size_class(-(-256 * count // self.num_rows), fine=True)
        return self._replace(num_rows=count, size=each * self.size // 256)

    def __call__(self, value: T, fill: float = 0, axis: int = 0) -> T:
        """Pads the arrays in a pytree; in a result, those of its row fields."""

        def pad(array: Any) -> Any:
            whole = getattr(array, "padded", None)
            if whole is not None and len(whole) == self.size and not fill:
                return whole
            if is_resident(array):
                return _padded(array, size=self.size, fill=fill, axis=axis)
            array = np.asarray(array)
            padded = _aligned(
                (*array.shape[:axis], self.size, *array.shape[axis + 1 :]), array.dtype
            )
            view = padded.swapaxes(axis, 0)
            view[: self.num_rows], view[self.num_rows :] = array.swapaxes(axis, 0), fill
            return padded.view(Staged)

        return self._map(pad, "_padded_to", value) if self.active else value

    def mask(self, mask: Any = None) -> Any:
        """The padded mask, which the padding needs even if the user gave none."""
        return self(np.ones(self.num_rows, bool) if mask is None and self.active else mask)

    def trim(self, value: T, axis: int = 0) -> T:
        """Undoes the padding of an output."""

        def cut(array: Any) -> Any:
            if is_resident(array):
                return _trimmed(array, size=self.num_rows, axis=axis)
            return placed_with(
                np.asarray(array)[(slice(None),) * axis + (slice(self.num_rows),)], array
            )

        return self._map(cut, "_trimmed", value) if self.size != self.num_rows else value

    def _map(self, fn: Callable[[Any], Any], method: str, tree: T) -> T:
        """Applies ``fn`` to the arrays of rows. Sparse rows and graphs have a ``method`` for it."""

        def visit(node: Any) -> Any:
            if not isinstance(node, Result):
                return fn(node)
            if hasattr(node, method):
                return getattr(node, method)(self)
            names = [
                *node._fields_marked("rows"),
                *(k for k, v in vars(node).items() if is_result(v)),
            ]
            return node._replace(**{k: self._map(fn, method, getattr(node, k)) for k in names})

        return jax.tree.map(visit, tree, is_leaf=is_result)


@core
def _padded(array: jax.Array, *, size: int, fill: float, axis: int) -> jax.Array:
    widths = [(0, size - n if i == axis else 0) for i, n in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=array.dtype.type(fill))


@core
def _trimmed(array: jax.Array, *, size: int, axis: int) -> jax.Array:
    return jax.lax.slice_in_dim(array, 0, size, axis=axis)


def row_by_row(fn: Callable[..., T], rows: tuple[Any, ...], *others: Any, **static: Any) -> T:
    """Calls a compiled function, each of whose output rows depends on one input row alone."""
    padding = Padding.of(len(rows[0]))
    return padding.trim(fn(*padding(rows), *others, **static))


class _PaddedView(np.ndarray):
    padded: np.ndarray | None = None


def empty_rows(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array to fill, with its padding already behind it, so that padding it copies nothing."""
    padding = Padding.of(shape[0])
    whole = _aligned((padding.size, *shape[1:]), dtype)
    if not padding.active:
        return whole
    whole[shape[0] :] = 0
    rows = whole[: shape[0]].view(_PaddedView)
    rows.padded = whole.view(Staged)
    return rows


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
