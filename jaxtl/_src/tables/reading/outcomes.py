"""Reads labels of any kind, with gaps, as columns for least squares, and gives them back."""

import numbers
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.labels import encode, read_labels
from jaxtl._src.tables.reading.columns import Column, from_objects, value_key
from jaxtl._src.tables.reading.parsing import is_gap, parsed

_MOST_CLASSES = 200
_NUMBERED_CLASSES = 20  # Text that holds more distinct numbers is regressed on.


Labels = tuple[np.ndarray, np.ndarray]  # The values, and which are missing.


class Outcome(Result, tag="jaxtl/outcome"):
    """The labels' columns are one-hot ``classes``, or numbers less ``mean`` over ``scale``.

    ``positive`` is the place of the class that is flagged from a probability of ``threshold``.
    """

    classes: np.ndarray | None
    mean: float = static_field(default=0.0)
    scale: float = static_field(default=1.0)
    positive: int | None = static_field(default=None)
    threshold: float = static_field(default=0.5)

    @property
    def zero(self) -> float:
        """Where a label of zero lies in a regression's column."""
        return -self.mean / self.scale

    @property
    def keys(self) -> list[str]:
        """What each class has in common with its other spellings."""
        return [] if self.classes is None else [value_key(str(c)) for c in self.classes.tolist()]

    def flagging(self, positive: Any, threshold: Any) -> Self:
        """Checks the user's class and threshold, and keeps them."""
        checks.fraction("threshold", threshold)
        if positive is None:
            if threshold != 0.5 and self.positive is None:
                raise ValueError(
                    "threshold needs two classes, or positive= to name one of more; leave it out."
                )
            return self._replace(threshold=float(threshold))
        if (key := value_key(str(positive))) not in self.keys:
            fix = (
                "leave it out of a regression"
                if self.classes is None
                else f"pass one of {self.classes.tolist()}"
            )
            raise ValueError(f"positive is {shown(positive)}; {fix}.")
        return self._replace(positive=self.keys.index(key), threshold=float(threshold))

    def decisions(self, p: np.ndarray) -> np.ndarray:
        """The place of each row's predicted class, which by default is the likeliest."""
        if self.threshold != 0.5:
            flagged = p[:, [self.positive]] >= self.threshold - 1e-9  # type: ignore[index]
            p = np.where(np.arange(p.shape[1]) == self.positive, np.where(flagged, 2, -1), p)
        return p.argmax(axis=1)

    def values(self, column: np.ndarray) -> np.ndarray:
        """A regression's column, in the labels' own units."""
        return self.mean + self.scale * column

    def in_units(self, records: list[tuple[str, float, float]]) -> tuple[Any, ...]:
        """Candidates' names, squared errors and shares, with the errors in the labels' units."""
        return tuple((name, self.scale**2 * loss, share) for name, loss, share in records)

    def read(self, y: Any, rows: np.ndarray) -> np.ndarray:
        """Later labels as columns, at the rows that are marked. A missing label's row is NaN."""
        classes, count = self.classes, len(rows)
        given = [_read_at("y", y, rows)]
        ((values, missing),) = _tidied("y", given, classes is not None, classes is None)
        found = np.full((count, 1 if classes is None else len(classes)), np.nan)
        if missing.all():
            return found[rows]
        if classes is None:
            present = checks.numeric("y", values[~missing], "pass numbers").astype(float)
            found[~missing, 0] = (present - self.mean) / self.scale
            return found[rows]
        known = {key: i for i, key in enumerate(self.keys)}
        for row, label in zip(np.flatnonzero(~missing), values[~missing].tolist(), strict=True):
            if (place := known.get(value_key(str(label)))) is None:
                raise ValueError(
                    f"y has class {shown(label)} at row {row}, which the fit does not know; call "
                    "adapt again, with these labels as y_target."
                )
            found[row] = np.arange(len(classes)) == place
        return found[rows]


def read_outcome(
    labels: dict[str, tuple[Any, np.ndarray]], classify: bool | None, used: Any = True
) -> tuple[Outcome, list[np.ndarray]]:
    """Reads each named set of labels, at the rows that are marked. Any other row is NaN.

    Only the labels that are ``used`` set the scale.
    """
    first = next(iter(labels))
    parts = [_read_at(name, y, rows) for name, (y, rows) in labels.items()]
    parts = _tidied(
        first,
        parts,
        classify or (_is_categorical(first, labels[first][0]) and classify is None),
        classify is False,
    )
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
        outcome = Outcome(classes=classes, positive=1 if len(classes) == 2 else None)
        columns = np.eye(len(classes))[ids]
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


def _read_at(name: str, y: Any, rows: np.ndarray) -> Labels:
    values, missing = read_labels(name, y, len(rows))
    return values, missing | ~rows


def _tidied(name: str, parts: list[Labels], as_classes: bool, as_numbers: bool) -> list[Labels]:
    """Text with one spelling for each class; or as numbers, if that is what it holds."""
    if not any(v.dtype.kind in "OU" and any(isinstance(c, str) for c in v) for v, _ in parts):
        return parts
    cells = [
        None if gap or (isinstance(v, str) and is_gap(v)) else v
        for values, missing in parts
        for v, gap in zip(values.tolist(), missing, strict=True)
    ]
    column = from_objects("text", cells)
    if not as_classes:
        found = parsed(name, column, "numbers" if as_numbers else None)
        gaps = sum(v is None for v in cells) - sum(missing.sum() for _, missing in parts)
        typed = not all(v is None or isinstance(v, str) for v in cells)
        clear = (
            as_numbers or typed or gaps or found.unread or len(column.levels) > _NUMBERED_CLASSES
        )
        if found.kind == "numbers" and (clear or np.nansum(found.values % 1)):
            column = found
    values = column.values if column.kind == "numbers" else column.spread(column.levels, "")
    ends = np.cumsum([len(missing) for _, missing in parts])[:-1]
    return [*zip(np.split(values, ends), np.split(np.isnan(column.values), ends), strict=True)]


def _is_categorical(name: str, y: Any) -> bool:
    frame = frames.as_frame(name, y)
    pandas = nw.dependencies.get_pandas()
    return isinstance(y, (pandas.Categorical, pandas.CategoricalIndex) if pandas else ()) or (
        frame is not None and frame.schema.dtypes()[0] in (nw.Categorical, nw.Enum)
    )


def refuse_leak(outcome: Outcome, y: np.ndarray, columns: dict[str, Column]) -> None:
    """Refuses features among which the labels were left."""
    known = ~np.isnan(y[:, 0])
    if outcome.classes is None:
        label = Column("numbers", outcome.mean + outcome.scale * y[known, 0])
    else:
        label = from_objects("text", outcome.classes[y[known].argmax(axis=1)].tolist())
    for name, column in columns.items():
        if np.ptp(label.values) and _same(column._replace(values=column.values[known]), label):
            raise ValueError(
                f"Column {name!r} of x_source is y_source itself; drop it from the features."
            )


def _same(a: Column, b: Column) -> bool:
    if not a.levels and not b.levels:
        return np.allclose(a.values, b.values, rtol=0, atol=1e-6 * b.values.std())
    if len(np.unique(a.values)) != len(np.unique(b.values)):
        return False
    a, b = a.as_levels(), b.as_levels()
    first, second = (v.spread([*map(value_key, v.levels)], "") for v in (a, b))
    return np.array_equal(first, second)


def _classifies(name: str, y: Any, present: np.ndarray, classify: bool | None) -> bool:
    if classify is not None:
        return checks.flag("classify", classify)
    if _is_categorical(name, y):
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
