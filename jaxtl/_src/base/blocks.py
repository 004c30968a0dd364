"""Work over many rows in bounded memory, in blocks that suit the platform it is lowered for.

A CPU wants a block that stays in its cache. An accelerator wants few steps, each large enough to
fill it. Where the rows exceed a CPU's block, both loops are traced, and lowering keeps one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.base import shards

T = TypeVar("T")

ROWS = 4096  # On a CPU, for work that is mostly matrix products.
_CPU_ENTRIES = 2**20
_ACCELERATOR_ENTRIES = 340_000_000  # 1.3 GiB in float32.
_ACCELERATOR_ROWS = 2**16  # Enough to fill one, with room for a sweep's batch of such blocks.
_GRAM_ROWS = 512  # Times a few dozen weightings, they stay in a CPU's cache.
_FEW_SLOTS = 256


class Size(NamedTuple):
    """The most rows in a block."""

    cpu: int
    accelerator: int


def size(width: int, on_cpu: int | None = None) -> Size:
    """The block sizes for work that holds ``width`` numbers a row."""
    cpu = on_cpu or max(1, _CPU_ENTRIES // width)
    return Size(cpu, max(cpu, min(_ACCELERATOR_ROWS, _ACCELERATOR_ENTRIES // width)))


def sized(fn: Callable[[int], T], size: Size, num_rows: int) -> T:
    """``fn`` of the platform's block size."""
    if num_rows <= size.cpu or size.cpu == size.accelerator:
        return fn(size.cpu)
    return jax.lax.platform_dependent(
        cpu=lambda: fn(size.cpu), default=lambda: fn(size.accelerator)
    )


def split(array: jax.Array, most: int, mode: str = "constant") -> jax.Array:
    """Reshapes ``(n, ...)`` to ``(blocks, rows, ...)``, padding the end with zeros.

    ``mode="edge"`` repeats the last row instead, for functions that are undefined at zero.
    """
    if (devices := shards.count(len(array))) > 1:  # A block takes rows from every device.
        each = jax.vmap(lambda part: _split(part, most, mode), out_axes=1)
        blocks = each(shards.by_device(array))
        return blocks.reshape(len(blocks), devices * blocks.shape[2], *array.shape[1:])
    return _split(array, most, mode)


def _split(array: jax.Array, most: int, mode: str) -> jax.Array:
    num_blocks = -(-len(array) // most)
    # A few more blocks may divide the rows exactly, which spares a padded copy of them.
    exact = (k for k in range(num_blocks, num_blocks + num_blocks // 3) if len(array) % k == 0)
    num_blocks = next(exact, num_blocks)
    rows = -(-len(array) // num_blocks)
    padding = [(0, num_blocks * rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    array = jnp.pad(array, padding, mode) if num_blocks * rows > len(array) else array
    return array.reshape(num_blocks, rows, *array.shape[1:])


def sum_over(fn: Callable[..., T], *items: jax.Array) -> T:
    """Sums ``fn`` over the leading axis of its arguments, holding one term at a time."""
    fn = jax.checkpoint(fn, prevent_cse=False)  # Gradients too.
    first = (jax.ShapeDtypeStruct(item.shape[1:], item.dtype) for item in items)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *first))
    return jax.lax.scan(lambda s, b: (jax.tree.map(jnp.add, s, fn(*b)), None), zeros, items)[0]


def sum_rows(fn: Callable[..., T], size: Size, *arrays: jax.Array, mode: str = "constant") -> T:
    """Sums ``fn`` over blocks of rows. The first array is padded by ``mode``, the rest by zeros."""

    def total(rows: int) -> T:
        if len(arrays[0]) <= rows:
            return fn(*arrays)
        return sum_over(fn, split(arrays[0], rows, mode), *(split(v, rows) for v in arrays[1:]))

    return sized(total, size, len(arrays[0]))


def map_rows(fn: Callable[..., T], size: Size, *arrays: jax.Array) -> T:
    """Applies a function of rows to a block at a time. The last row is repeated as padding."""
    n = len(arrays[0])

    def join(leaf: jax.Array) -> jax.Array:
        rest, devices = leaf.shape[2:], shards.count(n)
        parts = leaf.reshape(len(leaf), devices, -1, *rest).swapaxes(0, 1)
        return parts.reshape(devices, -1, *rest)[:, : n // devices].reshape(n, *rest)

    def mapped(rows: int) -> T:
        if n <= rows:
            return fn(*arrays)
        blocks = [split(v, rows, "edge") for v in arrays]
        return jax.tree.map(join, jax.lax.map(lambda block: fn(*block), blocks))

    return sized(mapped, size, n)


def map_items(fn: Callable[[Any], T], items: Any, width: int) -> T:
    """``lax.map`` on a CPU, where sorts and factorisations gain nothing from a batch.

    An accelerator takes as many items at once as fit a block, if each holds ``width`` numbers.
    Where they all fit a CPU's block too, they are one batch everywhere.
    """
    count, fn = len(jax.tree.leaves(items)[0]), jax.jit(fn)  # So that it is traced once.
    if count * width <= _CPU_ENTRIES:
        return jax.vmap(fn)(items)

    def mapped(batch: int) -> T:
        return jax.lax.map(fn, items, batch_size=min(batch, count) if batch > 1 else None)

    return sized(mapped, size(width, on_cpu=1), count)


def gram(
    x: jax.Array,
    weights: jax.Array,
    columns: Callable[..., jax.Array] | None = None,
    *others: jax.Array,
) -> jax.Array:
    """``z.T @ diag(weights) @ z``, with no (batch, rows, features) array under ``vmap``.

    ``z`` is ``x``, or else ``columns(x, *others)``, which is computed a block of rows at a time.
    """
    run = max(_GRAM_ROWS, 2 * x.shape[1])

    def block(x: jax.Array, weights: jax.Array, *others: jax.Array) -> jax.Array:
        z = columns(x, *others) if columns else x
        if len(z) <= run:
            return z.T * weights @ z
        # Short sums, and then their sum: one long sum in float32 would lose two digits.
        z, weights = split(z, run), split(weights, run)
        return jnp.sum(z.mT * weights[:, None] @ z, axis=0)

    return sum_rows(block, size(x.shape[1], run), x, weights, *others)


def sum_by(values: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """``segment_sum`` of finite floats. Into a few slots, an accelerator takes a product.

    A scatter-add would queue its rows there, in an order that differs from run to run.
    """

    def block(ids: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.tensordot(jax.nn.one_hot(ids, count, dtype=values.dtype), values, (0, 0))

    def scatter() -> jax.Array:
        return jax.ops.segment_sum(values, ids, count)

    def product() -> jax.Array:
        return sum_over(block, *(split(v, _ACCELERATOR_ROWS) for v in (ids, values)))

    if count > _FEW_SLOTS:
        return scatter()
    return jax.lax.platform_dependent(cpu=scatter, default=product)
