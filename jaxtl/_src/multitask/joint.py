"""Multi-task fits that learn what the tasks have in common: a few features, or a few directions."""

from __future__ import annotations

from typing import Any

from jaxtl._src.inputs import limits, readers
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.multitask import models
from jaxtl._src.multitask.inputs import Data
from jaxtl._src.multitask.joint_problem import LowRankTasks, SparseTasks
from jaxtl._src.running.cores import composite
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Validation

_FIX = "pass standardize=True, raise lam or max_steps, or enable float64"
_MOST_DIRECTIONS = 2000  # Each step takes a singular value decomposition.


def _check(call: Call) -> None:
    limits.entries("coef", (call["num_tasks"], 8 * call.width), "pass fewer tasks or features")
    tuning.require_two(call)


def _check_directions(call: Call) -> None:
    _check(call)
    side = min(call.width, call["num_tasks"] * (call["num_classes"] or call["y"].origin.size))
    fix = "use fit_multitask_sparse or fit_multitask_shared"
    limits.at_most("coef", side, "singular values", _MOST_DIRECTIONS, fix)


@public(check=_check, fix=_FIX, jit=composite, tol=readers.tolerance_or_none)
def fit_multitask_sparse(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    *,
    num_tasks: int,
    lam: ArrayLike | None = None,
    standardize: bool | None = None,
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
    """A linear model for each task, all on the same few features.

    Minimises ``mean(weights * loss) + lam * Σ_j |W[:, j]|``, the L2,1 norm, where ``W`` has a row
    of coefficients for each task and output, and the loss is squared or logistic. Two classes use a
    single logit. Labels and task ids have no gradient, and other gradients hold the zeros fixed.

    Args:
        x: All tasks' rows, shape ``(n, d)``; see :func:`stack_tasks`.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        task: Ids ``0..num_tasks-1``, shape ``(n,)``.
        num_tasks: ``M``. A task with no rows predicts the level of all rows.
        lam: Classes need it positive. ``None`` chooses it, as :func:`fit_multitask_shared` does.
        standardize: As in :func:`fit_multitask_shared`.
        temperature: As in :func:`fit_multitask_shared`.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.
        fit_intercept: Whether to fit a level for each task, which is not penalised.
        tol: The scaled subgradient at which to stop. ``None`` suits the float type.
        max_steps: The most proximal steps to take. ``None`` is 10,000.
        groups: An id for each row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        A model as from :func:`fit_multitask_graph`, with ``selected``, of shape ``(d,)``.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (60, 4))
        >>> task = jnp.arange(60) % 3
        >>> y = jnp.array([1.0, -1.0, 2.0])[task] * x[:, 1]
        >>> model = jaxtl.fit_multitask_sparse(x, y, task, num_tasks=3, lam=0.1)
        >>> model.selected.tolist()
        [False, True, False, False]
    """
    return tuning.fit(
        SparseTasks.pose,
        (Data(x, y, task, weights, tol), {}),
        {"lam": lam},
        Validation(key, x.mask, x.groups),
        (fit_intercept, max_steps),
        standardize=standardize,
        temperature=temperature,
    )


@public(check=_check_directions, fix=_FIX, jit=composite, tol=readers.tolerance_or_none)
def fit_multitask_low_rank(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    *,
    num_tasks: int,
    lam: ArrayLike | None = None,
    standardize: bool | None = None,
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
    """A linear model for each task, all in the same few directions.

    Minimises ``mean(weights * loss) + lam * Σ singular values of W``, the trace norm, where ``W``
    has a row of coefficients for each task and output, and the loss is squared or logistic. Two
    classes use a single logit. Labels and task ids have no gradient.

    Args:
        x: All tasks' rows, shape ``(n, d)``; see :func:`stack_tasks`.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        task: Ids ``0..num_tasks-1``, shape ``(n,)``.
        num_tasks: ``M``. A task with no rows predicts the level of all rows.
        lam: Classes need it positive. ``None`` chooses it, as :func:`fit_multitask_shared` does.
        standardize: As in :func:`fit_multitask_shared`.
        temperature: As in :func:`fit_multitask_shared`.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.
        fit_intercept: Whether to fit a level for each task, which is not penalised.
        tol: The scaled subgradient at which to stop. ``None`` suits the float type.
        max_steps: The most proximal steps to take. ``None`` is 10,000.
        groups: An id for each row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        A model as from :func:`fit_multitask_graph`.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (60, 4))
        >>> task = jnp.arange(60) % 3
        >>> y = jnp.array([1.0, -1.0, 2.0])[task] * x[:, 1]
        >>> model = jaxtl.fit_multitask_low_rank(x, y, task, num_tasks=3, lam=0.1)
        >>> jnp.linalg.matrix_rank(model.coef, rtol=1e-4).item()
        1
    """
    return tuning.fit(
        LowRankTasks.pose,
        (Data(x, y, task, weights, tol), {}),
        {"lam": lam},
        Validation(key, x.mask, x.groups),
        (fit_intercept, max_steps),
        standardize=standardize,
        temperature=temperature,
    )
