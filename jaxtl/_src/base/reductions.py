"""Reductions that compile to one kernel. Guards make many, and each takes time to compile."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SMALL = 2**15  # Entries.


def reduce(op: Callable[..., Any], x: jax.Array, start: Any, axis: int | None) -> jax.Array:
    """For an ``op`` whose order does not matter. It has no gradient.

    On a CPU, XLA compiles a plain reduction as three or four kernels, to spread it over cores, and
    a reduction of two arrays as one. So a small one is given a second array, which changes nothing.
    """
    x, start = jax.lax.stop_gradient(x), np.array(start, x.dtype)
    axes = range(x.ndim) if axis is None else [axis % x.ndim]
    if x.size > SMALL or not jax.sharding.get_abstract_mesh().empty:
        return jax.lax.reduce(x, start, op, axes)
    pair = x, jnp.full_like(x, start)
    return op(*jax.lax.reduce(pair, (start, start), lambda a, b: (*map(op, a, b),), axes))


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


def total(v: jax.Array) -> jax.Array:
    """The sum of a vector of floats, as a product. It has a gradient."""
    return v @ jnp.ones_like(v)
