"""A model's metrics on the target, from its held-out predictions, and how far to trust them."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import effective_size
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.inputs import checks
from jaxtl._src.ratios.support import Support
from jaxtl._src.ratios.trust import HANDFUL, Trust
from jaxtl._src.tables.assessing import intervals
from jaxtl._src.tables.assessing.intervals import Estimate
from jaxtl._src.tables.assessing.metrics import Metric, metrics_for
from jaxtl._src.tables.fitting.preparing import Prepared
from jaxtl._src.tables.fitting.problem import ENOUGH_LABELS, Problem, Scored
from jaxtl._src.tables.fitting.ranks import rank_test
from jaxtl._src.tables.reading.inputs import Side

_FEWEST_FOR_RISK = 40  # Effective rows.
_FEWEST_OF_A_KIND = 5
_LEAST_DISTANCE = 0.4
_ALARM = 0.01  # That random labels seem not to be, or seem to refute a risk that is right.
_DRAWS = 4000
_FEWEST_TO_COMPARE = 10  # Target rows.


class Verdict(NamedTuple):
    """What was found.

    Attributes:
        estimates: Of each metric.
        counted: The labelled rows' weights, as a sample of the target's errors.
        power: Of the ratio that they are to be multiplied by.
        num_labels: How many of the target's labels it rests on.
        checks: In words, what it rests on.
        causes: In words, why it cannot be relied on, if it cannot.
    """

    estimates: dict[str, Estimate]
    counted: np.ndarray
    power: float
    num_labels: int
    checks: list[str]
    causes: list[str]

    def changed(self, **fields: float) -> "Verdict":
        """Sets the given fields in every estimate."""
        found = {name: v._replace(**fields) for name, v in self.estimates.items()}  # type: ignore[arg-type]
        return self._replace(estimates=found)

    def doubted(self, *causes: str) -> "Verdict":
        """Puts those causes first, if there are any, so that nothing is reliable."""
        return (
            self.changed(reliable=False)._replace(causes=[*causes, *self.causes])
            if causes
            else self
        )

    def metrics(self, source: Scored, unit: float) -> dict[str, RiskEstimate]:
        """Within their bounds, in the labels' own ``unit``, beside their values on the source."""
        found = {}
        for name, metric in metrics_for(source.outcome).items():
            *ends, size, unsupported, reliable = self.estimates[name]
            at_home = source.mean(metric.terms(source)) if metric.scarcest(source)[0] else np.nan
            values = np.clip([*ends, at_home], 0, metric.most) * unit**metric.degree
            numbers = dict(zip(("value", "low", "high", "source_value"), values, strict=True))
            numbers |= {"level": 0.9, "effective_sample_size": size, "unsupported": unsupported}
            found[name] = RiskEstimate(
                **jax.device_put(
                    {k: checks.narrow(np.array(v, float)) for k, v in numbers.items()}
                ),
                reliable=jax.device_put(np.bool_(reliable)),
                info=Info._exact(),
                _metric=name,
                _num_labels=self.num_labels,
            )
        return found


def judge(
    problem: Problem, prepared: Prepared, predicted: np.ndarray, at_target: np.ndarray, auc: float
) -> Verdict:
    """By the target's labels, if they are enough and at random; else by the source's too.

    ``predicted`` is for the problem's rows. ``at_target`` is for all the target's, by a model that
    saw none of their labels. ``auc`` is the shift test's.
    """
    rows = problem.scored(predicted)
    known = np.arange(len(predicted)) >= len(rows.y)
    weights = known * (problem.weights + problem.labels)
    labelled = Scored(problem.rows.y, predicted, weights, problem.outcome).at(known)
    if (count := len(labelled.y)) < ENOUGH_LABELS:
        own = _from_source(problem, prepared, rows, auc)
        if not (
            count
            and _refute(labelled, rows._replace(weights=problem.calibration_weights[~known]), own)
        ):
            return own
    estimates, checks = (
        {},
        [f"Checked on {count:,} labelled target rows, so a change in y given x is allowed for."],
    )
    for name, metric in metrics_for(rows.outcome).items():
        found = intervals.from_labels(metric, labelled, problem.groups[known], rows)
        estimates[name], note = _unless_too_few(name, metric, labelled, found, "labelled target")
        checks += note
    verdict = Verdict(estimates, weights, 0.0, count, checks, [])
    verdict = verdict.changed(unsupported=problem.shift.unsupported)
    if count < ENOUGH_LABELS:
        cause = f"the source's rows cannot explain the errors on the {count} labelled target rows"
        verdict = verdict._replace(counted=_halfway(verdict, own).counted)
        return verdict.doubted(cause, *own.causes)

    seen = np.hstack([prepared.target[:, prepared.tested], at_target])
    if problem.known.all():
        return verdict
    chances = rank_test(*(Side(seen[own], None, None) for own in (problem.known, ~problem.known)))
    if chances[column := chances.argmin()] > _ALARM:
        return verdict
    what = repr(prepared.names[column]) if column < len(prepared.names) else "their predictions"
    cause = f"the labelled target rows are not a random sample: they differ from the rest in {what}"
    return _halfway(verdict, _from_source(problem, prepared, rows, auc))._replace(causes=[cause])


