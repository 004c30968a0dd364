"""The default density ratio: logistic models of several kinds, chosen by held-out loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells, reductions, rows, scaling
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import boundary, checks, limits
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains, read_domains
from jaxtl._src.inputs.groups import distinct
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.ratios.candidates import BY_FIELD, KINDS, POLYNOMIAL, Basis, create_basis
from jaxtl._src.ratios.classifiers import (
    AllRows,
    Candidate,
    best_on_path,
    on_all_rows,
    sample_problem,
)
from jaxtl._src.ratios.far_rows import Stratified, stratify
from jaxtl._src.ratios.result import ClassifierRatio, finish_ratio
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers import newton

# Penalties against the summed loss, strongest first, for each kind of feature.
_STRENGTHS = np.outer(np.where(POLYNOMIAL, 1, 1e-2), np.logspace(3, -2, 11))
_TUNING_ROWS = 10_240  # Of each domain. Beyond, only each kind's best penalty meets all the rows.
_ROWS_TO_REPAY = 4096  # With fewer, a second program takes far longer to compile than it saves.
_MAX_FEATURES = 5000
_SIMPLEST_FIRST = BY_FIELD.simplicity.argsort().astype(np.int32)
_CONTENDING = 3.0  # A kind that is more nats behind on the subsample does not meet all the rows.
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


@same_row_order
def fit_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: jax.Array | None = None,
    tol: ArrayLike | None = None,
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
        target_weights: Likewise for the target.
        groups: An id of any type for each source row, such as a patient or a day. A group is held
            out whole. Exact copies of a row need no id.
        target_groups: Likewise for the target.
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
    weights = source_weights, target_weights
    domains = read_domains(x_source, x_target, mask, weights, (groups, target_groups))
    check_width(domains)
    result, _ = boundary.run(
        tuned_ratio,
        *distinct(domains.source, domains.target)[:2],
        checks.key(key),
        checks.tolerance(tol, 0.5),
        max_steps=checks.count("max_steps", max_steps),
    )
    return finish_ratio("fit_ratio", result, domains, "rescale the features or enable float64")


def check_width(domains: Domains) -> None:
    """Refuses more features than the candidates can hold."""
    fix = "reduce them first, or use fit_logistic_ratio or fit_kmm"
    if domains.num_rows > _MAX_FEATURES:
        unit = f"features and over {_MAX_FEATURES:,} rows in all"
        limits.at_most("x_source", len(domains.table.origin), unit, _MAX_FEATURES, fix)


@composite
def tuned_ratio(
    source: Sample, target: Sample, key: jax.Array, tol: jax.Array, *, max_steps: int = MAX_STEPS
) -> tuple[TunedRatio, jax.Array]:
    """Fits distinct rows. Also gives the share of the domains' entropy that the ratio explains."""
    mask, near = source.mask, stratify(source, target, far_cells.reach_of((source, target)))
    source, target = near.source, near.target
    few = source.at_most(_TUNING_ROWS), target.at_most(_TUNING_ROWS)
    basis, wanted, groups = basis_for(near, key)
    ids, strengths = np.arange(len(KINDS), dtype=np.int32), checks.narrow(_STRENGTHS)

    def tune(narrow: bool, kind: jax.Array, strengths: jax.Array) -> Candidate:
        problem = sample_problem(basis, kind, *few, narrow=narrow)
        return best_on_path(problem, groups, strengths, tol, max_steps=max_steps)

    def refit(narrow: bool, kind: jax.Array, best: Candidate) -> Candidate:
        problem = sample_problem(basis, kind, *few, narrow=narrow)
        return on_all_rows(basis, kind, (source, target), problem, best, tol, max_steps=max_steps)

    # So that the polynomial kinds do not pay for the kernel's width. It costs a second program.
    apart = 2 * (2 * len(basis.mean) + 1) < basis.width and len(few[0].rows) > _ROWS_TO_REPAY
    families = [(True, POLYNOMIAL), (False, ~POLYNOMIAL)] if apart else [(False, ids >= 0)]
    found = [
        _where_wanted(partial(tune, narrow), wanted & own, ids, strengths)
        for narrow, own in families
    ]
    if max(len(source.rows), len(target.rows)) > _TUNING_ROWS:
        wanted = _contenders(_joined(found).loss, wanted)
        found = [
            _where_wanted(partial(refit, narrow), wanted & own, ids, kinds)
            for (narrow, own), kinds in zip(families, found, strict=True)
        ]
    return _choose(basis, near, mask, few, _joined(found), wanted)


