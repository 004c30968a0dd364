"""Covariate-shift adaptation in one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.adaptation import learners
from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.experiments.folds import Folds, check_num_folds
from jaxtl._src.experiments.sweep_result import SweepResult
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.targets import Targets, read_targets
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.objectives.weights import flatten, relativize
from jaxtl._src.ratios.diagnostics import ShiftDiagnostics, diagnose, warn_if_low
from jaxtl._src.ratios.tuned import TunedRatio, tuned_ratio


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

    def _placed(self, x: tables.Table) -> Self:
        diagnostics = self.diagnostics._replace(_columns=x.columns)
        return self._replace(model=self.model._placed(x), diagnostics=diagnostics)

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
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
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
        tol: For :func:`fit_ratio` and a classifier's refit. ``None`` suits the float type.
        max_steps: The most Newton steps that each of those takes.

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
    y = read_targets("y_source", y_source, n, keep, num_classes)
    learner = learners.for_targets(y)
    if taus is not None and alphas is not None:
        raise ValueError("taus and alphas are two ways to temper the ratio; pass only one.")
    axis, strengths = ("tau", taus) if alphas is None else ("alpha", alphas)
    strengths = checks.setting_grid(f"{axis}s", learner.taus if strengths is None else strengths, 1)
    ridges = checks.setting_grid("ridges", learner.ridges if ridges is None else ridges)
    num_folds = check_num_folds(
        num_folds, n if keep is None or is_traced(keep) else int(keep.sum())
    )
    key, max_steps = checks.key(key), checks.count("max_steps", max_steps)
    num_matrices = num_folds * learner.num_matrices(y, len(strengths))
    limits.features("x_source", len(source.origin), num_matrices)

    estimate = None
    if ratio is None:
        domains = source.rows, target, keep, key, checks.tolerance(tol, 0.5)
        estimate = boundary.run(tuned_ratio, *domains, max_steps=max_steps)._placed(source)
        checked = estimate.weights
    else:
        checked = checks.weights("ratio", ratio, n, keep)
    fit = boundary.run(
        _fit,
        source.rows,
        y,
        target,
        keep,
        checked,
        strengths,
        ridges,
        key,
        checks.tolerance(tol),
        axis=axis,
        learner=learner,
        num_folds=num_folds,
        max_steps=max_steps,
    )
    if estimate:
        info = fit.info._replace(converged=fit.info.converged & estimate.info.converged)
        fit = fit._replace(_estimate=estimate, info=info)
    warn_if_low(fit.diagnostics.overlap)
    fix = "pass larger ridges, raise max_steps, or enable float64"
    return boundary.finish("fit_covariate_shift", fit, source, fix)


def _fit(
    source: jax.Array,
    y: Targets,
    target: jax.Array,
    mask: jax.Array | None,
    ratio: jax.Array,
    strengths: jax.Array,
    ridges: jax.Array,
    key: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
    **search: Any,
) -> CovariateShiftFit:
    x, cv, settings, weights = _select(source, y, mask, ratio, strengths, ridges, key, **search)
    model = search["learner"].refit(
        x, y, weights, mask, settings["ridge"], tol, max_steps=max_steps
    )
    return CovariateShiftFit(
        model=model,
        settings=settings,
        source_ratio=jnp.array(ratio),
        weights=weights,
        cv=cv,
        diagnostics=diagnose(source, target, weights, mask),
        info=model.info,
        _estimate=None,
    )


@compiled
def _select(
    source: jax.Array,
    y: Targets,
    mask: jax.Array | None,
    ratio: jax.Array,
    strengths: jax.Array,
    ridges: jax.Array,
    key: jax.Array,
    *,
    axis: str,
    learner: learners.Learner,
    num_folds: int,
) -> tuple[learners.Standardized, SweepResult, dict[str, jax.Array], jax.Array]:
    mean, scale = scaling.mean_and_scale(source, mask)
    x = (source - mean) / scale
    shares = rows.row_shares(source, mask)

    def candidate(strength: jax.Array) -> jax.Array:
        weights = (flatten if axis == "tau" else relativize)(ratio, strength)
        return jnp.where(shares == 0, 0, weights) / (shares @ weights)

    candidates = jax.vmap(candidate)(strengths)
    folds = Folds.create(key, len(x), mask, num_folds)
    losses = learner.score(x, y, candidates, ratio, ridges, folds)
    cv = SweepResult._from_grid(losses, {axis: strengths, "ridge": ridges})
    settings, _ = cv.best()
    return learners.Standardized(x, mean, scale), cv, settings, candidate(settings[axis])
