"""Folds for a table, and how far their held-out rows lie from their training rows.

Random folds flatter a model wherever rows have near neighbours, as hours and subjects do, and the
target's rows have none. So time is held out forward, and groups whole. Where the target still lies
much farther away than held-out rows do (Milà et al. 2022), the risk is not reliable.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.validation.folds import NUM_FOLDS, kfold_masks

_ROWS, _QUERIES, _FEATURES = 8192, 1024, 16  # Among which distances are measured.
_BINS = 64
_NEW = 0.15  # The share of the target whose values are new, beyond chance, in a column of groups.
_FIRST_STRETCH, _WIDEST_GAP = 0.4, 0.15  # Shares of the rows.
_FEWEST_ROWS = 40


class FoldMasks(NamedTuple):
    """For each fold, the rows that it trains on and those that it scores.

    Attributes:
        training: Booleans, shape ``(folds, n)``.
        scored: Booleans of the same shape.
        how: In words, for the summary; empty for rows at random.
        distance: The held-out rows' distance, as a share of the target's.
    """

    training: np.ndarray
    scored: np.ndarray
    how: str = ""
    distance: float = 1.0

    @classmethod
    def of_groups(cls, groups: np.ndarray, key: jax.Array, how: str = "") -> Self:
        """Deals whole groups at random."""
        count = min(NUM_FOLDS, len(np.unique(groups)))
        training = np.asarray(kfold_masks(key, len(groups), num_folds=count, groups=groups))
        return cls(training, ~training, how)

    @property
    def is_scored(self) -> np.ndarray:
        """Which rows some fold scores."""
        return np.asarray(self.scored.any(axis=0))

    @property
    def described(self) -> str:
        """How the rows were held out, as part of a sentence."""
        return f"held out {self.how}, " if self.how else ""

    def cross_fit(
        self, fit_predict: Callable[[np.ndarray, np.ndarray], Any], start: np.ndarray
    ) -> np.ndarray:
        """Writes each fold's ``fit_predict(training, scored)`` into a copy of ``start``."""
        found = start.copy()
        for training, scored in zip(self.training, self.scored, strict=True):
            if training.any() and scored.any():
                found[scored] = fit_predict(training, scored)
        return found

    def among(self, rows: np.ndarray) -> Self:
        """Leaves the other rows out of every fold."""
        return self._replace(training=self.training & rows, scored=self.scored & rows)

    def padded(self, extra: int) -> Self:
        """Appends rows that no fold uses."""
        training, scored = (np.pad(v, ((0, 0), (0, extra))) for v in (self.training, self.scored))
        return self._replace(training=training, scored=scored)


class Axis(NamedTuple):
    """A column on which the target lies beyond the source, with its sign set to say "after"."""

    name: str
    source: np.ndarray
    target: np.ndarray


def forward(axis: Axis, groups: np.ndarray | None, key: jax.Array) -> FoldMasks | None:
    """Each fold scores a stretch of the later rows, and trains on those that end well before it."""
    times = np.nan_to_num(axis.source, nan=np.nanmin(axis.source))
    shares = np.linspace(_FIRST_STRETCH, 1, NUM_FOLDS + 1)[:-1]
    later = times[times > times.min()]
    starts = np.unique(np.quantile(later, shares, method="lower") if len(later) else later)
    if len(starts) < 2:
        return None
    scored = np.searchsorted(starts, times, "right") - 1 == np.arange(len(starts))[:, None]
    horizon = np.nanmedian(axis.target) - times.max()
    ends = [
        np.clip(np.median(times[own]) - horizon, _earlier(times, start), start)
        for own, start in zip(scored, starts, strict=True)
    ]
    training = times < np.array(ends)[:, None]
    if groups is not None:  # A group that spans the cut trains on neither side of it.
        parts = FoldMasks.of_groups(groups, key).scored
        for k, own in enumerate(scored):
            if np.isin(groups[training[k]], groups[own]).mean() > 1 / 2:
                own &= parts[k % len(parts)]
            training[k] &= ~np.isin(groups, groups[own])
    if not (training.any(axis=1) & scored.any(axis=1)).all():
        return None
    ahead = np.mean(
        [np.median(times[b]) - times[a].max() for a, b in zip(training, scored, strict=True)]
    )
    distance = ahead / horizon if horizon > ahead else 1.0
    return FoldMasks(training, scored, f"forward along {axis.name!r}", float(distance))


