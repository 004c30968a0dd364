"""Everything that is settled before any model is fitted: the rows, their weights and the folds."""

from typing import NamedTuple, Self

import jax
import numpy as np

from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import checks, tables
from jaxtl._src.inputs.groups import copy_groups, with_copies
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.cores import core
from jaxtl._src.tables.fitting.candidates import Rows
from jaxtl._src.tables.fitting.evidence import Evidence
from jaxtl._src.tables.fitting.folds import FoldMasks, Places, forward, new_groups
from jaxtl._src.tables.fitting.preparing import Prepared
from jaxtl._src.tables.reading.inputs import Inputs, Side
from jaxtl._src.tables.reading.outcomes import Outcome

ENOUGH_LABELS = 20  # From here on, the metrics and the intervals come from the target's labels.
_FEWEST_LABELS = 5  # Fewer target labels just join the source's.


class Scored(NamedTuple):
    """Labels and predictions, as columns; the rows' weights; and what the columns stand for."""

    y: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray
    outcome: Outcome

    def at(self, rows: np.ndarray) -> "Scored":
        """Selects some rows."""
        return Scored(self.y[rows], self.predicted[rows], self.weights[rows], self.outcome)

    def mean(self, values: np.ndarray) -> float:
        """The weighted mean of the values, or zero if there is no weight."""
        return float(self.weights @ values / (self.weights.sum() or 1))

    @property
    def positive(self) -> np.ndarray:
        """Which rows are of the positive class."""
        return self.y[:, self.outcome.positive] > 0

    @property
    def flagged(self) -> np.ndarray:
        """Which rows are predicted to be of that class."""
        return self.outcome.decisions(self.predicted) == self.outcome.positive

    @property
    def ranks(self) -> np.ndarray:
        """The place of each row's probability of that class, among the distinct ones."""
        return np.unique(self.predicted[:, self.outcome.positive], return_inverse=True)[1]


class Problem(NamedTuple):
    """The source's rows, and after them the target's labelled ones.

    Attributes:
        rows: With the folds that validate the source's models.
        mixed: The same, with folds at random over both domains, and every feature but the ids.
        weights: Those of the rows that train the source's models.
        labels: Those of the target's rows, if they are enough to revise the mixture; else zeros.
        known: Which of the target's rows those are.
        groups: For each row, those that it is not independent of.
        parts: Masks that cut the source's rows into a few regions.
        sides: Both domains, as the ratio sees them.
        shift: That ratio.
        outcome: What the labels' columns stand for.
    """

    rows: Rows
    mixed: Rows
    weights: np.ndarray
    labels: np.ndarray
    known: np.ndarray
    groups: np.ndarray
    parts: np.ndarray
    sides: tuple[Side, Side]
    shift: Evidence
    outcome: Outcome

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        prepared: Prepared,
        shift: Evidence,
        key: jax.Array,
        trains: bool = True,
    ) -> Self:
        """Stacks the labelled rows. If a model ``trains`` on them, it chooses distant folds."""
        first, second = (
            np.ones(len(y)) if w is None else w / w[w > 0].mean()
            for w, y in zip(inputs.weights, inputs.y, strict=True)
        )
        first = first * prepared.ordinary if trains else first
        known = ~np.isnan(inputs.y[1][:, 0]) & (second > 0)
        n, k = len(first), int(known.sum())
        x = np.vstack([prepared.source, prepared.target[known]]) if k else prepared.source
        y = np.vstack([inputs.y[0], inputs.y[1][known]])
        plain, trends = prepared.plain, prepared.trends
        own = (
            _copies(prepared.source, inputs.y[0]) if inputs.groups[0] is None else inputs.groups[0]
        )
        other = np.arange(k) if inputs.groups[1] is None else inputs.groups[1][known]
        groups = np.append(own, own.max() + 1 + other)

        folds, parts = _folds(inputs, prepared, own, shift, key, trains)
        weights, labels, folds = np.append(first, second[known]), np.zeros(n + k), folds.padded(k)
        if k >= _FEWEST_LABELS:  # A last column marks the target's rows.
            x, plain = np.column_stack([x, np.arange(n + k) >= n]), np.append(plain, True)
            trends, labels[n:], weights[n:] = np.append(trends, False), second[known], 0
        else:  # The last fold holds them out, so that they can refute the risk.
            folds.training[:-1, n:] = folds.scored[-1, n:] = True
        rows = Rows(x, y, plain, trends, folds, key)
        mixed = rows
        if labels.any():
            usable = np.append(prepared.usable, True)
            mixed = rows._replace(plain=usable, folds=FoldMasks.of_groups(groups, key))
        return cls(
            rows,
            mixed,
            weights,
            labels,
            known,
            groups,
            parts,
            inputs.sides(prepared.for_ratio),
            shift,
            inputs.outcome,
        )

    @property
    def calibration_weights(self) -> np.ndarray:
        """The weights under which the source's held-out rows are calibrated."""
        return np.asarray(self.shift.to_calibrate(self.weights) * self.rows.folds.is_scored)

    def scored(self, predicted: np.ndarray) -> Scored:
        """The source's rows, given predictions at all the problem's."""
        weights = self.weights * self.rows.folds.is_scored
        return Scored(self.rows.y, predicted, weights, self.outcome).at(
            np.arange(len(self.sides[0].x))
        )

    def with_features(self, *extra: np.ndarray) -> Self:
        """Appends features to each domain, on which to regress a loss."""
        pairs = zip(self.sides, extra, strict=True)
        source, target = (side._replace(x=np.hstack([side.x, v])) for side, v in pairs)
        return self._replace(sides=(source, target))


def _copies(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Copies of a row share an id."""
    padding = Padding.of(len(y))
    (sample,) = with_copies(Sample(padding(tables.read("x", x).rows), padding.mask()))
    if sample.copies is None:
        return np.arange(len(y))
    return np.asarray(_copy_groups(sample, padding(checks.narrow(y))))[: len(y)]


def _folds(
    inputs: Inputs,
    prepared: Prepared,
    groups: np.ndarray,
    shift: Evidence,
    key: jax.Array,
    trains: bool,
) -> tuple[FoldMasks, np.ndarray]:
    """The folds, and the source's parts: stretches of any axis, or else regions.

    If a model ``trains``, the folds go forward along that axis, or else hold out any groups.
    """
    given, y, how = inputs.groups[0] if trains else None, inputs.y[0], ""
    if given is not None:
        how = "by groups"
    elif trains and (found := new_groups({p.code.name: p.values for p in inputs.pairs}, y)):
        how, groups = f"by the values of {found[0]!r}", found[1]
    folds, used = FoldMasks.of_groups(groups, key, how), prepared.plain | prepared.trends
    if prepared.axis and (later := forward(prepared.axis, given, key)):
        return later if trains else folds, later.scored
    if inputs.alone or not used.any():
        return folds, folds.scored
    places = Places.of(prepared.source[:, used], y, prepared.target[:, used])
    if trains:
        folds = folds._replace(distance=places.distance(folds, shift.to_validate(np.ones(len(y)))))
    return folds, places.regions()


_copy_groups = core(copy_groups)
