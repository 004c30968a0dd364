"""Adapts a frozen classifier, known only by its log probabilities, to a few target labels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.tracing import array_module, is_traced, nan_unless
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.log_probs import read_log_probs
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.targets import Weighted, read_weighted
from jaxtl._src.models.classifier import floored, from_logits
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import SEPARABLE_FIX
from jaxtl._src.models.logistic_objective import MAX_STEPS, class_losses
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.running.cores import composite, core
from jaxtl._src.transfer import posterior_problem
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Tunable, Validation, powers

# In nats over all the held-out labels, for the source and then each ridge. If the source is right,
# luck seldom gains four; and the weaker the ridge, the more harm it does when it has.
_HANDICAPS = np.array([0, 4, 4, 4, 4, 5, 6, 7])
_IMAGINED_ROWS = 3


class PosteriorRatio(Linear, Tunable, tag="jaxtl/posterior-ratio"):
    """A linear correction to a source classifier's log probabilities.

    ``coef`` has shape ``(d, C)``. With two classes, class 0's column is zero.
    """

    @same_row_order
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


@same_row_order
def fit_posterior_ratio(
    x: ArrayLike,
    y: ArrayLike,
    source_log_probs: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    standardize: bool | None = None,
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
        x: The labelled target rows, shape ``(n, d)``, dense or sparse.
        y: Class ids ``0..C-1``, shape ``(n,)``.
        source_log_probs: The source classifier's log probabilities, or logits, at those rows, shape
            ``(n, C)``. A log probability below -30, such as that of zero, counts as -30.
        ridge: ``inf`` keeps the source classifier as it is. ``None`` chooses it by five folds, and
            keeps the source unless a correction is clearly better. The choice has no gradient.
        standardize: Whether ``ridge`` acts on columns of unit spread, so that units do not matter.
            ``None`` is True if ``ridge`` is left out, and otherwise False.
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
        largest scaled gradient. One that tuned itself has ``settings`` and ``cv`` too.

    Example:
        >>> x, even = [0.0, 1.0, 4.0, 5.0], jnp.log(jnp.full((4, 2), 0.5))
        >>> jaxtl.fit_posterior_ratio(x, [0, 0, 1, 1], even, ridge=0.1).predict(x, even).tolist()
        [0, 0, 1, 1]
    """
    fit_intercept = checks.flag("fit_intercept", fit_intercept)
    table = tables.read("x", x, mask, center=fit_intercept, sparse=True)
    if source_coef is None:  # With one, an empty column has a coefficient too.
        table, _ = table.compacted()
    limits.linear("x", table.rows)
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
    settings = tuning.switch("standardize", standardize, True if ridge is None else None)
    if ridge is None:
        validation = Validation.read(key, table.mask, groups, Padding.of(n), "pass ridge")
        model = boundary.run(_tuned, args, settings, validation, **static)
    else:
        settings["ridge"] = _read_ridge(ridge)
        model = boundary.run(_as_given, args, settings, **static)
    ridge, scaled = (model.settings or settings)["ridge"], settings.get("standardize")
    model = check_conditioning(
        model, table, data.mask, ridge, intercept=fit_intercept, standardize=scaled
    )
    return boundary.finish("fit_posterior_ratio", model, table, SEPARABLE_FIX)


def _read_ridge(value: ArrayLike) -> jax.Array:
    """A setting that may be infinite."""
    array = checks.numeric("ridge", value, "pass a number, or leave it out to have it chosen")
    xp = array_module(array)
    finite = checks.setting("ridge", xp.where(array == np.inf, 0, array))
    return checks.narrow(xp.where(array == np.inf, np.inf, finite))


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
    terms: Any, settings: Settings, *, fit_intercept: bool, max_steps: int
) -> PosteriorRatio:
    data = terms[0]
    weights = data.weights * rows.row_shares(data.x, data.mask)
    return _solve(terms, weights, settings, fit_intercept, max_steps)


def _units(data: Weighted, settings: Settings) -> jax.Array:
    """What multiplies each column's ridge."""
    return tuning.column_scales(data.x, data.mask, settings) ** 2


