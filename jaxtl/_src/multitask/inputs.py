"""What the multi-task fits take: checked, and then laid out once for any number of solves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows, scaling
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.targets import Weighted, read_weighted
from jaxtl._src.models.logistic_objective import best_constant
from jaxtl._src.multitask.designs import Design, TallDesign, WideDesign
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
) -> Inputs:
    """Checks what the multi-task fits have in common."""
    num_tasks = checks.count("num_tasks", num_tasks)
    center = checks.flag("fit_intercept", fit_intercept)
    table = tables.read(names[0], x, mask, center=center)
    n, d = table.rows.shape
    wide = not joint and d + center > n + num_unlabeled + 1
    if joint:
        limits.entries("coef", (num_tasks, 8 * d), "pass fewer tasks or features")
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

    x: jax.Array
    y: jax.Array
    task: jax.Array
    mask: jax.Array | None
    weights: jax.Array
    design: Design
    centers: jax.Array
    scale: jax.Array
    ranges: jax.Array
    unlabeled: Sample | None

    def by_task(self, values: jax.Array) -> jax.Array:
        """Sums over each task's rows."""
        return blocks.sum_by(values, self.task, len(self.centers))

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
    (x, y, weights, mask), num_tasks = data, static.num_tasks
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

    def design(x: jax.Array, center: jax.Array, keep: jax.Array) -> jax.Array:
        x = (x - center) / scale if "standardize" in settings else x - center
        return jnp.where(keep[:, None], rows.with_ones(x) if static.fit_intercept else x, 0)

    x = design(x, centers[task] if static.joint else mean, rows.row_mask(x, mask))
    if unlabeled is not None:
        unlabeled = unlabeled._replace(rows=design(unlabeled.rows, mean, unlabeled.keep))
    both = jnp.where(weights[:, None] > 0, jax.lax.stop_gradient(jnp.hstack([x, -x])), -jnp.inf)
    high, low = jnp.split(jax.ops.segment_max(both, task, num_tasks), 2, axis=1)
    return Layout(
        x=x,
        y=y.values if y.num_classes else y.values.reshape(len(x), -1),
        task=task,
        mask=mask,
        weights=weights,
        design=(
            WideDesign.create(x, task, num_tasks, x[:0] if unlabeled is None else unlabeled.rows)
            if static.wide
            else TallDesign.create(x, task.clip(0), num_tasks)
        ),
        centers=centers,
        scale=scale,
        ranges=jnp.maximum(high + low, 0),
        unlabeled=unlabeled,
    )
