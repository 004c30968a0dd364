"""Branches that stay branches under ``vmap``, and one that is compiled only if it is taken."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.running import jaxprs

T = TypeVar("T")


def select(flag: jax.Array, if_true: T, if_false: T) -> T:
    """``where`` over two pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether each flag is set in any member of the enclosing ``vmap``s.

    A ``cond`` on a batched flag runs both branches; one on this runs a single branch.
    """
    return flag


@any_in_batch.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags.any(axis=0)), False


def rarely(needed: jax.Array, fallback: Callable[[], T], usual: T) -> T:
    """``fallback()`` if it is ``needed``, or else ``usual``.

    It is a ``cond``, named so that the runner can leave the fallback out until it is needed.
    """

    def branch() -> T:
        taken = any_in_batch(needed)
        return jax.lax.cond(taken, lambda: select(needed, fallback(), usual), lambda: usual)

    branch.__name__ = jaxprs.RARELY
    return jax.jit(branch)()
