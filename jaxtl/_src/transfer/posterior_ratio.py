"""Adapts a frozen classifier, known only by its log probabilities, to a few target labels."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.tracing import is_traced, nan_unless
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.log_probs import read_log_probs
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.targets import Weighted, read_weighted
from jaxtl._src.models.classifier import floored, from_logits
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import SEPARABLE_FIX, ridge_or_default
from jaxtl._src.models.logistic_objective import MAX_STEPS, class_losses
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.running.cores import composite, core
from jaxtl._src.transfer import posterior_problem
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Tunable, Validation, powers


class PosteriorRatio(Linear, Tunable, tag="jaxtl/posterior-ratio"):
    """A linear correction to a source classifier's log probabilities.

    ``coef`` has shape ``(d, C)``. With two classes, class 0's column is zero.
    """

    def logits(self, x: ArrayLike, source_log_probs: ArrayLike) -> jax.Array:
        """The target's log probabilities, up to a constant for each row, shape ``(n, C)``."""
        return self._evaluate(
            PosteriorRatio._corrected,
            x,
            lambda n: read_log_probs(
                "source_log_probs", source_log_probs, n, None, self.coef.shape[-1]
            ),
        )

    predict_proba, predict = from_logits(logits)

    def _corrected(self, rows: jax.Array, log_probs: jax.Array) -> jax.Array:
        return floored(log_probs) + self._affine(rows)


def fit_posterior_ratio(
    x: ArrayLike,
    y: ArrayLike,
    source_log_probs: ArrayLike,
    *,
    ridge: ArrayLike | Literal["cv"] | None = None,
    l1: ArrayLike = 0.0,
    source_coef: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    groups: Any = None,
    key: jax.Array | None = None,
) -> PosteriorRatio:
    """Corrects a frozen classifier ``q`` to ``softmax(log q + x @ coef + intercept)``.

    Minimises ``mean(weights * nll) + ridge * |coef|² + l1 * |coef + source_coef|₁`` on the target's
    rows. Two classes use a single logit. Labels have no gradient, and other gradients hold the
    L1 penalty's zeros fixed.

    Args:
        x: The labelled target rows, shape ``(n, d)``. The penalties act on them as they are given.
        y: Class ids ``0..C-1``, shape ``(n,)``.
        source_log_probs: The source classifier's log probabilities, or logits, at those rows, shape
            ``(n, C)``. A log probability below -30, such as that of zero, counts as -30.
        ridge: ``"cv"`` chooses it by five folds, on scaled features, so that units do not matter.
            One candidate, ``inf``, keeps the source classifier as it is. ``None`` is
            ``1 / (2 * n)``, as in :func:`fit_logistic`, which can do worse than the source.
        l1: A positive value makes entries of ``coef + source_coef`` exactly zero.
        source_coef: A linear source's own coefficients, shape ``(d, C)``, so that the zeros select
            features for the target. With two classes it is class 1's less class 0's that counts,
            and may be given as shape ``(d,)``. Zero by default.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.
        fit_intercept: Whether to fit intercepts, which are not penalised. They would rule out a
            class that has no row, so in that case the correction at the rows' mean stays zero.
        tol: The residual at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take. With ``l1``, 350 cheaper steps may precede each.
        groups: An id for each row. When ``ridge`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        ``coef``, ``intercept``, ``predict(x, source_log_probs)``, likewise ``predict_proba`` and
        ``logits``, and ``info``. Its residual is the last change in the logits, or with ``l1`` the
        largest scaled gradient. With ``"cv"``, it has ``settings`` and ``cv`` too.

    Example:
        >>> x, even = [0.0, 1.0, 4.0, 5.0], jnp.log(jnp.full((4, 2), 0.5))
        >>> jaxtl.fit_posterior_ratio(x, [0, 0, 1, 1], even).predict(x, even).tolist()
        [0, 0, 1, 1]
    """
    fit_intercept = checks.flag("fit_intercept", fit_intercept)
    table = tables.read("x", x, mask, center=fit_intercept)
    limits.features("x", len(table.origin))
    n, d = table.rows.shape
    log_probs = read_log_probs("source_log_probs", source_log_probs, n, table.mask)
    strength = checks.setting("l1", l1)
    data = read_weighted(table, y, weights, log_probs.shape[1]).padded()
    sparse = strength if is_traced(strength) or strength > 0 else None
    terms = Padding.of(n)(log_probs), sparse, _read_coef(source_coef, d, log_probs.shape[1])
    args = data, *terms, checks.tolerance(tol)
    static: Any = {
        "fit_intercept": fit_intercept,
        "max_steps": checks.count("max_steps", max_steps),
    }
    if isinstance(ridge, str):
        checks.choice("ridge", ridge, ("cv",))
        validation = Validation.read(key, table.mask, groups, Padding.of(n), "pass ridge a number")
        model = boundary.run(_tuned, *args, validation, **static)
    else:
        given = checks.optional_setting("ridge", ridge)
        model = boundary.run(_as_given, *args, given, **static)
        weakest = ridge_or_default(given, n)
        model = check_conditioning(model, table, data.mask, weakest, intercept=fit_intercept)
    return boundary.finish("fit_posterior_ratio", model, table, SEPARABLE_FIX)


