"""Flax NNX and Equinox modules, which are saved as their arrays and put back into one like them."""

from typing import Any

import jax
import numpy as np

from jaxtl._src.training.modules import shared_as_in

_NOT_AN_ARRAY = "kept"  # Such as an activation function, which comes from the module that is given.


class UnknownResultError(Exception):
    """A sound file holds a user's result or module, and nothing here matches it."""


def is_module(node: Any) -> bool:
    """Whether it is a pytree of a class from either library."""
    packages = {kind.__module__.partition(".")[0] for kind in type(node).__mro__}
    return bool(packages & {"flax", "equinox"}) and not jax.tree_util.all_leaves([node])


def by_path(module: Any) -> dict[str, Any]:
    """Its arrays, and a mark for each other leaf."""
    return {
        jax.tree_util.keystr(path): leaf if _is_array(leaf) else _NOT_AN_ARRAY
        for path, leaf in jax.tree.leaves_with_path(module)
    }


def filled(name: str, saved: dict[str, Any], like: Any) -> Any:
    """A copy of the module in ``like`` that fits. A leaf that was not saved becomes ``None``.

    That is how an optimiser's state holds a leaf that is not trained.
    """
    options = [v for v in jax.tree.leaves(like, is_module) if type(v).__name__ == name]
    problem = "pass one that is built the same way as like="
    for module in options:
        own = by_path(module)
        if wrong := [path for path, leaf in saved.items() if not _fits(leaf, own.get(path))]:
            problem = f"the one in like differs from it at {wrong[0]}, so build it the same way"
            continue
        leaves, structure = jax.tree.flatten(module)
        found = [
            leaf if isinstance(saved.get(path), str) else saved.get(path)
            for path, leaf in zip(own, leaves, strict=True)
        ]
        copy = jax.tree.unflatten(structure, found)
        return shared_as_in(module, copy) if len(saved) == len(own) else copy
    raise UnknownResultError(f"a module of class {name}; {problem}")


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _fits(saved: Any, own: Any) -> bool:
    """A saved array may lead with a sweep's axes."""
    if own is None or not (_is_array(saved) and _is_array(own)):
        return own is not None and _is_array(saved) >= _is_array(own)
    return bool(saved.shape[max(saved.ndim - own.ndim, 0) :] == own.shape)
