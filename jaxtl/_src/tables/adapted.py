"""What ``adapt`` returns: a model in the labels' own terms, and how far to trust it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np

from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info, Result, flag_field, static_field
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.evaluation.conformal import conformal_threshold
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import ShiftTest
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.models.kernel_model import probabilities
from jaxtl._src.ratios.tuned import TunedRatio
from jaxtl._src.tables import assessing, summary
from jaxtl._src.tables.codes import without_codes
from jaxtl._src.tables.estimators import Wrapped
from jaxtl._src.tables.noise import Noise, label_limits
from jaxtl._src.tables.outcomes import Outcome
from jaxtl._src.tables.preparing import Prepared, with_numbers
from jaxtl._src.tables.problem import Problem
from jaxtl._src.tables.ranges import Ranges
from jaxtl._src.tables.reading import Inputs
from jaxtl._src.tables.stacking import Stack, predict
from jaxtl._src.tables.table_encoder import TableEncoder
from jaxtl._src.tables.verdict import Verdict

_ALIGNED = "The source was aligned first. Only target labels can show whether that was right."


class _New(NamedTuple):
    """Rows to predict: their features, the mixture's columns, and which are unlike any seen."""

    x: np.ndarray
    outputs: np.ndarray
    odd: np.ndarray


class AdaptedFit(Result, tag="jaxtl/adapted-fit"):
    """A model for the target, from :func:`adapt`. It takes tables like those it was fitted on.

    Attributes:
        risk: The expected squared error, or error rate, on the target, with a 90% interval.
        shift: The :func:`shift_test` of the encoded tables, less their rarer indicators.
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
    _compared: np.ndarray  # Which features the ratio may use.
    _tested: np.ndarray | None  # The places of those that it takes; all, if this is None.
    _scores: np.ndarray  # Of held-out rows, for conformal prediction.
    _score_weights: np.ndarray
    _score_classes: np.ndarray | None
    _noise: Noise | None
    _limits: np.ndarray | None  # As from label_limits.
    _ranges: Ranges | None
    _numbered: tuple[int, ...] = static_field()
    _uncalibrated: float = static_field()  # The share of the plain scores in the probabilities.
    _power: float = static_field()  # Of the ratio, in those weights.
    _marks_target: bool = static_field()  # Whether the models take one more column, of ones.
    _records: tuple[tuple[str, float, float], ...] = static_field()
    _counts: str = static_field()
    _notes: tuple[str, ...] = static_field()
    _reading: tuple[str, ...] = static_field()
    _checks: tuple[str, ...] = static_field()
    _doubt: str = static_field()

    @classmethod
    def _of(
        cls,
        inputs: Inputs,
        prepared: Prepared,
        problem: Problem,
        stack: Stack,
        verdict: Verdict,
        shift: ShiftTest,
        notes: list[str],
        aligned: bool,
    ) -> Self:
        """Puts what was found into the labels' own units."""
        outcome, y, ratio = inputs.outcome, problem.rows.y, problem.shift.model
        unit, risk = outcome.scale**2, verdict.risk
        risks = {
            k: unit * float(getattr(risk, k)) for k in ("value", "low", "high", "source_value")
        }
        unchecked = aligned and bool(verdict.power)
        tilt = problem.shift.tilted(np.ones(len(y)), verdict.power)
        kept, weights = assessing.calibration_set(verdict.counted, tilt)
        converged = stack.converged and (ratio is None or bool(ratio.info.converged))
        regression, labelled = outcome.classes is None, problem.weights + problem.labels > 0
        return cls(
            risk=assessing.replaced(risk, **risks, reliable=bool(risk.reliable) and not unchecked),
            shift=shift,
            reliable=jax.device_put(np.bool_(not verdict.doubts)),
            info=inputs.encoder.info._and(np.bool_(converged)),
            _encoder=inputs.encoder,
            _code_bounds=prepared.code_bounds,
            _outcome=outcome,
            _models=tuple(stack.models),
            _factors=stack.factors,
            _calibration=verdict.errors.calibration,
            _ratio=ratio,
            _compared=prepared.compared,
            _tested=prepared.tested,
            _scores=verdict.errors.scores[kept],
            _score_weights=weights,
            _score_classes=None if regression else y[kept].argmax(axis=1),
            _noise=verdict.noise,
            _limits=label_limits(outcome.values(y[labelled, 0])) if regression else None,
            _ranges=prepared.ranges,
            _numbered=prepared.numbered,
            _uncalibrated=verdict.errors.doubt,
            _power=float(verdict.power),
            _marks_target=bool(problem.labels.any()),
            _records=tuple((name, unit * loss, share) for name, loss, share in stack.records),
            _counts=inputs.counts,
            _notes=(*prepared.notes, *notes),
            _reading=tuple(inputs.notes),
            _checks=(*verdict.checks, *[_ALIGNED] * unchecked),
            _doubt=summary.doubt(verdict.doubts, bool(problem.labels.any()), aligned),
        )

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
        return self._values(self._read(x))

    @property
    def predict_proba(self) -> Callable[[Any], np.ndarray]:
        """``predict_proba(x)`` gives calibrated probabilities, shape ``(n, C)``, for classes."""
        if self.classes is None:
            raise AttributeError("A regression has no predict_proba; pass classify=True to adapt.")
        return lambda x: self._probabilities(self._read(x))

    def predict_interval(self, x: Any, *, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """For a regression, bounds that hold the label with that probability on the target.

        They are weighted conformal, and infinite where too few source rows are like the new one.
        They follow the size of the errors, keep to the labels' range, and widen at odd rows.
        """
        if self.classes is not None:
            raise TypeError("A classifier has no intervals; call predict_set.")
        new = self._read(x)
        middle, reach = self._values(new), self._threshold(new, coverage)
        if self._noise is not None:
            reach *= self._noise.at(new.x, new.outputs[:, 0])
        reach = self._outcome.scale * (reach + new.odd * (2 + np.abs(new.outputs[:, 0])))
        if self._limits is None:
            return middle - reach, middle + reach
        _, low, high = self._limits
        return (
            np.maximum(
                middle - reach, np.where(middle >= low - reach, np.minimum(low, middle), -np.inf)
            ),
            np.minimum(
                middle + reach, np.where(middle <= high + reach, np.maximum(high, middle), np.inf)
            ),
        )

    def predict_set(self, x: Any, *, coverage: float = 0.9, by_class: bool = False) -> np.ndarray:
        """For classes, booleans of shape ``(n, C)`` that hold the label with that probability.

        The sets are weighted conformal, and always hold the likeliest class. That probability is
        over all rows, so a rare class may be left out far more often, unless it is ``by_class``.
        """
        if self.classes is None:
            raise TypeError("A regression has no sets; call predict_interval.")
        if checks.flag("by_class", by_class) and self._score_classes is None:
            raise ValueError("by_class needs a fit from after format 4; call adapt again.")
        new = self._read(x)
        among = [self._score_classes == c for c in range(len(self.classes))] if by_class else [True]
        reach = np.column_stack([self._threshold(new, coverage, own) for own in among])
        p = self._probabilities(new)
        return (1 - p <= reach + epsilon()) | (p == p.max(axis=1, keepdims=True)) | new.odd[:, None]

    def summary(self) -> str:
        """In plain words: what shifted, which candidates won, and how far to trust the result."""
        return summary.as_text(summary.report(self))

    def _repr_html_(self) -> str:
        return summary.as_html(summary.report(self))

    def _read(self, x: Any) -> _New:
        encoder, columns = self._encoder, self._encoder._read("x", x)
        features = without_codes(encoder._encode(columns), self._code_bounds)
        features = with_numbers(features, encoder, columns, self._numbered)
        if self._marks_target:
            features = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
        odd, faults = np.zeros(len(features), bool), list[str]()
        if self._ranges is not None:
            odd, faults = self._ranges.check(encoder._codes, columns)
        if faults:
            warn(f"x is unlike the rows that were fitted: {'; '.join(faults)}.", OverlapWarning)
        return _New(features, predict(self._models, self._factors, features), odd)

    def _values(self, new: _New) -> np.ndarray:
        values = self._outcome.values(new.outputs[:, 0])
        return values if self._limits is None else np.maximum(values, self._limits[0])

    def _probabilities(self, new: _New) -> np.ndarray:
        scores = Padding.of(len(new.x))(checks.narrow(new.outputs))
        padded = probabilities(cast(jax.Array, self._calibration), cast(jax.Array, scores))
        return assessing.hedged(np.asarray(padded), new.outputs, self._uncalibrated)

    def _threshold(self, new: _New, coverage: float, among: Any = True) -> np.ndarray:
        own, weights = np.ones(len(new.x)), self._score_weights * among
        if not weights.any():
            return own * np.inf
        if self._ratio is not None and self._power:
            x = new.x[:, : len(self._compared)] * self._compared
            ratio = self._ratio.ratio(x if self._tested is None else x[:, self._tested])
            own = np.asarray(ratio, float) ** self._power
        found = conformal_threshold(
            self._scores, coverage=coverage, weights=weights, new_weights=own
        )
        return np.array(found, float)

    def _unsavable(self) -> str | None:
        if not any(isinstance(model, Wrapped) for model in self._models):
            return None
        return (
            "holds scikit-learn estimators, which need pickle; pickle it, or fit without estimators"
        )

    def _mean(self, axis: int) -> Self:
        raise TypeError("An adapted fit cannot be averaged; average its predictions.")
