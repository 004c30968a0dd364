"""A nonlinear model for tables: kernel ridge regression that learns which columns matter."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import default_tolerance, divide_or_zero, unit_of
from jaxtl._src.base.results import Info, row_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.base.tracing import all_finite
from jaxtl._src.geometry.centers import neighbor_means
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.groups import copy_groups
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models import learned_kernel
from jaxtl._src.models.calibration import Calibration, calibrated
from jaxtl._src.models.classifier import RowClassifier
from jaxtl._src.models.learned_kernel import LearnedKernel, Nystrom, Squash, nystrom, relearn
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers.fixed_point import Pair
from jaxtl._src.validation.folds import NUM_FOLDS, Folds, best_elsewhere, check_num_folds

# Over the effective number of rows.
_RIDGES = np.array([30, 10, 3, 1, 0.2, 0.02])
_LINEAR_RIDGES = np.array([1e5, 1e4, 3e3, 1e3, 300, 100, 30, 10, 1, 0.01])
_ROUND_ROWS = 4096
_SHARPNESS = 5.0  # Takes fitted one-hot labels to rough logits.


class KernelModel(RowFunction):
    """What :func:`fit_kernel_model` returns.

    Attributes:
        held_out: For each row, the prediction of a fit without its fold, which learnt its own
            metric; for classes, probabilities. It is zero at masked rows, and means nothing at
            a row that no fold scores.
        relevance: Each column's share of the fit's mean squared slope, on standardised columns.
        ridge: As given or chosen.
        info: Whether the fit is finite; for classes, how its calibration ended.
    """

    held_out: jax.Array = row_field()
    relevance: jax.Array
    ridge: jax.Array
    info: Info
    _squash: Squash
    _kernel: LearnedKernel | None
    _coef: jax.Array
    _level: jax.Array

    def _outputs(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array) -> jax.Array:
            return learned_kernel.features(self._kernel, self._squash.apply(x)) @ self._coef

        return (
            blocks.map_rows(jax.checkpoint(block), blocks.size(len(self._coef), blocks.ROWS), x)
            + self._level
        )


class KernelRegressor(KernelModel, tag="jaxtl/kernel-regressor"):
    """A nonlinear regression model."""

    def predict(self, x: ArrayLike) -> jax.Array:
        """Predictions of shape ``(n,)`` or ``(n, k)``, as ``y`` had."""
        return self._evaluate(KernelModel._outputs, x)


class KernelClassifier(KernelModel, RowClassifier, tag="jaxtl/kernel-classifier"):
    """A nonlinear classifier with calibrated probabilities."""

    _calibration: jax.Array

    def _logits(self, rows: jax.Array) -> jax.Array:
        return calibrated(self._calibration, _SHARPNESS * self._outputs(rows))


def _check(call: Call) -> None:
    limits.features("x", call.width + min(call["num_centers"], call.num_rows), NUM_FOLDS)
    check_num_folds(call)


@public(Rows(copies=True), check=_check, fix="raise ridge, or enable float64", jit=composite)
def fit_kernel_model(
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_classes: int | None = None,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
    groups: Any = None,
    folds: tuple[ArrayLike, ArrayLike] | None = None,
    ridge: ArrayLike | None = None,
    slack: ArrayLike = 0.0,
    mixing: ArrayLike = 0.0,
    num_rounds: int = 4,
    num_centers: int = 512,
    key: OrDefault = None,
) -> KernelRegressor | KernelClassifier:
    """A nonlinear model with nothing to tune, which takes row weights and finds what matters.

    It is ridge regression on a Laplace kernel plus a linear one. The kernel's metric is learnt from
    the fit's own gradient, as in a recursive feature machine. Units and long tails do not matter,
    and time and memory are linear in the rows. Classes are fitted as one-hot columns, and then
    calibrated on held-out predictions. Gradients pass through all but the choice of centres and
    ridge.

    Args:
        x: Shape ``(n, d)``; see :func:`fit_table_encoder`.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids.
        num_classes: Given for classification.
        weights: Non-negative, shape ``(n,)``. Only their proportions matter.
        mask: Booleans. False rows are left out, and may hold NaN.
        groups: An id for each row. The five folds are those of :func:`kfold_masks` with ``key``.
        folds: In their place, two boolean arrays of shape ``(num_folds, n)``: the rows that each
            fold trains on, and those that it scores. A row is scored once at most.
        ridge: Against the weighted mean squared error. ``None`` is chosen by those folds.
        slack: The largest ridge is chosen whose loss is within this share of the least.
        mixing: From 0, which learns a scale for each column, to 1, which learns any linear map.
        num_rounds: How many times to learn the metric, on at most 4,096 rows.
        num_centers: The kernel's rank. Zero gives a linear model of the standardised columns.
        key: Draws the centres and the folds. ``None`` is a fixed seed.

    Returns:
        ``predict(x)``, for classes ``predict_proba(x)`` and ``logits(x)``, ``held_out``,
        ``relevance``, ``ridge`` and ``info``.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (250, 5))
        >>> model = jaxtl.fit_kernel_model(x, jnp.sin(2 * x[:, 3]))
        >>> model.relevance.argmax().item(), round(model.predict([[0, 0, 0, 0.8, 0]]).item(), 1)
        (3, 1.0)
    """
    num_centers = min(num_centers, len(x.rows))
    (plain,) = with_scales(Sample(x.rows, weights != 0))
    squash, z, units = _standardize(x._replace(weights=weights), plain, y, tails=num_centers > 0)
    roles, draws = _draw(x._replace(rows=y.values), folds, key)  # type: ignore[arg-type]
    drawn = _drawn(z, draws, count=num_centers) if num_centers else None

    def fit(held_out: jax.Array, role: Pair) -> tuple[jax.Array, _Fold]:
        basis, importance, train = Nystrom(None, None), None, role[0]
        if drawn is not None:  # The metric sees the labels, so each fold learns its own.
            few, few_y, importance = _for_rounds(z, units.y, train)
            importance = jax.lax.fori_loop(
                0,
                num_rounds,
                lambda _, now: relearn(nystrom(drawn[0], now), few, few_y, mixing),
                importance,
            )
            basis = nystrom(_means(*drawn, importance), importance)
        return _fit_ridges(basis, importance, z, units.y, role, ridge, held_out)

    num_ridges = 1 if ridge is not None else len(_RIDGES if num_centers else _LINEAR_RIDGES)
    held_out, fits = jax.lax.scan(fit, jnp.zeros((num_ridges, *units.y.shape)), roles)
    model = _assemble(z, y, squash, units, roles[1], held_out, fits, slack)
    if not num_classes:
        return KernelRegressor(**vars(model))
    params, p, info = calibrate(model.held_out, y.values, weights, roles[1])
    changes: Any = {"held_out": x.masked(p), "_calibration": params}
    return KernelClassifier(**vars(model) | changes | {"info": info._and(model.info.converged)})


@core
def calibrate(
    scores: jax.Array, ids: jax.Array, weights: jax.Array, trains: jax.Array
) -> tuple[jax.Array, jax.Array, Info]:
    """For held-out fits of one-hot labels: the calibration, held-out probabilities and ``Info``.

    ``trains`` says which rows train each fold, and last the whole. A row's probabilities are
    calibrated without its fold. A row that every fold trains on is not used.
    """
    counts = rows.to_effective_size(jnp.where(trains.all(axis=0), 0, weights))

    def fit(train: jax.Array) -> tuple[jax.Array, Info]:
        problem = Calibration(_SHARPNESS * scores, ids, jnp.where(train, counts, 0))
        return problem.solve(default_tolerance() ** 0.5, MAX_STEPS)

    params, info = jax.lax.map(fit, trains)
    own = jax.vmap(probabilities)(params[trains.argmin(axis=0)], scores)
    return params[-1], own, jax.tree.map(lambda leaf: leaf[-1], info)


@core
def probabilities(calibration: jax.Array, scores: jax.Array) -> jax.Array:
    """Turns fitted one-hot labels into calibrated probabilities."""
    return jnp.exp(calibrated(calibration, _SHARPNESS * scores))


class _Fold(NamedTuple):
    """The fits to some of the rows, at each ridge. Their outputs are about ``level``."""

    kernel: LearnedKernel | None
    importance: jax.Array | None
    ridges: jax.Array
    coefs: jax.Array
    level: jax.Array


class _Units(NamedTuple):
    """The outputs, as columns less ``mean`` over ``scale``."""

    y: jax.Array
    mean: jax.Array
    scale: jax.Array


@core
def _standardize(
    sample: Sample, plain: Sample, y: Targets, *, tails: bool
) -> tuple[Squash, Sample, _Units]:
    squash, mean = Squash.create(plain, tails), sample.shares @ y.columns
    values = plain.masked(y.columns - mean)
    scale = unit_of(values, None if y.num_classes else 0)
    return (
        squash,
        Sample(squash.apply(sample.rows), sample.mask, sample.weights),
        _Units(values / scale, mean, scale),
    )


@core
def _draw(labels: Sample, given: jax.Array | None, key: jax.Array) -> tuple[Pair, jax.Array]:
    """Which rows each fold and then the whole trains on, and does not score; and uniform draws."""
    n, ranks = len(labels.rows), jnp.cumsum(labels.keep, dtype=jnp.int32) - 1
    draws = jax.random.uniform(jax.random.fold_in(key, 1), (n,), jnp.float32)[ranks].astype(float)
    if given is not None:
        trains, others = jnp.pad(
            jnp.stack([given > 0, given >= 0]), ((0, 0), (0, 1), (0, 0)), constant_values=True
        )
        return (trains, others), draws
    ids = Folds.create(key, n, labels.mask, NUM_FOLDS, copy_groups(labels, labels.rows)).ids
    trains = ids != np.arange(NUM_FOLDS + 1, dtype=np.int32)[:, None]
    return (trains, trains), draws


@core
def _drawn(z: Sample, draws: jax.Array, *, count: int) -> tuple[Sample, Sample]:
    """Centres, drawn in proportion to one plus the weight; and a larger draw that holds them."""
    shares = jax.lax.stop_gradient(z.shares)
    race = jnp.where(
        shares > 0, jnp.log1p(-draws) / (1 + shares * jnp.sum(shares > 0, dtype=float)), -jnp.inf
    )
    times, chosen = jax.lax.top_k(race.astype(jnp.float32), min(len(race), max(count, _ROUND_ROWS)))
    pool, real = z.rows[chosen], times > -jnp.inf
    return Sample(pool[:count], real[:count]), Sample(pool, real)


@core
def _means(centers: Sample, pool: Sample, importance: jax.Array) -> Sample:
    """The centres that the model keeps: means of rows that are alike in the columns that matter."""
    scale = jax.lax.rsqrt(jnp.diag(jax.lax.stop_gradient(importance)) + 1e-4 / len(importance))
    return centers._replace(rows=neighbor_means(centers.rows, pool.rows, pool.keep, scale))


@core
def _for_rounds(z: Sample, y: jax.Array, train: jax.Array) -> tuple[Sample, jax.Array, jax.Array]:
    """The rows and labels that the metric is learnt on, and the metric to start from."""
    shares, d = z.shares, z.rows.shape[1]
    # If one fold holds all the weight, it has no labels to learn from.
    empty = ~jnp.any(train & (shares > 0))
    z, y = z.only(train | empty), jnp.where(empty, 0, y)
    y -= z.shares @ y
    if len(y) > _ROUND_ROWS:
        z, y = z.at_most(_ROUND_ROWS), z._replace(rows=y).at_most(_ROUND_ROWS).rows
    return z, y, jnp.eye(d) / d


@core
def _fit_ridges(
    basis: Nystrom,
    importance: jax.Array | None,
    z: Sample,
    y: jax.Array,
    role: Pair,
    ridge: jax.Array | None,
    held_out: jax.Array,
) -> tuple[jax.Array, _Fold]:
    """Fits the training rows, and writes its predictions at the scored ones into ``held_out``."""
    grid = jnp.asarray(_LINEAR_RIDGES if basis.kernel is None else _RIDGES, float)
    ridges = grid * (z.shares @ z.shares) if ridge is None else ridge[None]
    shares = jnp.where(role[0], z.shares, 0)
    level = divide_or_zero(shares @ y, shares.sum())

    def gram(z: jax.Array, y: jax.Array, shares: jax.Array) -> jax.Array:
        design = basis.design(z)
        return design.T * shares @ jnp.hstack([design, y])

    size = blocks.size(basis.design(z.rows[:1]).shape[1], blocks.ROWS)
    sums = blocks.sum_rows(gram, size, z.rows, y - level, shares)
    matrix, b = jnp.split(sums, [len(sums)], axis=1)
    coefs = blocks.map_items(lambda ridge: basis.solve(matrix, ridge, b), ridges, 2 * matrix.size)

    def predict(z: jax.Array) -> jax.Array:
        return jnp.einsum("np,rpk->nrk", learned_kernel.features(basis.kernel, z), coefs) + level

    found = blocks.map_rows(jax.checkpoint(predict), size, z.rows).swapaxes(0, 1)
    fold = _Fold(basis.kernel, importance, ridges, coefs, level)
    return jnp.where(role[1][:, None], held_out, found), fold


@core
def _assemble(
    sample: Sample,
    y: Targets,
    squash: Squash,
    units: _Units,
    others: jax.Array,
    held_out: jax.Array,
    folds: _Fold,
    slack: jax.Array,
) -> KernelModel:
    """Chooses the ridge, and goes back to the labels' units."""
    errors = jnp.where(sample.shares[:, None] > 0, held_out - units.y, 0)
    losses = jnp.where(others, 0, sample.shares) @ jnp.sum(errors**2, axis=2).T
    # The last fit holds no row out, so all the folds choose for it.
    chosen = best_elsewhere(jnp.nan_to_num(losses, nan=1e30), slack)
    own = jnp.take_along_axis(held_out, chosen[others.argmin(axis=0)][None, :, None], axis=0)[0]
    whole = jax.tree.map(lambda leaf: leaf[-1], folds)
    coef = whole.coefs[chosen[-1]]
    slopes = jnp.sum(coef[:-1] ** 2, 1) if whole.importance is None else jnp.diag(whole.importance)
    shape, origin = (y.num_classes,) if y.num_classes else y.values.shape[1:], units.mean
    if not y.num_classes:
        origin += y.origin
    return KernelModel(
        held_out=sample.masked(origin + units.scale * own).reshape(-1, *shape),
        relevance=divide_or_zero(slopes, slopes.sum()),
        ridge=whole.ridges[chosen[-1]],
        info=Info._of_formula(all_finite(coef)),
        _squash=squash,
        _kernel=whole.kernel,
        _coef=(units.scale * coef).reshape(-1, *shape),
        _level=(origin + units.scale * whole.level).reshape(shape),
    )
