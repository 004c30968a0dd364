"""A metric on the target, with a 90% interval: from the source's rows, or from a few of its own."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.evaluation.risk import estimate_risk
from jaxtl._src.tables.assessing.metrics import Metric
from jaxtl._src.tables.fitting.evidence import arguments, some_rows
from jaxtl._src.tables.fitting.problem import Problem, Scored

_RISK_ROWS = 32_768, 4096
_EFFECTIVE_ROWS = 200
_NORMAL = 1.645
_STUDENT = 0, 6.31, 2.92, 2.35, 2.13  # The 95th percentile, by degrees of freedom.
_FEWEST_UNITS = 20


class Estimate(NamedTuple):
    """As a ``RiskEstimate`` has them, in the standardised labels' units."""

    value: float
    low: float
    high: float
    effective_sample_size: float
    unsupported: float
    reliable: bool

    def widened(self, below: float, above: float) -> "Estimate":
        """Widens the interval by errors that are independent of its own."""
        low = self.value - np.hypot(self.value - self.low, below)
        return self._replace(low=low, high=self.value + np.hypot(self.high - self.value, above))

    def spanning(self, low: float, high: float) -> "Estimate":
        """Widens the interval until it holds both values."""
        return self._replace(low=min(self.low, low), high=max(self.high, high))


def tempered_ratio(problem: Problem) -> np.ndarray:
    """The ratio, tempered to keep enough source rows. The risk's regression makes up for that."""
    shift, n = problem.shift, len(problem.shift.ratio)
    weights = (problem.weights * problem.rows.folds.is_scored)[:n]
    return shift.tilted(np.ones(n), shift.power(weights, min(_EFFECTIVE_ROWS / n, 0.1)))


def from_source(terms: np.ndarray, problem: Problem) -> Estimate:
    """Calls :func:`estimate_risk` on a bounded number of the scored rows."""
    (source, target), used = (
        problem.sides,
        some_rows(problem.rows.folds.is_scored[: len(terms)], _RISK_ROWS[0]),
    )
    tables = arguments(source.at(used), target.sample(_RISK_ROWS[1], np.random.default_rng(0)))
    ratio = tempered_ratio(problem)[used]
    risk = jax.device_get(
        estimate_risk(**tables, losses=terms[used], ratio=ratio, key=problem.rows.key)
    )
    return Estimate(*(getattr(risk, name).item() for name in Estimate._fields))


def from_labels(metric: Metric, rows: Scored, groups: np.ndarray, source: Scored) -> Estimate:
    """The metric on a random sample of the target's rows, which sees any kind of shift."""
    terms, shares = metric.terms(rows), rows.weights / rows.weights.sum()
    value, size = rows.mean(terms), float(effective_size(np.bincount(groups, shares)))
    if size < 2:  # One group shows nothing of how groups differ.
        return Estimate(value, 0, np.inf, size, 0.0, False)
    parts = np.bincount(groups, shares * (terms - value))
    variance = parts @ parts * size / (size - 1)
    z = _NORMAL * (1 + (_NORMAL**2 + 1) / 4 / (size - 1))  # Near Student's.
    if np.isfinite(metric.most):  # Wilson's interval, for as many trials as that variance implies.
        share = value / metric.most
        trials = min(size, metric.scarcest(rows)[0])
        if variance > 1e-12:
            trials = float(share * (1 - share) * metric.most**2 / variance)
        prior = z**2 / (trials + z**2)
        middle = share + prior * (1 / 2 - share)
        half_width = np.sqrt(prior * ((1 - prior) * share * (1 - share) + prior / 4))
        low, high = metric.most * (middle - half_width), metric.most * (middle + half_width)
    else:  # A few rows seldom hold the rare large losses. The source shows how large those are.
        known = metric.terms(source)
        usual = source.mean(known**2) / (source.mean(known) ** 2 or 1) - 1
        own = variance / (value**2 or 1)
        above = np.log1p(max(own, (own + usual * shares @ shares) / 2))
        low, high = value * np.exp([-z * np.log1p(own) ** 0.5, above / 2 + z * above**0.5])
    return Estimate(value, low, high, size, 0.0, size >= _FEWEST_UNITS - 1e-6)


def drift(losses: np.ndarray, weights: np.ndarray, parts: np.ndarray) -> float:
    """A 90% margin for the log of the mean loss in one more part like these, beyond chance."""
    own = [w / w.sum() for w in parts * weights if w.any()][: len(_STUDENT)]
    means = np.array([w @ losses for w in own])
    if len(own) < 2 or not means.mean() > 0:
        return 0.0
    chance = np.mean([w**2 @ (losses - mean) ** 2 for w, mean in zip(own, means, strict=True)])
    spread = np.log1p(max(means.var(ddof=1) - chance, 0) / means.mean() ** 2) ** 0.5
    return float(_STUDENT[len(own) - 1] * spread * (1 + 1 / len(own)) ** 0.5)
