"""What kernel mean matching needs of the rows: a kernel matrix, or low-rank features."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.models.kernel_features import nystrom_root
from jaxtl._src.running.cores import core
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
def dense_terms(source: Sample, target: Sample, bandwidth: jax.Array) -> Dense:
    """The terms for the whole kernel matrix."""
    x, kernel = source.rows, partial(kernels.rbf, bandwidth=bandwidth)
    matrix = kernel(x, x)
    # The solver multiplies the gap by the row count, so each mean is summed about a rough one.
    few = Sample(matrix, source.used).at_most(_ROUGH_ROWS)
    level = jax.lax.stop_gradient(few.shares @ few.rows)
    own = jnp.sum((matrix - level[:, None]) * source.shares, axis=1)
    return Dense(
        matrix,
        own - kernels.kernel_sum(lambda a, b: kernel(a, b) - level, x, target.rows, target.shares),
    )


@core
def low_rank_terms(
    source: Sample, target: Sample, bandwidth: jax.Array, key: jax.Array, *, rank: int
) -> LowRank:
    """Both domains get the same features: an exact gap beside an approximate kernel diverges."""
    few = rows.sample_pool(source, target, rank, key)
    centers, real, kernel = few.rows, few.keep, partial(kernels.rbf, bandwidth=bandwidth)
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
