"""EasyAdapt: its features, and for linear models the shared fit of a source and a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import array_module, is_traced, nan_unless
from jaxtl._src.inputs import checks, frames, limits, readers, sparse, tables
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.groups import read_groups
from jaxtl._src.inputs.padding import row_by_row
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.multitask import fits
from jaxtl._src.multitask.inputs import Data
from jaxtl._src.multitask.models import TaskModels
from jaxtl._src.multitask.tasks import stack, task_ids
from jaxtl._src.running.cores import core
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Validation


@same_row_order
def fit_easy_adapt(
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    y_target: ArrayLike,
    *,
    lam: ArrayLike | None = None,
    shared_lam: ArrayLike | None = None,
    standardize: bool | None = None,
    equal_tasks: bool | None = None,
    temperature: ArrayLike | None = None,
    x_unlabeled: ArrayLike | None = None,
    agreement: ArrayLike = 0.0,
    num_classes: int | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    target_groups: Any = None,
    key: jax.Array | None = None,
) -> TaskModels:
    """Fits a source and a few labelled target rows together. The target is task 1.

    This is :func:`fit_multitask_shared` with two tasks. It minimises ``(L_S + L_T) / 2 + lam *
    (|w_0|² + |v_S|² + |v_T|²) + agreement * mean_unlabelled |f_S - f_T|²``. With no intercept and
    no agreement, that is a fit on :func:`easy_adapt_features` whose summed loss has row weights
    ``1 / n_S`` and ``1 / n_T`` and penalty ``2 * lam``.

    Args:
        x_source: Shape ``(n_source, d)``, dense or sparse.
        y_source: Values of shape ``(n_source,)`` or ``(n_source, k)``, or class ids.
        x_target: The labelled target rows, shape ``(n_target, d)``.
        y_target: Their values or class ids.
        lam: ``None`` tunes the fit as :func:`fit_multitask_shared` does, by folds of the target's
            rows alone.
        shared_lam: In place of ``lam`` on ``w_0``, as in :func:`fit_multitask_shared`.
        standardize: As in :func:`fit_multitask_shared`.
        equal_tasks: As in :func:`fit_multitask_shared`.
        temperature: As in :func:`fit_multitask_shared`.
        x_unlabeled: Further target rows, where the two models' outputs, or logits, should agree.
        agreement: A large value gives one pooled model, if those rows span the features.
        num_classes: Given for classification.
        weights: Non-negative, over the source rows and then the target's.
        mask: Booleans, in the same order. False rows leave their domain, and may hold NaN.
        fit_intercept: As in :func:`fit_multitask_shared`.
        tol: As in :func:`fit_multitask_shared`.
        max_steps: As in :func:`fit_multitask_shared`.
        target_groups: An id for each target row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        A model as from :func:`fit_multitask_shared`; ``predict(x, 1)`` is for the target.

    Example:
        >>> x = jnp.linspace(-1, 1, 50)
        >>> model = jaxtl.fit_easy_adapt(x, 2 * x, [0.0], [5.0], lam=1e-3)
        >>> round(model.predict([1.0], 1).item())  # Half the source's slope, at the target's level.
        6
    """
    xs = {"x_source": x_source, "x_target": x_target}
    x, y, task = stack(xs, {"y_source": y_source, "y_target": y_target})
    for domain, name in enumerate(xs):
        if domain not in task:
            raise ValueError(f"{name} is empty; pass at least one row.")
    x = x if sparse.is_sparse(x) else frames.with_columns(x, xs.values())
    return _fit_stacked(
        x,
        y,
        task,
        x_unlabeled,
        lam,
        shared_lam,
        agreement,
        standardize,
        equal_tasks,
        temperature,
        num_classes,
        weights,
        mask,
        fit_intercept,
        tol,
        max_steps,
        target_groups,
        key,
    )


def _stacked(reader: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a reader call its argument by the two that it was stacked from."""
    return lambda name, value, call: reader(
        f"{name}_source, followed by {name}_target,", value, call
    )


def _read_groups(name: str, value: Any, call: Call) -> Any:
    """Reads the target's groups. The source's rows come first, and are never held out."""
    groups = read_groups("target_groups", value, int(call.given["task"].sum()))
    return array_module(groups).pad(groups, (call.num_rows - len(groups), 0))


def _check(call: Call) -> None:
    strength = call["agreement"]
    if call["x_unlabeled"] is None and (is_traced(strength) or strength > 0):
        raise ValueError(
            "agreement needs x_unlabeled; pass unlabelled target rows, or leave it out."
        )
    mask, in_target = call["mask"], call.given["task"] == 1
    tuning.require_two(call, among=in_target if mask is None else mask & in_target)


