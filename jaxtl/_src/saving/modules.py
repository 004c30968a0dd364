"""Flax and Equinox modules, which are saved as their arrays and numbers, and put into one alike.

A file has each leaf under its path, and each of an NNX module's other attributes under its name.
Text there stands for what comes from the module that is given, such as an activation function.
"""

import collections
from typing import Any

import jax
import numpy as np

from jaxtl._src.inputs import modules


class UnknownResultError(Exception):
    """A sound file holds a user's result or module, and nothing here matches it."""


def is_module(node: Any) -> bool:
    """Whether it is a pytree of a class from either library."""
    packages = {kind.__module__.partition(".")[0] for kind in type(node).__mro__}
    return bool(packages & {"flax", "equinox"}) and not jax.tree_util.all_leaves([node])


def by_path(module: Any) -> dict[str, Any]:
    """Its arrays and numbers, and the name of each other leaf and function."""
    found = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(module)}
    for path in (path for path, leaf in found.items() if modules.is_nnx(leaf)):
        raise TypeError(f"The submodule at {path} has pytree=False; save its nnx.state instead.")
    found |= {path: getattr(*place) for path, place in _attributes(module).items()}
    return {path: v if _is_value(v) else _name(v) for path, v in found.items()}


def _modules_in(item: Any) -> list[Any]:
    """In the order in which a file has them, so a dict's keys are not sorted."""
    if is_module(item):
        return [item]
    if isinstance(item, dict):
        return _modules_in([*item.values()])
    parts = jax.tree.leaves(item, lambda part: part is not item)
    return [module for part in parts if part is not item for module in _modules_in(part)]


class Templates:
    """The modules in ``like``. Those that fit equally well take turns, in their order."""

    def __init__(self, like: Any):
        self._modules, self._uses = _modules_in(like), collections.Counter[int]()

    def filled(self, name: str, saved: dict[str, Any]) -> Any:
        """A copy of the module that fits. A leaf that was not saved becomes ``None``.

        That is how an optimiser's state holds a leaf that is not trained.
        """
        problem, ranks = "pass one that is built the same way as like=", {}
        for i, module in enumerate(self._modules):
            if type(module).__name__ != name:
                continue
            own = by_path(module)
            if wrong := [path for path, leaf in saved.items() if not _fits(path, leaf, own)]:
                problem = f"the one in like differs from it at {wrong[0]}, so build it the same way"
            else:
                renamed = sum(v != own.get(path) for path, v in saved.items() if isinstance(v, str))
                ranks[i] = renamed, self._uses[i]
        if not ranks:
            raise UnknownResultError(f"a module of class {name}; {problem}")
        self._uses[best := min(ranks, key=ranks.__getitem__)] += 1
        return _filled(self._modules[best], saved)


def _filled(module: Any, saved: dict[str, Any]) -> Any:
    def value(path: Any, leaf: Any) -> Any:
        found = saved.get(jax.tree_util.keystr(path))
        return leaf if isinstance(found, str) else found

    copy = jax.tree.map_with_path(value, module)
    if modules.is_nnx(module) and len(jax.tree.leaves(copy)) == len(jax.tree.leaves(module)):
        split, own = (
            modules.Split(module),
            dict(jax.tree.leaves_with_path(modules.Split(copy).state)),
        )
        # Through the first one's graph, so that what was tied is tied again.
        copy = split.merged(copy, jax.tree.map_with_path(own.get, split.state))
    for path, place in _attributes(copy).items():
        if _is_value(saved.get(path)):
            setattr(*place, saved[path])
    return copy


def _attributes(module: Any) -> dict[str, tuple[Any, str]]:
    """Where an NNX module has a number or a function, which its pytree holds as structure."""
    return {
        "/" + "/".join(map(str, (*path, name))): (layer, name)
        for path, layer in (modules.layers(module) if modules.is_nnx(module) else ())
        for name, v in vars(layer).items()
        if type(v) in (bool, int, float) or (callable(v) and not modules.is_nnx(v))
    }


def _name(leaf: Any) -> str:
    return str(getattr(leaf, "__name__", type(leaf).__name__))


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)


def _fits(path: str, saved: Any, own: dict[str, Any]) -> bool:
    """A saved array may lead with a sweep's axes, and an attribute may have been added."""
    if path not in own:
        return path.startswith("/")
    if isinstance(own[path], str) or isinstance(saved, str):
        return not isinstance(saved, str) or np.ndim(own[path]) == 0
    shape, wanted = np.shape(saved), np.shape(own[path])
    return bool(shape[max(len(shape) - len(wanted), 0) :] == wanted)
