"""Telling traced values from concrete ones, and how compiled code reports bad values."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def array_module(*trees: Any) -> Any:
    """NumPy for checks on concrete input, which then compile nothing; otherwise ``jax.numpy``."""
    return jnp if is_traced(trees) else np


def all_finite(*trees: Any) -> jax.Array:
    """Whether every entry of every leaf is finite."""
    flags = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees))
    return functools.reduce(jnp.logical_and, flags)


def nan_unless(ok: jax.Array, tree: T) -> T:
    """Turns the floating leaves to NaN where ``ok`` is False.

    It multiplies, because selecting NaN would leave a gradient of zero. It adds too, because XLA
    turns a product with converted booleans into a selection, which drops the NaN where False.
    """
    factor = jnp.where(ok, 1.0, jnp.nan)

    def poison(leaf: jax.Array) -> jax.Array:
        return leaf * factor + (factor - 1) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(poison, tree)


def gradient_nan_unless(ok: Any, tree: T) -> T:
    """Leaves the values as they are, but makes their derivatives NaN where ``ok`` is False."""
    return jax.tree.map(lambda v: _scaled_tangent(v, ok) if is_traced(v) else v, tree)


@jax.custom_jvp
def _scaled_tangent(x: jax.Array, ok: jax.Array) -> jax.Array:
    return x


@_scaled_tangent.defjvp
def _scaled_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, ok), floating = primals, jnp.issubdtype(primals[0].dtype, jnp.floating)
    return x, tangents[0] * jnp.where(ok, 1.0, jnp.nan) if floating else tangents[0]
