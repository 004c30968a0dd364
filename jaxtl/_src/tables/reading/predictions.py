"""Reads a user's predictions as columns, like the labels'."""

import re
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.warning_types import warn
from jaxtl._src.inputs import checks, frames
from jaxtl._src.tables.reading.columns import value_key
from jaxtl._src.tables.reading.outcomes import Outcome

_ROUNDING = 0.02  # Of the sum of probabilities that were saved with two digits.
_BACKWARD = 3  # Standard errors, by which a class's scores are lower on its own rows.

_PERFECT = 0.1  # An error rate, as a share of that of always naming the commonest class.
_EXACT = 1e-4  # A squared error, as a share of the labels' variance.


def as_numbers(name: str, predicted: Any) -> np.ndarray:
    """Reads predictions as an array of shape ``(n, width)``."""
    fix = "pass a regression's values, or a classifier's predict_proba"
    array = np.array(checks.numeric(name, predicted, fix), float)
    if array.ndim > 2 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; {fix}.")
    return array if array.ndim == 2 else array.reshape(-1, 1)


def class_order(predicted: Any, keys: list[str]) -> np.ndarray | slice:
    """The column of each class, if a table's or a row's names end in the classes, as "p_yes" does.

    A table's default names, which count up from zero, say nothing.
    """
    is_row = nw.dependencies.is_pandas_like_series(predicted)
    names = predicted.index if is_row else frames.column_names(predicted)
    if names is None or len(names) != len(keys):
        return slice(None)
    found = [_class_in(name, i, keys) for i, name in enumerate(names)]
    if set(found) != set(keys):
        return slice(None)
    return np.array([found.index(key) for key in keys])


def class_of_column(predicted: Any, outcome: Outcome, positive: Any) -> Any:
    """The positive class: the one that is given, or that a lone column's name says."""
    names = frames.column_names(predicted) or [getattr(predicted, "name", "")]
    if len(names) > 1 or not (named := _class_in(names[0], 0, outcome.keys)):
        return positive
    if positive is not None and value_key(str(positive)) != named:
        raise ValueError(
            f"positive is {shown(positive)} but predicted_source is named {names[0]!r}; pass that "
            "class's probability, or a column for each class."
        )
    return named


def _class_in(name: Any, place: int, keys: list[str]) -> str:
    """The class that is the name, or else the longest that follows a separator in it."""
    name = "" if name is None or str(name) in (str(place), f"column_{place}") else str(name)
    starts = [0, *(found.end() for found in re.finditer(r"[\W_]", name))]
    endings = (value_key(v) for i in starts for v in (name[i:], name[i:].rstrip(")]")))
    return next((v for v in endings if v in keys), "")


def read_predicted(
    name: str, array: np.ndarray, order: np.ndarray | slice, outcome: Outcome, kept: np.ndarray
) -> np.ndarray:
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
    full = (
        np.where(np.arange(2) == outcome.positive, array, 1 - array)
        if width == 1
        else array[:, order]
    )
    bad = (full.min(axis=1) < -1e-6) | (np.abs(full.sum(axis=1) - 1) > _ROUNDING)
    for row in np.flatnonzero(kept & bad)[:1]:
        raise ValueError(
            f"{name} has {shown(array[row].round(4).tolist())} at row {row}, which are not "
            "probabilities; pass predict_proba, or take the softmax or the sigmoid of scores."
        )
    full = full[kept].clip(0)
    return np.asarray(full / full.sum(axis=1, keepdims=True))


def remarks(predicted: np.ndarray, y: np.ndarray, classes: np.ndarray | None) -> list[str]:
    """On the source's probabilities, if they seem to be something else. Backward ones warn."""
    if classes is None:
        return []
    found = []
    if np.isin(predicted, (0, 1)).all():
        found.append(
            "Every prediction is 0 or 1; the log loss, Brier score and AUC need predict_proba."
        )
    scores, labels = predicted - predicted.mean(axis=0), y - y.mean(axis=0)
    error = np.sqrt(len(y)) * scores.std(axis=0) * labels.std(axis=0) + 1e-9
    for c in classes[np.sum(scores * labels, axis=0) < -_BACKWARD * error].tolist()[-1:]:
        found.append(
            f"predicted_source gives class {shown(c)} less probability on its own rows than on the "
            f"others; pass the columns in the order {shown(classes.tolist())}, or name the class "
            "of a lone column with positive=."
        )
        warn(found[-1], UserWarning)
    return found


def seem_memorized(predicted: tuple[np.ndarray, np.ndarray], y: np.ndarray) -> bool:
    """Whether the source's predictions look like a model's on the rows that it was trained on.

    They are all but perfect. A model that is truly so good is as sure of the target's rows.
    """
    if y.shape[1] == 1:
        return bool(np.mean((predicted[0] - y) ** 2) < _EXACT * y.var())
    errors = np.mean(predicted[0].argmax(axis=1) != y.argmax(axis=1))
    own, other = (1 - v.max(axis=1) for v in predicted)
    chance = _BACKWARD * np.sqrt(own.var() / len(own) + other.var() / len(other))
    less_sure = other.mean() - own.mean() > max(chance, own.mean() / 4)
    blunt = not (errors or own.any())  # As a whole tree's are, which has no doubt anywhere.
    return bool(errors < _PERFECT * (1 - y.mean(axis=0).max()) and (less_sure or blunt))


def refuse_new_classes(outcome: Outcome, y_source: np.ndarray, width: int) -> None:
    """If the model has a column for each of the source's classes, and the target has more."""
    known = y_source.any(axis=0)
    if outcome.classes is not None and not known.all() and max(width, 2) == known.sum():
        raise ValueError(
            f"y_target has class {shown(outcome.classes[~known].tolist()[0])}, which y_source and "
            "the predictions lack; give the predictions a column of zeros for it, in sorted order."
        )
