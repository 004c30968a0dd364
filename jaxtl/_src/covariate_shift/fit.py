"""Covariate-shift adaptation in one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells, reductions, rows, scaling
from jaxtl._src.base.results import Info, Result, flag_field, row_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import array_module
from jaxtl._src.covariate_shift import learners
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains, read_domains
from jaxtl._src.inputs.groups import distinct
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.targets import Targets, Weighted, mask_huge_unweighted, read_targets
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.objectives.weights import flatten, relativize
from jaxtl._src.ratios import tuned
from jaxtl._src.ratios.diagnostics import ShiftDiagnostics, diagnose
from jaxtl._src.ratios.logistic import LogisticRatio, logistic_ratio
from jaxtl._src.ratios.support import Support, measure_support
from jaxtl._src.ratios.trust import Trust
from jaxtl._src.ratios.tuned import TunedRatio
from jaxtl._src.running.cores import composite, core
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.validation.folds import Folds, check_num_folds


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
    _estimate: TunedRatio | LogisticRatio | None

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
        gaps = {k: x.widened(v) for k, v in vars(self.diagnostics).items() if "imbalance" in k}
        diagnostics = self.diagnostics._replace(**gaps, _columns=x.columns)
        return self._replace(model=self.model._placed(x), diagnostics=diagnostics)

    def _mean(self, axis: int) -> Self:
        return Result._mean(self._replace(_estimate=None), axis)  # Its parameters have no mean.


@same_row_order
def fit_covariate_shift(
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ratio: ArrayLike | None = None,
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
        x_source: Shape ``(n_source, d)``. Sparse rows get :func:`fit_logistic_ratio`'s ratio.
        y_source: Shape ``(n_source,)`` or ``(n_source, k)``; class ids if ``num_classes`` is given.
        x_target: Shape ``(n_target, d)``.
        ratio: Target density over source density at the source rows, to skip its estimation.
        taus: Candidates for :func:`flattened_weights`. By default, a grid from 0 to 1.
        alphas: Candidates for :func:`relative_weights`, in place of ``taus``. 1 is full correction;
            the RuLSIF paper and densratio use ``1 - alpha``.
        ridges: Candidates for the penalty. It acts on features standardised over the source rows,
            against a mean loss whose weights have mean 1.
        tau: One value in place of ``taus``, so that ``settings`` can be passed back.
        alpha: Likewise for ``alphas``.
        ridge: Likewise for ``ridges``.
        num_classes: Given, this is classification, scored by log loss. Absent, it is regression,
            scored by squared error summed over outputs.
        num_folds: The folds are those of ``kfold_masks(key, n_source, num_folds=num_folds)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Likewise.
        groups: Of rows that validate together, as in :func:`fit_ratio`.
        target_groups: Likewise.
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
    weights = source_weights, target_weights
    domains = read_domains(x_source, x_target, mask, weights, (groups, target_groups), sparse=True)
    table, padding, n = domains.table, domains.padding, domains.num_source
    y = read_targets("y_source", y_source, n, table.mask, num_classes)
    learner = learners.for_targets(y)
    taus, alphas = _candidates("tau", tau, taus, 1), _candidates("alpha", alpha, alphas, 1)
    ridges = _candidates("ridge", ridge, ridges, np.inf)
    if taus is not None and alphas is not None:
        raise ValueError("taus and alphas are two ways to temper the ratio; pass only one.")
    axis, strengths = ("tau", taus) if alphas is None else ("alpha", alphas)
    strengths = checks.setting_grid(f"{axis}s", learner.taus if strengths is None else strengths, 1)
    ridges = checks.setting_grid("ridges", learner.ridges if ridges is None else ridges)
    num_folds = check_num_folds(num_folds, n, domains.source.mask, domains.source.groups)
    key, max_steps = checks.key(key), checks.count("max_steps", max_steps)
    num_matrices = num_folds * learner.num_matrices(y, len(strengths))
    if not table.is_sparse:
        limits.features("x_source", min(len(table.origin), padding.size), num_matrices)
        if ratio is None:
            tuned.check_width(domains)
    given = None if ratio is None else padding(checks.weights("ratio", ratio, n, table.mask))
    both = domains.source, domains.target
    *merged, copies = distinct(*(v.sketched() for v in both))
    samples = (v._replace(rows=own.rows) for v, own in zip(merged, both, strict=True))
    source, y = _trainable(domains, padding(y), given)
    fit, trust = boundary.run(
        _fit,
        source._replace(groups=copies),
        y,
        both,
        (*samples, key, checks.tolerance(tol, 0.5)) if given is None else given,
        (strengths, ridges),
        key,
        checks.tolerance(tol),
        axis=axis,
        learner=learner,
        num_folds=num_folds,
        max_steps=max_steps,
    )
    estimate = fit._estimate and fit._estimate._fitted_on(domains)
    fit = padding.trim(fit)._replace(_estimate=estimate)
    trust.warn("fit_covariate_shift could not validate its settings for the whole target")
    fix = "pass larger ridges, raise max_steps, or enable float64"
    return boundary.finish("fit_covariate_shift", fit, table, fix)


def _candidates(name: str, one: ArrayLike | None, many: ArrayLike | None, high: float) -> Any:
    if one is not None and many is not None:
        raise ValueError(f"{name} fixes what {name}s would choose from; pass only one.")
    return many if one is None else checks.setting(name, one, high)


def _trainable(domains: Domains, y: Targets, ratio: jax.Array | None) -> tuple[Sample, Targets]:
    """The source less any huge rows of weight zero."""
    source = domains.source
    if (weights := source.weights if ratio is None else ratio) is None:
        return source, y
    _, y, _, keep = mask_huge_unweighted(Weighted(source.rows, y, weights, source.mask))
    if keep is not None and source.weights is not None:
        source = source._replace(weights=array_module(source, keep).where(keep, source.weights, 0))
    return source._replace(mask=keep), y


@composite
def _fit(
    source: Sample,
    y: Targets,
    domains: tuple[Sample, Sample],
    ratio: Any,
    grid: tuple[jax.Array, jax.Array],
    key: jax.Array,
    tol: jax.Array,
    *,
    axis: str,
    learner: learners.Learner,
    num_folds: int,
    max_steps: int,
) -> tuple[CovariateShiftFit, Trust]:
    """``ratio`` is the ratio at the source rows, or the arguments with which to estimate it."""
    estimate: Any = None
    explained, sparse = checks.narrow(np.zeros(())), isinstance(source.rows, SparseRows)
    if isinstance(ratio, tuple):
        estimate, explained = (_linear_ratio if sparse else tuned.tuned_ratio)(
            *ratio, max_steps=max_steps
        )
        ratio = estimate.weights
    reach = far_cells.reach_of(domains)
    source = source if sparse else _without_unmatched(source, ratio, reach)
    (moments,) = scaling.moments(source, reach=reach)
    x, (scaled, unit), candidates, folds, counts = _prepare(
        source, y, moments, ratio, grid[0], key, axis=axis, num_folds=num_folds
    )
    losses = learner.score(x.rows, scaled, candidates, ratio, grid[1], folds, counts)
    support = measure_support(*(v.sketched() for v in domains))
    trust, cv, settings, weights = _select(
        source, (ratio, explained), support, grid, losses, unit, axis=axis
    )
    model = learner.refit(x, y, weights, source.counts, settings["ridge"], tol, max_steps=max_steps)
    fit = CovariateShiftFit(
        model=model,
        settings=settings,
        source_ratio=ratio,
        weights=weights,
        cv=cv,
        diagnostics=diagnose(*domains, weights, support),
        reliable=trust.reliable,
        info=model.info._and(estimate.info.converged) if estimate else model.info,
        _estimate=estimate,
    )
    return fit, trust


def _linear_ratio(
    source: Sample, target: Sample, _: jax.Array, tol: jax.Array, *, max_steps: int
) -> tuple[LogisticRatio, jax.Array]:
    """As ``tuned_ratio``. Its ridge keeps a row from moving its own logit, so none is held out."""
    fit = logistic_ratio(source, target, None, tol, max_steps=max_steps)
    return fit, _explained(fit, source, target)


@core
def _explained(fit: LogisticRatio, source: Sample, target: Sample) -> jax.Array:
    n, m = source.total, target.total
    first, second = (v.rows @ fit.coef + fit._level + jnp.log(m / n) for v in (source, target))
    loss = n * source.shares @ jax.nn.softplus(first) + m * target.shares @ jax.nn.softplus(-second)
    return 1 - loss / (n * jnp.log(1 + m / n) + m * jnp.log(1 + n / m))


@core
def _without_unmatched(source: Sample, ratio: jax.Array, reach: jax.Array) -> Sample:
    """Masks the far rows whose ratio is zero, which would otherwise be fitted at ``tau = 0``."""
    return source.only((ratio != 0) | ~reductions.some(far_cells.is_far(source.rows, reach), 1))


def _tempered(source: Sample, ratio: jax.Array, strength: jax.Array, axis: str) -> jax.Array:
    weights = (flatten if axis == "tau" else relativize)(ratio, strength)
    return jnp.where(source.keep, weights, 0) / (source.shares @ weights)


@core
def _prepare(
    source: Sample,
    y: Targets,
    moments: tuple[jax.Array, jax.Array],
    ratio: jax.Array,
    strengths: jax.Array,
    key: jax.Array,
    *,
    axis: str,
    num_folds: int,
) -> tuple[learners.Standardized, tuple[Targets, jax.Array], jax.Array, Folds, jax.Array]:
    return (
        learners.Standardized.create(source, *moments),
        y.rescaled(),
        jax.vmap(lambda strength: _tempered(source, ratio, strength, axis))(strengths),
        Folds.create(key, len(ratio), source.mask, num_folds, source.groups),
        rows.row_counts(ratio, source.counts),
    )


@core
def _select(
    source: Sample,
    estimate: tuple[jax.Array, jax.Array],
    support: Support,
    grid: tuple[jax.Array, jax.Array],
    losses: jax.Array,
    unit: jax.Array,
    *,
    axis: str,
) -> tuple[Trust, SweepResult, dict[str, jax.Array], jax.Array]:
    trust, (strengths, ridges) = Trust.create(source, *estimate, support), grid
    losses, plain = losses[..., 0], jax.lax.stop_gradient(losses[..., 1])
    cv = SweepResult._from_grid(losses, {axis: strengths, "ridge": ridges})
    # A mean of k squared errors has a relative standard error of about sqrt(2 / k).
    margin = jnp.where(trust.validates, 0, jnp.sqrt(2 / trust.effective_size))
    tied = losses <= (1 + margin) * jnp.nanmin(losses)
    least = jnp.min(jax.lax.stop_gradient(strengths), where=tied.any(axis=1), initial=1)
    tied &= strengths[:, None] == least
    # Of those, the largest ridge that costs all the rows no more than a standard error.
    cost = jnp.maximum(
        plain, (1 + jnp.sqrt(2 / trust.num_rows)) * jnp.nanmin(plain, 1, keepdims=True)
    )
    safest = tied & (cost == cost.min(where=tied, initial=jnp.inf))
    settings, _ = cv.best(lambda _: jnp.where(safest, ridges, jnp.nan), maximize=True)
    cv = cv._replace(value=losses * unit * unit)
    return trust, cv, settings, _tempered(source, estimate[0], settings[axis], axis)
