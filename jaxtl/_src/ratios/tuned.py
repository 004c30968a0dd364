"""The default density ratio: logistic models of several kinds, chosen by held-out loss."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxtl._src.base import rows
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.rows import Sample, distinct, entry
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.ratios.candidates import BY_FIELD, KINDS, POLYNOMIAL, Basis, create_basis
from jaxtl._src.ratios.classifiers import Candidate, DomainClassifier, Part, best_on_path
from jaxtl._src.ratios.far_rows import Stratified, stratify
from jaxtl._src.ratios.result import ClassifierRatio, warn_of_ratio
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.linear import row_space

# Penalties against the summed loss, strongest first, for each kind of feature.
_STRENGTHS = np.outer(np.where(POLYNOMIAL, 1, 1e-2), np.logspace(3, -2, 11))
_TUNING_ROWS = 10_240  # Of each domain. Beyond, only the best candidate meets all the rows.
_MAX_FEATURES = 5000
_UNIFORM_LOSS = 1.0  # Held out, a constant model loses a nat for its one parameter.
_MARGIN = 1.0  # The simplest kind within this many nats of the best summed loss wins.


class TunedRatio(ClassifierRatio, tag="jaxtl/tuned-ratio"):
    """The ratio that :func:`fit_ratio` chose.

    Attributes:
        weights: The ratio at the source rows, with mean 1; zero at masked rows.
        info: How the chosen candidate's solver ended.
    """

    info: Info
    _basis: Basis = given_field()
    _kind: jax.Array
    _coef: jax.Array
    _level: jax.Array

    @property
    def kind(self) -> Any:
        """The candidate that won, or for a batch an array of them. It is read on the host.

        It is ``"uniform"``, ``"linear"``, ``"quadratic"``, ``"kernel"``, ``"shifted columns"``,
        ``"linear in ranks"`` or ``"quadratic in ranks"``.
        """
        if is_traced(self._kind, self._coef):
            raise TypeError(
                "kind is text; return the fit from jit, vmap or sweep, and read it then."
            )
        names = np.where(
            np.any(np.asarray(self._coef), -1), BY_FIELD.name[np.asarray(self._kind)], "uniform"
        )
        return names if names.ndim else names.item()

    def _log_ratio(self, x: jax.Array) -> jax.Array:
        return self._basis.logits(x, self._kind, self._coef) + self._level


def check_width(call: Call) -> None:
    """Refuses more features than the candidates can hold."""
    fix = "reduce them first, or use fit_logistic_ratio or fit_kmm"
    if call.all_rows > _MAX_FEATURES:
        unit = f"features and over {_MAX_FEATURES:,} rows in all"
        limits.at_most("x_source", call.width, unit, _MAX_FEATURES, fix)


@public(
    Rows(scaled=True, copies=True),
    check=check_width,
    report=warn_of_ratio,
    fix="rescale the features or enable float64",
    jit=composite,
    tol=partial(checks.tolerance, power=0.5),
)
def fit_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
) -> TunedRatio:
    """Estimates the density ratio, target over source, with nothing to tune.

    The candidates are uniform weights, and logistic classifiers of target against source on
    linear features, quadratic ones, kernel features of whole rows and kernel features of the few
    columns that shifted most, each along a path of ridges. Columns with long tails are also tried
    as ranks. The one with the lowest leave-one-out
    log loss wins, but a richer kind must win by a nat. The features' units and offsets do not
    matter, and time and memory are linear in the rows. Gradients pass through the chosen
    candidate, not through the choice.

    Rows with a cell far from the rest of its column are counted apart: their ratio is the target's
    share of such rows over the source's. If that is zero, a warning names them.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Design or survey weights: the source is its weighted sample, and a whole
            weight is that many copies of the row. The result is still the ratio alone, so train
            with ``source_weights * weights``. A row of weight zero is masked.
        target_weights: Survey weights for the target's rows.
        groups: An id of any type for each source row, such as a patient or a day. A group is held
            out whole. Exact copies of a row need no id.
        target_groups: A group id for each target row.
        key: Draws the kernel centres. ``None`` is a fixed seed.
        tol: The relative change in the logits at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take for each candidate.

    Returns:
        ``weights`` at the source rows, with mean 1, ``ratio(x)`` on the same scale, the ``kind``
        of candidate that won, and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(shift=1.0)
        >>> fit = jaxtl.fit_ratio(data.x_source, data.x_target)
        >>> bool(jnp.corrcoef(fit.weights, data.ratio)[0, 1] > 0.95)
        True
    """
    return tuned_ratio(x_source, x_target, key, tol, max_steps)[0]


def tuned_ratio(
    source: Sample, target: Sample, key: jax.Array, tol: Any = None, max_steps: int = MAX_STEPS
) -> tuple[TunedRatio, jax.Array]:
    """Fits samples that have their scales, and gives the share of their entropy explained."""
    tol = checks.tolerance("tol", None, 0.5) if tol is None else tol
    near, few = tuning_rows(source, target)
    basis, wanted = create_basis(*few, key)
    kinds = np.arange(len(KINDS), dtype=np.int32), checks.narrow(_STRENGTHS), wanted
    found = jax.lax.map(lambda kind: _tune(basis, few, tol, *kind, max_steps=max_steps), kinds)
    return _choose(basis, near, few, found, tol, max_steps=max_steps)


def tuning_rows(source: Sample, target: Sample) -> tuple[Stratified, tuple[Sample, Sample]]:
    """The distinct rows with the far ones set apart, and as many of the rest as tuning uses."""
    near = stratify(*distinct(source, target))
    return near, (near.source.at_most(_TUNING_ROWS), near.target.at_most(_TUNING_ROWS))


def _classifier(
    basis: Basis, kind: jax.Array, source: Sample, target: Sample, strength: Any
) -> DomainClassifier:
    features, log_odds = Partial(Basis.features, basis, kind), jnp.log(target.total / source.total)
    return DomainClassifier.create((Part.pooled(source, target),), features, strength, log_odds)


@core
def _tune(
    basis: Basis,
    few: tuple[Sample, Sample],
    tol: jax.Array,
    kind: jax.Array,
    strengths: jax.Array,
    wanted: jax.Array,
    *,
    max_steps: int,
) -> Candidate:
    """Walks one kind's path, on features that are computed once. An unwanted one has no path."""
    problem, span = _classifier(basis, kind, *few, None), None
    (part,), groups = problem.parts, rows.pooled_groups(*few)
    x = basis.features(kind, part.rows)
    if x.shape[1] > len(x):  # The fit lies in the rows' span.
        span = row_space(rows.masked(x, part.counts))
        x = x @ span
    start, part = problem.start[-x.shape[1] - 1 :], part._replace(rows=x)
    part, tol, span = jax.lax.stop_gradient((part, tol, span))
    best = best_on_path(
        DomainClassifier((part,), None, tol, start), wanted, strengths, groups, tol, max_steps
    )
    if span is None:
        return best
    return best._replace(params=jnp.append(span @ best.params[:-1], best.params[-1]))


