"""Circular validation, which scores a way to adapt with no target labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.tracing import array_module, is_traced
from jaxtl._src.inputs import checks, frames, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.targets import read_targets
from jaxtl._src.running.devices import fetch, placed_with
from jaxtl._src.validation.folds import kfold_masks


@same_row_order
def circular_risk(
    fit_predict: Callable[..., Any],
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_classes: int | None = None,
    num_folds: int = 3,
    groups: Any = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Adapts to the target, adapts back from the predicted labels, and scores on the source.

    Each fold of the source is held out in turn. A low risk does not prove that a method works: one
    that swaps two classes on the way there swaps them again on the way back. Use it to choose among
    alignments and their settings. It works under ``jit`` and :func:`sweep` if ``fit_predict`` does.

    Args:
        fit_predict: ``fit_predict(x_labeled, y, x_unlabeled, x_new)`` takes arrays, and returns
            predictions at ``x_new``, which is of ``x_unlabeled``'s domain. For classes they are
            ids, or a score for each class. It may use any library.
        x_source: Shape ``(n_source, d)``.
        y_source: Values of shape ``(n_source,)`` or ``(n_source, k)``, or class ids.
        x_target: Shape ``(n_target, d)``.
        num_classes: Given for classification.
        num_folds: Each takes two calls of ``fit_predict``.
        groups: An id for each source row. A group is held out whole. Not under ``jit``.
        key: Draws the folds. ``None`` is a fixed seed.

    Returns:
        The error rate, which has no gradient, or the squared error summed over outputs.

    Example:
        >>> def coral(x, y, x_unlabeled, x_new):
        ...     moved = jaxtl.fit_coral(x, x_unlabeled).transform_source(x)
        ...     return jaxtl.fit_logistic(moved, y, num_classes=2).predict(x_new)
        >>> x, y = jnp.array([0.0, 1.0, 2.0, 7.0, 8.0, 9.0]), [0, 0, 0, 1, 1, 1]
        >>> jaxtl.circular_risk(coral, x, y, 2 * x + 50, num_classes=2).item()
        0.0
    """
    if not callable(fit_predict):
        raise TypeError(f"fit_predict is {shown(fit_predict)}; pass a function of four arrays.")
    first = tables.read(
        "x_source", tables.matrix("x_source", x_source), None, frames.column_names(x_source)
    )
    source, target = fetch((first.given, tables.read_like("x_target", x_target, first).given))
    num_classes = None if num_classes is None else checks.count("num_classes", num_classes, 2)
    n, checked = len(source), read_targets("y_source", y_source, len(source), None, num_classes)
    y: Any = (
        fetch(checked.values).astype("int32")
        if num_classes
        else checks.numeric("y_source", y_source)
    )
    y = y if num_classes or y.dtype.kind == "f" else checks.narrow(y)
    strata = y if num_classes else np.zeros(n, np.int32)
    masks = fetch(kfold_masks(key, n, num_folds=num_folds, groups=groups, stratify=strata))
    if groups is not None and is_traced(masks):
        raise TypeError(
            "groups decide the folds' sizes, so call circular_risk outside jit and sweep."
        )

    def predict(x: Any, labels: Any, other: Any, new: Any) -> Any:
        if num_classes and not is_traced(labels) and np.ptp(labels) == 0:
            return np.full(len(new), labels[0])  # Many classifiers refuse a single class.
        return _read_predictions(fit_predict(x, labels, other, new), len(new), y, num_classes)

    xp, total = array_module(masks, source, y), 0.0
    source, y = xp.asarray(source), xp.asarray(y)
    for fold, train in enumerate(xp.asarray(masks)):
        size = len(range(fold, n, num_folds)) if groups is None else n - train.sum()
        held_out, kept = xp.split(xp.argsort(train, stable=True), [size])
        guessed = predict(source[kept], y[kept], target, target)
        back = predict(target, guessed, source[kept], source[held_out])
        total += _summed_loss(back, y[held_out], guessed, num_classes)
    return placed_with(checks.narrow(array_module(total).asarray(total / n)), x_source)


def _read_predictions(value: Any, num_rows: int, y: Any, num_classes: int | None) -> Any:
    name = "The output of fit_predict"
    array = checks.numeric(name, value)
    if num_classes and array.shape == (num_rows, num_classes):
        scores, xp = checks.finite(name, array), array_module(array)
        return xp.where(xp.isnan(scores).any(axis=1), -1, scores.argmax(axis=1)).astype("int32")
    shape = num_rows, *y.shape[1:]
    if array.shape[:1] != shape[:1] or array.size != np.prod(shape):
        raise ValueError(
            f"{name} has shape {array.shape}; return one for each row of x_new, {shape}."
        )
    if num_classes:
        return checks.indices(name, array.reshape(shape), num_classes, "class ids")
    return checks.finite(name, array.reshape(shape))


def _summed_loss(back: Any, y: Any, guessed: Any, num_classes: int | None) -> Any:
    xp = array_module(back, y, guessed)
    if not num_classes:
        return xp.sum((back - y) ** 2)
    failed = (back < 0).any() | (guessed < 0).any()
    return xp.where(failed, np.nan, xp.sum(back != y.astype(back.dtype), dtype=float))
