"""Penalties on parameters and on outputs."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp

from jaxtl._src.core import checks, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.tracing import compiled
from jaxtl._src.objectives.graph import Graph, check_graph


def l2_penalty(params: chex.ArrayTree, *, anchor: chex.ArrayTree | None = None) -> jax.Array:
    """The sum of squares over a pytree, ``|params - anchor|²``, with no factor of a half.

    Args:
        params: Any pytree of arrays.
        anchor: A pytree of the same shapes to shrink toward (L2-SP). Zero by default.

    Example:
        >>> jaxtl.l2_penalty({"w": jnp.array([3.0, 4.0])}).item()
        25.0
    """
    leaves = _finite_leaves("params", params)
    if anchor is None:
        return _squared_distance(leaves, [0.0] * len(leaves))
    anchors = _finite_leaves("anchor", anchor)
    ours = jax.tree.structure(params), [leaf.shape for leaf in leaves]
    theirs = jax.tree.structure(anchor), [leaf.shape for leaf in anchors]
    if ours != theirs:
        raise ValueError(
            f"anchor is {theirs[0]} with shapes {theirs[1]} but params is {ours[0]} with shapes "
            f"{ours[1]}; pass the same structure and shapes."
        )
    return _squared_distance(leaves, anchors)


def laplacian_penalty(outputs: ArrayLike, graph: Graph) -> jax.Array:
    """How much a model's outputs vary along a graph: ``Σ_ij A_ij |f_i - f_j|²``, or ``2 f'Lf``.

    Args:
        outputs: One row for each node, shape ``(n,)`` or ``(n, k)``.
        graph: A :class:`Graph`.

    Example:
        >>> jaxtl.laplacian_penalty([0.0, 3.0], jaxtl.Graph.from_adjacency([[0, 1], [1, 0]])).item()
        18.0
    """
    f = tables.read("outputs", outputs).rows
    return _laplacian_penalty(f, check_graph(graph, "outputs", len(f)))


def _finite_leaves(name: str, tree: chex.ArrayTree) -> list[jax.Array]:
    named = [(name + jax.tree_util.keystr(p), leaf) for p, leaf in jax.tree.leaves_with_path(tree)]
    fix = "every value must be finite"
    return [
        checks.require(name, checks.narrow(checks.numeric(name, leaf)), checks.is_finite, fix)
        for name, leaf in named
    ]


@compiled
def _squared_distance(leaves: list[jax.Array], anchors: Sequence[jax.Array | float]) -> jax.Array:
    squares = (jnp.sum((a - b) ** 2) for a, b in zip(leaves, anchors, strict=True))
    return sum(squares, jnp.zeros(()))


@compiled
def _laplacian_penalty(f: jax.Array, graph: Graph) -> jax.Array:
    return graph._over_edges(lambda w, own, other: w * (own - other) ** 2, f).sum()