def _earlier(times: np.ndarray, start: float) -> float:
    """The earliest end that leaves a fold most of the rows before its stretch."""
    before = times[times < start]
    kept = max(1 - _WIDEST_GAP * len(times) / len(before), 1 / 2)
    return np.nextafter(np.quantile(before, kept, method="higher"), np.inf)


class Places(NamedTuple):
    """Rows of both domains, where each feature counts as much as it alone tells of the label."""

    source: np.ndarray
    target: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, target: np.ndarray) -> Self:
        """Places encoded rows."""
        few = evenly_spaced(len(x), _ROWS)
        told = np.array([explained(column, y[few]) for column in x[few].T])
        best = np.argsort(-told, kind="stable")[:_FEATURES]
        mean, scale = x[few][:, best].mean(axis=0), x[few][:, best].std(axis=0)
        factor = np.sqrt(told[best] / max(told.max(), 1e-12))
        target = target[evenly_spaced(len(target), _QUERIES)]
        scale = np.where(scale > 0, scale, np.inf)
        placed = (factor * np.arcsinh((v[:, best] - mean) / scale) for v in (x, target))
        return cls(*(v.astype(np.float32) for v in placed))

    def regions(self) -> np.ndarray:
        """A mask for each of a few regions: the rows that are nearest to one of a few."""
        centers = self.source[evenly_spaced(len(self.source), NUM_FOLDS)]
        return np.asarray(
            distances(self.source, centers).argmin(axis=1) == np.arange(NUM_FOLDS)[:, None]
        )

    def distance(self, folds: FoldMasks, ratio: np.ndarray) -> float:
        """The held-out rows' distance from their training rows, as a share of the target's.

        The ratio weighs the held-out rows, since weights already allow for a shift within the
        source.
        """
        if len(ratio) < _FEWEST_ROWS:
            return 1.0
        few = evenly_spaced(len(ratio), _ROWS)
        asked = few[evenly_spaced(len(few), _QUERIES)]
        own, others = (distances(v, self.source[few]) for v in (self.source[asked], self.target))
        wanted = others[:, folds.training[0, few]].min(axis=1)
        allowed, cap = (
            folds.training[:, few][folds.scored[:, asked].argmax(axis=0)],
            np.quantile(wanted, 0.9),
        )
        found = np.average(own.min(axis=1, where=allowed, initial=cap), weights=ratio[asked] + 1e-9)
        slack = 0.02 * self.source.std(axis=0).max() + 1e-9  # No model resolves less.
        return float((found + slack) / (wanted.clip(max=cap).mean() + slack))


def new_groups(
    columns: dict[str, tuple[np.ndarray, ...]], y: np.ndarray
) -> tuple[str, np.ndarray] | None:
    """A column whose values recur in the source and are new in the target, as subjects' are.

    Of those that tell about the most of the label, it is the one with the fewest values.
    """
    found = []
    for name, (source, target) in columns.items():
        values, ids, sizes = np.unique(source, return_inverse=True, return_counts=True)
        new = 1 - np.mean(np.isin(target, values) | np.isnan(target))
        chance = np.sum(sizes == 1) / len(source)
        even = len(values) >= 2 * NUM_FOLDS and sizes.max() < len(source) / 4
        if even and chance < 1 / 4 and new > chance + _NEW:
            found.append((_explained_by(ids, y), name, ids))
    most = max((told for told, *_ in found), default=0)
    telling = [(name, ids) for told, name, ids in found if told > most / 2]
    return min(telling, key=lambda entry: entry[1].max(), default=None)


def explained(column: np.ndarray, y: np.ndarray) -> float:
    """The share of the labels' variance that a column explains alone, in any shape."""
    count = int(np.clip(len(y) // 10, 2, _BINS))
    cuts = np.unique(np.quantile(column, np.arange(1, count) / count, method="lower"))
    return _explained_by(np.unique(np.searchsorted(cuts, column), return_inverse=True)[1], y)


def _explained_by(ids: np.ndarray, y: np.ndarray) -> float:
    """Less what so many cells would explain by chance."""
    y, sizes = y - y.mean(axis=0), np.bincount(ids)
    between = sum(np.sum(np.bincount(ids, column) ** 2 / sizes) for column in y.T)
    left = (1 - between / max(np.sum(y**2), 1e-12)) * (len(y) - 1) / max(len(y) - len(sizes), 1)
    return max(1 - left, 0.0) if len(sizes) > 1 else 0.0


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between each row of one and each of the other."""
    return np.sqrt(
        np.maximum(np.sum(a**2, axis=1)[:, None] + np.sum(b**2, axis=1) - 2 * a @ b.T, 0)
    )
