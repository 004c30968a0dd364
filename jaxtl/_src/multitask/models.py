"""The models that the multi-task fits return: a linear model for each task."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks
from jaxtl._src.base.design import Design
from jaxtl._src.base.results import column_field
from jaxtl._src.base.tracing import array_module, nan_unless
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.models.classifier import from_logits
from jaxtl._src.models.linear import Linear
from jaxtl._src.multitask.tasks import task_ids
from jaxtl._src.validation.tuning import Tunable


class TaskModels(Linear, Tunable):
    """``coef`` and ``intercept`` lead with the task axis."""

    coef: jax.Array = column_field(1)

    def _affine(self, rows: jax.Array) -> jax.Array:
        """Every task's output at one point."""
        return jnp.tensordot(self.coef, rows, (1, 0)) + self._level

    def _outputs(self, x: ArrayLike, task: ArrayLike) -> jax.Array:
        num_tasks = self.coef.shape[self.origin.ndim - 1]
        return self._evaluate(_own_task, x, lambda n: task_ids(task, n, num_tasks))


def _own_task(model: TaskModels, x: Any, task: jax.Array) -> jax.Array:
    if isinstance(x, Design):
        every = x @ model.coef.swapaxes(0, 1) + model._level
        return nan_unless(task >= 0, every[jnp.arange(len(x), dtype=jnp.int32), task].T).T

    def block(x: jax.Array, task: jax.Array) -> jax.Array:
        outputs = jnp.einsum("nd,nd...->n...", x, model.coef[task]) + model._level[task]
        return nan_unless(task >= 0, outputs.T).T

    return blocks.map_rows(block, blocks.size(model.coef[0].size), x, task)


class TaskRegressor(TaskModels, tag="jaxtl/task-regressor"):
    """Regression models: ``coef`` has shape ``(M, d)`` or ``(M, d, k)``, as ``y`` had."""

    @same_row_order
    def predict(self, x: ArrayLike, task: ArrayLike) -> jax.Array:
        """Predictions, shape ``(n,)`` or ``(n, k)``, given a task for each row or one for all."""
        return self._outputs(x, task)


class TaskClassifier(TaskModels, tag="jaxtl/task-classifier"):
    """Classifiers: ``coef`` has shape ``(M, d, C)``. With two classes, class 0's column is zero."""

    @same_row_order
    def logits(self, x: ArrayLike, task: ArrayLike) -> jax.Array:
        """Logits of shape ``(n, C)``, given a task for each row or one for all."""
        return self._outputs(x, task)

    predict_proba, predict = from_logits(logits)


class SharedRegressor(TaskRegressor, tag="jaxtl/shared-regressor"):
    """Adds ``shared``, the part of ``coef`` that all tasks have in common."""

    shared: jax.Array = column_field()


class SharedClassifier(TaskClassifier, tag="jaxtl/shared-classifier"):
    """Adds ``shared``, the part of ``coef`` that all tasks have in common."""

    shared: jax.Array = column_field()


class _Sparse(TaskModels):
    @property
    def selected(self) -> jax.Array:
        """Whether any task uses each feature, shape ``(d,)``."""
        xp, batch = array_module(self.coef), self.origin.ndim - 1
        others = batch, *range(batch + 2, self.coef.ndim)
        return jax.device_put((xp.abs(xp.asarray(self.coef)) > 0).any(axis=others))


class SparseRegressor(TaskRegressor, _Sparse, tag="jaxtl/sparse-regressor"):
    """Adds ``selected``, the features that the tasks use."""


class SparseClassifier(TaskClassifier, _Sparse, tag="jaxtl/sparse-classifier"):
    """Adds ``selected``, the features that the tasks use."""