@public(
    Rows(sparse=True),
    name="fit_easy_adapt",
    check=_check,
    fix=fits.SHARED_FIX,
    x=_stacked(readers.table),
    y=_stacked(readers.targets),
    groups=_read_groups,
    **fits.DECLARATION,
)
def _fit_stacked(
    x: Any,
    y: Any,
    task: Any,
    x_unlabeled: Any = None,
    lam: Any = None,
    shared_lam: Any = None,
    agreement: Any = 0.0,
    standardize: Any = None,
    equal_tasks: Any = None,
    temperature: Any = None,
    num_classes: Any = None,
    weights: Any = None,
    mask: Any = None,
    fit_intercept: Any = True,
    tol: Any = None,
    max_steps: Any = None,
    groups: Any = None,
    key: Any = None,
    num_tasks: int = 2,
) -> TaskModels:
    return fits.fit_shared(
        (Data(x, y, task, weights, tol, x_unlabeled), {"agreement": agreement}),
        {"shared_lam": shared_lam, "lam": lam},
        Validation(key, x.keep & (task.ids == 1), x.groups),
        (fit_intercept, max_steps),
        standardize=standardize,
        equal_tasks=equal_tasks,
        temperature=temperature,
    )


@same_row_order
def easy_adapt_features(
    x: ArrayLike, task: ArrayLike, *, num_tasks: int = 2, shared: ArrayLike | None = None
) -> Any:
    """EasyAdapt's features for any learner: ``(x, x, 0)`` in task 0 and ``(x, 0, x)`` in task 1.

    For a linear model, :func:`fit_easy_adapt` gives the same fit without building them.

    Args:
        x: Shape ``(n, d)``. If it is sparse, so is the result: SciPy's CSR for a SciPy matrix.
        task: Ids ``0..num_tasks-1``, shape ``(n,)``, or one id for all rows.
        num_tasks: Each has a block of its own.
        shared: Shape ``(n, s)``. It replaces ``x`` as the first block.

    Returns:
        Shape ``(n, s + num_tasks * d)``: the shared block, then task 0's, task 1's, and so on.

    Example:
        >>> jaxtl.easy_adapt_features([2.0, 3.0], [0, 1]).tolist()
        [[2.0, 2.0, 0.0], [3.0, 0.0, 3.0]]
    """
    num_tasks = checks.count("num_tasks", num_tasks)
    if sparse.is_sparse(x):
        rows = tables.read_sparse("x", x)
        common = rows if shared is None else tables.read_sparse("shared", shared)
        checks.same_rows("shared", common, len(rows))
        ids = task_ids(task, len(rows), num_tasks)
        return sparse.like(_sparse_features(rows, common, ids, num_tasks), x)
    own = tables.read("x", tables.matrix("x", x), None, frames.column_names(x), center=False).rows
    first = (
        own
        if shared is None
        else tables.read("shared", tables.matrix("shared", shared), center=False).rows
    )
    checks.same_rows("shared", first, len(own))
    shape = len(own), first.shape[1] + num_tasks * own.shape[1]
    limits.entries("The result", shape, "use fit_multitask_shared, which does not build it")
    return row_by_row(
        _easy_adapt, (first, own, task_ids(task, len(own), num_tasks)), num_tasks=num_tasks
    )


def _sparse_features(x: SparseRows, shared: SparseRows, task: Any, num_tasks: int) -> SparseRows:
    xp, (n, d), start = array_module(x, shared, task), x.shape, shared.shape[1]
    limits.at_most("The result", start + num_tasks * d, "columns", 2**30, "pass fewer tasks")
    task, rows = xp.asarray(task)[x._rows], xp.concatenate([shared._rows, x._rows])
    data = xp.concatenate([shared.data, xp.where(task >= 0, x.data, np.nan)])
    columns = xp.concatenate([shared._columns, start + d * task.clip(0) + xp.asarray(x._columns)])
    order, filled = xp.argsort(rows, stable=True), (n, shared._filled[1] + num_tasks * x._filled[1])
    shape = n, start + num_tasks * d
    return SparseRows._of(data[order], rows[order], columns[order], shape, filled)


@core
def _easy_adapt(shared: jax.Array, x: jax.Array, task: jax.Array, *, num_tasks: int) -> jax.Array:
    parts = jax.nn.one_hot(task, num_tasks)[:, :, None] * x[:, None]
    features = jnp.hstack([shared, parts.reshape(len(x), -1)])
    return nan_unless((task[:, None] >= 0) & jnp.isfinite(features), features)
