"""Multi-task fits: tasks tied by a similarity graph, or by a shared part."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import array_module
from jaxtl._src.geometry.graph import Graph, check_similarity
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import vouched
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.targets import Targets, read_weighted
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.multitask import models, problem
from jaxtl._src.multitask.couplings import Agreement, Coupling, GraphCoupling, MeanCoupling
from jaxtl._src.multitask.tasks import task_ids, task_shares

FIX = "a penalty is too weak for the features, so standardise them, raise {}, or enable float64"


def fit_multitask_graph(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    similarity: ArrayLike | Graph,
    *,
    lam: ArrayLike,
    ridge: ArrayLike = 0.0,
    num_classes: int | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
) -> models.TaskModels:
    """A linear model for each task, drawn toward the models of similar tasks.

    Minimises ``Σ_m L_m + lam * Σ_mm' similarity_mm' |w_m - w_m'|² + ridge * Σ_m |w_m|²``, where
    ``L_m`` is task ``m``'s mean squared or logistic loss. A task with no rows follows its
    neighbours. Labels and task ids have no gradient.

    Args:
        x: All tasks' rows, shape ``(n, d)``; see :func:`stack_tasks`. The penalties act on the
            features as they are given.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        task: Ids ``0..M-1``, shape ``(n,)``.
        similarity: Non-negative, shape ``(M, M)``, and averaged with its transpose; or a
            :class:`Graph` over the tasks.
        lam: Zero gives separate fits. A large value gives connected tasks one model.
        ridge: Classes that a hyperplane separates need a positive one.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and their task's count, and may hold NaN.
        fit_intercept: Whether to fit each task's level at the mean of all rows. The levels are
            coupled like coefficients, but have no ridge.
        tol: The relative change in the outputs at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take. ``None`` is 60 for classes, and 6 for regression,
            whose first step is the closed form.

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
    graph = check_similarity(similarity)
    limits.at_most(
        "similarity", graph.num_nodes, "tasks", limits.MAX_SIDE, "use fit_multitask_shared"
    )
    table, data, static = read(
        x, y, task, graph.num_nodes, num_classes, weights, mask, fit_intercept, tol, max_steps
    )
    lam, ridge = checks.setting("lam", lam), checks.setting("ridge", ridge)
    model = boundary.run(_graph, data, graph, lam, ridge, static=static)
    model = vouched(model, table, data.mask, ridge, intercept=static.fit_intercept)
    return boundary.finish("fit_multitask_graph", model, table, FIX.format("lam or ridge"))


def fit_multitask_shared(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    *,
    num_tasks: int,
    lam: ArrayLike,
    shared_lam: ArrayLike | None = None,
    num_classes: int | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
) -> models.TaskModels:
    """A linear model for each task, as a shared part plus the task's own: ``w_m = w_0 + v_m``.

    Minimises ``Σ_m L_m / 2 + shared_lam * |w_0|² + lam * Σ_m |v_m|²``, where ``L_m`` is task
    ``m``'s mean squared or logistic loss. Time and memory are linear in the tasks. A task with no
    rows gets the shared model. Labels and task ids have no gradient.

    Args:
        x: All tasks' rows, shape ``(n, d)``; see :func:`stack_tasks`. The penalties act on the
            features as they are given.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        task: Ids ``0..num_tasks-1``, shape ``(n,)``.
        num_tasks: ``M``.
        lam: Zero gives separate fits with no penalty.
        shared_lam: ``None`` is ``lam``.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and their task's count, and may hold NaN.
        fit_intercept: Whether to fit each task's level at the mean of all rows. The levels split
            like coefficients, but their shared part is not penalised.
        tol: As in :func:`fit_multitask_graph`.
        max_steps: Likewise.

    Returns:
        A model as from :func:`fit_multitask_graph`, with ``shared``, which is ``w_0``.

    Example:
        >>> x, y, task = [0.0, 1.0, 0.0, 1.0], [0.0, 1.0, 0.0, 3.0], [0, 0, 1, 1]
        >>> model = jaxtl.fit_multitask_shared(x, y, task, num_tasks=2, lam=0.125, shared_lam=0)
        >>> [round(w, 3) for w in model.coef[:, 0].tolist()], round(model.shared.item(), 3)
        ([1.5, 2.5], 2.0)
    """
    num_tasks = checks.count("num_tasks", num_tasks)
    table, data, static = read(
        x, y, task, num_tasks, num_classes, weights, mask, fit_intercept, tol, max_steps
    )
    lam, shared_lam = checks.setting("lam", lam), checks.optional_setting("shared_lam", shared_lam)
    model = boundary.run(shared, data, lam, shared_lam, static=static)
    weakest = lam if shared_lam is None else array_module(lam, shared_lam).minimum(lam, shared_lam)
    model = vouched(model, table, data.mask, weakest / num_tasks, intercept=static.fit_intercept)
    return boundary.finish("fit_multitask_shared", model, table, FIX.format("lam or shared_lam"))


class Static(NamedTuple):
    """The settings that fix a fit's shapes."""

    num_tasks: int
    fit_intercept: bool
    max_steps: int | None
    wide: bool


class Data(NamedTuple):
    """Checked rows, and the tolerance."""

    x: jax.Array
    y: Targets
    task: jax.Array
    weights: jax.Array
    mask: jax.Array | None
    tol: jax.Array | None


