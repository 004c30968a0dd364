"""Covariate-shift adaptation in one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.results import Info, Result, flag_field, is_result, row_field
from jaxtl._src.base.rows import Sample, distinct, entry, standardized
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.covariate_shift.cross_validation import validation_losses
from jaxtl._src.inputs import checks, limits, readers
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.iwls import iwls
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import logistic
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.objectives.losses import softplus
from jaxtl._src.objectives.weights import flatten, relativize
from jaxtl._src.ratios import tuned
from jaxtl._src.ratios.diagnostics import ShiftDiagnostics, diagnose
from jaxtl._src.ratios.far_rows import warn_of_unmatched
from jaxtl._src.ratios.logistic import logistic_ratio
from jaxtl._src.ratios.result import read_ratio
from jaxtl._src.ratios.support import Support, measure_support
from jaxtl._src.ratios.trust import Trust
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers.least_squares import Line
from jaxtl._src.solvers.linear import row_space
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.validation.folds import Folds, check_num_folds

_TAUS, _RIDGES = np.linspace(0, 1, 11), np.logspace(-6, 2, 17)
# For classes, each cell is an iterative fit, so the grid is coarser.
_CLASS_TAUS, _CLASS_RIDGES = np.linspace(0, 1, 5), np.logspace(-5, 0, 11)


class CovariateShiftFit(Result, tag="jaxtl/covariate-shift-fit"):
    """What :func:`fit_covariate_shift` found.

    Attributes:
        model: The model refitted on all source rows, in the data's units.
        settings: The chosen ``"tau"`` or ``"alpha"``, and ``"ridge"``.
        source_ratio: The density ratio at the source rows, given or estimated.
        weights: The model's training weights, with mean 1.
        cv: The validation loss of every candidate; NaN where a fit did not converge.
        diagnostics: The :func:`shift_diagnostics` of ``weights``.
        info: The model's, but converged only if the ratio estimate was too.
        reliable: False if validation rests on a handful of rows, or the domains barely overlap.
            The settings are then the least correction that validation cannot tell from the best,
            with the largest ridge that unweighted validation cannot either.
            It is False too if ``diagnostics.unsupported`` is over 5%.
            ``None`` in a fit that was saved before format 3.
    """

    model: Any
    settings: dict[str, jax.Array]
    source_ratio: jax.Array = row_field()
    weights: jax.Array = row_field()
    cv: SweepResult
    diagnostics: ShiftDiagnostics
    info: Info
    reliable: jax.Array | None = flag_field()
    _estimate: Any

    def predict(self, x: ArrayLike) -> jax.Array:
        """The model's predictions: values for regression, class ids for classification."""
        return self.model.predict(x)

    @property
    def predict_proba(self) -> Callable[[ArrayLike], jax.Array]:
        """``predict_proba(x)`` gives class probabilities, shape ``(n, C)``. Regression has none."""
        if not hasattr(self.model, "predict_proba"):
            raise AttributeError(
                "A regression has no predict_proba; pass num_classes to fit_covariate_shift."
            )
        return self.model.predict_proba

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The estimated density ratio at new rows, on the scale of ``source_ratio``."""
        if self._estimate is None:
            raise ValueError(
                "This fit has the ratio at its source rows only, because it was given those, "
                "averaged, or saved in format 1; read source_ratio, or call fit_ratio."
            )
        return self._estimate.ratio(x)

    def _mean(self, axis: int) -> Self:
        return Result._mean(self._replace(_estimate=None), axis)  # Its parameters have no mean.


def _check(call: Call) -> None:
    for name in "tau", "alpha", "ridge":
        if call[name] is not None and call[f"{name}s"] is not None:
            raise ValueError(f"{name} fixes what {name}s would choose from; pass only one.")
    given = [
        np.size(call[name]) for name in ("tau", "taus", "alpha", "alphas") if call[name] is not None
    ]
    if len(given) > 1:
        raise ValueError("taus and alphas are two ways to temper the ratio; pass only one.")
    check_num_folds(call)
    if not call.table.is_sparse:
        count = call["num_folds"] * (call["num_classes"] or (given or [len(_TAUS)])[0] + 2)
        limits.features("x_source", min(call.width, call.padding().size), count)
        if call["ratio"] is None:
            tuned.check_width(call)


def _report(call: Call, fit: CovariateShiftFit, trust: Trust) -> None:
    warn_of_unmatched(fit._estimate and fit._estimate._far, call)
    trust.warn(f"{call.name} could not validate its settings for the whole target")


def _with_given_ratio(call: Call, fit: CovariateShiftFit) -> CovariateShiftFit:
    """Keeps a given ratio for new rows, if it is a result, which can be traced and saved."""
    given = call.given["ratio"]
    return (
        fit._replace(_estimate=given)
        if is_result(given) and callable(getattr(given, "ratio", None))
        else fit
    )


@public(
    Rows(sparse=True, scaled=True, copies=True),
    check=_check,
    report=_report,
    fix="pass larger ridges, raise max_steps, or enable float64",
    jit=composite,
    amend=_with_given_ratio,
    ratio=read_ratio,
    tol=readers.tolerance_or_none,
)
def fit_covariate_shift(
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ratio: OrDefault = None,
    taus: ArrayLike | None = None,
    alphas: ArrayLike | None = None,
    ridges: ArrayLike | None = None,
    tau: ArrayLike | None = None,
    alpha: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    num_classes: int | None = None,
    num_folds: int = 5,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
) -> CovariateShiftFit:
    """Fits a linear model on labelled source rows so that it does well on the target.

    It estimates the density ratio with :func:`fit_ratio`, scores every weighting and ridge by
    importance-weighted cross-validation, and refits the best on all rows, by :func:`fit_iwls` or
    :func:`fit_logistic`. It assumes that ``y`` given ``x`` is the same in both domains. Gradients
    pass through the ratio, the losses and the refit, but not through the choice of settings.

    Args:
        x_source: Shape ``(n_source, d)``. Sparse rows get :func:`fit_logistic_ratio`'s ratio.
        y_source: Shape ``(n_source,)`` or ``(n_source, k)``; class ids if ``num_classes`` is given.
        x_target: Shape ``(n_target, d)``.
        ratio: Target density over source density at the source rows, to skip its estimation. Or a
            fitted ratio, your own included: anything with a method ``ratio(x)``, or with
            ``weights``.
        taus: Candidates for :func:`flattened_weights`. By default, a grid from 0 to 1.
        alphas: Candidates for :func:`relative_weights`, in place of ``taus``. 1 is full correction;
            the RuLSIF paper and densratio use ``1 - alpha``.
        ridges: Candidates for the penalty. It acts on features standardised over the source rows,
            against a mean loss whose weights have mean 1.
        tau: One value in place of ``taus``, so that ``settings`` can be passed back.
        alpha: One value in place of ``alphas``.
        ridge: One value in place of ``ridges``.
        num_classes: Given, this is classification, scored by log loss. Absent, it is regression,
            scored by squared error summed over outputs.
        num_folds: The folds are those of ``kfold_masks(key, n_source, num_folds=num_folds)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: Of rows that validate together, as in :func:`fit_ratio`.
        target_groups: A group id for each target row.
        key: Draws the folds and the ratio's kernel centres. ``None`` is a fixed seed.
        tol: For :func:`fit_ratio` and a classifier's refit. ``None`` suits the float type.
        max_steps: The most Newton steps that each of those takes.

    Returns:
        ``predict(x)``, for classes ``predict_proba(x)``, ``ratio(x)``, ``model``, ``settings``,
        ``source_ratio``, ``weights``, ``cv``, ``diagnostics``, ``reliable`` and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift()
        >>> fit = jaxtl.fit_covariate_shift(data.x_source, data.y_source, data.x_target)
        >>> plain = jaxtl.fit_iwls(data.x_source, data.y_source)
        >>> error = lambda model: jnp.mean((model.predict(data.x_target) - data.y_target) ** 2)
        >>> bool(error(fit) < error(plain) / 2)
        True
    """
    axis = "tau" if alpha is None and alphas is None else "alpha"
    grid = {
        axis: _first_given(tau, taus, alpha, alphas, _CLASS_TAUS if num_classes else _TAUS),
        "ridge": _first_given(ridge, ridges, _CLASS_RIDGES if num_classes else _RIDGES),
    }
    estimate, explained = None, checks.narrow(np.zeros(()))
    if ratio is None:
        estimator = _linear_ratio if isinstance(x_source.rows, SparseRows) else tuned.tuned_ratio
        estimate, explained = estimator(x_source, x_target, key, tol, max_steps)
        ratio = estimate.weights

    data = _prepare(
        x_source.grouped(), y_source, ratio, grid[axis], key, axis=axis, num_folds=num_folds
    )
    losses = validation_losses(
        data.z, data.y, data.candidates, ratio, grid["ridge"], data.folds, data.source.counts
    )
    support = measure_support(x_source, x_target)
    trust, reliable, cv, settings, weights = _select(
        data, ratio, explained, support, grid, losses, axis=axis
    )
    model = _refit(data, weights, settings["ridge"], tol, max_steps=max_steps)
    fit = CovariateShiftFit(
        model=model,
        settings=settings,
        source_ratio=ratio,
        weights=weights,
        cv=cv,
        diagnostics=diagnose(x_source, x_target, weights, support),
        reliable=reliable,
        info=model.info._and(estimate.info.converged) if estimate else model.info,
        _estimate=estimate,
    )
    return fit, trust  # type: ignore[return-value]


def _first_given(*values: Any) -> jax.Array:
    return checks.narrow(next(v for v in values if v is not None)).reshape(-1)


def _linear_ratio(
    source: Sample, target: Sample, _: jax.Array, tol: Any, max_steps: int
) -> tuple[Any, jax.Array]:
    """As ``tuned_ratio``. Its ridge keeps a row from moving its own logit, so none is held out."""
    source, target = distinct(source, target)
    fit = logistic_ratio(source, target, None, checks.tolerance("tol", tol, 0.5), max_steps)
    n, m = source.total, target.total
    first, second = (v.rows @ fit.coef + fit._level + jnp.log(m / n) for v in (source, target))
    loss = source.counts @ softplus(first) + target.counts @ softplus(-second)
    return fit, 1 - loss / tuned.entropy(n, m)


class _Data(NamedTuple):
    """The source, ready to be fitted.

    Attributes:
        source: Its rows, less those that no candidate is to fit.
        z: The standardised rows, times any ``span``.
        scale: What divided each column.
        span: With more features than rows, a basis for the rows. It changes no fit.
        y: The labels, less ``level``, over ``unit``.
        level: Their mean.
        unit: Their size.
        candidates: The training weights at each strength of the correction.
        folds: For validation.
    """

    source: Sample
    z: Any
    scale: jax.Array
    span: jax.Array | None
    y: Targets
    level: jax.Array
    unit: jax.Array
    candidates: jax.Array
    folds: Folds


@core
def _prepare(
    source: Sample,
    y: Targets,
    ratio: jax.Array,
    strengths: jax.Array,
    key: jax.Array,
    *,
    axis: str,
    num_folds: int,
) -> _Data:
    scales, span, level, unit = source.scales, None, y.origin, jnp.ones(())
    scale = one_if_zero(scales.deviation)
    if isinstance(source.rows, SparseRows):
        z = standardized(source.rows, scales.mean, scale)
    else:  # Far rows whose ratio is zero would otherwise be fitted at tau = 0.
        source = source.only(
            (ratio != 0) | ~far_cells.is_far(source.rows, scales.outlier_bound).any(axis=1)
        )
        z = source.masked(source.rows - scales.mean) / scale
        if z.shape[1] > len(z):
            span = row_space(z)
            z = z @ span
    shares = source.shares
    if not y.num_classes:
        mean = shares @ y.values
        y, unit = y._replace(values=source.masked(y.values - mean)).rescaled()
        level += mean
    weights = jax.vmap(flatten if axis == "tau" else relativize, (None, 0), 1)(ratio, strengths)
    candidates = (source.masked(weights) / (shares @ weights)).T
    folds = Folds.create(key, len(ratio), source.mask, num_folds, source.groups)
    return _Data(source, z, scale, span, y, level, unit, candidates, folds)


@core
def _select(
    data: _Data,
    ratio: jax.Array,
    explained: jax.Array,
    support: Support,
    grid: dict[str, jax.Array],
    losses: jax.Array,
    *,
    axis: str,
) -> tuple[Trust, jax.Array, SweepResult, dict[str, jax.Array], jax.Array]:
    trust, strengths, ridges = (
        Trust.create(data.source, ratio, explained, support),
        grid[axis],
        grid["ridge"],
    )
    cv = SweepResult._from_grid(
        losses[..., 0] * data.unit * data.unit, {axis: strengths, "ridge": ridges}
    )
    weighted, plain = jnp.moveaxis(jnp.fmin(jax.lax.stop_gradient(losses), jnp.inf), 2, 0)
    # A mean of k squared errors has a relative standard error of about sqrt(2 / k).
    margin = jnp.where(trust.validates, 0, jnp.sqrt(2 / trust.effective_size))
    tied = weighted <= (1 + margin) * weighted.min()
    i = jnp.where(tied.any(axis=1), strengths, jnp.inf).argmin()
    # There, take the largest ridge that costs all the rows no more than a standard error.
    tied, plain = entry(tied, i), entry(plain, i)
    cost = jnp.where(
        tied, jnp.maximum(plain, (1 + jnp.sqrt(2 / trust.num_rows)) * plain.min()), jnp.inf
    )
    j = jnp.where(tied & (cost == cost.min()), ridges, -1).argmax()
    settings = {axis: entry(strengths, i), "ridge": entry(ridges, j)}
    return (
        trust,
        trust.reliable,
        cv,
        nan_unless(weighted.min() < jnp.inf, settings),
        entry(data.candidates, i),
    )


@core
def _refit(
    data: _Data, weights: jax.Array, ridge: jax.Array, tol: Any, *, max_steps: int
) -> Linear:
    problem = data.z, data.y, weights * data.source.shares, ridge
    model = (
        logistic(*problem, checks.tolerance("tol", tol), max_steps)
        if data.y.num_classes
        else iwls(*problem)
    )
    coef = model.coef if data.span is None else data.span @ model.coef
    line = Line(
        data.unit * coef, data.unit * model._level + data.level, data.source.scales.mean, data.scale
    )
    return model._of(line, model.info)