def _read_coef(value: ArrayLike | None, d: int, num_classes: int) -> jax.Array:
    """Gives shape ``(d, C)``."""
    array = checks.numeric("source_coef", np.zeros((d, num_classes)) if value is None else value)
    if num_classes == 2 and array.shape == (d,):
        array = array[:, None] * np.array([[0, 1]], array.dtype)
    if array.shape != (d, num_classes):
        raise ValueError(
            f"source_coef has shape {array.shape}; pass a row for each feature and a column for "
            f"each class, {(d, num_classes)}."
        )
    return checks.finite("source_coef", array)


def _by_class(columns: jax.Array) -> jax.Array:
    """A row for each class, or for two classes one row, of class 1 less class 0."""
    return columns.T[1:] - columns.T[0] if columns.shape[1] == 2 else columns.T


@core
def _as_given(
    data: Weighted,
    log_probs: jax.Array,
    l1: jax.Array | None,
    source_coef: jax.Array,
    tol: jax.Array,
    ridge: jax.Array | None,
    *,
    fit_intercept: bool,
    max_steps: int,
) -> PosteriorRatio:
    weights = data.weights * rows.row_shares(data.x, data.mask)
    ridge = ridge_or_default(ridge, rows.row_count(data.x, data.mask))
    return _solve(data, log_probs, l1, source_coef, tol, weights, ridge, fit_intercept, max_steps)


def _solve(
    data: Weighted,
    log_probs: jax.Array,
    l1: jax.Array | None,
    source_coef: jax.Array,
    tol: jax.Array,
    weights: jax.Array,
    ridge: jax.Array,
    fit_intercept: bool,
    max_steps: int,
) -> PosteriorRatio:
    x, ids = data.x, data.y.values
    mean = scaling.mean_and_deviation(x, data.mask)[0] * float(fit_intercept)
    every_class = jnp.all(one_hot(ids, log_probs.shape[1]).astype(float) @ weights != 0)
    level = jnp.where(every_class & fit_intercept, 1.0, 0.0)
    penalized = jnp.ones(x.shape[1])
    kinks = -jnp.pad(_by_class(source_coef), ((0, 0), (0, 1)))
    problem = posterior_problem.PosteriorProblem(
        design=jnp.column_stack([x - mean, jnp.full(len(x), level)]),
        offsets=_by_class(floored(log_probs)),
        ids=ids,
        weights=weights,
        ridge=jnp.pad(ridge * penalized, (0, 1)),
        kinks=kinks,
        slopes=jnp.zeros_like(kinks),
        free=jnp.ones(kinks.shape, bool),
    )
    l1 = None if l1 is None else jnp.pad(l1 * penalized, (0, 1))
    params, info = posterior_problem.solve(problem, l1, tol, max_steps)
    return PosteriorRatio._from_params(params, mean, penalized, info)


@composite
def _tuned(*args: Any, fit_intercept: bool, max_steps: int) -> PosteriorRatio:
    *terms, validation = args
    ridges, unit, splits, whole = _plan(terms[0], validation)

    def attempt(settings: Settings, split: Split, _: None = None) -> tuple[Any, jax.Array]:
        static: Any = {"fit_intercept": fit_intercept, "max_steps": max_steps}
        return _attempt(terms, settings["ridge"], unit, split, **static)

    settings, cv = tuning.search(
        lambda *cell: (None, attempt(*cell)[1]), splits, None, {}, "ridge", ridges
    )
    return attempt(settings, whole)[0]._replace(settings=settings, cv=cv)


@core
def _plan(data: Weighted, validation: Validation) -> tuple[jax.Array, jax.Array, Split, Split]:
    weights = data.weights * rows.row_shares(data.x, data.mask)
    usual = data.x.shape[1] * (weights @ weights) / weights.sum()
    return (
        jnp.append(jnp.full(1, jnp.inf), usual * powers(3, -6)),
        scaling.spread(data.x, data.mask) ** 2,
        validation.splits(weights, data.y.values.astype(jnp.int32)),
        Split(weights, weights),
    )


@core
def _attempt(
    terms: Any,
    ridge: jax.Array,
    unit: jax.Array,
    split: Split,
    *,
    fit_intercept: bool,
    max_steps: int,
) -> tuple[PosteriorRatio, jax.Array]:
    """The model and its held-out loss. An infinite ridge corrects nothing."""
    data, log_probs, l1, source_coef, tol = terms
    keep = jnp.isinf(ridge)
    penalty = jnp.where(keep, 1, ridge) * unit
    model = _solve(
        data, log_probs, l1, source_coef, tol, split.training, penalty, fit_intercept, max_steps
    )
    coef, level = (jnp.where(keep, 0, v) for v in (model.coef, model._level))
    model = model._replace(coef=coef, _level=level)
    losses = class_losses(model._corrected(data.x, log_probs).T, data.y.values)
    return model, nan_unless(model.info.converged, split.held_out @ losses)
