"""The two stages of ``adapt``: a stack from the source, and its revision by target labels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.models.kernel_model import NUM_FOLDS
from jaxtl._src.tables.candidates import (
    COLUMNS,
    DIRECTIONS,
    LINEAR,
    Candidate,
    Rows,
    blend,
    by_likelihood,
    cross_blend,
    power_for,
    predict,
    stack,
    weight_argument,
)

# The share of the rows' effective number that a tempered ratio must keep.
_TO_TRAIN, _TO_VALIDATE, _IF_UNRELIABLE = 0.1, 0.2, 0.5
_TARGET_SHARE = 0.3  # Of the weight, when target labels are pooled with the source's.
_ROWS_FOR_TREES = 1500  # On fewer, they add under 1% to the kernels, and must be compiled.
_EXCUSED = 1.3  # A source keeps its full weight up to this many times the best one's loss.


class Stack(NamedTuple):
    """Candidates and their shares.

    Attributes:
        records: Each candidate's name, validation loss and share.
        models: What predicts. A candidate may need more than one.
        factors: For each model, what multiplies its predictions.
        held_out: The mixture's predictions at the labelled rows.
        converged: Whether every fit did.
    """

    records: list[tuple[str, float, float]]
    models: list[Any]
    factors: np.ndarray
    held_out: np.ndarray
    converged: bool


def plain_candidates(
    rows: Rows, weights: np.ndarray, estimators: Sequence[Any], tick: Callable[[], Any]
) -> list[Candidate]:
    """Those that do not adapt. The first is the linear one."""
    plans: list[Any] = [(rows.fit, "linear", LINEAR), (rows.fit, "kernel on columns", COLUMNS)]
    if np.count_nonzero(weights) >= _ROWS_FOR_TREES:
        plans += [(rows.fit_trees, "boosted trees")]
    plans += [(rows.fit_estimator, _name(i, v), v) for i, v in enumerate(estimators)]
    return _fit_each(plans, weights, tick)


def from_source(
    rows: Rows,
    plain: list[Candidate],
    weights: np.ndarray,
    ratio: np.ndarray,
    reliable: bool,
    estimators: Sequence[Any],
    tick: Callable[[], Any],
) -> Stack:
    """Stacks plain and weighted models by their ratio-weighted held-out loss."""
    tilted = weights * ratio ** power_for(ratio, weights, _TO_TRAIN)
    shifted = ", weighted" if np.ptp(ratio) > 1e-3 else ""
    plans: list[Any] = [(rows.fit, "kernel on directions" + shifted, DIRECTIONS)]
    if shifted:
        plans += [(rows.fit, "linear" + shifted, LINEAR)]
        plans += [
            (rows.fit_estimator, _name(i, v) + shifted, v)
            for i, v in enumerate(estimators)
            if weight_argument(v)
        ]
    candidates = plain + _fit_each(plans, tilted, tick)

    judged = weights * ratio ** power_for(
        ratio, weights, _TO_VALIDATE if reliable else _IF_UNRELIABLE
    )

    def choose(judged: np.ndarray) -> np.ndarray:
        shares = stack(rows, candidates, judged)
        if reliable:
            return shares
        # Held-out source rows say little of a target that lies beyond them. The plain linear model
        # is the safest there, so it takes over, unless it is far worse where it can be judged.
        mixed, linear = (
            rows.loss(v, judged) for v in (blend(candidates, shares), plain[0].held_out)
        )
        caution = min(1, mixed / max(linear, 1e-12))
        return (1 - caution) * shares + caution * np.eye(len(shares))[0]

    return _stack(rows, candidates, judged, choose)


def with_target_labels(
    rows: Rows,
    source: Stack,
    weights: np.ndarray,
    target_weights: np.ndarray,
    tick: Callable[[], Any],
) -> Stack:
    """Averages ways to use the target's labels, by their held-out loss on those labels.

    The rows' last column marks the target's. Each set of weights is zero in the other domain.
    """
    share = max(_TARGET_SHARE, np.count_nonzero(target_weights) / len(weights))
    pooled = (1 - share) * weights / weights.sum() + share * target_weights / target_weights.sum()
    # The source's stack saw none of these labels, so it is corrected as it will predict.
    known, guess = target_weights > 0, source.held_out.copy()
    guess[known] = predict(source.models, source.factors, rows.x[known])
    correction = rows._replace(y=rows.y - guess).fit("", target_weights, LINEAR)
    candidates = [
        Candidate("source stack", None, guess, source.converged),
        correction._replace(name="source stack, corrected", held_out=guess + correction.held_out),
    ]
    for name, w, learner in (
        ("linear, target only", target_weights, LINEAR),
        ("linear, pooled", pooled, LINEAR),
        ("kernel on directions, pooled", pooled, DIRECTIONS),
    ):
        candidates.append(rows.fit(name, w, learner))
        tick()

    def choose(judged: np.ndarray) -> np.ndarray:
        losses = [rows.loss(c.held_out, judged) for c in candidates]
        return by_likelihood(np.array(losses), effective_size(judged))

    found = _stack(rows, candidates, target_weights, choose)
    shares = found.factors
    factors = np.append(shares[1:], (shares[0] + shares[1]) * source.factors)
    return found._replace(models=found.models[1:] + source.models, factors=factors)


class Sites(NamedTuple):
    """The sources with rows enough to be judged: each one's weights, and its model's guesses."""

    usable: np.ndarray
    weights: list[np.ndarray]
    guesses: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, ids: np.ndarray, weights: np.ndarray, fewest: int) -> Self:
        """None is usable unless ``fewest`` are."""
        own = [weights * (ids == site) for site in range(ids.max() + 1)]
        usable = np.array([np.count_nonzero(w) >= NUM_FOLDS for w in own])
        usable &= usable.sum() >= fewest
        own = [w for w, ok in zip(own, usable, strict=True) if ok]
        return cls(usable, own, np.array([rows.fit("", w, DIRECTIONS).held_out for w in own]))

    def factors(self, rows: Rows, target_weights: np.ndarray) -> np.ndarray:
        """For each source, a power of a quarter that is less if its model misleads.

        Its model is judged on the target's labels, apart from its level. With none, its own labels
        are judged by what the sources' models agree on, allowing for the luck of few rows.
        """
        factors = np.ones(len(self.usable))
        if not self.usable.any():
            return factors
        if target_weights.any():
            levels = np.average(self.guesses - rows.y, axis=1, weights=target_weights)[:, None]
            losses = np.array([rows.loss(v, target_weights) for v in self.guesses - levels])
            usual = losses.min()
        else:
            losses = np.array([rows.loss(np.median(self.guesses, axis=0), w) for w in self.weights])
            sizes = np.array([effective_size(w) for w in self.weights])
            usual = np.median(losses) * (1 + 2 * np.sqrt(2 / sizes))
        excess = np.maximum(losses, 1e-9) / (_EXCUSED * np.maximum(usual, 1e-9))
        factors[self.usable] = 0.25 ** np.round(2 * np.log2(excess)).clip(0, 4)
        return factors


def _fit_each(
    plans: Sequence[Any], weights: np.ndarray, tick: Callable[[], Any]
) -> list[Candidate]:
    """A plan is a method of ``Rows``, the candidate's name, and the learner if it takes one."""
    candidates = []
    for fit, name, *learner in plans:
        candidates.append(fit(name, weights, *learner))
        tick()
    return candidates


def _name(index: int, estimator: Any) -> str:
    return f"{type(estimator).__name__} (estimators[{index}])"


def _stack(
    rows: Rows,
    candidates: Sequence[Candidate],
    judged: np.ndarray,
    choose: Callable[[np.ndarray], np.ndarray],
) -> Stack:
    """``choose`` gives the candidates' shares, from the weights of the rows that judge them."""
    shares = choose(judged)
    records = [
        (c.name, rows.loss(c.held_out, judged), share)
        for c, share in zip(candidates, shares.tolist(), strict=True)
    ]
    held_out = cross_blend(rows, candidates, judged, choose)
    converged = all(c.converged for c in candidates)
    return Stack(records, [c.model for c in candidates], shares, held_out, converged)
