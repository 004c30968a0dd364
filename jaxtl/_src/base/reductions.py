"""Reductions that compile to one kernel. Guards make many, and each takes time to compile."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SMALL_REDUCTION = 2**15


def reduce(op: Callable[..., Any], x: jax.Array, start: Any, axis: int | None) -> jax.Array:
    """For an ``op`` whose order does not matter. It has no gradient.

    On a CPU, XLA compiles a plain reduction as three or four kernels, to spread it over cores, and
    a reduction of two arrays as one. So a small one is given a second array.
    """
    x, start = jax.lax.stop_gradient(x), np.array(start, x.dtype)
    axes = range(x.ndim) if axis is None else [axis % x.ndim]
    if x.size > _SMALL_REDUCTION or not jax.sharding.get_abstract_mesh().empty:
        return jax.lax.reduce(x, start, op, axes)
    pair = x, jnp.zeros(x.shape, bool)
    return jax.lax.reduce(pair, (start, np.False_), lambda a, b: (op(a[0], b[0]), a[1]), axes)[0]


def least(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The minimum of floats, with no gradient."""
    return reduce(jax.lax.min, x, np.inf, axis)


def largest(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The maximum of floats, with no gradient."""
    return reduce(jax.lax.max, x, -np.inf, axis)


def some(flags: jax.Array, axis: int | None = None) -> jax.Array:
    """Whether any flag is set."""
    return reduce(jax.lax.bitwise_or, flags, False, axis)


def count_true(flags: jax.Array, axis: int | None = None) -> jax.Array:
    """How many flags are set."""
    return reduce(jax.lax.add, flags.astype(jnp.int32), 0, axis)