def _refute(labelled: Scored, source: Scored, verdict: Verdict) -> bool:
    """Whether so many rows would seldom have such a loss, if the risk lay in its interval."""
    name, metric = next(iter(metrics_for(source.outcome).items()))
    risk, losses, count = verdict.estimates[name], metric.terms(source), len(labelled.y)
    ends = np.clip([risk.low, risk.high] if risk.reliable else [risk.value] * 2, 0, metric.most)
    rng, shape = np.random.default_rng(0), (_DRAWS, count)
    if np.isfinite(metric.most):  # Errors, of which a perfect source shows none.
        draws = rng.random(shape) < ends[:, None, None].clip(1 / len(losses))
    else:
        drawn = rng.choice(losses, shape, p=source.weights / source.weights.sum())
        draws = drawn * ends[:, None, None] / (source.mean(losses) or 1)
    least, most = draws @ labelled.weights / labelled.weights.sum()
    found = labelled.mean(metric.terms(labelled))
    return bool(min(np.mean(least <= found + 1e-9), np.mean(most >= found - 1e-9)) < _ALARM / 2)


def _from_source(problem: Problem, prepared: Prepared, rows: Scored, auc: float) -> Verdict:
    shift, folds, n = problem.shift, problem.rows.folds, len(rows.y)
    ratio = intervals.tempered_ratio(problem)
    tilted, weights = rows._replace(weights=rows.weights * ratio), problem.calibration_weights[:n]
    moved = 1 if prepared.moving else max(2 * auc - 1, 0)
    estimates, notes = {}, []
    for name, metric in metrics_for(rows.outcome).items():
        terms = metric.terms(tilted)
        found = intervals.from_source(terms, problem)
        # Distant folds show how far the loss drifts. So do regions, as far as the target has moved.
        margin = max(
            intervals.drift(terms, weights, folds.scored[:, :n]),
            moved * intervals.drift(terms, weights, problem.parts) / 2,
        )
        found = found.widened(found.value * -np.expm1(-margin), found.value * np.expm1(margin))
        if metric.needs(tilted):  # A few rows may all agree by luck.
            found = found.widened(*[2 / max(metric.scarcest(tilted)[0], 1)] * 2)
        estimates[name], note = _unless_too_few(name, metric, tilted, found, "effective source")
        notes += note

    risk = next(iter(estimates.values()))
    size = min(risk.effective_sample_size, float(effective_size(shift.tilted(rows.weights, 1))))
    support = Support(np.float64(1), risk.unsupported)  # type: ignore[arg-type]
    trust = Trust(size, n, min(HANDFUL, n / 4), np.float64(shift.explained), support)
    causes = _causes(problem, prepared, trust)
    checks = [f"Checked on source rows, {folds.described}weighted by the ratio.", *notes]

    counted, power = (
        problem.weights * folds.is_scored,
        shift.power(problem.weights) if causes else 1.0,
    )
    verdict = Verdict(estimates, counted, power, 0, checks, causes)
    verdict = verdict.changed(effective_sample_size=size)
    if causes or size < min(_FEWEST_FOR_RISK, n / 2):
        verdict = verdict.changed(reliable=False)
    if prepared.extrapolates:  # The ratio does not see that column, but the model does.
        verdict = verdict.changed(unsupported=1)
    far = prepared.beyond or folds.distance < _LEAST_DISTANCE
    if prepared.extrapolates or far or trust.separated:  # Nothing bounds the loss.
        verdict = verdict.changed(low=0, high=np.inf)
    return verdict


def _causes(problem: Problem, prepared: Prepared, trust: Trust) -> list[str]:
    """Adds what the columns show to what :class:`Trust` finds."""
    source, target = problem.sides
    if target is not source and len(target.x) < _FEWEST_TO_COMPARE:
        return ["the target has too few rows to compare with the source"]
    causes = {
        "a column that matters separates the domains": prepared.extrapolates,
        "the target lies much farther from the source than any held-out row does": (
            problem.rows.folds.distance < _LEAST_DISTANCE
        ),
        f"the target lies far beyond the source in {prepared.beyond!r}": bool(prepared.beyond),
    }
    return [cause for cause, holds in causes.items() if holds] + trust.causes("the target")


def _unless_too_few(
    name: str, metric: Metric, rows: Scored, found: Estimate, whose: str
) -> tuple[Estimate, list[str]]:
    """A share of next to no rows could be anything, and of none it is not defined."""
    count, kind = metric.scarcest(rows)
    if count >= _FEWEST_OF_A_KIND - 1e-6 or not metric.needs(rows):
        return found, []
    found = found._replace(value=found.value if count else np.nan, low=0, high=1, reliable=False)
    return found, [f"Too few rows for {name}: there are {count:.0f} {whose} {kind}."]


def _halfway(labelled: Verdict, own: Verdict) -> Verdict:
    """Counts the labelled rows and the source's alike, and spans both their intervals."""
    estimates = {}
    for name, first in labelled.estimates.items():
        second = own.estimates[name]
        value = second.value if np.isnan(first.value) else (first.value + second.value) / 2
        both = first.spanning(second.low, second.high)
        estimates[name] = both._replace(value=value, unsupported=second.unsupported, reliable=False)
    return labelled._replace(
        estimates=estimates,
        counted=labelled.counted + own.counted * labelled.counted.sum() / own.counted.sum(),
        checks=["Checked half on the labelled target rows and half on the source's."],
    )
