"""Covariate-shift adaptation in one call."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.core import checks, limits, rows, scaling, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import Info, Result, warn_if_unconverged
from jaxtl._src.core.tracing import compiled, is_traced, nan_unless
from jaxtl._src.experiments.folds import check_num_folds
from jaxtl._src.experiments.sweep_result import SweepResult
from jaxtl._src.models.iwls import iwls
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import logistic
from jaxtl._src.objectives.weights import flatten, relativize
from jaxtl._src.ratios.diagnostics import ShiftDiagnostics, diagnose, warn_if_low
from jaxtl._src.ratios.tuned import TunedRatio, tuned_ratio
from jaxtl._src.solvers.least_squares import qr_if_needed
from jaxtl._src.transfer.cross_validation import Folds, log_losses, squared_losses

_TAUS = np.linspace(0, 1, 11)
_RIDGES = np.logspace(-6, 2, 17)
# Each classification cell is an iterative fit, so that grid is coarser.
_CLASSIFIER_TAUS = np.linspace(0, 1, 5)
_CLASSIFIER_RIDGES = np.logspace(-5, 0, 11)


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
    """

    model: Any
    settings: dict[str, jax.Array]
    source_ratio: jax.Array
    weights: jax.Array
    cv: SweepResult
    diagnostics: ShiftDiagnostics
    info: Info
    _estimate: TunedRatio | None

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
                "This fit has the ratio at its source rows only, because it was given ratio=, "
                "averaged, or saved in format 1; read source_ratio, or call fit_ratio."
            )
        return self._estimate.ratio(x)

    def _mean(self, axis: int) -> Self:
        return Result._mean(self._replace(_estimate=None), axis)  # Its parameters have no mean.


