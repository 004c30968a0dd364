"""A mixture's held-out probabilities, and the scores that its intervals and sets rest on."""

from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.models.kernel_model import calibrate
from jaxtl._src.tables.assessing.corrections import LEAST_SCORE
from jaxtl._src.tables.assessing.verdict import Verdict
from jaxtl._src.tables.fitting.candidates import Rows
from jaxtl._src.tables.fitting.evidence import some_rows
from jaxtl._src.tables.fitting.mixing import Stack
from jaxtl._src.tables.fitting.noise import Noise
from jaxtl._src.tables.fitting.problem import ENOUGH_LABELS, Problem

_KEPT_SCORES = 8192


class HeldOut(NamedTuple):
    """Predictions at the labelled rows, each by fits that did not see its label.

    Attributes:
        predicted: Values, or calibrated probabilities.
        scores: The error over its expected size, or one less the label's probability.
        calibration: A classifier's.
        uncalibrated: The share of the plain outputs in its probabilities.
    """

    predicted: np.ndarray
    scores: np.ndarray
    calibration: jax.Array | None = None
    uncalibrated: float = 0.0

    @classmethod
    def of_classes(
        cls, rows: Rows, outputs: np.ndarray, weights: np.ndarray, uncalibrated: float = 0.0
    ) -> Self:
        """Calibrates fits of one-hot labels."""
        ids = rows.y.argmax(axis=1)
        data: Any = Padding.of(len(ids))(tuple(map(checks.narrow, (outputs, ids, weights))))
        extra = (0, 1), (0, len(data[1]) - len(ids))
        others = np.pad(~rows.folds.scored, extra, constant_values=1)
        calibration, padded, _ = calibrate(data[0], data[1], data[2], cast(Any, others))
        p = hedged(np.asarray(padded), outputs, uncalibrated)
        return cls(p, 1 - np.sum(p * rows.y, axis=1), calibration, uncalibrated)


def hedged(calibrated: np.ndarray, scores: np.ndarray, uncalibrated: float) -> np.ndarray:
    """Probabilities. A calibration holds for its own domain, so the plain scores keep a share."""
    plain, calibrated = scores.clip(LEAST_SCORE), np.asarray(calibrated, float)[: len(scores)]
    first, second = (v / v.sum(axis=1, keepdims=True) for v in (calibrated, plain))
    return (1 - uncalibrated) * first + uncalibrated * second


def held_out(problem: Problem, source: Stack, final: Stack) -> tuple[HeldOut, Noise | None]:
    """Of the source's mixture at its rows, and of the final one at the target's labelled rows."""
    rows, known = problem.rows, problem.labels > 0
    if rows.y.shape[1] == 1:
        noise, sizes = Noise.fit(rows, source.held_out, problem.weights)
        if known.any():
            sizes[known] = noise.at(rows.x[known], final.held_out[known, 0])
        return HeldOut(final.held_out, np.abs(final.held_out - rows.y)[:, 0] / sizes), noise
    source_weights = problem.calibration_weights
    own = HeldOut.of_classes(rows, source.held_out, source_weights, problem.shift.separation)
    if not known.any():
        return own, None
    # The calibration must not rest on a few target labels alone.
    weights = source_weights / source_weights.sum() * ENOUGH_LABELS + problem.labels
    found = HeldOut.of_classes(problem.mixed, final.held_out, weights)
    found.predicted[~known], found.scores[~known] = own.predicted[~known], own.scores[~known]
    return found, None


def calibration_set(problem: Problem, verdict: Verdict) -> tuple[np.ndarray, np.ndarray]:
    """A bounded number of rows for conformal prediction, with weights on the scale of the ratio."""
    weights = verdict.counted
    used = some_rows(weights, _KEPT_SCORES)
    # Uneven survey weights are worth fewer rows, so a new row counts for more beside them.
    scale = effective_size(weights[used]) / weights[used].sum()
    return used, scale * problem.shift.tilted(weights, verdict.power)[used]
