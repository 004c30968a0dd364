"""Splits a pytree into the leaves that are trained and those that stay as they are."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.inputs import checks, modules


def trained_part(params: Any, trainable: Any) -> Any:
    """``params`` with ``None`` for every leaf that is frozen, or is no floating parameter."""
    named, structure = jax.tree.flatten_with_path(params)
    pairs = zip(flags(params, trainable), _are_parameters(params), strict=True)
    wanted = [flag and is_parameter for flag, is_parameter in pairs]
    leaves = [
        _as_parameter(path, leaf) if flag else None
        for (path, leaf), flag in zip(named, wanted, strict=True)
    ]
    if trainable is None and all(leaf is None for leaf in leaves):
        raise ValueError("params holds no floating-point array; pass the parameters as floats.")
    return jax.tree.unflatten(structure, leaves)


def merge(trained: Any, params: Any) -> Any:
    """``params`` with its trained leaves replaced."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def completed(trained: Any, params: Any) -> Any:
    """:func:`merge` for an objective, which may index a frozen NumPy leaf with a tracer."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf,
        merge(trained, params),
    )


def flags(params: Any, trainable: Any) -> list[bool]:
    """One flag for each leaf of ``params``, from a prefix tree."""
    trainable = True if trainable is None else trainable
    named, structure = jax.tree.leaves_with_path(trainable), jax.tree.structure(trainable)
    try:
        subtrees = structure.flatten_up_to(params)  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"trainable does not match params ({error}); pass the same structure, in which one "
            "True or False may stand for a whole subtree. A module's eval() changes its structure."
        ) from None
    return [
        checks.flag("trainable" + jax.tree_util.keystr(path), flag)
        for (path, flag), subtree in zip(named, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def _are_parameters(params: Any) -> Iterator[bool]:
    """For each leaf. In an NNX module only a ``Param`` is one, and only where it first occurs."""
    seen = set[int]()
    for outer in jax.tree.leaves(params, modules.is_nnx):
        for node in jax.tree.leaves(outer, modules.is_variable):
            first = modules.is_a(node, "Param") and id(node) not in seen
            seen.add(id(node))
            yield from [first or not modules.is_nnx(outer)] * len(jax.tree.leaves(node))


def _as_parameter(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array | None:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.asarray(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else None
    # Either guess could be silently wrong: {"bias": 0} is a parameter, a dropout rate is not.
    attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    if type(leaf) is (float if attribute else int):
        raise TypeError(
            f"params{jax.tree_util.keystr(path)} is the Python number {leaf}; make it a "
            "floating-point array to train it, or leave it out with trainable."
        )
    return jnp.array(leaf, float) if isinstance(leaf, float) else None