def read(
    x: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    num_tasks: int,
    num_classes: int | None,
    weights: ArrayLike | None,
    mask: ArrayLike | None,
    fit_intercept: bool,
    tol: ArrayLike | None,
    max_steps: int | None,
    names: tuple[str, str] = ("x", "y"),
    num_unlabeled: int = 0,
) -> tuple[tables.Table, Data, Static]:
    """Checks what the multi-task fits have in common."""
    center = checks.flag("fit_intercept", fit_intercept)
    table = tables.read(names[0], x, mask, center=center)
    n = len(table.rows)
    wide = (d := len(table.origin)) + center > n + num_unlabeled + 1
    if not wide:
        limits.features(names[0], d, num_tasks)
    else:  # The fit then factors a matrix of the rows.
        limits.at_most(
            names[0], n, "rows and more features", limits.MAX_SIDE, "reduce the features"
        )
    padding = Padding.of(n, fine=wide)
    checked = read_weighted(table, y, weights, num_classes, center=center, name=names[1]).padded(
        padding
    )
    ids = padding(task_ids(task, n, num_tasks, table.mask))
    data = Data(
        checked.x,
        checked.y,
        ids,
        checked.weights,
        checked.mask,
        checks.optional_setting("tol", tol, positive=True),
    )
    steps = None if max_steps is None else checks.count("max_steps", max_steps)
    return table, data, Static(num_tasks, center, steps, wide)


@compiled
def _graph(
    data: Data, graph: Graph, lam: jax.Array, ridge: jax.Array, *, static: Static
) -> models.TaskModels:
    return _fit(data, _by_column(data, static, ridge, 0), GraphCoupling.create(graph, lam), static)


@compiled
def shared(
    data: Data,
    lam: jax.Array,
    shared_lam: jax.Array | None,
    unlabeled: Sample | None = None,
    agreement: jax.Array | float = 0.0,
    *,
    static: Static,
) -> models.TaskModels:
    """Fits checked input, with ``agreement * mean_unlabeled |f_0 - f_1|²`` added."""
    # The best w_0 is a share of the tasks' mean, which leaves a ridge and a pull toward that mean.
    own, common = static.num_tasks * lam, lam if shared_lam is None else shared_lam
    idle = own + common == 0  # Then take the limit in which both penalties vanish together.
    own, common = (
        jnp.where(idle, static.num_tasks, own),
        jnp.where(idle, float(shared_lam is None), common),
    )
    share, rest = own / (own + common), common / (own + common)
    coupling = MeanCoupling(2 * _by_column(data, static, lam * share, lam))
    if unlabeled is not None:
        weight = jnp.asarray(2 * agreement / unlabeled.total)
        design = jnp.where(unlabeled.keep[:, None], _design(unlabeled.rows, data, static), 0)
        coupling = coupling._replace(agreement=Agreement(design, weight))
    model = _fit(data, 2 * _by_column(data, static, lam * rest, 0), coupling, static)
    kind = models.SharedClassifier if data.y.num_classes else models.SharedRegressor
    return kind(**vars(model), shared=share * model.coef.mean(axis=0))


def _by_column(data: Data, static: Static, coef: jax.Array, level: jax.Array | float) -> jax.Array:
    values = jnp.full(data.x.shape[1] + static.fit_intercept, coef)
    return values.at[-1].set(level) if static.fit_intercept else values


def _center(values: jax.Array, data: Data, static: Static) -> jax.Array:
    if not static.fit_intercept:
        return jnp.zeros(values.shape[1:])
    return scaling.mean_and_deviation(values.reshape(len(values), -1), data.mask)[0].reshape(
        values.shape[1:]
    )


def _design(x: jax.Array, data: Data, static: Static) -> jax.Array:
    return rows.with_ones(x - _center(data.x, data, static)) if static.fit_intercept else x


def _fit(data: Data, ridge: jax.Array, coupling: Coupling, static: Static) -> models.TaskModels:
    d, y, classes = data.x.shape[1], data.y.values, data.y.num_classes
    y, groups = y if classes else y.reshape(len(y), -1), coupling.groups(static.num_tasks)
    mean, scale = jnp.zeros((static.num_tasks, 1)), jnp.ones((static.num_tasks, 1))
    if not classes:
        mean, scale = (
            v[groups] for v in scaling.by_part(y, data.weights, groups[data.task], len(groups))
        )
        overall = jnp.zeros_like(mean) + _center(y, data, static)  # For tasks that no row reaches.
        reached = jax.ops.segment_sum(data.weights, groups[data.task], len(groups))[groups] > 0
        mean = jnp.where(reached[:, None] & static.fit_intercept, mean, overall)
        y = (y - mean[data.task]) / scale[data.task]
    params, info = problem.solve(
        _design(data.x, data, static),
        y,
        data.task,
        data.weights * task_shares(data.task, data.mask, static.num_tasks),
        ridge,
        coupling,
        data.tol,
        num_classes=classes,
        **static._asdict(),
    )
    params = jnp.moveaxis(all_classes(params) if classes else params, 0, -1)
    coef = scale[:, None] * params[:, :d]
    level = mean + scale * params[:, d:].sum(axis=1)
    level -= jnp.tensordot(coef, _center(data.x, data, static), (1, 0))
    if not classes:
        shape = data.y.values.shape[1:]
        coef, level = coef.reshape(-1, d, *shape), level.reshape(-1, *shape) + data.y.origin
    kind = models.TaskClassifier if classes else models.TaskRegressor
    return kind(coef=coef, _level=level, info=info)
