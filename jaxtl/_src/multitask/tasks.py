"""Rows that belong to tasks: their ids, their losses and their weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Result, row_field, static_field
from jaxtl._src.base.tracing import array_module, is_traced, nan_unless
from jaxtl._src.inputs import checks, frames, sparse, tables
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.readers import any_weights
from jaxtl._src.inputs.row_order import require_same_order


class Tasks(Result):
    """Each row's task.

    Attributes:
        ids: Shape ``(n,)``.
        count: The number of tasks.
        wide: Whether the features outnumber the rows, so that the rows are only multiplied.
    """

    ids: jax.Array = row_field()
    count: int = static_field()
    wide: bool = static_field(default=False)


@reads("task")
def read_tasks(_: str, value: ArrayLike, call: Call) -> Tasks:
    """Reads one id, or one for each row."""
    count = call["num_tasks"] or call["similarity"].num_nodes
    return Tasks(ids=task_ids(value, call.num_rows, count, call["mask"]), count=count)


def stack_tasks(datasets: Iterable[tuple[ArrayLike, ArrayLike]]) -> tuple[Any, Any, np.ndarray]:
    """Stacks one ``(x, y)`` for each task into flat rows and a task id for each.

    Args:
        datasets: Their sizes may differ, and may be zero.

    Returns:
        ``x``, ``y`` and ``task``. They are NumPy arrays at the input's precision, unless traced.
        If the tables are pandas DataFrames, so is ``x``, and a fit will remember its columns. If
        they are wide and sparse, so is ``x``.

    Example:
        >>> x, y, task = jaxtl.stack_tasks([([0.0, 1.0], [5.0, 6.0]), ([2.0], [7.0])])
        >>> x.shape, task.tolist()
        ((3, 1), [0, 0, 1])
    """
    pairs = list(datasets)
    if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
        raise ValueError("datasets must be a list of one (x, y) pair for each task.")
    for i, (x, y) in enumerate(pairs):
        require_same_order({f"datasets[{i}][0]": x, f"datasets[{i}][1]": y})
    xs = {f"x of task {i}": x for i, (x, _) in enumerate(pairs)}
    x, y, task = stack(xs, {f"y of task {i}": y for i, (_, y) in enumerate(pairs)})
    if sparse.is_sparse(x):
        return sparse.like(x, next(filter(sparse.is_sparse, xs.values()))), y, task
    return frames.with_columns(x, xs.values()), y, task


@public(shardable=True, weights=any_weights)
def multitask_risk(
    losses: ArrayLike,
    task: ArrayLike,
    *,
    num_tasks: int,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The sum over tasks of each one's :func:`weighted_risk`, so that small tasks count fully.

    Args:
        losses: One for each row, shape ``(n,)``.
        task: Ids ``0..num_tasks-1``, shape ``(n,)``, or one id for all rows.
        num_tasks: A task with no rows adds nothing.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and their task's count, and may hold NaN.

    Example:
        >>> jaxtl.multitask_risk([1.0, 3.0, 10.0], [0, 0, 1], num_tasks=2).item()
        12.0
    """
    return losses @ (weights * task_shares(task.ids, mask, num_tasks))


def _read_domains(name: str, value: int, call: Call) -> Any:
    """Reads both counts as each row's domain."""
    sizes = [checks.count(own, call.given[own]) for own in (name, "num_target")]
    padding = Padding.of(call.counted(sum(sizes)))
    return padding(np.repeat(np.arange(2, dtype=np.int32), sizes))


def _read_factors(name: str, value: ArrayLike, call: Call) -> Any:
    """Reads the source's weights, and gives the target's rows ones."""
    n, mask = call.given["num_source"], call["mask"]
    factors = checks.weights(
        name, value, n, None if mask is None else mask[:n], allow_all_zero=True
    )
    if is_traced(factors):
        return jnp.pad(factors, (0, call.num_rows - n), constant_values=1)
    return Padding(int(n), call.num_rows, True)(factors, 1)


@public(returns=("mask",), num_source=_read_domains, num_target=None, source_weights=_read_factors)
def pooling_weights(
    num_source: Any,
    num_target: int,
    *,
    source_share: ArrayLike,
    source_weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Weights on source rows, then target rows, whose risk is ``share L_S + (1 - share) L_T``.

    Each ``L`` is a domain's mean loss. A share of ``1 / (1 + a)`` gives ``L_S + a L_T``, up to a
    factor. A share of one half, with the density ratio as ``source_weights``, gives half of
    ``L_T + mean_S(ratio * loss)``.

    Args:
        num_source: The number of source rows.
        num_target: The number of target rows.
        source_share: From 0 (the target only) to 1 (the source only).
        source_weights: Non-negative, shape ``(num_source,)``. They multiply the source's losses.
        mask: The mask that the weights will be used with, so that the shares stay exact in a fold.

    Returns:
        Shape ``(num_source + num_target,)``.

    Example:
        >>> jaxtl.pooling_weights(4, 1, source_share=0.5).tolist()
        [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    domains = num_source
    shares = jnp.where(domains == 0, source_share, 1 - source_share) * task_shares(domains, mask, 2)
    return (
        shares * rows.row_count(domains, mask) * (1 if source_weights is None else source_weights)
    )


def task_ids(
    task: ArrayLike, num_rows: int, num_tasks: int, mask: jax.Array | None = None
) -> jax.Array:
    """Checks one task id, or one for each row, and gives one for each. A bad traced id is -1."""
    array = checks.numeric("task", task, "convert names with jaxtl.encode_labels")
    if array.ndim:
        array = checks.vector("task", array, num_rows)
        return checks.indices("task", array, num_tasks, "task ids", mask)
    return array_module(array).full(num_rows, checks.indices("task", array, num_tasks, "task ids"))


def task_shares(task: jax.Array, mask: jax.Array | None, num_tasks: int) -> jax.Array:
    """One over the number of its task's kept rows, for each kept row. NaN if there are none."""
    keep = rows.row_mask(task, mask).astype(float)
    shares = divide_or_zero(keep, blocks.sum_by(keep, task, num_tasks)[task])
    return nan_unless(keep.any(), shares)


def stack(xs: dict[str, ArrayLike], ys: dict[str, ArrayLike]) -> tuple[Any, Any, np.ndarray]:
    """Stacks the tasks' tables and outputs, which errors call by their keys."""
    (x, sizes), (y, y_sizes) = tables.concatenate(xs), tables.concatenate(ys)
    for x_name, y_name, size, y_size in zip(xs, ys, sizes, y_sizes, strict=True):
        if size != y_size:
            raise ValueError(
                f"{y_name} has {y_size} rows but {x_name} has {size}; pass one entry for each row."
            )
    flat = all(np.ndim(v) == 1 for v, size in zip(ys.values(), sizes, strict=True) if size)
    return x, y[:, 0] if flat else y, np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
