"""What ``adapt`` returns: a model in the labels' own terms, and how far to trust it."""

from collections.abc import Callable
from typing import Any, Self, cast

import jax
import numpy as np

from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info, Result, flag_field, static_field
from jaxtl._src.evaluation.conformal import conformal_threshold
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import ShiftTest
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.models.kernel_model import probabilities
from jaxtl._src.ratios.tuned import TunedRatio
from jaxtl._src.tables import summary
from jaxtl._src.tables.candidates import Wrapped, predict
from jaxtl._src.tables.codes import without_codes
from jaxtl._src.tables.outcomes import Outcome
from jaxtl._src.tables.table_encoder import TableEncoder


class AdaptedFit(Result, tag="jaxtl/adapted-fit"):
    """A model for the target, from :func:`adapt`. It takes tables like those it was fitted on.

    Attributes:
        risk: The expected squared error, or error rate, on the target, with a 90% interval.
        shift: The :func:`shift_test` of the encoded tables.
        reliable: Whether the choice of model could be validated for the target.
        info: Converged if the ratio and every candidate did.
    """

    risk: RiskEstimate
    shift: ShiftTest
    reliable: jax.Array = flag_field()
    info: Info
    _encoder: TableEncoder
    _code_bounds: np.ndarray
    _outcome: Outcome
    _models: tuple[Any, ...]
    _factors: np.ndarray
    _calibration: jax.Array | None
    _ratio: TunedRatio | None
    _compared: np.ndarray  # Which features the ratio sees.
    _scores: np.ndarray  # Of held-out rows, for conformal prediction.
    _score_weights: np.ndarray
    _power: float = static_field()  # Of the ratio, in those weights.
    _marks_target: bool = static_field()  # Whether the models take one more column, of ones.
    _records: tuple[tuple[str, float, float], ...] = static_field()
    _counts: str = static_field()
    _notes: tuple[str, ...] = static_field()
    _doubt: str = static_field()

    @property
    def classes(self) -> np.ndarray | None:
        """The labels, in the order of ``predict_proba``'s columns; ``None`` for regression."""
        return self._outcome.classes

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """Each one's ``name``, ``validation_loss`` (squared error or Brier score) and ``share``."""
        keys = "name", "validation_loss", "share"
        return [dict(zip(keys, record, strict=True)) for record in self._records]

    def predict(self, x: Any) -> np.ndarray:
        """A label for each row of a table."""
        if self.classes is not None:
            return self.classes[self.predict_proba(x).argmax(axis=1)]
        return self._outcome.mean + self._outcome.scale * self._outputs(self._features(x))[:, 0]

    @property
    def predict_proba(self) -> Callable[[Any], np.ndarray]:
        """``predict_proba(x)`` gives calibrated probabilities, shape ``(n, C)``, for classes."""
        if self.classes is None:
            raise AttributeError("A regression has no predict_proba; pass classify=True to adapt.")
        return lambda x: self._probabilities(self._features(x))

    def predict_interval(self, x: Any, *, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """For a regression, bounds that hold the label with that probability on the target.

        They are weighted conformal, and infinite where too few source rows are like the new one.
        """
        if self.classes is not None:
            raise TypeError("A classifier has no intervals; call predict_set.")
        features, outcome = self._features(x), self._outcome
        middle, reach = self._outputs(features)[:, 0], self._threshold(features, coverage)
        return outcome.mean + outcome.scale * (middle - reach), outcome.mean + outcome.scale * (
            middle + reach
        )

    def predict_set(self, x: Any, *, coverage: float = 0.9) -> np.ndarray:
        """For classes, booleans of shape ``(n, C)`` that hold the label with that probability.

        The sets are weighted conformal, and always hold the likeliest class.
        """
        if self.classes is None:
            raise TypeError("A regression has no sets; call predict_interval.")
        features = self._features(x)
        p, reach = self._probabilities(features), self._threshold(features, coverage)
        return (1 - p <= reach[:, None] + epsilon()) | (p == p.max(axis=1, keepdims=True))

    def summary(self) -> str:
        """In plain words: what shifted, which candidates won, and how far to trust the result."""
        return summary.as_text(summary.report(self))

    def _repr_html_(self) -> str:
        return summary.as_html(summary.report(self))

    def _features(self, x: Any) -> np.ndarray:
        return without_codes(self._encoder._encode(self._encoder._read("x", x)), self._code_bounds)

    def _outputs(self, features: np.ndarray) -> np.ndarray:
        x = (
            np.pad(features, ((0, 0), (0, 1)), constant_values=1)
            if self._marks_target
            else features
        )
        return predict(self._models, self._factors, x)

    def _probabilities(self, features: np.ndarray) -> np.ndarray:
        padding = Padding.of(len(features))
        scores = padding(checks.narrow(self._outputs(features)))
        p = np.asarray(probabilities(cast(jax.Array, self._calibration), scores), float)[
            : len(features)
        ]
        return p / p.sum(axis=1, keepdims=True)

    def _threshold(self, features: np.ndarray, coverage: float) -> np.ndarray:
        new = np.ones(len(features))
        if self._ratio is not None and self._power:
            new = np.asarray(self._ratio.ratio(features * self._compared), float) ** self._power
        weights = {"weights": self._score_weights, "new_weights": new}
        return np.asarray(conformal_threshold(self._scores, coverage=coverage, **weights), float)

    def _unsavable(self) -> str | None:
        if not any(isinstance(model, Wrapped) for model in self._models):
            return None
        return (
            "holds scikit-learn estimators, which need pickle; pickle it, or fit without estimators"
        )

    def _mean(self, axis: int) -> Self:
        raise TypeError("An adapted fit cannot be averaged; average its predictions.")
