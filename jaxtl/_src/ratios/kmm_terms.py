"""What kernel mean matching needs of the rows: a kernel matrix, or low-rank features."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.custom_kernel import checked
from jaxtl._src.models.kernel_features import nystrom_root
from jaxtl._src.running.cores import core, precise
from jaxtl._src.solvers.linear import rounding_jitter

_ROUGH_ROWS = 64


class Dense(NamedTuple):
    """The source's kernel matrix, and at each source row its kernel mean less the target's."""

    matrix: jax.Array
    gap: jax.Array


class LowRank(NamedTuple):
    """The source's Nyström features less their ``means``, and the target's means less those.

    ``rounding`` takes slopes on the features to their part that the centres' jitter holds back.
    """

    features: jax.Array
    means: jax.Array
    gap: jax.Array
    rounding: jax.Array


@core
def rbf_terms(
    bandwidth: jax.Array,
    source: Sample,
    target: Sample,
    key: jax.Array,
    *,
    rank: int | None,
) -> Dense | LowRank:
    """The terms for the RBF kernel."""

    def kernel(a: jax.Array, b: jax.Array) -> jax.Array:
        return kernels.rbf(a, b, bandwidth)

    if rank is None:
        return _dense(kernel, source, target)
    return _low_rank(kernel, source, target, key, rank)


@precise
def custom_terms(
    kernel: kernels.Kernel,
    source: Sample,
    target: Sample,
    key: jax.Array,
    *,
    rank: int | None,
) -> Dense | LowRank:
    """Calls the user's kernel outside the compiled solver, so a new one does not recompile it."""
    if rank is None:
        return _dense(functools.partial(checked, kernel), source, target)
    return _low_rank(functools.partial(checked, kernel), source, target, key, rank)


def _dense(kernel: kernels.Kernel, source: Sample, target: Sample) -> Dense:
    x, shares = source.rows, source.shares
    matrix = kernel(x, x)
    # The solver multiplies the gap by the row count, so each mean is summed about a rough one.
    few, real = rows.sample_indices(len(x), source.counts, _ROUGH_ROWS)
    level = jax.lax.stop_gradient(rows.row_shares(few, real) @ matrix[few])
    own = jnp.sum((matrix - level[:, None]) * shares, axis=1)
    goal = kernels.kernel_sum(lambda a, b: kernel(a, b) - level, x, target.rows, target.shares)
    return Dense(matrix, own - goal)


def _low_rank(
    kernel: kernels.Kernel,
    source: Sample,
    target: Sample,
    key: jax.Array,
    rank: int,
) -> LowRank:
    """Both domains get the same features: an exact gap beside an approximate kernel diverges."""
    few = rows.sample_pool(source, target, rank, key)
    centers, real = few.rows, few.keep
    matrix, size = kernel(centers, centers), blocks.size(len(centers))
    root = nystrom_root(matrix, real)
    level = jax.lax.stop_gradient(rows.row_shares(centers, real) @ matrix)

    def features(x: jax.Array) -> jax.Array:
        return (kernel(x, centers) - level) @ root.T

    goal = blocks.sum_rows(
        lambda x, shares: shares @ features(x), size, target.rows, target.shares, mode="edge"
    )
    at_source = blocks.map_rows(jax.checkpoint(features), size, source.rows)
    mean = source.shares @ at_source
    rounding = jax.lax.stop_gradient(root * jnp.sqrt(rounding_jitter(matrix) * jnp.diag(matrix)))
    return LowRank(at_source - mean, root @ level + mean, goal - mean, rounding)
