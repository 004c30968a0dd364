"""Mixes candidates by their held-out loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtl._src.tables.fitting.candidates import Candidate, Fitted, Rows, linear
from jaxtl._src.tables.fitting.evidence import Evidence
from jaxtl._src.tables.fitting.level_effects import fit_effects

_STEPS = 40
_FAIR = 10  # Times the least loss. A candidate beyond that has missed the pattern.
Tick = Callable[[], Any]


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


def predict(models: Sequence[Any], factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A mixture's columns at encoded rows."""
    used = zip(factors, models, strict=True)
    return sum((f * np.asarray(model.predict(x), float) for f, model in used if f), np.zeros(()))


def from_source(
    rows: Rows, candidates: Sequence[Candidate], weights: np.ndarray, shift: Evidence, tick: Tick
) -> Stack:
    """Fits each candidate, and mixes them by their ratio-weighted held-out loss."""
    tilted, validating, fits = (
        shift.to_train(weights),
        shift.to_validate(weights),
        dict[str, Fitted](),
    )
    for name, learner, weighted, _ in candidates:
        fits[name] = learner(rows, tilted if weighted else weights)
        tick()
    # Past the source's edge a model can only extrapolate, and there the simplest is the safest.
    safety = np.array([v.safety for v in candidates]) ** (1 + 3 * shift.unsupported)
    return mixed(rows, fits, validating, shift.hedge, safety ** (shift.hedge + 0.2))


def less_level_effects(rows: Rows, weights: np.ndarray, features: Any) -> Rows:
    """A regression's rows less rough effects of the levels, which would be noise to a candidate."""
    if not len(features) or rows.y.shape[1] > 1:
        return rows
    residuals = rows.y - linear(rows, weights).held_out
    _, effects = fit_effects(rows.x, features, residuals, weights, rows.folds)
    return rows._replace(y=rows.y - effects)


def with_level_effects(rows: Rows, stack: Stack, weights: np.ndarray, features: Any) -> Stack:
    """Adds the effects of the levels whose numbers are in those features, if any are."""
    if not len(features):
        return stack
    model, held_out = fit_effects(rows.x, features, rows.y - stack.held_out, weights, rows.folds)
    return stack._replace(
        models=[*stack.models, model],
        factors=np.append(stack.factors, 1),
        held_out=stack.held_out + held_out,
    )


def mixed(
    rows: Rows, fits: dict[str, Fitted], validating: np.ndarray, hedge: float, prior: np.ndarray
) -> Stack:
    """Mixes the fits by :func:`_shares`. Each fold is scored with shares that the others chose."""
    predictions = np.stack([fit.held_out for fit in fits.values()])
    errors, validating = predictions - rows.y, validating * rows.folds.is_scored

    def without(_: np.ndarray, scored: np.ndarray) -> np.ndarray:
        others = validating * ~scored
        own = _shares(errors, others, hedge, prior) if others.any() else np.eye(len(fits))[0]
        return np.tensordot(own, predictions[:, scored], 1)

    shares, held_out = (
        _shares(errors, validating, hedge, prior),
        rows.folds.cross_fit(without, 0 * rows.y),
    )
    losses = [rows.loss(v, validating) for v in predictions]
    return Stack(
        records=[*zip(fits, losses, shares.tolist(), strict=True)],
        models=[fit.model for fit in fits.values()],
        factors=shares,
        held_out=held_out,
        converged=all(fit.converged for fit in fits.values()),
    )


def _shares(errors: np.ndarray, weights: np.ndarray, hedge: float, prior: np.ndarray) -> np.ndarray:
    """The shares with the least squared error, but for a ``hedge`` that is spread more evenly.

    Held-out rows say less where they are few, or the target lies beyond them. The hedge goes by the
    prior and by absolute errors, which one wild row does not decide.
    """
    flat = (errors * np.sqrt(weights)[:, None]).reshape(len(errors), -1)
    products, counts = flat @ flat.T, np.zeros(len(errors))
    for _ in range(_STEPS):  # Each adds the candidate that most lowers the loss.
        counts[np.argmin(2 * products @ counts + np.diag(products))] += 1
    losses = np.maximum(np.linalg.norm(errors, axis=2) @ weights, 1e-100) ** 2
    merit = prior * (losses < _FAIR * losses.min()) * (losses.min() / losses) ** (2 * (1 - hedge))
    return (1 - hedge) * counts / _STEPS + hedge * merit / merit.sum()
