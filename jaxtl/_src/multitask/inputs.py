"""What the multi-task fits take: checked, and then laid out once for any number of solves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows, scaling
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding, padded_sample
from jaxtl._src.inputs.targets import Weighted, read_weighted
from jaxtl._src.models.logistic_objective import best_constant
from jaxtl._src.multitask.designs import SparseDesign, TallDesign, TaskDesign, WideDesign
from jaxtl._src.multitask.tasks import task_ids, task_shares
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.running.cores import core
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Validation


class Static(NamedTuple):
    """The settings that fix a fit's shapes. A ``joint`` penalty leaves each task's level free."""

    num_tasks: int
    fit_intercept: bool
    max_steps: int | None
    wide: bool
    joint: bool


class Inputs(NamedTuple):
    """Checked and padded rows."""

    table: tables.Table
    padding: Padding
    data: Weighted
    task: jax.Array
    tol: jax.Array | None
    static: Static

    def compacted(self, unlabeled: Any = None) -> tuple["Inputs", Sample | None]:
        """Less the empty columns of sparse rows; and any unlabelled rows likewise, padded."""
        table, others = self.table.compacted(*([] if unlabeled is None else [unlabeled]))
        data: Any = self.data
        if table.is_sparse:  # The padded rows have the same entries, less any that were masked.
            data = data._replace(x=self.padding(table.rows)._replace(data=data.x.data))
        sample = padded_sample(others[0], fine=self.static.wide) if others else None
        return self._replace(table=table, data=data), sample

    def conventions(
        self, tuned: bool, standardize: Any, temperature: Any, equal_tasks: Any = None
    ) -> Settings:
        """The settings beside the penalties. A ``tuned`` fit has other defaults for them."""
        found = tuning.switch("standardize", standardize, True if tuned else None)
        if not self.static.joint:
            found |= tuning.switch("equal_tasks", equal_tasks, False if tuned else None)
        return found | tuning.temperature(temperature, self.data.y.num_classes)

    def validation(self, key: Any, groups: Any, dealt: Any = True) -> Validation:
        """The folds, over the kept rows among ``dealt``."""
        keep = np.ones(self.padding.num_rows, bool) & dealt
        keep = keep if self.table.mask is None else self.table.mask & keep
        return Validation.read(key, keep, groups, self.padding, "pass lam")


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
    *,
    names: tuple[str, str] = ("x", "y"),
    num_unlabeled: int = 0,
    joint: bool = False,
    sparse: bool = False,
) -> Inputs:
    """Checks what the multi-task fits have in common."""
    num_tasks = checks.count("num_tasks", num_tasks)
    center = checks.flag("fit_intercept", fit_intercept)
    table = tables.read(names[0], x, mask, center=center, sparse=sparse)
    n, d = table.rows.shape
    wide = not joint and d + center > n + num_unlabeled + 1
    if joint or table.is_sparse:
        limits.entries("coef", (num_tasks, 8 * d if joint else d), "pass fewer tasks or features")
    elif wide:  # The fit then factors a matrix of the rows.
        fix = "reduce the features"
        limits.at_most(names[0], n, "rows and more features", limits.MAX_SIDE, fix)
    else:
        limits.features(names[0], d, num_tasks)
    padding = Padding.of(n, fine=wide)
    data = read_weighted(table, y, weights, num_classes, center=center, name=names[1])
    steps = None if max_steps is None else checks.count("max_steps", max_steps)
    return Inputs(
        table,
        padding,
        data.padded(padding),
        padding(task_ids(task, n, num_tasks, table.mask)),
        checks.optional_setting("tol", tol, positive=True),
        Static(num_tasks, center, steps, wide, joint),
    )


class Layout(NamedTuple):
    """Rows as the solvers take them.

    Attributes:
        x: ``(x - centers[task]) / scale``, with any column of ones last.
        y: Shape ``(n, k)``, or class ids.
        task: Ids.
        mask: The kept rows.
        weights: Each row's share of the loss.
        design: ``x`` again, arranged for products.
        centers: Shape ``(tasks, d)``. They differ only where the levels are free.
        scale: Shape ``(d,)``.
        ranges: Of each column in each task.
        unlabeled: Rows in the terms of ``x``, on which two tasks should agree.
    """

    x: Any
    y: jax.Array
    task: jax.Array
    mask: jax.Array | None
    weights: jax.Array
    design: TaskDesign
    centers: jax.Array
    scale: jax.Array
    ranges: jax.Array
    unlabeled: Sample | None

    def by_task(self, values: jax.Array) -> jax.Array:
        """Sums over each task's rows."""
        return blocks.sum_by(values, self.task, len(self.centers))

    def squares(self, weights: jax.Array) -> jax.Array:
        """The weighted sum of squares of each column in each task."""
        if isinstance(self.design, SparseDesign):
            return (self.design.members.T * weights) @ self.x**2
        return self.by_task(weights[:, None] * self.x**2)

    def constant_logits(
        self, weights: jax.Array, groups: jax.Array, num_classes: int
    ) -> tuple[jax.Array, jax.Array]:
        """:func:`best_constant` over each task's group, shape ``(outputs, tasks)``."""
        counts = one_hot(self.y, num_classes).T.astype(float) * weights[:, None]
        totals = blocks.sum_by(counts, groups[self.task], len(groups))[groups]
        return jax.vmap(best_constant, out_axes=1)(totals)


