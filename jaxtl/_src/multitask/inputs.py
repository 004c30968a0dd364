"""What the multi-task fits take: checked, and then laid out once for any number of solves."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows, scaling
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import divide_or_zero, unit_of
from jaxtl._src.base.results import Info, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.models.objective import best_constant
from jaxtl._src.multitask import models
from jaxtl._src.multitask.designs import TallDesign, TaskDesign, WideDesign
from jaxtl._src.multitask.tasks import Tasks, read_tasks, task_shares
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split


def read_quadratic(name: str, value: ArrayLike, call: Call) -> Tasks:
    """Reads the tasks of a fit with a quadratic penalty, and refuses a size past its limits."""
    tasks, (n, d) = read_tasks(name, value, call), call.table.rows.shape
    others = sum(np.shape(call.given.get("x_unlabeled"))[:1])  # type: ignore[arg-type]
    wide = d + call["fit_intercept"] > n + others + 1
    if wide or call.table.is_sparse:
        limits.entries("coef", (tasks.count, d), "pass fewer tasks or features")
    else:
        limits.features(call.table.name, d, tasks.count)
    return tasks._replace(wide=wide)


class Data(NamedTuple):
    """A multi-task fit's rows, labels, tasks, weights and tolerance, as the boundary read them."""

    x: Sample
    y: Targets
    tasks: Tasks
    weights: jax.Array
    tol: jax.Array | None
    unlabeled: Sample | None = None