def _solve(
    terms: Any,
    weights: jax.Array,
    settings: Settings,
    fit_intercept: bool,
    max_steps: int,
) -> PosteriorRatio:
    data, log_probs, l1, source_coef, tol = terms
    x, ids, keep = as_design(data.x), data.y.values, jnp.isinf(settings["ridge"])
    ridge = jnp.where(keep, 1, settings["ridge"]) * _units(data, settings)
    mean = scaling.mean_and_deviation(x, data.mask)[0] * float(fit_intercept)
    every_class = jnp.all(one_hot(ids, log_probs.shape[1]).astype(float) @ weights != 0)
    level = jnp.where(every_class & fit_intercept, 1.0, 0.0)
    penalized, x = jnp.ones(x.shape[1]), x - mean
    if isinstance(x, Design):
        design: Any = x._replace(ones=level)
    else:
        design = jnp.column_stack([x, jnp.full(len(x), level)])
    kinks = -jnp.pad(_by_class(source_coef), ((0, 0), (0, 1)))
    problem = posterior_problem.PosteriorProblem(
        design=design,
        offsets=_by_class(floored(log_probs)),
        ids=ids,
        weights=weights,
        ridge=jnp.pad(ridge, (0, 1)),
        kinks=kinks,
        slopes=jnp.zeros_like(kinks),
        free=jnp.ones(kinks.shape, bool),
    )
    l1 = None if l1 is None else jnp.pad(l1 * penalized, (0, 1))
    params, info = posterior_problem.solve(problem, l1, tol, max_steps)
    return PosteriorRatio._from_params(jnp.where(keep, 0, params), mean, penalized, info)


@composite
def _tuned(
    terms: Any, given: Settings, validation: Validation, *, fit_intercept: bool, max_steps: int
) -> PosteriorRatio:
    ridges, splits, whole, handicaps = _plan(terms[0], given, validation)
    static: Any = {"fit_intercept": fit_intercept, "max_steps": max_steps}

    def trial(settings: Settings, split: Split, _: None) -> tuple[None, jax.Array]:
        return None, _attempt(terms, settings, split, **static)[1]

    settings, cv = tuning.search(trial, splits, None, given, {"ridge": ridges}, handicaps=handicaps)
    model, _ = _attempt(terms, settings, whole, **static)
    return model._replace(settings=tuning.reported(settings), cv=cv)


@core
def _plan(
    data: Weighted, given: Settings, validation: Validation
) -> tuple[jax.Array, Split, Split, jax.Array]:
    weights = data.weights * rows.row_shares(data.x, data.mask)
    variance = jnp.sum(scaling.spread(data.x, data.mask) ** 2 / _units(data, given))
    usual = variance * weights.sum() / rows.effective_size(weights)
    return (
        jnp.append(jnp.full(1, jnp.inf), usual * powers(3, -3)),
        validation.splits(weights, data.y.values.astype(jnp.int32)),
        Split(weights, weights),
        jnp.asarray(_HANDICAPS, float) / rows.effective_size(weights),
    )


@core
def _attempt(
    terms: Any, settings: Settings, split: Split, *, fit_intercept: bool, max_steps: int
) -> tuple[PosteriorRatio, jax.Array]:
    """The model and its held-out log loss, whose scale the source sets."""
    data, log_probs, *_ = terms
    model = _solve(terms, split.training, settings, fit_intercept, max_steps)
    logits = model._corrected(data.x, log_probs)
    # A few labels may all fall on one side of a plane by luck. Imagined rows, which the source
    # labels, keep that from rewarding certainty.
    source = jax.nn.log_softmax(floored(log_probs))
    departure = jnp.vecdot(jnp.exp(source), source - jax.nn.log_softmax(logits))
    doubt = _IMAGINED_ROWS / rows.effective_size(data.weights)
    losses = class_losses(logits.T, data.y.values) + doubt * departure
    return model, nan_unless(model.info.converged, split.held_out @ losses)
