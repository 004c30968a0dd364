"""A mixture's risk and conformal scores on the target, and how far to trust them."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import ShiftTest
from jaxtl._src.ratios.support import MOST_UNSUPPORTED
from jaxtl._src.tables import assessing
from jaxtl._src.tables.assessing import Errors
from jaxtl._src.tables.candidates import Rows
from jaxtl._src.tables.noise import Noise
from jaxtl._src.tables.preparing import Prepared
from jaxtl._src.tables.problem import Problem
from jaxtl._src.tables.stacking import Stack, predict

_ENOUGH_LABELS = 20  # From here on, the risk and the intervals come from the target's own labels.
_HANDFUL, _FEWEST_FOR_RISK, _RISK_ROWS = 8, 40, 200  # Effective rows.
_APART = 0.985  # The AUC of a classifier of the domains.
_LEAST_REACH = 0.4


class Verdict(NamedTuple):
    """The risk is of the standardised labels.

    Attributes:
        risk: On the target.
        errors: Of the held-out rows.
        counted: Those rows' weights, as a sample of the target's errors.
        power: Of the ratio that they are to be multiplied by.
        noise: For a regression, what the scores were divided by.
        checks: In words, what all this rests on.
        doubts: In words, why it cannot be relied on, if it cannot.
    """

    risk: RiskEstimate
    errors: Errors
    counted: np.ndarray
    power: float
    noise: Noise | None
    checks: list[str]
    doubts: list[str]


def judge(
    problem: Problem, prepared: Prepared, source: Stack, stack: Stack, test: ShiftTest
) -> Verdict:
    """By the target's labels, if they are enough and at random; else by the source's too."""
    rows, labels, weights = problem.rows, problem.labels, problem.weights
    judged = problem.shift.to_calibrate(weights) * rows.folds.judged
    noise, sizes = (
        (None, None) if rows.y.shape[1] > 1 else Noise.fit(rows, source.held_out, weights)
    )
    own = _from_source(
        problem, prepared, _errors(rows, source, judged, sizes, problem.shift.apart), judged, test
    )
    if not labels.any():
        return own._replace(noise=noise)

    if noise is not None and sizes is not None:
        sizes[labels > 0] = noise.at(rows.x[labels > 0], stack.held_out[labels > 0, 0])
    # A classifier's calibration must not rest on a few target labels alone.
    errors = _errors(problem.mixed, stack, judged / judged.sum() * _ENOUGH_LABELS + labels, sizes)
    if (count := np.count_nonzero(labels)) < _ENOUGH_LABELS:
        return own._replace(
            noise=noise, errors=own.errors._replace(calibration=errors.calibration, doubt=0.0)
        )

    risk = assessing.risk_from_labels(errors.losses, labels, problem.groups)
    risk = assessing.replaced(
        risk, unsupported=own.risk.unsupported, source_value=own.risk.source_value
    )
    check = f"Checked on {count:,} labelled target rows, so a change in y given x is allowed for."
    verdict = Verdict(risk, errors, labels, 0.0, noise, [check], [])
    target = np.pad(prepared.target, ((0, 0), (0, 1)), constant_values=1)
    seen = np.hstack([prepared.for_test[1], predict(source.models, source.factors, target)])
    if (column := assessing.unlike_the_rest(seen, problem.known)) is None:
        return verdict
    what = repr(prepared.names[column]) if column < len(prepared.names) else "their predictions"
    return _with_source(
        verdict,
        own,
        f"the labelled target rows are not a random sample: they differ from the rest in {what}",
    )


def _errors(
    rows: Rows, stack: Stack, weights: np.ndarray, sizes: np.ndarray | None, doubt: float = 0.0
) -> Errors:
    if sizes is None:
        return assessing.classifier_errors(rows, stack.held_out, weights, doubt)
    errors = np.abs(stack.held_out - rows.y)[:, 0]
    return Errors(errors**2, errors / sizes)


def _from_source(
    problem: Problem, prepared: Prepared, errors: Errors, judged: np.ndarray, test: ShiftTest
) -> Verdict:
    (source, target), shift, folds = problem.sides, problem.shift, problem.rows.folds
    n, scored = len(source.x), folds.judged
    weights = (problem.weights * scored)[:n]
    losses, most = errors.losses[:n], np.inf if errors.calibration is None else 1
    # The regression inside the estimate makes up for a ratio that is tempered to keep enough rows.
    ratio = shift.tilted(np.ones(n), shift.power(weights, min(_RISK_ROWS / len(weights), 0.1)))
    risk = assessing.risk_from_source(source, losses, ratio, scored[:n], target, problem.rows.key)
    # Distant folds show how far the loss drifts. So do regions, as far as the target has moved.
    moved = max(2 * float(test.auc) - 1, 0)
    margin = assessing.drift(losses, judged[:n], folds.scored[:, :n])
    regional = assessing.drift(losses, judged[:n], problem.parts)
    risk = assessing.with_drift(risk, max(margin, moved * regional / 2), most)
    if prepared.extrapolates:  # The ratio does not see that column, but the model does.
        risk = assessing.replaced(risk, unsupported=1)
    if prepared.extrapolates or prepared.beyond or shift.auc >= _APART:  # Nothing bounds the loss.
        risk = assessing.replaced(risk, low=0, high=most)

    size = min(float(risk.effective_sample_size), effective_size(shift.tilted(weights, 1)))
    unsupported = float(risk.unsupported)
    causes = {
        "a column that matters separates the domains": prepared.extrapolates,
        f"no source row is like {unsupported:.0%} of the target": (
            unsupported > MOST_UNSUPPORTED and not prepared.extrapolates
        ),
        "a classifier tells the domains apart almost perfectly": shift.auc >= _APART,
        f"the ratio leaves about {size:.0f} effective source rows": size < min(_HANDFUL, n / 4),
        "the target lies much farther from the source than any held-out row does": folds.reach
        < _LEAST_REACH,
        f"the target lies far beyond the source in {prepared.beyond!r}": bool(prepared.beyond),
    }
    doubts = [cause for cause, holds in causes.items() if holds]
    sound = bool(risk.reliable) and not doubts and size >= min(_FEWEST_FOR_RISK, n / 2)
    risk = assessing.replaced(risk, reliable=sound, effective_sample_size=size)
    checks = [
        f"Checked on source rows, held out {folds.how or 'at random'} and weighted by the ratio.",
        "Not checked: whether y given x has changed. Only target labels (y_target) can show that.",
    ]
    power = shift.power(problem.weights) if doubts else 1.0
    return Verdict(risk, errors, problem.weights * scored, power, None, checks, doubts)


def _with_source(labelled: Verdict, own: Verdict, doubt: str) -> Verdict:
    """Counts the labelled rows and the source's alike, and spans both their intervals."""
    first, second = jax.device_get((labelled.risk, own.risk))
    ends = {"low": min(first.low, second.low), "high": max(first.high, second.high)}
    risk = assessing.replaced(
        labelled.risk, value=(first.value + second.value) / 2, reliable=False, **ends
    )
    scores = np.where(labelled.counted > 0, labelled.errors.scores, own.errors.scores)
    counted = labelled.counted + own.counted * labelled.counted.sum() / own.counted.sum()
    return labelled._replace(
        risk=risk,
        errors=labelled.errors._replace(scores=scores),
        counted=counted,
        checks=["Checked half on the labelled target rows and half on the source's."],
        doubts=[doubt],
    )