class Layout(tuning.Problem):
    """Rows as the solvers take them. Parameters have shape ``(outputs, tasks, p)``.

    Attributes:
        x: ``(x - centers[task]) / scale``, with any column of ones last.
        task: Each row's task.
        mask: The kept rows.
        design: ``x`` again, arranged for products.
        centers: Shape ``(tasks, d)``. They differ only where the levels are free.
        scale: Shape ``(d,)``.
        ranges: The range of each column in each task.
        unlabeled: Rows in the terms of ``x``, on which two tasks should agree.
        fit_intercept: Whether each task has a level.
        max_steps: The solver's limit, or ``None`` for its default.
        wide: Whether the features outnumber the rows.
    """

    x: Any
    task: jax.Array
    mask: jax.Array | None
    design: TaskDesign
    centers: jax.Array
    scale: jax.Array
    ranges: jax.Array
    unlabeled: Sample | None
    fit_intercept: bool = static_field()
    max_steps: int | None = static_field()
    wide: bool = static_field()

    free_levels: ClassVar[bool] = False  # Whether the penalty leaves each task's level alone.

    @classmethod
    def pose(
        cls,
        data: Data,
        own: dict[str, Any],
        fit_intercept: bool,
        max_steps: int | None,
        settings: Settings,
    ) -> Self:
        """Lays out the rows. ``own`` has a subclass's further fields."""
        (sample, y, tasks, weights, tol, unlabeled), task, mask = data, data.tasks.ids, data.x.mask
        by_products = tasks.wide or isinstance(sample.rows, SparseRows)
        x: Any = Design.of(sample.rows) if by_products else sample.rows
        shares = sample.shares
        if not cls.free_levels:
            shares = jnp.where(
                settings.get("equal_tasks", 1) > 0, task_shares(task, mask, tasks.count), shares
            )
        weights, (level, deviation) = weights * shares, scaling.mean_and_deviation(x, mask)
        mean = level * float(fit_intercept)
        centers = jnp.broadcast_to(mean, (tasks.count, len(mean)))
        if cls.free_levels and fit_intercept:
            sums = blocks.sum_by(weights[:, None] * rows.with_ones(x - mean), task, tasks.count)
            centers += divide_or_zero(sums[:, :-1], sums[:, -1:])
        scale = tuning.column_scales(x, mask, settings)
        if (
            "standardize" in settings and not fit_intercept
        ):  # An offset is then part of a column's size.
            constant = (settings["standardize"] > 0) & (deviation == 0) & (level != 0)
            scale = jnp.where(constant, jnp.abs(level), scale)

        def design(x: Any, center: jax.Array, mask: jax.Array | None) -> Any:
            x = rows.with_ones((x - center) / scale) if fit_intercept else (x - center) / scale
            return x if isinstance(x, Design) else rows.masked(x, mask)

        x = design(x, centers[task] if cls.free_levels else mean, mask)
        if unlabeled is not None:
            new = Design.of(unlabeled.rows) if isinstance(x, Design) else unlabeled.rows
            unlabeled = unlabeled._replace(rows=design(new, mean, unlabeled.mask))
        arranged, ranges = _arranged(x, tasks, weights)
        tol = jnp.array(cls.tolerances(y, tasks.wide)[0], float) if tol is None else tol
        return cls(
            x=x,
            y=y,
            task=task,
            mask=mask,
            weights=weights,
            tol=tol,
            design=arranged,
            centers=centers,
            scale=scale,
            ranges=ranges,
            unlabeled=unlabeled,
            fit_intercept=fit_intercept,
            max_steps=max_steps,
            wide=tasks.wide,
            **own,
        )

    @staticmethod
    def tolerances(y: Targets, wide: bool) -> tuple[float, float]:
        """The default, and what is enough for validation."""
        raise NotImplementedError

    def grids(self) -> Settings:
        """Each setting's candidates, the strongest first."""
        raise NotImplementedError

    @property
    def num_tasks(self) -> int:
        """How many there are."""
        return len(self.centers)

    @property
    def zeros(self) -> jax.Array:
        """Parameters that are all zero. Two classes have one output."""
        outputs = 1 if self.y.num_classes == 2 else self.y.columns.shape[1]
        return jnp.zeros((outputs, *self.ranges.shape))

    def plan(self) -> tuning.Plan:
        """Gives each fold its share of every task's every class."""
        y, strata, unit = self.y, self.task, jnp.ones(())
        if y.num_classes:
            strata = strata * y.num_classes + y.values.astype(jnp.int32)
        else:
            unit = unit_of(scaling.mean_and_deviation(y.columns, self.mask).deviation)
        return tuning.Plan(self.grids(), strata, self.tolerances(y, self.wide)[1], unit, self.zeros)

    def held_out_loss(
        self, fit: jax.Array, split: Split, settings: Settings, unit: jax.Array
    ) -> jax.Array:
        """Scores the rows in the design's order."""
        outputs, split = self.design.outputs(fit), Split(*map(self.design.arrange, split))
        return tuning.held_out_loss(
            outputs / unit, self.design.arrange(self.y.by_output) / unit, split, settings
        )

    def model(self, fit: jax.Array, info: Info, settings: Settings) -> models.TaskModels:
        """Gives a model for each task, in the data's units."""
        y, d, params = self.y, len(self.scale), fit / settings.get("temperature", 1)
        params = jnp.moveaxis(all_classes(params) if y.num_classes else params, 0, -1)
        coef = params[:, :d] / self.scale[:, None]
        level = params[:, d:].sum(axis=1) - jnp.einsum("mdk,md->mk", coef, self.centers)
        if y.num_classes:
            return models.TaskClassifier(coef=coef, _level=level, info=info)
        shape = y.values.shape[1:]
        return models.TaskRegressor(
            coef=coef.reshape(-1, d, *shape), _level=level.reshape(-1, *shape) + y.origin, info=info
        )

    def by_task(self, values: jax.Array) -> jax.Array:
        """Sums over each task's rows."""
        return blocks.sum_by(values, self.task, self.num_tasks)

    def squares(self, weights: jax.Array) -> jax.Array:
        """The weighted sum of squares of each column in each task. It has no gradient."""
        if isinstance(self.design, WideDesign):
            return jax.lax.stop_gradient((self.design.members.T * weights) @ self.x**2)
        return jax.lax.stop_gradient(self.by_task(weights[:, None] * self.x**2))

    def constant_logits(self, weights: jax.Array, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
        """:func:`best_constant` over each task's group, shape ``(outputs, tasks)``."""
        totals = blocks.sum_by(self.y.columns * weights[:, None], groups[self.task], len(groups))
        return jax.vmap(best_constant, out_axes=1)(totals[groups])


def _arranged(x: Any, tasks: Tasks, weights: jax.Array) -> tuple[TaskDesign, jax.Array]:
    """Arranges the rows for products, and gives the columns' ranges, which only dense rows need."""
    task, count = tasks.ids, tasks.count
    if isinstance(x, Design):
        return WideDesign(x, jax.nn.one_hot(task, count)), jnp.zeros((count, x.shape[1]))
    both = rows.masked(jax.lax.stop_gradient(jnp.hstack([x, -x])), weights, -jnp.inf)
    ranges = jnp.maximum(jnp.add(*jnp.split(jax.ops.segment_max(both, task, count), 2, axis=1)), 0)
    return TallDesign.create(x, task.clip(0), count), ranges
