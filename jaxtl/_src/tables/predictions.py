"""Reads a user's predictions as columns, like the labels'."""

from typing import Any

import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.inputs import checks
from jaxtl._src.tables.outcomes import Outcome

_ROUNDING = 0.02  # Of the sum of probabilities that were saved with two digits.


def as_numbers(name: str, predicted: Any) -> np.ndarray:
    """Shape ``(n, width)``."""
    fix = "pass a regression's values, or a classifier's predict_proba"
    array = np.array(checks.numeric(name, predicted, fix), float)
    if array.ndim > 2 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; {fix}.")
    return array if array.ndim == 2 else array.reshape(-1, 1)


def read_predicted(name: str, array: np.ndarray, outcome: Outcome, kept: np.ndarray) -> np.ndarray:
    """At the ``kept`` rows: standardised values, or a probability for each class."""
    if len(array) != len(kept):
        raise ValueError(
            f"{name} has {len(array)} rows but its table has {len(kept)}; pass a prediction for "
            "each row."
        )
    for row in np.flatnonzero(kept & ~np.isfinite(array).all(axis=1))[:1]:
        raise ValueError(f"{name} has {array[row].sum()} at row {row}; fix it, or drop that row.")
    width, classes = array.shape[1], outcome.classes
    if classes is None:
        if width > 1:
            raise ValueError(f"{name} has {width} columns; pass one value a row for a regression.")
        return (array[kept] - outcome.mean) / outcome.scale
    if width != len(classes) and (width, len(classes)) != (1, 2):
        raise ValueError(
            f"{name} has {width} columns but the labels have {len(classes)} classes, "
            f"{shown(classes.tolist())}; pass predict_proba, with a column for each class in that "
            "order, and labelled rows of every class that the model knows."
        )
    full = np.hstack([1 - array, array]) if width == 1 else array
    bad = (full.min(axis=1) < -1e-6) | (np.abs(full.sum(axis=1) - 1) > _ROUNDING)
    for row in np.flatnonzero(kept & bad)[:1]:
        raise ValueError(
            f"{name} has {shown(array[row].round(4).tolist())} at row {row}, which are not "
            "probabilities; pass predict_proba, or take the softmax or the sigmoid of scores."
        )
    full = full[kept].clip(0)
    return np.asarray(full / full.sum(axis=1, keepdims=True))


def refuse_new_classes(outcome: Outcome, y_source: np.ndarray, width: int) -> None:
    """If the model has a column for each of the source's classes, and the target has more."""
    known = y_source.any(axis=0)
    if outcome.classes is not None and not known.all() and max(width, 2) == known.sum():
        raise ValueError(
            f"y_target has class {shown(outcome.classes[~known].tolist()[0])}, which y_source and "
            "the predictions lack; give the predictions a column of zeros for it, in sorted order."
        )
