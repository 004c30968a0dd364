"""A nonlinear model for tables: kernel ridge regression that learns which columns matter."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells, rows, scaling
from jaxtl._src.base.floats import default_tolerance, divide_or_zero
from jaxtl._src.base.results import Info, row_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import all_finite
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.groups import copy_groups, read_groups, to_effective_size
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.targets import Targets, read_weighted
from jaxtl._src.models import learned_kernel
from jaxtl._src.models.calibration import Calibration, calibrated
from jaxtl._src.models.classifier import RowClassifier
from jaxtl._src.models.learned_kernel import LearnedKernel, Nystrom, Squash, nystrom, relearn
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.objectives.losses import one_hot_rows
from jaxtl._src.running.cores import composite, core
from jaxtl._src.validation.folds import Folds, check_num_folds

NUM_FOLDS = 5
# Over the effective number of rows.
_RIDGES = np.array([30, 10, 3, 1, 0.2, 0.02])
_LINEAR_RIDGES = np.array([1e5, 1e4, 3e3, 1e3, 300, 100, 30, 10, 1, 0.01])
_ROUND_ROWS = 4096
_BLOCK_ROWS = 4096
_SHARPNESS = 5.0  # Takes fitted one-hot labels to rough logits.


class KernelModel(RowFunction):
    """What :func:`fit_kernel_model` returns.

    Attributes:
        held_out: For each row, the prediction of a fit without its fold; for classes,
            probabilities. It is zero at masked rows.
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

        return rows.map_blocks(jax.checkpoint(block), _BLOCK_ROWS, x) + self._level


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