def basis_for(near: Stratified, key: jax.Array) -> tuple[Basis, jax.Array, Any]:
    """:func:`create_basis` of the rows that are used for tuning."""
    few = near.source.at_most(_TUNING_ROWS), near.target.at_most(_TUNING_ROWS)
    return create_basis(*few, scaling.moments(near.source, near.target, reach=near.far.reach), key)


def _where_wanted(fn: Callable[..., Candidate], wanted: jax.Array, *items: Any) -> Candidate:
    """Stacks ``fn`` over the kinds. The entry of one that is not wanted is not to be read."""
    shapes = jax.eval_shape(fn, *jax.tree.map(itemgetter(0), items))

    def skip(*_: Any) -> Candidate:
        return jax.tree.map(jnp.zeros_like, shapes)

    return jax.lax.map(lambda p: jax.lax.cond(p[0], fn, skip, *p[1]), (any_in_batch(wanted), items))


def _joined(families: list[Candidate]) -> Candidate:
    """Each kind's entry from its own family, with a narrow one's parameters padded."""
    if len(families) == 1:
        return families[0]
    narrow, wide = families
    extra = np.zeros(
        (len(KINDS), 1, wide.params.shape[2] - narrow.params.shape[2]), wide.params.dtype
    )
    params = jnp.concatenate([narrow.params[..., :-1], extra, narrow.params[..., -1:]], axis=2)
    return jax.tree.map(
        lambda a, b: jnp.where(POLYNOMIAL.reshape(-1, *[1] * (a.ndim - 1)), a, b),
        narrow._replace(params=params),
        wide,
    )


@core
def _contenders(losses: jax.Array, wanted: jax.Array) -> jax.Array:
    return wanted & ~(losses > jnp.min(losses, where=wanted, initial=jnp.inf) + _CONTENDING)


@core
def _choose(
    basis: Basis,
    near: Stratified,
    mask: jax.Array | None,
    few: tuple[Sample, Sample],
    kinds: Candidate,
    wanted: jax.Array,
) -> tuple[TunedRatio, jax.Array]:
    source, target = near.source, near.target
    good_enough = jnp.min(kinds.loss, where=wanted, initial=jnp.inf) + _MARGIN
    order = jnp.asarray(_SIMPLEST_FIRST)
    kind = order[jnp.argmax((wanted & (kinds.loss <= good_enough))[order])]
    best = jax.tree.map(lambda field: field[kind], kinds)
    params = best.params
    if basis.width > len(few[0].rows) + len(few[1].rows):
        problem, widen = sample_problem(basis, kind, *few).narrowed()
        problem = problem._replace(penalty=best.strength * problem.penalty)
        params = widen(newton.differentiable_minimum(problem, params))
    else:
        sample = sample_problem(basis, kind, *few)
        whole = AllRows.create(basis, kind, source, target, sample, best.strength)
        params = newton.differentiable_minimum(whole, params)
    coef = jnp.where(good_enough >= _UNIFORM_LOSS, 0, params[0, :-1])

    log_ratio = jnp.where(source.keep, basis.logits(source.rows, kind, coef), -jnp.inf)
    top = reductions.largest(log_ratio)
    total = rows.row_counts(log_ratio, source.counts) @ jnp.exp(log_ratio - top)
    level = near.level - top - jnp.log(total / source.total)
    weights = near.far.ratio(source.rows, jnp.exp(log_ratio + level))
    ratio = TunedRatio(
        weights=jnp.where(rows.row_mask(weights, mask), weights, 0),
        _far=near.far,
        info=best.info,
        _basis=basis,
        _kind=kind,
        _coef=coef,
        _level=level,
    )
    n, m = source.total, target.total
    return ratio, -best.loss / (n * jnp.log(1 + m / n) + m * jnp.log(1 + n / m))
