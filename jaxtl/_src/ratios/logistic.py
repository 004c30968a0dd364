"""The density ratio from a linear classifier of source against target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells, rows, scaling, shards
from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows, stacked
from jaxtl._src.inputs import boundary, checks, limits
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.inputs.tables import Table
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import SEPARABLE_FIX, ridge_or_default
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.far_rows import FarRows, Stratified, stratify
from jaxtl._src.ratios.result import ClassifierRatio, finish_ratio
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.cores import composite, core
from jaxtl._src.running.devices import beside
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.fixed_point import Pair, iterate
from jaxtl._src.solvers.linear import whitening

_SAMPLE_ROWS_PER_FEATURE = 100  # Of each domain. Each step then cuts the error about sevenfold.
_SUBSAMPLE_STEPS = 15
_ROUGH_TOL = 0.3
_OWN_PULL = 0.1  # The most that the default ridge lets a row move its own log weight.
_MAX_LEVERAGE = 0.1  # So that ten sampled rows or more measure the curvature in each direction.


class LogLinear(Linear):
    """A function whose logarithm is ``x @ coef + intercept``."""

    def _at_origin(self, offset: jax.Array, rows: jax.Array) -> tuple[Self, jax.Array]:
        return self, rows + offset

    def _mean(self, axis: int) -> Self:
        return super(Linear, self)._mean(axis)  # The mean log ratio is not the mean ratio.


class LogisticRatio(ClassifierRatio, LogLinear, tag="jaxtl/logistic-ratio"):
    """A ratio whose logarithm is ``x @ coef + intercept``, except at rows with a far cell."""

    def _log_ratio(self, x: jax.Array) -> jax.Array:
        return self._affine(x)

    def _widened(self, x: Table) -> dict[str, Any]:
        if x.places is None:
            return {}
        none = np.full(2 * len(x.origin), -1, self._far.ratios.dtype)
        fields: Any = {"reach": -np.inf * none[::2], "ratios": none}
        return super()._widened(x) | {"_far": FarRows(**beside(fields, self))}


@same_row_order
@shardable
def fit_logistic_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
) -> LogisticRatio:
    """Estimates a log-linear density ratio by logistic regression of target against source.

    The classifier minimises ``mean(nll) + ridge * |w|²`` over the rows of both domains, with ``w``
    on standardised features. Its logit plus ``log(n_source / n_target)`` is the log ratio.
    Rows with a far cell are counted apart, as in :func:`fit_ratio`, unless they are sparse.

    Args:
        x_source: Shape ``(n_source, d)``, dense or sparse.
        x_target: Shape ``(n_target, d)``.
        ridge: ``None`` is ``1 / (2 * (n_source + n_target))``, which fades as the samples grow.
            With under twenty rows a feature, that would let each row lower its own weight. The
            default then grows to prevent it, and the ratio is scaled to a mean weight of 1.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Likewise.
        tol: As in :func:`fit_logistic`.
        max_steps: As in :func:`fit_logistic`.

    Returns:
        ``weights`` at the source rows, ``ratio(x)``, the ``coef`` and ``intercept`` of the log
        ratio in the data's units, and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(num_source=5000, num_target=5000, shift=1.0)
        >>> fit = jaxtl.fit_logistic_ratio(data.x_source, data.x_target)
        >>> round(fit.coef.item(), 1), round(fit.intercept.item(), 1)
        (1.0, -0.5)
    """
    weights = source_weights, target_weights
    domains = read_domains(x_source, x_target, mask, weights, sparse=True)
    if not domains.table.is_sparse:
        limits.features("x_source", min(len(domains.table.origin), domains.num_rows))
    result = boundary.run(
        logistic_ratio,
        domains.source,
        domains.target,
        checks.optional_setting("ridge", ridge),
        checks.tolerance(tol),
        max_steps=checks.count("max_steps", max_steps),
    )
    return finish_ratio("fit_logistic_ratio", result, domains, SEPARABLE_FIX)


def domain_problem(
    source: Sample, target: Sample, features: Callable[[Any], jax.Array]
) -> LogisticProblem:
    """Classifying target against source, by summed loss and a unit penalty."""
    counts = shards.stack(*(rows.row_counts(v.rows, v.counts) for v in (source, target)))
    is_target = shards.stack(jnp.zeros(len(source.rows)), jnp.ones(len(target.rows)))
    both: Any = source.rows, target.rows
    x = features(stacked(both) if isinstance(both[0], SparseRows) else shards.stack(*both))
    return LogisticProblem.create(x, is_target, 2, counts, jnp.ones(()))


@composite
def logistic_ratio(
    source: Sample, target: Sample, ridge: jax.Array | None, tol: jax.Array, *, max_steps: int
) -> LogisticRatio:
    """Of checked samples."""
    reach = far_cells.reach_of((source, target))
    near = stratify(source, target, reach)
    moments = scaling.moments(near.source, near.target, reach=reach)
    return _fit(near, source.mask, moments, ridge, tol, max_steps=max_steps)


@core
def _fit(
    near: Stratified,
    mask: jax.Array | None,
    moments: Any,
    ridge: jax.Array | None,
    tol: jax.Array,
    *,
    max_steps: int,
) -> LogisticRatio:
    source, target = near.source, near.target
    mean, scale = scaling.pooled_mean_and_scale(source, target, moments)
    n, m = source.total, target.total
    strength, wide = ridge_or_default(ridge, n + m) * (n + m), jnp.array(False)
    if ridge is None:  # A row moves its own logit by about d / 2 over the curvature.
        width = jnp.sum((moments[0][1] > 0) | (moments[1][1] > 0), dtype=float)
        needed = (width / (2 * _OWN_PULL) - (n + m) / 4) / 2
        strength, wide = jnp.maximum(strength, needed), needed > strength

    def problem(source: Sample, target: Sample) -> LogisticProblem:
        unit = domain_problem(source, target, lambda x: scaling.standardized(x, mean, scale))
        return unit._replace(penalty=strength * unit.penalty)

    (whole, widen), sparse = problem(source, target).narrowed(), isinstance(source.rows, SparseRows)

    def by_newton() -> tuple[jax.Array, Info]:  # Built here, so that it is built only if needed.
        fixed, _ = jax.lax.stop_gradient(problem(source, target)).narrowed()
        return newton.minimize(fixed, fixed.start, tol, max_steps, direction=newton.direct)

    size = _SAMPLE_ROWS_PER_FEATURE * max(len(mean), 32)
    if sparse:
        params, info = jax.lax.stop_gradient(whole).solve(tol=tol, max_steps=max_steps)
    elif len(source.rows) + len(target.rows) < 8 * size:
        params, info = by_newton()
    else:
        sample = problem(source.at_most(size), target.at_most(size))
        fixed = jax.lax.stop_gradient((sample, source, target, mean, scale, tol))
        quick = _by_subsample(*fixed, max_steps)
        params, info = rarely(~quick[1].converged, by_newton, quick)
    params = widen(newton.differentiable_minimum(whole, params))
    slopes, level = params[0, :-1], params[0, -1] + jnp.log(n / m) + near.level
    line = Linear._from_scaled(slopes, level, mean, scale, info)
    logits = source.rows @ line.coef + line._level
    lift = jnp.where(wide, near.level - jax.nn.logsumexp(logits, b=source.shares), 0)
    line = line._replace(_level=line._level + lift)
    ratio = near.far.ratio(source.rows, finite_exp(logits + lift))
    weights = jnp.where(rows.row_mask(ratio, mask), ratio, 0)
    return LogisticRatio(weights=weights, _far=near.far, **vars(line))


def _by_subsample(
    sample: LogisticProblem,
    source: Sample,
    target: Sample,
    mean: jax.Array,
    scale: jax.Array,
    tol: jax.Array,
    max_steps: int,
) -> tuple[jax.Array, Info]:
    """Newton steps with the gradient of all the rows, but the start and Hessian of a subsample.

    A step then reads the rows twice and copies none. Where the subsample misses a rare column, the
    steps diverge. Where it holds a few of its rows, they may be so short as to seem converged, so
    a row of high leverage counts as a failure too.
    """
    n, m, is_target = source.total, target.total, sample.ids
    sizes = jnp.where(
        is_target > 0, m / (sample.weights @ is_target), n / (sample.weights @ (1 - is_target))
    )
    start = sample.start.at[0, -1].set(jnp.log(m / n))
    sample = sample._replace(weights=sample.weights * sizes)
    start, rough = newton.minimize(sample, start, _ROUGH_TOL, max_steps, direction=newton.direct)
    hessian = sample.derivatives(start)[2]
    root = whitening(hessian)
    leverage = sample.curvatures(start)[0] * jnp.sum((sample.design @ root.T) ** 2, axis=1)
    trusted = rough.converged & (leverage.max() <= _MAX_LEVERAGE)
    slowest = jnp.sqrt(leverage.max())  # The Hessian's relative error in its worst direction.

    source_counts, target_counts = (rows.row_counts(v.rows, v.counts) for v in (source, target))

    def step(state: Pair) -> tuple[Pair, jax.Array]:
        params, last_change = state
        slopes = params[:-1] / scale
        level = params[-1] - mean @ slopes
        up = source_counts * jax.nn.sigmoid(source.rows @ slopes + level)
        down = target_counts * jax.nn.sigmoid(-(target.rows @ slopes + level))
        total = up.sum() - down.sum()
        # On a CPU, these sums use every core, and a product with one vector does not.
        pull = jnp.sum(up[:, None] * source.rows, 0) - jnp.sum(down[:, None] * target.rows, 0)
        gradient = jnp.append((pull - total * mean) / scale, total)
        whitened = root @ (gradient + 2 * sample.penalty * params)
        change = jnp.sqrt(whitened @ whitened / hessian[-1, -1])  # In the logits.
        rate = jnp.fmin(jnp.maximum(change / last_change, slowest), 0.9)
        return (params - whitened @ root, change), change * rate / (1 - rate)  # What is left to go.

    (params, _), info = iterate(
        step, (start[0], jnp.zeros(())), tol, min(max_steps, _SUBSAMPLE_STEPS)
    )
    return params[None], info._replace(converged=info.converged & trusted)