def fit_kernel_model(
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_classes: int | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    groups: Any = None,
    ridge: ArrayLike | None = None,
    mixing: ArrayLike = 0.0,
    num_rounds: int = 4,
    num_centers: int = 512,
    key: jax.Array | None = None,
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
        ridge: Against the weighted mean squared error. ``None`` is chosen by those folds.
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
    table = tables.read("x", x, mask)
    n, num_centers = len(table.rows), checks.count("num_centers", num_centers, 0)
    limits.features("x", len(table.origin) + min(num_centers, n), NUM_FOLDS)
    padding = Padding.of(n)
    data = read_weighted(table, y, weights, num_classes).padded(padding)
    sample = Sample(
        data.x, data.mask, data.weights, padding(read_groups("groups", groups, n, table.mask))
    )
    check_num_folds(2, n, sample.mask, sample.groups)
    used = sample._replace(mask=data.weights != 0)
    model = boundary.run(
        _fit,
        sample._replace(groups=copy_groups(sample, data.y.values)),
        used,
        data.y,
        checks.optional_setting("ridge", ridge),
        checks.setting("mixing", mixing, 1),
        checks.key(key),
        num_rounds=checks.count("num_rounds", num_rounds, 0),
        num_centers=min(num_centers, padding.size),
    )
    return boundary.finish(
        "fit_kernel_model", padding.trim(model), table, "raise ridge, or enable float64"
    )


@core
def calibrate(
    scores: jax.Array, ids: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array, Info]:
    """For held-out fits of one-hot labels: the calibration, probabilities, and ``Info``."""
    problem = Calibration(_SHARPNESS * scores, ids, to_effective_size(weights))
    params, info = problem.solve(default_tolerance() ** 0.5, MAX_STEPS)
    return params, probabilities(params, scores), info


@core
def probabilities(calibration: jax.Array, scores: jax.Array) -> jax.Array:
    """Those of fitted one-hot labels."""
    return jnp.exp(calibrated(calibration, _SHARPNESS * scores))


@composite
def _fit(
    sample: Sample,
    used: Sample,
    y: Targets,
    ridge: jax.Array | None,
    mixing: jax.Array,
    key: jax.Array,
    *,
    num_rounds: int,
    num_centers: int,
) -> KernelRegressor | KernelClassifier:
    plain = used._replace(weights=None, groups=None)
    reach = far_cells.reach_of((plain,))
    (moments,) = scaling.moments(plain, reach=reach)
    squash, z, units = _standardize(sample, plain, reach, moments, y, tails=num_centers > 0)
    folds, draws = _draw(sample.mask, sample.groups, key, num_rows=len(sample.rows))
    basis, importance = Nystrom(None, None), None
    if num_centers:
        centers, few, few_y, importance = _subsamples(z, units.y, draws, num_centers=num_centers)
        importance = jax.lax.fori_loop(
            0,
            num_rounds,
            lambda _, now: relearn(nystrom(centers, now), few, few_y, mixing),
            importance,
        )
        basis = nystrom(centers, importance)
    found = _cross_fit(basis, z, units.y, folds, ridge)
    return _assemble(sample, y, squash, basis.kernel, importance, units, found)


class _Units(NamedTuple):
    """The outputs, as columns less ``mean`` over ``scale``."""

    y: jax.Array
    mean: jax.Array
    scale: jax.Array


@core
def _standardize(
    sample: Sample, plain: Sample, reach: jax.Array, moments: Any, y: Targets, *, tails: bool
) -> tuple[Squash, Sample, _Units]:
    squash = Squash.create(plain._replace(rows=far_cells.bulk(plain.rows, reach)), moments, tails)
    values = (
        one_hot_rows(y.values, y.num_classes)
        if y.num_classes
        else y.values.reshape(len(y.values), -1)
    )
    mean = sample.shares @ values
    values = jnp.where(plain.keep[:, None], values - mean, 0)
    scale = jax.lax.stop_gradient(jnp.abs(values).max(axis=None if y.num_classes else 0))
    z = sample._replace(rows=squash.apply(sample.rows), groups=None)
    return squash, z, _Units(divide_or_zero(values, scale), mean, scale)


@core
def _draw(
    mask: jax.Array | None, groups: jax.Array | None, key: jax.Array, *, num_rows: int
) -> tuple[Folds, jax.Array]:
    """The folds, and for each kept row a uniform number that does not depend on the others."""
    ranks = jnp.cumsum(jnp.ones(num_rows, bool) if mask is None else mask, dtype=jnp.int32) - 1
    draws = jax.random.uniform(jax.random.fold_in(key, 1), (num_rows,), jnp.float32)[ranks]
    return Folds.create(key, num_rows, mask, NUM_FOLDS, groups), draws.astype(float)


@core
def _subsamples(z: Sample, y: jax.Array, draws: jax.Array, *, num_centers: int) -> tuple[Any, ...]:
    """Centres, drawn in proportion to one plus the weight; rows for the rounds; a metric."""
    shares, d = jax.lax.stop_gradient(z.shares), z.rows.shape[1]
    race = jnp.where(
        shares > 0, jnp.log1p(-draws) / (1 + shares * jnp.sum(shares > 0, dtype=float)), -jnp.inf
    )
    times, chosen = jax.lax.top_k(race.astype(jnp.float32), num_centers)
    centers = Sample(z.rows[chosen], times > -jnp.inf)
    if len(y) > _ROUND_ROWS:
        some, real = rows.sample_indices(len(y), z.counts, _ROUND_ROWS)
        z, y = Sample(z.rows[some], real, jnp.where(real, z.shares[some], 0)), y[some]
    return centers, z, y, jnp.eye(d) / d


@core
def _cross_fit(
    basis: Nystrom, z: Sample, y: jax.Array, folds: Folds, ridge: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The held-out predictions, the coefficients on all rows, and the ridge."""
    shares, (order, owners) = z.shares, folds.chunks()
    grid = jnp.asarray(_LINEAR_RIDGES if basis.kernel is None else _RIDGES, float)
    ridges = grid * (shares @ shares) if ridge is None else ridge[None]
    blocks = jax.vmap(lambda chunk: rows.split_rows(chunk + 1, _BLOCK_ROWS) - 1)(order)

    def gram(ids: jax.Array) -> jax.Array:
        design = basis.design(z.rows[ids])
        return design.T * jnp.where(ids < 0, 0, shares[ids]) @ jnp.hstack([design, y[ids]])

    grams = jax.lax.map(lambda ids: rows.sum_blocks(gram, ids), blocks)
    # The last set of rows to train on is all of them.
    trains = 1 - jax.nn.one_hot(owners, NUM_FOLDS + 1).T
    grams, size = jnp.tensordot(trains, grams, 1), grams.shape[1]

    def solve(cell: jax.Array) -> jax.Array:
        return basis.solve(grams[cell[0], :, :size], ridges[cell[1]], grams[cell[0], :, size:])

    cells = np.indices((NUM_FOLDS + 1, len(ridges)), np.int32).reshape(2, -1).T
    coefs = jax.lax.map(solve, cells).reshape(NUM_FOLDS + 1, len(ridges), size, -1)

    def held_out(z: jax.Array, fold: jax.Array) -> jax.Array:
        found = jnp.einsum("np,frpk->nfrk", learned_kernel.features(basis.kernel, z), coefs[:-1])
        return found[jnp.arange(len(z), dtype=jnp.int32), fold]

    predictions = rows.map_blocks(jax.checkpoint(held_out), _BLOCK_ROWS, z.rows, folds.ids)
    errors = jnp.where(shares[:, None, None] > 0, predictions - y[:, None], 0)
    best = jnp.nan_to_num(shares @ jnp.sum(errors**2, axis=2), nan=jnp.inf).argmin()
    return predictions[:, best], coefs[-1, best], ridges[best]


@core
def _assemble(
    sample: Sample,
    y: Targets,
    squash: Squash,
    kernel: LearnedKernel | None,
    importance: jax.Array | None,
    units: _Units,
    found: tuple[jax.Array, jax.Array, jax.Array],
) -> KernelRegressor | KernelClassifier:
    held_out, coef = units.mean + units.scale * found[0], units.scale * found[1]
    slopes = jnp.sum(found[1][:-1] ** 2, axis=1) if importance is None else jnp.diag(importance)
    fields: dict[str, Any] = {
        "relevance": divide_or_zero(slopes, slopes.sum()),
        "ridge": found[2],
        "_squash": squash,
        "_kernel": kernel,
    }
    keep, ok = sample.keep[:, None], all_finite(coef)
    if y.num_classes:
        params, held_out, info = calibrate(held_out, y.values, sample.shares)
        fields |= {"held_out": jnp.where(keep, held_out, 0), "_calibration": params}
        return KernelClassifier(**fields, info=info._and(ok), _coef=coef, _level=units.mean)
    shape = y.values.shape[1:]
    return KernelRegressor(
        **fields,
        held_out=jnp.where(keep, held_out + y.origin, 0).reshape(y.values.shape),
        info=Info._of_formula(ok),
        _coef=coef.reshape(-1, *shape),
        _level=units.mean.reshape(shape) + y.origin,
    )
