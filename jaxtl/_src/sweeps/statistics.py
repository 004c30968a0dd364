"""Reductions of a sweep's value along some of its axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.results import Info, Result, invalid_unless, is_result, over_batch
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.running.cores import core
from jaxtl._src.sweeps.layout import take


def reduced(value: Any, axes: tuple[int, ...], statistic: Callable[..., jax.Array]) -> Any:
    """Applies ``statistic(array, axes)`` to each array. A flag is True if it was in every cell."""

    def reduce(node: Any) -> Any:
        if not isinstance(node, Result):
            return statistic(node.astype(float), axes)
        if isinstance(node, Info):
            return functools.reduce(Info._mean, sorted(axes, reverse=True), node)
        if isinstance(node, RowFunction) or node._fields_marked("labels"):
            raise TypeError(
                f"A {type(node).__name__} has no standard deviation or median; return its "
                "outputs, or its coef, from the swept function instead."
            )
        static, flags = node._fields_marked("static"), node._fields_marked("flag")
        fields = {k: v for k, v in vars(node).items() if k not in static and v is not None}
        return node._replace(
            **{
                k: v.all(axes) if k in flags else reduced(v, axes, statistic)
                for k, v in fields.items()
            }
        )

    return jax.tree.map(reduce, value, is_leaf=is_result)


@core
def lowest(ranking: jax.Array, usable: jax.Array, tree: Any) -> Any:
    """The pytree at the first lowest usable cell of its leading axes; NaN if there is none."""
    least = jnp.min(jax.lax.stop_gradient(ranking), where=usable, initial=jnp.inf)
    cell = jnp.unravel_index(jnp.argmax(usable & (ranking == least)), ranking.shape)
    axes, value = tree
    chosen = tuple(take(axis, i) for axis, i in zip(axes, cell, strict=False)), take(value, cell)
    return invalid_unless(usable.any(), chosen)


@core
def lowest_along(
    ranking: jax.Array, usable: jax.Array, value: Any, *, axes: tuple[int, ...]
) -> Any:
    """:func:`lowest` over some axes, for each cell of the others."""
    rest = ranking.ndim - len(axes)
    moved = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf, axes, range(rest, ranking.ndim)), (ranking, usable, value)
    )
    return over_batch(lambda r, u, v: lowest(r, u, ((), v))[1], rest)(*moved)
