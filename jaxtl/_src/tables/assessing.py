"""How a mixture will do on the target, from its held-out predictions."""

from statistics import NormalDist
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxtl._src.base.rows import effective_size, evenly_spaced
from jaxtl._src.evaluation.risk import RiskEstimate, estimate_risk
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.models.kernel_model import calibrate
from jaxtl._src.tables.candidates import Rows
from jaxtl._src.tables.evidence import Side, arguments

_LEAST_SCORE = 0.002
_KEPT_SCORES = 8192
_RISK_ROWS = 32_768, 4096
_STUDENT = 0, 6.31, 2.92, 2.35, 2.13  # The 95th percentile, by degrees of freedom.
_ALARM = 0.01  # That random labels seem not to be.


class Errors(NamedTuple):
    """Each labelled row's held-out loss and conformal score; and a classifier's calibration."""

    losses: np.ndarray
    scores: np.ndarray
    calibration: jax.Array | None = None
    doubt: float = 0.0


def hedged(calibrated: np.ndarray, scores: np.ndarray, doubt: float) -> np.ndarray:
    """Probabilities. A calibration holds for its own domain, so the plain scores get the doubt."""
    plain, calibrated = scores.clip(_LEAST_SCORE), np.asarray(calibrated, float)[: len(scores)]
    first, second = (v / v.sum(axis=1, keepdims=True) for v in (calibrated, plain))
    return (1 - doubt) * first + doubt * second


def classifier_errors(
    rows: Rows, held_out: np.ndarray, weights: np.ndarray, doubt: float
) -> Errors:
    """Mistakes, and one less the label's probability."""
    ids = rows.y.argmax(axis=1)
    data: Any = Padding.of(len(ids))(tuple(map(checks.narrow, (held_out, ids, weights))))
    others = np.pad(~rows.folds.scored, ((0, 1), (0, len(data[1]) - len(ids))), constant_values=1)
    calibration, padded, _ = calibrate(data[0], data[1], data[2], cast(Any, others))
    p = hedged(np.asarray(padded), held_out, doubt)
    return Errors(
        1.0 * (p.argmax(axis=1) != ids), 1 - np.sum(p * rows.y, axis=1), calibration, doubt
    )


def risk_from_source(
    source: Side, losses: np.ndarray, ratio: np.ndarray, scored: np.ndarray, target: Side, key: Any
) -> RiskEstimate:
    """:func:`estimate_risk`, on a bounded number of the scored rows."""
    used = np.flatnonzero(scored)
    used = used[evenly_spaced(len(used), _RISK_ROWS[0])]
    source = source.at(used)
    target = target.sample(_RISK_ROWS[1], np.random.default_rng(0))
    given = {"losses": losses[used], "ratio": np.maximum(ratio[used], 1e-12)}
    return estimate_risk(**arguments(source, target), **given, key=key)


def risk_from_labels(losses: np.ndarray, weights: np.ndarray, groups: Any) -> RiskEstimate:
    """The mean held-out loss on the target's own labelled rows, which sees any kind of shift."""
    used = weights > 0
    side = Side(np.zeros(used.sum()), weights[used], None if groups is None else groups[used])
    return estimate_risk(**arguments(side, side), losses=losses[used], ratio=np.ones(used.sum()))


def drift(losses: np.ndarray, weights: np.ndarray, parts: np.ndarray) -> float:
    """A 90% margin for the log of the mean loss in one more part like these, beyond chance."""
    own = [w / w.sum() for w in parts * weights if w.any()][: len(_STUDENT)]
    means = np.array([w @ losses for w in own])
    if len(own) < 2 or not means.any():
        return 0.0
    chance = np.mean([w**2 @ (losses - mean) ** 2 for w, mean in zip(own, means, strict=True)])
    spread = np.log1p(max(means.var(ddof=1) - chance, 0) / means.mean() ** 2) ** 0.5
    return float(_STUDENT[len(own) - 1] * spread * (1 + 1 / len(own)) ** 0.5)


def with_drift(risk: RiskEstimate, margin: float, most: float) -> RiskEstimate:
    """Adds a margin in the log, as an error that is independent of the interval's own."""
    value, low, high = (float(v) for v in (risk.value, risk.low, risk.high))
    below, above = value * -np.expm1(-margin), value * np.expm1(margin)
    low, high = value - np.hypot(value - low, below), value + np.hypot(high - value, above)
    return replaced(risk, low=max(low, 0), high=min(high, most))


def replaced(risk: RiskEstimate, **values: Any) -> RiskEstimate:
    """With other numbers or flags in some fields."""
    arrays = {k: np.asarray(v, getattr(risk, k).dtype) for k, v in values.items()}
    return risk._replace(**jax.device_put(arrays))


def unlike_the_rest(x: np.ndarray, known: np.ndarray) -> int | None:
    """The column, if any, in which the ``known`` rows cannot be a random sample of them all.

    Their ranks are tested for location and for spread, among as many columns.
    """
    n, k = len(x), int(known.sum())
    if n - k < 2:
        return None
    scores = np.zeros(x.shape[1])
    for i, column in enumerate(x.T):
        _, ids, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2)[ids] / n - 1 / 2
        if (n - counts.max()) * k / n >= 5:  # With fewer, the normal approximation fails.
            for v in (ranks, np.abs(ranks)):
                error = v.std() * np.sqrt((n - k) / (k * (n - 1))) + 1e-9
                scores[i] = max(scores[i], abs(v[known].mean() - v.mean()) / error)
    limit = -NormalDist().inv_cdf(_ALARM / (4 * len(scores)))
    return int(scores.argmax()) if scores.max() > limit else None


def calibration_set(weights: np.ndarray, ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A bounded number of rows for conformal prediction, with weights on the scale of the ratio."""
    used = np.flatnonzero(weights)
    used = used[evenly_spaced(len(used), _KEPT_SCORES)]
    # Uneven survey weights are worth fewer rows, so a new row counts for more beside them.
    scale = effective_size(weights[used]) / weights[used].sum()
    return used, scale * weights[used] * ratio[used]
