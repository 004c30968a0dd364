"""Reads Flax NNX modules, which hold more than parameters, share variables and change in place.

Flax is never imported. If the user has not imported it, there is no module.
"""

import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxtl._src.base.messages import shown


def is_a(node: Any, name: str, library: str = "flax.nnx") -> bool:
    """Whether it is an instance of a library's class of that name."""
    return isinstance(node, getattr(sys.modules.get(library), name, ()))


def is_variable(node: Any) -> bool:
    """Whether a node of a pytree is an NNX variable."""
    return is_a(node, "Variable")


def is_nnx(node: Any) -> bool:
    """Whether it is a module, a set of random streams or a variable."""
    return is_a(node, "Pytree") or is_variable(node)


class Split:
    """The modules in a pytree, taken apart together by ``nnx.split``.

    Attributes:
        state: Their variables and bare arrays, each once, under the place of its module.
    """

    def __init__(self, tree: Any):
        self._nodes, self._outer = jax.tree.flatten(tree, is_nnx)
        found = {i: node for i, node in enumerate(self._nodes) if is_nnx(node)}
        self._graph: Any
        self.state: Any
        self._graph, self.state = sys.modules["flax.nnx"].split(found) if found else (None, {})

    def merged(self, tree: Any, state: Any) -> Any:
        """A pytree like the first, with new modules that are made of ``state``."""
        if self._graph is None:
            return tree
        found = sys.modules["flax.nnx"].merge(self._graph, state)
        others = self._outer.flatten_up_to(tree)  # type: ignore[attr-defined]
        return jax.tree.unflatten(self._outer, [found.get(i, v) for i, v in enumerate(others)])

    def parameters(self) -> Any:
        """The pytree, with a plain dict of its ``Param``s in place of each module."""
        nnx = sys.modules.get("flax.nnx")
        found = (
            nnx.to_pure_dict(nnx.filter_state(self.state, nnx.Param)) if nnx and self.state else {}
        )
        nodes = [found.get(i) if is_nnx(node) else node for i, node in enumerate(self._nodes)]
        return jax.tree.unflatten(self._outer, nodes)


def opened(tree: Any) -> Any:
    """With its state in place of each module that is no pytree. The variables are the same ones."""

    def state_of(node: Any) -> Any:
        return sys.modules["flax.nnx"].state(node) if is_a(node, "Pytree") else node

    return jax.tree.map(state_of, tree, is_leaf=is_variable)


def owners(tree: Any) -> list[Any]:
    """For each leaf, the variable that holds it, or else the leaf itself."""
    return [node for node in jax.tree.leaves(tree, is_variable) for _ in jax.tree.leaves(node)]


def layers(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every module in a pytree, however deep, with its path."""
    for node in filter(is_nnx, jax.tree.leaves(tree, is_nnx)):
        found = sys.modules["flax.nnx"].iter_graph(node)
        yield from ((path, layer) for path, layer in found if is_a(layer, "Module"))


def flags_of_filter(tree: Any, trainable: Any) -> Any:
    """Turns an NNX filter into a flag for each variable. Anything else stays as it is.

    A layer's statistics are frozen if all its parameters are.
    """
    named, structure = jax.tree.flatten_with_path(tree, is_variable)
    parts = trainable if type(trainable) in (list, tuple) else [trainable]
    if not any(is_variable(v) for _, v in named) or not any(
        isinstance(v, str) or (callable(v) and not is_nnx(v)) for v in parts
    ):
        return trainable
    matches = sys.modules["flax.nnx"].filterlib.to_predicate(trainable)
    names = ([jax.tree_util.keystr((key,), simple=True) for key in path] for path, _ in named)
    paths = [tuple(int(v) if v.isdigit() else v for v in path) for path in names]
    chosen = {
        path: matches(path, v)
        for path, (_, v) in zip(paths, named, strict=True)
        if is_a(v, "Param")
    }
    if not any(chosen.values()):
        raise ValueError(
            f"trainable is {shown(trainable)}, which matches no Param; pass a filter that does."
        )
    flags = (
        chosen.get(path, any([v for k, v in chosen.items() if k[:-1] == path[:-1]] or [True]))
        for path in paths
    )
    return jax.tree.unflatten(structure, [*map(bool, flags)])
