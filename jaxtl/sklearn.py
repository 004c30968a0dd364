"""scikit-learn estimators around :func:`jaxtl.adapt`. They need the ``sklearn`` extra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.tables.adapt import fit_inputs
from jaxtl._src.tables.fitting.estimators import check_estimators
from jaxtl._src.tables.reading.encoder import read_tables
from jaxtl._src.tables.reading.inputs import read_inputs

__all__ = ["AdaptedClassifier", "AdaptedRegressor"]

_MOST_COPIES = 1000  # In all. Up to here, whole weights become repeated rows.
_FEWEST_ROWS = 10  # That show a column's spread.
# A gap in deviations, or a ratio of spreads, that tells of other units: in most columns, or in one.
_OTHER_UNITS = 2, 10


class _Adapted(BaseEstimator):
    _classifies: bool

    def __init__(self, estimators: Sequence[Any] = (), random_state: Any = 0):
        self.estimators = estimators
        self.random_state = random_state

    @same_row_order
    def fit(
        self, X: Any, y: Any, X_target: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Fits a model for ``X_target``, or with none for rows like those of ``X``.

        A ``Pipeline`` that changes ``X`` must name ``X_target`` in its ``transform_input``.
        Cross-validation splits an ``X_target`` that is exactly as long as ``X``, so drop a row.
        """
        if X_target is not None:
            _refuse_split(X, X_target)
            _refuse_untransformed(X, X_target)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        X, y = self._table(X, reset=True), column_or_1d(y, warn=True)
        validate_data(BaseEstimator(), y=y, y_numeric=not self._classifies)
        if self._classifies:
            check_classification_targets(y)
        if sample_weight is not None:
            sample_weight = checks.numeric("sample_weight", np.asarray(sample_weight))
            checks.weights("sample_weight", sample_weight, len(X))
        if isinstance(X, np.ndarray) and X.dtype != object and groups is None and len(X) == len(y):
            X, y, sample_weight = _in_order(X, y, sample_weight)
        tables = {"X": X} if X_target is None else {"X": X, "X_target": self._table(X_target)}
        inputs = read_inputs(
            tables,
            (y, None),
            self._classifies,
            (sample_weight, None),
            (groups, None),
            check_leak=False,
        )
        key = checks.key(
            np.array([0, check_random_state(self.random_state).randint(2**31)], np.uint32)
        )
        self.fit_ = fit_inputs(inputs, check_estimators(self.estimators, self._classifies), key)
        if self._classifies:
            self.classes_ = self.fit_.classes
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A label for each row."""
        check_is_fitted(self)
        return self.fit_.predict(self._table(X))

    def _table(self, X: Any, reset: bool = False) -> Any:
        """A DataFrame stays as it is, text and all, unless it is only an array with no names."""
        names = frames.column_names(X)
        if names and not (names[0] == "0" and np.asarray(X).dtype.kind in "biuf"):
            return validate_data(self, X, reset=True, skip_check_array=True) if reset else X
        return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class AdaptedRegressor(RegressorMixin, _Adapted):
    """:func:`jaxtl.adapt` for regression.

    Args:
        estimators: Regressors to join the candidates.
        random_state: Draws the folds and the centres.

    Attributes:
        fit_: The :class:`~jaxtl.types.AdaptedFit`, with its summary and intervals.
    """

    _classifies = False


class AdaptedClassifier(ClassifierMixin, _Adapted):
    """:func:`jaxtl.adapt` for classes.

    Args:
        estimators: Classifiers to join the candidates.
        random_state: Draws the folds and the centres.

    Attributes:
        fit_: The :class:`~jaxtl.types.AdaptedFit`, with its summary and sets.
        classes_: The labels, in the order of ``predict_proba``'s columns.
    """

    _classifies = True

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, shape ``(n, C)``."""
        check_is_fitted(self)
        return self.fit_.predict_proba(self._table(X))


def _refuse_split(table: Any, target: Any) -> None:
    """Cross-validation cuts whatever is as long as ``X``, which shows only in a pandas index."""
    if all(map(nw.dependencies.is_pandas_like_dataframe, (table, target))):
        index = table.index
        if index.equals(target.index) and not np.array_equal(index, np.arange(len(index))):
            raise ValueError(
                "X_target has the index of X, as if cross-validation had split it too; drop a few "
                "of its rows, and it is passed whole. If it was not split, reset its index."
            )


def _refuse_untransformed(table: Any, target: Any) -> None:
    """Refuses a target in raw units, beside rows that bear a scaler's marks."""
    first, second = read_tables({"X": table, "X_target": target}).values()
    marks, factors = [], []
    for own, other in zip(first.values(), second.values(), strict=True):
        a, b = (v.values[~np.isnan(v.values)] for v in (own, other))
        if own.kind == other.kind == "numbers" and len(np.unique(a)) > 2:
            spread, ends = a.std(), (a.mean(), np.median(a), np.abs(a).max() - 1, a.std() - 1)
            marks.append(np.abs(ends).min() < 1e-6 * spread)
            wider = b.std() / spread if len(b) >= _FEWEST_ROWS and np.ptp(b) else 1
            factors.append(max(abs(b.mean() - a.mean()) / spread, wider, 1 / wider))
    if any(marks) and np.any(np.quantile(np.compress(marks, factors), [0.5, 1]) > _OTHER_UNITS):
        raise ValueError(
            "A scaler seems to have transformed X but not X_target. Leave it out, since units do "
            "not matter here; or give the Pipeline transform_input=['X_target'], enable metadata "
            "routing, and call set_fit_request(X_target=True) on this step."
        )


def _in_order(x: np.ndarray, y: np.ndarray, weights: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Sorted rows, so that on small arrays a whole weight is exactly that many copies."""
    if weights is not None and np.all(weights % 1 == 0) and weights.sum() <= _MOST_COPIES:
        counts = weights.astype(int).ravel()
        x, y, weights = x.repeat(counts, axis=0), y.repeat(counts), None
    order = np.lexsort(x.T) if len(x) <= _MOST_COPIES else np.arange(len(x))
    return x[order], y[order], None if weights is None else weights[order]
