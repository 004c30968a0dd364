"""Telling traced values from concrete ones, and how compiled code reports bad values."""

from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")

plain_backend = ContextVar[str | None]("plain_backend", default=None)
with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_direct() -> bool:
    """Whether this code runs outside ``jit``, ``vmap``, ``grad`` and every other transformation."""
    return get_opaque_trace_state() == _UNTRANSFORMED


def is_eager(*trees: Any) -> bool:
    """Whether work on these values would run at once. Inside ``jit``, even constants' would not."""
    return not is_traced(trees) and (is_direct() or not is_traced(jax.device_put(False)))


def array_module(*trees: Any) -> Any:
    """NumPy for checks on concrete input, which then compile nothing; otherwise ``jax.numpy``."""
    return jnp if is_traced(trees) else np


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


def gradient_nan_unless(ok: jax.Array, tree: T) -> T:
    """Leaves the values as they are, but makes their derivatives NaN where ``ok`` is False."""
    return jax.tree.map(lambda v: _scaled_tangent(v, ok) if is_traced(v) else v, tree)


@jax.custom_jvp
def _scaled_tangent(x: jax.Array, ok: jax.Array) -> jax.Array:
    return x


@_scaled_tangent.defjvp
def _scaled_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, ok), floating = primals, jnp.issubdtype(primals[0].dtype, jnp.floating)
    return x, tangents[0] * jnp.where(ok, 1.0, jnp.nan) if floating else tangents[0]


def select(flag: jax.Array, if_true: T, if_false: T) -> T:
    """``where`` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether each flag is set in any member of the enclosing ``vmap``s.

    A ``cond`` on a batched flag runs both branches; one on this runs a single branch.
    """
    return flag


@any_in_batch.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags.any(axis=0)), False


def is_plain() -> bool:
    """Whether this is being traced for a direct call, which no one can differentiate or move."""
    return plain_backend.get() is not None
