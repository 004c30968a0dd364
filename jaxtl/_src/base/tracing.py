"""Telling traced values from concrete ones, and how compiled code reports bad values."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: Any) -> bool:
    """Whether work on these values would run at once. Inside ``jit``, even constants' would not."""
    return not is_traced(trees) and not is_traced(jax.device_put(False))


def all_finite(*trees: Any) -> jax.Array:
    """Whether every entry of every leaf is finite."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()


def nan_unless(ok: jax.Array, tree: T) -> T:
    """Turns the floating leaves to NaN where ``ok`` is False.

    It multiplies, because selecting NaN would leave a gradient of zero. It adds too, because XLA
    turns a product with converted booleans into a selection, which drops the NaN where False.
    """

    def poison(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf * jnp.where(ok, 1.0, jnp.nan) + jnp.where(ok, 0.0, jnp.nan)

    return jax.tree.map(poison, tree)


def select(flag: jax.Array, if_true: T, if_false: T) -> T:
    """``where`` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether the flag is set in any member of the enclosing ``vmap``s.

    A ``cond`` on a batched flag runs both branches; one on this runs a single branch.
    """
    return flag


@any_in_batch.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags.any()), False
