"""Penalties on parameters and on outputs."""

from __future__ import annotations

import sys
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.tracing import array_module
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.inputs import checks, modules, readers
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike


def _parameters(tree: Any) -> Any:
    """Leaves out a module's statistics, random streams, rates and flags."""

    def is_equinox(node: Any) -> bool:
        return modules.is_a(node, "Module", "equinox")

    def floats_of(node: Any) -> Any:
        eqx = sys.modules.get("equinox")
        return eqx.filter(node, eqx.is_inexact_array) if eqx and is_equinox(node) else node

    return jax.tree.map(floats_of, modules.Split(tree).parameters(), is_leaf=is_equinox)


@reads("params")
def _read_leaves(name: str, tree: chex.ArrayTree) -> list[jax.Array]:
    """Reads the leaves, less any keys and functions. A complex one gains an axis of its parts."""
    leaves = []
    for path, leaf in jax.tree.leaves_with_path(_parameters(tree)):
        dtype, label = getattr(leaf, "dtype", float), name + jax.tree_util.keystr(path)
        if callable(leaf) or jnp.issubdtype(dtype, jax.dtypes.prng_key):
            continue
        if np.iscomplexobj(leaf):
            leaf = array_module(leaf).stack([leaf.real, leaf.imag], axis=-1)
        array = checks.narrow(checks.numeric(label, leaf, stay=True))
        leaves.append(checks.require(label, array, checks.is_finite, "every value must be finite"))
    return leaves


@reads("anchor")
def _read_anchor(name: str, tree: chex.ArrayTree, call: Call) -> list[jax.Array]:
    leaves = _read_leaves(name, tree)
    ours = jax.tree.structure(_parameters(call.given["params"])), [v.shape for v in call["params"]]
    theirs = jax.tree.structure(_parameters(tree)), [v.shape for v in leaves]
    if ours != theirs:
        raise ValueError(
            f"anchor is {theirs[0]} with shapes {theirs[1]} but params is {ours[0]} with shapes "
            f"{ours[1]}; pass the same structure and shapes."
        )
    return leaves


def _require_task_axis(call: Call) -> None:
    count = call["similarity"].num_nodes
    for leaf in call["params"]:
        if leaf.shape[:1] != (count,):
            raise ValueError(
                f"params has a leaf of shape {leaf.shape} but similarity has {count} "
                "tasks; pass arrays that lead with the task axis."
            )


def _require_same_rows(call: Call) -> None:
    checks.same_rows("target_outputs", call["target_outputs"].rows, call.num_rows)


@public()
def l2_penalty(params: Any, *, anchor: Any = None) -> jax.Array:
    """The sum of squares over a pytree, ``|params - anchor|²``, with no factor of a half.

    Args:
        params: Any pytree of arrays. Of a Flax NNX module, only each ``Param`` counts, once.
        anchor: A pytree of the same shapes to shrink toward (L2-SP). Zero by default.

    Example:
        >>> jaxtl.l2_penalty({"w": jnp.array([3.0, 4.0])}).item()
        25.0
    """
    gaps = params if anchor is None else map(jnp.subtract, params, anchor)
    return sum((jnp.sum(gap**2) for gap in gaps), jnp.zeros(()))


@public(outputs=readers.table)
def laplacian_penalty(outputs: ArrayLike, graph: Graph) -> jax.Array:
    """How much a model's outputs vary along a graph: ``Σ_ij A_ij |f_i - f_j|²``, or ``2 f'Lf``.

    Args:
        outputs: One row for each node, shape ``(n,)`` or ``(n, k)``.
        graph: A :class:`Graph`.

    Example:
        >>> jaxtl.laplacian_penalty([0.0, 3.0], jaxtl.Graph.from_adjacency([[0, 1], [1, 0]])).item()
        18.0
    """
    return variation(outputs.rows, graph)


@public(check=_require_task_axis)
def task_graph_penalty(params: Any, similarity: ArrayLike) -> jax.Array:
    """How far similar tasks' parameters are apart: ``Σ_mm' similarity_mm' |w_m - w_m'|²``.

    Args:
        params: Any pytree whose leaves lead with the task axis.
        similarity: Non-negative, shape ``(M, M)``, or a :class:`Graph` over the tasks. The sum
            counts each pair in both orders.

    Example:
        >>> jaxtl.task_graph_penalty({"w": jnp.array([0.0, 3.0])}, [[0, 1], [1, 0]]).item()
        18.0
    """
    return sum((variation(leaf, similarity) for leaf in params), jnp.zeros(()))


@public(check=_require_same_rows, shardable=True)
def agreement_penalty(source_outputs: ArrayLike, target_outputs: ArrayLike) -> jax.Array:
    """How far two models disagree on the same rows: ``mean_i |f_S(x_i) - f_T(x_i)|²``.

    Args:
        source_outputs: Shape ``(n,)`` or ``(n, k)``. The squares are summed over outputs.
        target_outputs: The same shape.

    Example:
        >>> jaxtl.agreement_penalty([0.0, 1.0], [2.0, 1.0]).item()
        2.0
    """
    return jnp.sum(source_outputs.shares @ (source_outputs.rows - target_outputs.rows) ** 2)


def variation(f: jax.Array, graph: Graph) -> jax.Array:
    """The Laplacian penalty of a checked array that leads with the node axis."""
    return graph._variation(f.reshape(len(f), -1))
