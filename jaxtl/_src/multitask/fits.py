"""Multi-task fits: tasks tied by a similarity graph, or by a shared part."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp

from jaxtl._src.inputs import limits, readers
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.multitask import models
from jaxtl._src.multitask.inputs import Data, read_quadratic
from jaxtl._src.multitask.ties import GraphTasks, SharedTasks
from jaxtl._src.running.cores import composite
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Validation

FIX = (
    "a penalty is too weak for the features, so pass standardize=True, raise {}, or enable float64"
)


SHARED_FIX = FIX.format("lam or shared_lam")
DECLARATION: dict[str, Any] = {
    "jit": composite,
    "task": read_quadratic,
    "tol": readers.tolerance_or_none,
}


def _check_graph(call: Call) -> None:
    count = call["similarity"].num_nodes
    limits.at_most("similarity", count, "tasks", limits.MAX_SIDE, "use fit_multitask_shared")
    tuning.require_two(call)


@public(check=_check_graph, fix=FIX.format("lam or ridge"), **DECLARATION)
def fit_multitask_graph(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    similarity: ArrayLike,
    *,
    lam: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    standardize: bool | None = None,
    equal_tasks: bool | None = None,
    temperature: ArrayLike | None = None,
    num_classes: int | None = None,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: OrDefault = None,
    max_steps: int | None = None,
    groups: Any = None,
    key: OrDefault = None,
) -> models.TaskModels:
    """A linear model for each task, drawn toward the models of similar tasks.

    Minimises ``Σ_m L_m + lam * Σ_mm' similarity_mm' |w_m - w_m'|² + ridge * Σ_m |w_m|²``, where
    ``L_m`` is task ``m``'s mean squared or logistic loss. A task with no rows follows its
    neighbours. Labels and task ids have no gradient.

    Args:
        x: All tasks' rows, shape ``(n, d)``; see :func:`stack_tasks`.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        task: Ids ``0..M-1``, shape ``(n,)``.
        similarity: Non-negative, shape ``(M, M)``, and averaged with its transpose; or a
            :class:`Graph` over the tasks.
        lam: Zero gives separate fits. A large value gives connected tasks one model. ``None``
            chooses it as :func:`fit_multitask_shared` does.
        ridge: ``None`` is zero beside a given ``lam``, and otherwise is chosen first. Classes that
            a hyperplane separates need a positive one.
        standardize: As in :func:`fit_multitask_shared`.
        equal_tasks: As in :func:`fit_multitask_shared`.
        temperature: As in :func:`fit_multitask_shared`.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and their task's count, and may hold NaN.
        fit_intercept: Whether to fit each task's level at the mean of all rows. The levels are
            coupled like coefficients, but have no ridge.
        tol: The relative change in the outputs at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take. ``None`` is 60 for classes, and 6 for regression,
            whose first step is the closed form.
        groups: An id for each row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        ``coef`` of shape ``(M, d, ...)``, ``intercept``, ``predict(x, task)``, for classes
        ``logits`` and ``predict_proba``, and ``info``, whose residual is the last relative change.

    Example:
        >>> x, y, task = [0.0, 1.0, 0.0, 1.0], [0.0, 1.0, 0.0, 3.0], [0, 0, 2, 2]
        >>> chain = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
        >>> model = jaxtl.fit_multitask_graph(x, y, task, chain, lam=0.1)
        >>> round(model.predict([1.0], 1).item(), 3)  # Task 1 has no rows.
        2.0
    """
    ridge = 0 * lam if ridge is None and lam is not None else ridge
    model = tuning.fit(
        GraphTasks.pose,
        (Data(x, y, task, weights, tol), {"graph": similarity}),
        {"ridge": ridge, "lam": lam},
        Validation(key, x.mask, x.groups),
        (fit_intercept, max_steps),
        standardize=standardize,
        equal_tasks=equal_tasks,
        temperature=temperature,
    )
    return model, Conditioning.of(model, ridge, standardize)  # type: ignore[return-value]


@public(Rows(sparse=True), check=tuning.require_two, fix=SHARED_FIX, **DECLARATION)
def fit_multitask_shared(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    *,
    num_tasks: int,
    lam: ArrayLike | None = None,
    shared_lam: ArrayLike | None = None,
    standardize: bool | None = None,
    equal_tasks: bool | None = None,
    temperature: ArrayLike | None = None,
    num_classes: int | None = None,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: OrDefault = None,
    max_steps: int | None = None,
    groups: Any = None,
    key: OrDefault = None,
) -> models.TaskModels:
    """A linear model for each task, as a shared part plus the task's own: ``w_m = w_0 + v_m``.

    Minimises ``Σ_m L_m / 2 + shared_lam * |w_0|² + lam * Σ_m |v_m|²``, where ``L_m`` is task
    ``m``'s mean squared or logistic loss. Time and memory are linear in the tasks. A task with no
    rows gets the shared model. Labels and task ids have no gradient.

    Leave out ``lam`` and it tunes itself, by five folds that are dealt within each task. That only
    sets the arguments that were left out, and ``settings`` has them. The choice has no gradient.

    Args:
        x: All tasks' rows, shape ``(n, d)``, dense or sparse; see :func:`stack_tasks`.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        task: Ids ``0..num_tasks-1``, shape ``(n,)``.
        num_tasks: ``M``.
        lam: Zero gives separate fits with no penalty.
        shared_lam: ``None`` is ``lam``; if that is left out too, this is chosen first.
        standardize: Whether the penalties act on columns of unit spread, so that units do not
            matter. ``None`` is True if ``lam`` is left out, and otherwise False.
        equal_tasks: If False, ``Σ_m L_m`` becomes the mean loss over all rows, so that a task of
            one row counts as one row. ``None`` is False if ``lam`` is left out, and otherwise True.
        temperature: Divides a classifier's logits once it is fitted. ``None`` is 1, or is chosen
            with ``lam``, so that no penalty is ruled out merely for shrinking the logits.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and their task's count, and may hold NaN.
        fit_intercept: Whether to fit each task's level at the mean of all rows. The levels split
            like coefficients, but their shared part is not penalised.
        tol: As in :func:`fit_multitask_graph`.
        max_steps: As in :func:`fit_multitask_graph`.
        groups: An id for each row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        A model as from :func:`fit_multitask_graph`, with ``shared``, which is ``w_0``. A
        fit that tuned itself has ``settings``, and in ``cv`` the held-out loss at each ``lam``.

    Example:
        >>> x, y, task = [0.0, 1.0, 0.0, 1.0], [0.0, 1.0, 0.0, 3.0], [0, 0, 1, 1]
        >>> model = jaxtl.fit_multitask_shared(x, y, task, num_tasks=2, lam=0.125, shared_lam=0)
        >>> [round(w, 3) for w in model.coef[:, 0].tolist()], round(model.shared.item(), 3)
        ([1.5, 2.5], 2.0)
    """
    return fit_shared(
        (Data(x, y, task, weights, tol), {}),
        {"shared_lam": shared_lam, "lam": lam},
        Validation(key, x.mask, x.groups),
        (fit_intercept, max_steps),
        standardize=standardize,
        equal_tasks=equal_tasks,
        temperature=temperature,
    )


def fit_shared(
    data: tuple[Data, Any], penalties: dict[str, Any], *rest: Any, **conventions: Any
) -> Any:
    """Fits tasks with a shared part, by :func:`tuning.fit`."""
    model = tuning.fit(SharedTasks.pose, data, penalties, *rest, **conventions)
    used = model.settings or penalties | conventions
    weakest = functools.reduce(jnp.minimum, (used[k] for k in penalties if used[k] is not None))
    return model, Conditioning(ridge=weakest / data[0].tasks.count, standardize=used["standardize"])
