"""Penalties on parameters and on outputs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.tracing import array_module
from jaxtl._src.geometry.graph import Graph, check_graph, check_similarity
from jaxtl._src.inputs import checks, modules, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.running.cores import composite, core


def l2_penalty(params: chex.ArrayTree, *, anchor: chex.ArrayTree | None = None) -> jax.Array:
    """The sum of squares over a pytree, ``|params - anchor|²``, with no factor of a half.

    Args:
        params: Any pytree of arrays. Of a Flax NNX module, only each ``Param`` counts, once.
        anchor: A pytree of the same shapes to shrink toward (L2-SP). Zero by default.

    Example:
        >>> jaxtl.l2_penalty({"w": jnp.array([3.0, 4.0])}).item()
        25.0
    """
    params, anchor = _parameters(params), _parameters(anchor)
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
    graph, padding = check_graph(graph, "outputs", len(f))._padded()
    return variation(padding(f), graph)


def task_graph_penalty(params: chex.ArrayTree, similarity: ArrayLike | Graph) -> jax.Array:
    """How far similar tasks' parameters are apart: ``Σ_mm' similarity_mm' |w_m - w_m'|²``.

    Args:
        params: Any pytree whose leaves lead with the task axis.
        similarity: Non-negative, shape ``(M, M)``, or a :class:`Graph` over the tasks. The sum
            counts each pair in both orders.

    Example:
        >>> jaxtl.task_graph_penalty({"w": jnp.array([0.0, 3.0])}, [[0, 1], [1, 0]]).item()
        18.0
    """
    graph, leaves = check_similarity(similarity), _finite_leaves("params", _parameters(params))
    for leaf in leaves:
        if leaf.shape[:1] != (graph.num_nodes,):
            raise ValueError(
                f"params has a leaf of shape {leaf.shape} but similarity has {graph.num_nodes} "
                "tasks; pass arrays that lead with the task axis."
            )
    return _summed_variation(leaves, graph)


@same_row_order
@shardable
def agreement_penalty(source_outputs: ArrayLike, target_outputs: ArrayLike) -> jax.Array:
    """How far two models disagree on the same rows: ``mean_i |f_S(x_i) - f_T(x_i)|²``.

    Args:
        source_outputs: Shape ``(n,)`` or ``(n, k)``. The squares are summed over outputs.
        target_outputs: The same shape.

    Example:
        >>> jaxtl.agreement_penalty([0.0, 1.0], [2.0, 1.0]).item()
        2.0
    """
    source = tables.read("source_outputs", source_outputs)
    target = tables.read_like(
        "target_outputs", target_outputs, "source_outputs", source.origin, None
    )
    checks.same_rows("target_outputs", target, len(source.rows))
    padding = Padding.of(len(target))
    return _squared_distance([padding(source.rows)], [padding(target)], float(len(target)))


def _parameters(tree: Any) -> Any:
    """Without a module's statistics, random streams, rates and flags."""

    def is_equinox(node: Any) -> bool:
        return modules.is_a(node, "Module", "equinox")

    def floats_of(node: Any) -> Any:
        eqx = sys.modules.get("equinox")
        return eqx.filter(node, eqx.is_inexact_array) if eqx and is_equinox(node) else node

    return jax.tree.map(floats_of, modules.Split(tree).parameters(), is_leaf=is_equinox)


def _finite_leaves(name: str, tree: chex.ArrayTree) -> list[jax.Array]:
    """The checked leaves, less any keys and functions. A complex one gains an axis of its parts."""
    leaves = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype, label = getattr(leaf, "dtype", float), name + jax.tree_util.keystr(path)
        if callable(leaf) or jnp.issubdtype(dtype, jax.dtypes.prng_key):
            continue
        if np.iscomplexobj(leaf):
            leaf = array_module(leaf).stack([leaf.real, leaf.imag], axis=-1)
        array = checks.narrow(checks.numeric(label, leaf, stay=True))
        leaves.append(checks.require(label, array, checks.is_finite, "every value must be finite"))
    return leaves


@core
def _squared_distance(
    leaves: list[jax.Array], anchors: Sequence[jax.Array | float], count: float = 1.0
) -> jax.Array:
    squares = (jnp.sum((a - b) ** 2) for a, b in zip(leaves, anchors, strict=True))
    return sum(squares, jnp.zeros(())) / count


@composite
def _summed_variation(leaves: list[jax.Array], graph: Graph) -> jax.Array:
    return sum((variation(leaf, graph) for leaf in leaves), jnp.zeros(()))


@core
def variation(f: jax.Array, graph: Graph) -> jax.Array:
    """The Laplacian penalty of a checked array that leads with the node axis."""
    return graph._variation(f.reshape(len(f), -1))
