"""What kernel mean matching needs of the rows: a kernel matrix, or low-rank features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled, precise
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import checks
from jaxtl._src.models.kernel_features import nystrom_root


class Dense(NamedTuple):
    """The source's kernel matrix, and at each source row its kernel mean less the target's."""

    matrix: jax.Array
    gap: jax.Array


class LowRank(NamedTuple):
    """The source's Nyström features less their ``means``, and the target's means less those."""

    features: jax.Array
    means: jax.Array
    gap: jax.Array


@compiled
def rbf_terms(
    bandwidth: jax.Array,
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    key: jax.Array,
    *,
    rank: int | None,
) -> Dense | LowRank:
    """The terms for the RBF kernel."""

    def kernel(a: jax.Array, b: jax.Array) -> jax.Array:
        return kernels.rbf(a, b, bandwidth)

    if rank is None:
        return _dense(kernel, source, target, mask)
    return _low_rank(kernel, source, target, mask, key, rank)


@precise
def custom_terms(
    kernel: kernels.Kernel,
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    key: jax.Array,
    *,
    rank: int | None,
) -> Dense | LowRank:
    """Calls the user's kernel outside the compiled solver, so a new one does not recompile it."""
    if not callable(kernel):
        raise TypeError(f"kernel is {kernel!r}; pass a function kernel(a, b), or None for the RBF.")
    if mask is not None:  # A kernel such as the cosine is undefined at the zeros of a masked row.
        source = jnp.where(mask[:, None], source, source[mask.argmax()])

    def checked(a: jax.Array, b: jax.Array) -> jax.Array:
        matrix = checks.numeric("kernel", kernel(a, b))
        if matrix.shape != (len(a), len(b)):
            raise ValueError(
                f"kernel returned shape {matrix.shape} for {len(a)} and {len(b)} rows; "
                "return one value for each pair of rows."
            )
        fix = "return finite values"
        return jnp.asarray(checks.require("kernel", checks.narrow(matrix), checks.is_finite, fix))

    if rank is None:
        return _dense(checked, source, target, mask)
    return _low_rank(checked, source, target, mask, key, rank)


def _dense(
    kernel: kernels.Kernel, source: jax.Array, target: jax.Array, mask: jax.Array | None
) -> Dense:
    matrix = kernel(source, source)
    shares, target_shares = rows.row_shares(source, mask), rows.row_shares(target, None)
    # The solver multiplies the gap by the row count, so each mean is summed about a rough one.
    rough = shares @ matrix
    stored, level = jax.lax.stop_gradient((matrix, rough))
    own = kernels.kernel_sum(lambda i, _: stored[i] - level, source, jnp.arange(len(rough)), shares)
    goal = kernels.kernel_sum(lambda a, b: kernel(a, b) - level, source, target, target_shares)
    # The last term is zero. It carries the gradient of the source's mean.
    return Dense(matrix, own - goal + (rough - level))


def _low_rank(
    kernel: kernels.Kernel,
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    key: jax.Array,
    rank: int,
) -> LowRank:
    """Both domains get the same features: an exact gap beside an approximate kernel diverges."""
    centers, real = rows.sample_rows(*rows.pool(source, target, mask), rank, key)
    matrix, size = kernel(centers, centers), rows.block_rows(len(centers))
    root = nystrom_root(matrix, real)
    level = jax.lax.stop_gradient(rows.row_shares(centers, real) @ matrix)

    def features(x: jax.Array) -> jax.Array:
        return (kernel(x, centers) - level) @ root.T

    shares = rows.row_shares(target, None)
    blocks = rows.split_rows(target, size, "edge"), rows.split_rows(shares, size)
    goal = rows.sum_blocks(lambda x, shares: shares @ features(x), *blocks)
    at_source = rows.map_blocks(jax.checkpoint(features), size, source)
    mean = rows.row_shares(source, mask) @ at_source
    return LowRank(at_source - mean, root @ level + mean, goal - mean)
