"""Reads labels of any kind, with gaps, as columns for least squares, and gives them back."""

import numbers
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.labels import encode, read_labels
from jaxtl._src.tables.columns import Column, level_key, read_column

_MOST_CLASSES = 200


class Outcome(Result, tag="jaxtl/outcome"):
    """The labels' columns are one-hot ``classes``, or numbers less ``mean`` over ``scale``."""

    classes: np.ndarray | None
    mean: float = static_field(default=0.0)
    scale: float = static_field(default=1.0)


def read_outcome(
    labels: dict[str, tuple[Any, int]], classify: bool | None, used: Any = True
) -> tuple[Outcome, list[np.ndarray]]:
    """Reads each named set of labels, of a given length. A missing label's row is NaN.

    Only the labels that are ``used`` set the scale.
    """
    parts = [read_labels(name, y, count) for name, (y, count) in labels.items()]
    first = next(iter(labels))
    if parts[0][1].all():
        raise ValueError(f"{first} is missing in every row; pass at least two labelled rows.")
    known = [values[~missing] for values, missing in parts if not missing.all()]
    same = len({part.dtype.kind for part in known}) == 1
    present = np.concatenate(known if same else [part.astype(object) for part in known])
    if _classifies(first, labels[first][0], known[0], classify):
        ids, classes = encode(" or ".join(labels), present, None, "drop those rows")
        if not 2 <= len(classes) <= _MOST_CLASSES:
            fix = "pass rows of two or more" if len(classes) < 2 else "pass numbers to regress on"
            found = (
                f"only one class, {shown(classes.tolist()[0])}"
                if len(classes) < 2
                else f"{len(classes)} classes"
            )
            raise ValueError(f"{first} has {found}; {fix}.")
        outcome, columns = Outcome(classes=classes), np.eye(len(classes))[ids]
    else:
        values = checks.numeric(first, present, "pass numbers, or classify=True").astype(float)
        mean, scale = float(values.mean(where=used)), float(values.std(where=used)) or 1.0
        outcome, columns = (
            Outcome(classes=None, mean=mean, scale=scale),
            (values[:, None] - mean) / scale,
        )
    missing = np.concatenate([missing for _, missing in parts])
    filled = np.full((len(missing), columns.shape[1]), np.nan)
    filled[~missing] = columns
    return outcome, np.split(filled, np.cumsum([len(part[1]) for part in parts])[:-1])


def refuse_leak(y: Any, names: Sequence[str], columns: Sequence[Column]) -> None:
    """Refuses features among which the labels were left."""
    values, missing = read_labels("y_source", y)
    label = read_column("y_source", np.where(missing, np.array(None), values.astype(object)))
    known = ~missing & ~np.isnan(label.values)
    for name, column in zip(names, columns, strict=True):
        a, b = (
            (v.as_levels() for v in (column, label))
            if column.kind == "categories"
            else (column, label)
        )
        spelt = [
            np.array([*map(level_key, v.levels), ""])[
                np.nan_to_num(v.values[known], nan=-1).astype(int)
            ]
            if v.levels
            else v.values[known]
            for v in (a, b)
        ]
        if (
            spelt[0].dtype.kind == spelt[1].dtype.kind
            and np.array_equal(*spelt)
            and len(set(spelt[1][:1000])) > 1
        ):
            raise ValueError(
                f"Column {name!r} of x_source is y_source itself; drop it from the features."
            )


def _classifies(name: str, y: Any, present: np.ndarray, classify: bool | None) -> bool:
    if classify is not None:
        return checks.flag("classify", classify)
    frame = frames.as_frame(name, y)
    if hasattr(y, "categories") or (
        frame is not None and frame.schema.dtypes()[0] in (nw.Categorical, nw.Enum)
    ):
        return True
    kinds = set(map(type, present)) if present.dtype == object else {present.dtype.type}
    if not all(issubclass(kind, numbers.Number) and kind is not bool for kind in kinds):
        return True
    if len(levels := np.unique(present)) == 2:
        raise ValueError(
            f"{name} holds just two numbers, {levels[0]} and {levels[1]}; pass classify=True if "
            "they are classes, or classify=False to regress."
        )
    return False
