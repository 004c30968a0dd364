"""How a stack will do on the target, from its held-out predictions."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxtl._src.base.rows import Sample, effective_size, evenly_spaced
from jaxtl._src.evaluation.risk import RiskEstimate, doubly_robust
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.domains import read_sample
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.models.kernel_model import calibrate
from jaxtl._src.ratios.support import Support
from jaxtl._src.tables.candidates import LINEAR, Rows
from jaxtl._src.tables.evidence import Evidence

_KEPT_SCORES = 8192


class Errors(NamedTuple):
    """Each labelled row's held-out loss and conformal score; and a classifier's calibration."""

    losses: np.ndarray
    scores: np.ndarray
    calibration: jax.Array | None


def held_out_errors(rows: Rows, held_out: np.ndarray, weights: np.ndarray) -> Errors:
    """Squared and absolute errors; or mistakes, and one less the label's probability."""
    if rows.y.shape[1] == 1:
        errors = np.abs(held_out - rows.y)[:, 0]
        return Errors(errors**2, errors, None)
    ids = rows.y.argmax(axis=1)
    data: Any = Padding.of(len(ids))(tuple(map(checks.narrow, (held_out, ids, weights))))
    trains = np.pad(rows.folds, ((0, 1), (0, len(data[1]) - len(ids))), constant_values=True)
    calibration, padded, _ = calibrate(data[0], data[1], data[2], cast(Any, trains))
    p = np.asarray(padded, float)[: len(ids)]
    return Errors(
        (p.argmax(axis=1) != ids).astype(float), 1 - np.sum(p * rows.y, axis=1), calibration
    )


def risk_from_source(
    rows: Rows, losses: np.ndarray, weights: np.ndarray, target: np.ndarray, shift: Evidence
) -> RiskEstimate:
    """:func:`estimate_risk`, regressing by the linear learner, which is already compiled."""
    n, columns = len(shift.weights), np.repeat(losses[:, None], rows.y.shape[1], axis=1)
    ratio = np.pad(shift.weights, (0, len(losses) - n))
    guess = rows._replace(y=columns).fit("", weights * np.sqrt(ratio), LINEAR)
    both = guess.held_out[:n], np.asarray(guess.model.predict(target))
    guesses = tuple(v[:, 0].clip(0, losses.max()) for v in both)
    evidence = shift.weights, shift.trust.explained, shift.trust.support
    return _risk(shift.samples, losses[:n], guesses, evidence)


def risk_from_labels(rows: Rows, losses: np.ndarray, weights: np.ndarray) -> RiskEstimate:
    """The mean held-out loss on the target's own labelled rows, which sees any kind of shift."""
    used = weights > 0
    count, padding = int(used.sum()), Padding.of(int(used.sum()))
    groups = None if rows.groups is None else rows.groups[used]
    sample = read_sample(
        checks.narrow(np.zeros((count, 1))), None, weights[used], groups, ("", ""), padding
    )
    evidence = np.ones(count), checks.narrow(np.zeros(())), Support.full()
    return _risk((sample, sample), losses[used], (np.zeros(count), np.zeros(count)), evidence)


def in_units(risk: RiskEstimate, factor: float, source_value: float) -> RiskEstimate:
    """The risk of standardised labels, in the labels' own units."""
    values = {k: getattr(risk, k) for k in ("value", "low", "high")}
    values["source_value"] = source_value
    return risk._replace(
        **{k: jax.device_put(checks.narrow(np.array(factor * float(v)))) for k, v in values.items()}
    )


def calibration_set(
    scores: np.ndarray, weights: np.ndarray, ratio: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A bounded number of scores, with weights on the scale of the ratio."""
    used = np.flatnonzero(weights)
    used = used[evenly_spaced(len(used), _KEPT_SCORES)]
    # Uneven survey weights are worth fewer rows, so a new row counts for more beside them.
    scale = effective_size(weights[used]) / weights[used].sum()
    return scores[used], scale * weights[used] * ratio[used]


def _risk(
    samples: tuple[Sample, Sample], losses: np.ndarray, guesses: Any, evidence: Any
) -> RiskEstimate:
    def padded(values: np.ndarray, sample: Sample) -> jax.Array:
        return checks.narrow(np.pad(values, (0, len(sample.rows) - len(values))))

    source, target = samples
    guesses = padded(guesses[0], source), padded(guesses[1], target)
    evidence = padded(evidence[0], source), *evidence[1:]
    level = checks.narrow(np.array(0.9))
    return doubly_robust(source, target, padded(losses, source), guesses, evidence, level)[0]
