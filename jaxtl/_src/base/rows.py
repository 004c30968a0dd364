"""Work over many rows in bounded memory: blocked sums and subsamples."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

# Small enough that a block times a few dozen weightings stays in a CPU's cache.
_BLOCK_ROWS = 512
_BLOCK_ENTRIES = 2**20
_SYMMETRY_WIDTH = 32  # From here on, skipping a quarter of a Gram matrix repays a second product.


def block_rows(width: int) -> int:
    """How many rows of a pairwise matrix to hold at once."""
    return max(1, _BLOCK_ENTRIES // width)


def split_rows(array: jax.Array, max_rows: int, mode: str = "constant") -> jax.Array:
    """Reshapes ``(n, ...)`` to ``(blocks, rows, ...)``, padding the end with zeros.

    ``mode="edge"`` repeats the last row instead, for functions that are undefined at zero.
    """
    num_blocks = -(-len(array) // max_rows)
    rows = -(-len(array) // num_blocks)
    padding = [(0, num_blocks * rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, mode).reshape(num_blocks, rows, *array.shape[1:])


def sum_blocks(fn: Callable[..., T], *blocks: jax.Array) -> T:
    """Sums ``fn`` over the leading axis of its arguments, holding one term at a time."""
    first = [block[0] for block in blocks]
    if len(blocks[0]) == 1:
        return fn(*first)
    fn = jax.checkpoint(fn, prevent_cse=False)  # Gradients too.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *first))
    return jax.lax.scan(lambda s, b: (jax.tree.map(jnp.add, s, fn(*b)), None), zeros, blocks)[0]


def map_blocks(fn: Callable[..., T], max_rows: int, *arrays: jax.Array) -> T:
    """Applies a function of rows to a block at a time. The last row is repeated as padding."""
    n = len(arrays[0])
    if n <= max_rows:
        return fn(*arrays)
    blocks = jax.lax.map(lambda b: fn(*b), [split_rows(v, max_rows, "edge") for v in arrays])
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], blocks)


def gram(x: jax.Array, weights: jax.Array) -> jax.Array:
    """``x.T @ diag(weights) @ x``, with no (batch, rows, features) array under ``vmap``."""
    width = x.shape[1]
    size = max(_BLOCK_ROWS, 2 * width)
    blocks = split_rows(x, size).mT, split_rows(weights, size)
    if width < _SYMMETRY_WIDTH:
        return sum_blocks(lambda z, w: (z * w) @ z.T, *blocks)
    half = width // 2
    top, bottom = sum_blocks(
        lambda z, w: ((z[:half] * w) @ z[:half].T, (z[half:] * w) @ z.T), *blocks
    )
    return jnp.block([[top, bottom[:, :half].T], [bottom]])


def with_ones(x: jax.Array) -> jax.Array:
    """Appends a column of ones."""
    return jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)


def kept_rows(mask: jax.Array, ranks: jax.Array) -> jax.Array:
    """Indices of the rows that would sit at ``ranks`` if the masked rows were deleted."""
    return jnp.searchsorted(jnp.cumsum(mask, dtype=jnp.int32), ranks + 1).clip(max=len(mask) - 1)


def sample_rows(
    x: jax.Array, mask: jax.Array | None, size: int, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Takes one row from each of ``size`` equal runs of the kept rows, or all if there are fewer.

    This needs no sort, never repeats a row, and treats a masked row as a deleted one.

    Returns:
        ``min(size, len(x))`` rows, and which of them are real: the mask may leave too few.
    """
    steps = np.arange(min(size, len(x)) + 1, dtype=np.int32)
    count = len(x) if mask is None else jnp.sum(mask, dtype=jnp.int32)
    runs = jnp.clip(count, 1, size)
    edges = steps * (count // runs) + steps * (count % runs) // runs
    if key is None:  # Multiples of the golden ratio cannot fall in step with periodic data.
        offsets = jnp.asarray(steps[1:] * 0.6180339887498949 % 1)
    else:  # In float32, so that a key picks the same rows once float64 is enabled.
        offsets = jax.random.uniform(key, (len(steps) - 1,), jnp.float32)
    ranks = edges[:-1] + (offsets * jnp.diff(edges).astype(offsets.dtype)).astype(jnp.int32)
    return x[ranks if mask is None else kept_rows(mask, ranks)], jnp.asarray(steps[:-1]) < count


def row_mask(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The mask, or all True in place of ``None``."""
    return jnp.ones(len(x), bool) if mask is None else mask


def row_count(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The number of kept rows, as a float. XLA would be slow to sum a long constant mask."""
    return jnp.array(len(x), float) if mask is None else jnp.sum(mask, dtype=float)


def row_shares(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """One over the number of kept rows for each of them, and zero for masked rows."""
    return row_mask(x, mask).astype(float) / row_count(x, mask)


def pool(
    source: jax.Array, target: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """Stacks source on target rows, and extends the source's mask over the stack."""
    pooled_mask = None if mask is None else jnp.pad(mask, (0, len(target)), constant_values=True)
    return jnp.concatenate([source, target]), pooled_mask


def group_rows(groups: jax.Array, num_groups: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Deals rows into chunks of one size and one group each, whatever the groups' sizes.

    Returns:
        The row in each place, or -1 for padding, with a column for each chunk; and each chunk's
        group, in ascending order.
    """
    counts = jnp.zeros(num_groups, jnp.int32).at[groups].add(1)
    num_chunks = -(-counts // size)
    most_chunks = (len(groups) + num_groups * (size - 1)) // size
    ids = jnp.arange(num_groups, dtype=jnp.int32)
    owners = jnp.repeat(ids, num_chunks, total_repeat_length=most_chunks)
    chunk = jnp.arange(most_chunks, dtype=jnp.int32) - _preceding(num_chunks)[owners]
    place = chunk * size + jnp.arange(size, dtype=jnp.int32)[:, None]
    order = jnp.pad(jnp.argsort(groups), (0, 1), constant_values=-1)
    return order[jnp.where(place < counts[owners], _preceding(counts)[owners] + place, -1)], owners


def _preceding(counts: jax.Array) -> jax.Array:
    return jnp.cumsum(counts, dtype=jnp.int32) - counts