def fit_covariate_shift(
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ratio: ArrayLike | None = None,
    taus: ArrayLike | None = None,
    alphas: ArrayLike | None = None,
    ridges: ArrayLike | None = None,
    num_classes: int | None = None,
    num_folds: int = 5,
    mask: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> CovariateShiftFit:
    """Fits a linear model on labelled source rows so that it does well on the target.

    It estimates the density ratio with :func:`fit_ratio`, scores every weighting and ridge by
    importance-weighted cross-validation, and refits the best on all rows, by :func:`fit_iwls` or
    :func:`fit_logistic`. It assumes that ``y`` given ``x`` is the same in both domains. Gradients
    pass through the ratio, the losses and the refit, but not through the choice of settings.

    Args:
        x_source: Shape ``(n_source, d)``.
        y_source: Shape ``(n_source,)`` or ``(n_source, k)``; class ids if ``num_classes`` is given.
        x_target: Shape ``(n_target, d)``.
        ratio: Target density over source density at the source rows, to skip its estimation.
        taus: Candidates for :func:`flattened_weights`. By default, a grid from 0 to 1.
        alphas: Candidates for :func:`relative_weights`, in place of ``taus``. 1 is full correction;
            the RuLSIF paper and densratio use ``1 - alpha``.
        ridges: Candidates for the penalty. It acts on features standardised over the source rows,
            against a mean loss whose weights have mean 1.
        num_classes: Given, this is classification, scored by log loss. Absent, it is regression,
            scored by squared error summed over outputs.
        num_folds: The folds are those of ``kfold_masks(key, n_source, num_folds=num_folds)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        key: Draws the folds and the ratio's kernel centres. ``None`` is a fixed seed.

    Returns:
        ``predict(x)``, for classes ``predict_proba(x)``, ``ratio(x)``, ``model``, ``settings``,
        ``source_ratio``, ``weights``, ``cv``, ``diagnostics`` and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_sinc()
        >>> fit = jaxtl.fit_covariate_shift(data.x_source, data.y_source, data.x_target)
        >>> plain = jaxtl.fit_iwls(data.x_source, data.y_source)
        >>> error = lambda model: jnp.mean((model.predict(data.x_target) - data.y_target) ** 2)
        >>> bool(error(fit) < error(plain) / 2)
        True
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    n, keep = len(source.rows), source.mask
    if num_classes is None:
        y, y_origin, *_ = tables.read_outputs("y_source", y_source, n, keep)
        default_taus, default_ridges = _TAUS, _RIDGES
    else:
        num_classes = checks.count("num_classes", num_classes, 2)
        y, y_origin = checks.labels("y_source", y_source, n, num_classes, keep), None
        default_taus, default_ridges = _CLASSIFIER_TAUS, _CLASSIFIER_RIDGES
    if taus is not None and alphas is not None:
        raise ValueError("taus and alphas are two ways to temper the ratio; pass only one.")
    axis, strengths = ("tau", taus) if alphas is None else ("alpha", alphas)
    strengths = checks.setting_grid(f"{axis}s", default_taus if strengths is None else strengths, 1)
    ridges = checks.setting_grid("ridges", default_ridges if ridges is None else ridges)
    num_folds = check_num_folds(
        num_folds, n if keep is None or is_traced(keep) else int(keep.sum())
    )
    key = checks.key(key)
    limits.features("x_source", len(source.origin), num_folds * (num_classes or len(strengths) + 1))

    ratio_converged: Any = True
    estimate = None
    if ratio is None:
        estimate = tuned_ratio(source.rows, target, keep, key)
        ratio, ratio_converged = estimate.weights, estimate.info.converged
    else:
        ratio = checks.weights("ratio", ratio, n, keep)
        if is_traced(target):  # Nothing else would carry a bad target to the model.
            ratio = nan_unless(jnp.isfinite(target).all(), ratio)
    standard, cv, settings, weights = _select(
        source.rows,
        y,
        keep,
        ratio,
        strengths,
        ridges,
        key,
        axis=axis,
        num_classes=num_classes,
        num_folds=num_folds,
    )
    best = standard, y, y_origin, weights, keep, settings["ridge"]
    if num_classes is None:
        model = qr_if_needed(_refit, *best)
    else:
        model = _refit(*best, num_classes=num_classes)
    fit = CovariateShiftFit(
        model=model._placed(source),
        settings=settings,
        source_ratio=jnp.array(ratio),
        weights=weights,
        cv=cv,
        diagnostics=diagnose(source.rows, target, weights, keep)._replace(_columns=source.columns),
        info=model.info._replace(converged=model.info.converged & ratio_converged),
        _estimate=estimate and estimate._placed(source),
    )
    warn_if_low(fit.diagnostics.overlap)
    warn_if_unconverged("fit_covariate_shift", fit.info, "pass larger ridges, or enable float64")
    return fit


class _Standardized(NamedTuple):
    rows: jax.Array
    mean: jax.Array
    scale: jax.Array


@compiled
def _select(
    source: jax.Array,
    y: jax.Array,
    mask: jax.Array | None,
    ratio: jax.Array,
    strengths: jax.Array,
    ridges: jax.Array,
    key: jax.Array,
    *,
    axis: str,
    num_classes: int | None,
    num_folds: int,
) -> tuple[_Standardized, SweepResult, dict[str, jax.Array], jax.Array]:
    mean, scale = scaling.mean_and_scale(source, mask)
    x = (source - mean) / scale
    shares = rows.row_shares(source, mask)

    def candidate(strength: jax.Array) -> jax.Array:
        weights = (flatten if axis == "tau" else relativize)(ratio, strength)
        return jnp.where(shares == 0, 0, weights) / (shares @ weights)

    candidates = jax.vmap(candidate)(strengths)
    folds = Folds.create(key, len(x), mask, num_folds)
    if num_classes is None:
        losses = squared_losses(x, y, candidates, ratio, ridges, folds)
    else:
        losses = log_losses(x, y, candidates, ratio, ridges, folds, num_classes)
    valid = jnp.isfinite(strengths.sum() + ridges.sum())
    cv = SweepResult._from_grid(nan_unless(valid, losses), {axis: strengths, "ridge": ridges})
    settings, _ = cv.best()
    return _Standardized(x, mean, scale), cv, settings, candidate(settings[axis])


@compiled
def _refit(
    x: _Standardized,
    y: jax.Array,
    y_origin: Any,
    weights: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array,
    *,
    num_classes: int | None = None,
    with_qr: bool = True,
) -> Linear:
    model: Linear
    if num_classes is None:
        model = iwls(x.rows, y, y_origin, weights, mask, ridge, with_qr=with_qr)
    else:
        model = logistic(x.rows, y, weights, mask, ridge, num_classes=num_classes)
    return model._from_scaled(model.coef, model._level, x.mean, x.scale, model.info)