@core
def lay_out(
    data: Weighted, task: jax.Array, unlabeled: Sample | None, settings: Settings, *, static: Static
) -> Layout:
    """Of the settings, it reads ``standardize`` and ``equal_tasks``."""
    x: Any
    (x, y, weights, mask), num_tasks = data, static.num_tasks
    x = Design.of(x) if isinstance(x, SparseRows) else x
    shares = rows.row_shares(x, mask)
    if not static.joint:
        by_task = task_shares(task, mask, num_tasks)
        shares = jnp.where(settings.get("equal_tasks", 1) > 0, by_task, shares)
    weights = weights * shares
    mean = scaling.mean_and_deviation(x, mask)[0] * float(static.fit_intercept)
    centers = jnp.broadcast_to(mean, (num_tasks, len(mean)))
    if static.joint and static.fit_intercept:
        sums = blocks.sum_by(weights[:, None] * rows.with_ones(x - mean), task, num_tasks)
        centers += divide_or_zero(sums[:, :-1], sums[:, -1:])
    scale = jnp.ones_like(mean)
    if "standardize" in settings:  # With no intercept, an offset is part of a column's size.
        scale = scaling.spread(x, mask)
        if not static.fit_intercept:
            level, deviation = scaling.mean_and_deviation(x, mask)
            scale = jnp.where((deviation == 0) & (level != 0), jnp.abs(level), scale)
        scale = jnp.where(settings["standardize"] > 0, scale, 1)

    def design(x: Any, center: jax.Array, keep: jax.Array) -> Any:
        x = (x - center) / scale if "standardize" in settings else x - center
        x = rows.with_ones(x) if static.fit_intercept else x
        return x if isinstance(x, Design) else jnp.where(keep[:, None], x, 0)

    x = design(x, centers[task] if static.joint else mean, rows.row_mask(x, mask))
    if unlabeled is not None:
        own = Design.of(unlabeled.rows) if isinstance(x, Design) else unlabeled.rows
        unlabeled = unlabeled._replace(rows=design(own, mean, unlabeled.keep))
    arranged, ranges = _arranged(x, task, weights, unlabeled, static)
    return Layout(
        x=x,
        y=y.values if y.num_classes else y.values.reshape(len(x), -1),
        task=task,
        mask=mask,
        weights=weights,
        design=arranged,
        centers=centers,
        scale=scale,
        ranges=ranges,
        unlabeled=unlabeled,
    )


def _arranged(
    x: Any, task: jax.Array, weights: jax.Array, unlabeled: Sample | None, static: Static
) -> tuple[TaskDesign, jax.Array]:
    """With the columns' ranges, which only dense rows are checked for."""
    count = static.num_tasks
    if isinstance(x, Design):
        return SparseDesign(x, jax.nn.one_hot(task, count)), jnp.zeros((count, x.shape[1]))
    both = jnp.where(weights[:, None] > 0, jax.lax.stop_gradient(jnp.hstack([x, -x])), -jnp.inf)
    ranges = jnp.maximum(jnp.add(*jnp.split(jax.ops.segment_max(both, task, count), 2, axis=1)), 0)
    if not static.wide:
        return TallDesign.create(x, task.clip(0), count), ranges
    return WideDesign.create(x, task, count, x[:0] if unlabeled is None else unlabeled.rows), ranges