@core
def _choose(
    basis: Basis,
    near: Stratified,
    few: tuple[Sample, Sample],
    kinds: Candidate,
    tol: jax.Array,
    *,
    max_steps: int,
) -> tuple[TunedRatio, jax.Array]:
    source, target, good_enough = near.source, near.target, kinds.loss.min() + _MARGIN
    simplicity = BY_FIELD.simplicity.astype(np.int32)
    kind = jnp.where(kinds.loss <= good_enough, simplicity, len(KINDS)).argmin().astype(jnp.int32)
    loss, strength, params, info = jax.tree.map(partial(entry, index=kind), kinds)
    problem, sampled = (_classifier(basis, kind, *v, strength) for v in ((source, target), few))
    if max(len(source.rows), len(target.rows)) > _TUNING_ROWS:
        if rows.pooled_groups(*few) is not None:  # More rows of the same groups say little more.
            growth = (source.total + target.total) / (few[0].total + few[1].total)
            problem = problem._replace(strength=growth * strength)
        fixed, tol = jax.lax.stop_gradient((problem, tol))
        end, info = fixed.descend(params + problem.start - sampled.start, tol, max_steps)
        params = end.params(tol)
    coef = jnp.where(
        good_enough >= _UNIFORM_LOSS, 0, newton.differentiable_minimum(problem, params)[:-1]
    )
    logits = basis.logits(source.rows, kind, coef)
    level = near.level - source.log_mean_exp(logits)
    ratio = TunedRatio(
        weights=near.weights(logits + level),
        _far=near.far,
        info=info,
        _basis=basis,
        _kind=kind,
        _coef=coef,
        _level=level,
    )
    return ratio, -loss / entropy(few[0].total, few[1].total)


def entropy(n: jax.Array, m: jax.Array) -> jax.Array:
    """The summed log loss of the constant model, for so many rows of each domain."""
    return n * jnp.log(1 + m / n) + m * jnp.log(1 + n / m)
