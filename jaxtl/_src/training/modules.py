"""What Flax NNX modules need: they hold more than parameters, and change it in place.

Flax is never imported. If the user has not imported it, there is no module.
"""

import sys
from collections.abc import Iterator
from typing import Any, Literal

import jax

Role = Literal["parameter", "statistic", "stream", "fixed"]


def roles(tree: Any) -> list[Role]:
    """For each leaf. A variable that occurs twice is ``fixed`` the second time."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return ["parameter"] * len(jax.tree.leaves(tree))
    seen = set[int]()

    def visit(tree: Any, inside: bool) -> Iterator[Role]:
        stops = nnx.Variable if inside else (nnx.Variable, nnx.Module)
        for node in jax.tree.leaves(tree, lambda node: isinstance(node, stops)):
            role: Role = "fixed" if inside else "parameter"
            if isinstance(node, nnx.Module) and not inside:
                yield from visit(node, True)
                continue
            if isinstance(node, nnx.Variable):
                other: Role = "stream" if isinstance(node, nnx.RngState) else "statistic"
                role = "parameter" if isinstance(node, nnx.Param) else other
                role = "fixed" if id(node) in seen else role
                seen.add(id(node))
            yield from [role] * len(jax.tree.leaves(node))

    return [*visit(tree, False)]


def is_variable(node: Any) -> bool:
    """For ``is_leaf``."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def shared_as_in(like: Any, tree: Any) -> Any:
    """A rebuilt tree, with one variable wherever ``like`` has the same one twice."""
    nodes, structure = jax.tree.flatten(tree, is_variable)
    first, pairs = dict[int, Any](), zip(jax.tree.leaves(like, is_variable), nodes, strict=True)
    return jax.tree.unflatten(
        structure,
        [first.setdefault(id(old), new) if is_variable(old) else new for old, new in pairs],
    )


def use_frozen_statistics(tree: Any, frozen: list[bool]) -> None:
    """Makes a frozen ``BatchNorm`` normalise by its statistics, as it will once it is evaluated."""
    if (nnx := sys.modules.get("flax.nnx")) is None or not any(frozen):
        return
    owners = [v for v in jax.tree.leaves(tree, is_variable) for _ in jax.tree.leaves(v)]
    held = {id(owner) for owner, flag in zip(owners, frozen, strict=True) if flag}
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, nnx.BatchNorm)):
        if isinstance(node, nnx.BatchNorm) and id(node.mean) in held:
            node.use_running_average = True
