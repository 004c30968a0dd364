"""A model's risk on the target, estimated without target labels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxtl._src.base import blocks, rows, scaling
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero, unit_of
from jaxtl._src.base.results import Info, Result, flag_field, given_field, static_field
from jaxtl._src.base.rows import Sample, distinct, standardized
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.ratios import tuned
from jaxtl._src.ratios.candidates import Basis, create_basis
from jaxtl._src.ratios.result import read_ratio
from jaxtl._src.ratios.support import MOST_UNSUPPORTED, Support, measure_support
from jaxtl._src.ratios.trust import Trust
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers.fixed_point import Pair
from jaxtl._src.solvers.linear import row_space
from jaxtl._src.validation.folds import NUM_FOLDS, Folds, best_elsewhere, check_num_folds
from jaxtl._src.validation.ridge import validate_ridges

_RIDGES = np.logspace(-4, 2, 7)
# An interval for skewed losses needs half the rows to be effective, but within these bounds.
_FEWEST, _ENOUGH = 20, 100
_TAIL, _MOST_TILT = 4.0, 1.5  # Deviations.


class RiskEstimate(Result, tag="jaxtl/risk"):
    """An expected loss on the target. Without labels, ``y`` given ``x`` must not have changed.

    Attributes:
        value: The estimate.
        low: The interval's lower end.
        high: Its upper end. Where over 5% of the target is unsupported, or the domains barely
            overlap, nothing bounds the loss there, so it is infinite unless the losses are 0 or 1.
        level: Its nominal coverage.
        source_value: The plain mean loss on the source.
        effective_sample_size: How many independent source rows the estimate rests on.
        unsupported: The share of the target that no source row is like, as in
            :func:`shift_diagnostics`. ``None`` in a result that was saved before format 4.
        reliable: False if those rows are too few for the interval, over 5% of the target is
            unsupported, or the domains barely overlap.
        info: That of the ratio.
    """

    value: jax.Array
    low: jax.Array
    high: jax.Array
    level: jax.Array = given_field()
    source_value: jax.Array
    effective_sample_size: jax.Array
    unsupported: jax.Array
    reliable: jax.Array = flag_field()
    info: Info
    _metric: str = static_field(default="")
    _num_labels: int = static_field(default=0)  # Of the target's, if it came from them.


def _check(call: Call) -> None:
    check_num_folds(call)
    tuned.check_width(call)


def _report(call: Call, _: RiskEstimate, trust: Trust) -> None:
    trust.warn(f"{call.name}'s interval may miss the truth")


@public(
    Rows(scaled=True, copies=True),
    check=_check,
    report=_report,
    fix="enable float64, or pass ratio",
    jit=composite,
    ratio=read_ratio,
)
def estimate_risk(
    x_source: ArrayLike,
    losses: ArrayLike,
    x_target: ArrayLike,
    *,
    ratio: OrDefault = None,
    level: ArrayLike = 0.9,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
) -> RiskEstimate:
    """Estimates any model's mean loss on the target, with an interval, from source losses.

    The estimate is doubly robust: ``mean_T g + mean_S ratio (loss - g)``, where ``g`` is a
    cross-fitted regression of the loss on ``x``. The ratio is first tilted to close the gap that it
    leaves between the columns' means. The interval allows for skewed losses and for few effective
    rows. No method without target labels can see a change in ``y`` given ``x``, and the interval
    does not allow for one.

    Args:
        x_source: Rows that the model was not trained on, shape ``(n_source, d)``.
        losses: The model's loss at each, shape ``(n_source,)``.
        x_target: Shape ``(n_target, d)``.
        ratio: Target density over source density at the source rows, to skip its estimation. Or a
            fitted ratio, your own included: anything with a method ``ratio(x)``, or with
            ``weights``.
        level: The interval's coverage, between 0 and 1.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: Of rows that are not independent, as in :func:`fit_ratio`.
        target_groups: A group id for each target row.
        key: Draws the folds and kernel centres. ``None`` is a fixed seed.

    Returns:
        ``value``, ``low``, ``high``, ``source_value``, ``effective_sample_size``,
        ``unsupported``, ``reliable`` and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(shift=1.0)
        >>> risk = jaxtl.estimate_risk(data.x_source, data.x_source[:, 0] ** 2, data.x_target)
        >>> round(risk.source_value.item()), round(risk.value.item())
        (1, 2)
    """
    source, (merged, target) = x_source.grouped(), distinct(x_source, x_target)
    explained, info = checks.narrow(np.zeros(())), None
    if ratio is None:
        fit, explained = tuned.tuned_ratio(x_source, x_target, key)
        ratio, info, basis = fit.weights, fit.info, fit._basis
    else:
        basis, _ = create_basis(*tuned.tuning_rows(x_source, x_target)[1], key)
    support = measure_support(merged, target)
    ratio = _rebalanced(basis, source, target, ratio, support)
    guesses = _regress(basis, source, target.rows, losses, ratio, key)
    estimate, trust = doubly_robust(
        source, target, losses, guesses, (ratio, explained, support), level
    )
    return estimate._replace(info=info or estimate.info), trust  # type: ignore[return-value]


@core
def _rebalanced(
    basis: Basis, source: Sample, target: Sample, ratio: jax.Array, support: Support
) -> jax.Array:
    """The ratio, tilted along the gap that it leaves between the means, if they have moved at all.

    Among many columns both the ratio and the regression are shrunk, and the product of their errors
    is a bias that no interval shows. This turns it into variance, which the interval does show.
    """
    x, z = (
        standardized(v.rows, basis.mean, basis.scale).clip(-_TAIL, _TAIL) for v in (source, target)
    )
    weights, goal = rows.row_shares(ratio, source.shares * ratio), target.shares @ z
    gap, centered = goal - weights @ x, x - weights @ x
    # Each row is placed along the gap of the others, or a heavy one would lose weight by its own.
    along = jnp.vecdot(centered, gap + weights[:, None] * centered)
    along -= weights @ along
    deviation = sqrt_or_zero(weights @ along**2)
    tilt = jnp.minimum(divide_or_zero(gap @ gap, deviation), _MOST_TILT)
    noise = sum(jnp.sum(v.by_group(v.shares) ** 2) for v in (source, target))
    excess = jnp.sum((goal - source.shares @ x) ** 2) / noise - len(gap)  # Of a chi-squared.
    moved = jnp.clip(excess / (2 * len(gap)) ** 0.5 - 2, 0, 1)
    moved = jnp.where(support.unsupported > MOST_UNSUPPORTED, 0, moved)  # No weights close that.
    return ratio * jnp.exp(moved * tilt * divide_or_zero(along, deviation).clip(-_TAIL, _TAIL))


@core
def _regress(
    basis: Basis, source: Sample, target: jax.Array, y: jax.Array, ratio: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A ridge regression of the losses: held out at the source rows, and at the target rows."""
    # Half the ratio: the fit matters most where the target is, but must not rest on a few rows.
    weights = sqrt_or_zero(ratio)
    weights, unit, bound = (
        weights[None] / (source.shares @ weights),
        unit_of(y),
        source.scales.outlier_bound,
    )
    folds = Folds.create(key, len(y), source.mask, NUM_FOLDS, source.groups)

    def features(x: jax.Array) -> jax.Array:  # A far cell's pull is bounded.
        return basis.rich_features(x.clip(-bound, bound))

    design, span = features(source.rows), None
    if design.shape[1] > len(design):  # The fit lies in the rows' span.
        span = row_space(source.masked(design))
        design = design @ span
    (coefs,), (errors,) = validate_ridges(
        design,
        y[:, None] / unit,
        weights,
        weights,
        jnp.asarray(_RIDGES, float),
        folds,
        source.counts,
    )
    best = coefs[np.arange(NUM_FOLDS), best_elsewhere(jnp.nan_to_num(errors[..., 0])), :, 0]
    at_source = jnp.take_along_axis(
        rows.with_ones(design) @ best.T, folds.ids[:, None].clip(0), axis=1
    )[:, 0]
    coef, level = jnp.split(best.mean(axis=0), [design.shape[1]])
    coef = coef if span is None else span @ coef
    at_target = blocks.map_rows(lambda x: features(x) @ coef + level, basis.block, target)
    low, high = source.masked(y, jnp.inf).min(), source.masked(y, -jnp.inf).max()
    return (unit * at_source).clip(low, high), (unit * at_target).clip(low, high)


@core
def doubly_robust(
    source: Sample,
    target: Sample,
    losses: jax.Array,
    guesses: tuple[jax.Array, jax.Array],
    evidence: tuple[jax.Array, jax.Array, Support],
    level: jax.Array,
) -> tuple[RiskEstimate, Trust]:
    """The estimate, given a guess at the loss in each domain, and what :class:`Trust` weighs."""
    trust = Trust.create(source, *evidence)
    trust = trust._replace(needed=jnp.clip(trust.num_rows / 2, _FEWEST, _ENOUGH))
    weights = rows.row_shares(losses, source.shares * evidence[0])
    value, parts = jnp.zeros(()), []
    for shares, terms, sample in (
        (weights, losses - guesses[0], source),
        (target.shares, guesses[1], target),
    ):
        value += shares @ terms
        parts.append(sample.by_group(shares * (terms - shares @ terms)))
    # Losses of 0 or 1 may all be 0 by luck, which must not give an interval of no width.
    binary = jnp.all((losses == 0) | (losses == 1))
    below, above = _margins(
        jnp.concatenate(parts), level, jnp.where(binary, 1 / trust.effective_size, 0)
    )
    # What a shifted source misses is the far tail, where weights and losses are both large. The
    # regression cannot vouch for that, so the plain weighted mean's margin is added on its side.
    plain = source.by_group(weights * (losses - weights @ losses))
    lost = sqrt_or_zero(jnp.maximum(1 - trust.effective_size / trust.num_rows, 0))
    tail, upward = _margins(plain, level, jnp.zeros(())), plain @ plain**2 >= 0
    below = jnp.where(upward, below, jnp.hypot(below, lost * tail[0]))
    above = jnp.where(upward, jnp.hypot(above, lost * tail[1]), above)
    bounds = jnp.where(losses.min() >= 0, 0, -jnp.inf), jnp.where(binary, 1, jnp.inf)
    # The correction can overshoot to a loss of zero. The weighted mean then stands in, with one
    # average row added to its effective ones.
    usual = source.shares @ losses
    shrunk = usual + (weights @ losses - usual) / (1 + 1 / trust.effective_size)
    value = jnp.where(value <= bounds[0], shrunk, value)
    # At unsupported rows the regression only extrapolates, so the weighted mean counts as much.
    many, mean = trust.support.unsupported > MOST_UNSUPPORTED, weights @ losses
    low = jnp.where(many, jnp.minimum(value - below, mean - tail[0]), value - below)
    high = jnp.where(many, jnp.maximum(value + above, mean + tail[1]), value + above)
    low, high = _widened((low, high), bounds, source, losses, trust)
    estimate = RiskEstimate(
        value=value.clip(*bounds),
        low=low,
        high=high,
        level=level,
        source_value=usual,
        effective_sample_size=trust.effective_size,
        unsupported=trust.support.unsupported,
        reliable=trust.reliable,
        info=Info._of_formula(jnp.isfinite(value)),
    )
    return estimate, trust


def _widened(interval: Pair, bounds: Pair, source: Sample, losses: jax.Array, trust: Trust) -> Pair:
    """Allows for the share of the target whose losses nothing shows.

    A small share is a tail, whose losses are put three deviations out. A large one may have any.
    """
    unknown = jnp.where(trust.separated, 1, trust.support.unsupported)
    mean, deviation = (v[0] for v in scaling.mean_and_deviation(losses[:, None], source.used))

    def end(known: jax.Array, bound: jax.Array, sign: int) -> jax.Array:
        extreme = jnp.where(jnp.isinf(bound), sign * mean + 3 * deviation, sign * bound)
        moved = known + sign * unknown * jnp.maximum(extreme - sign * known, 0)
        unbounded = jnp.isinf(bound) & (unknown > MOST_UNSUPPORTED)
        return jnp.where(unbounded, bound, moved.clip(*bounds))

    return end(interval[0], bounds[0], -1), end(interval[1], bounds[1], 1)


def _margins(parts: jax.Array, level: jax.Array, floor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How far the truth may lie below and above an estimate whose error is a sum of such parts.

    The quantile is Student's, with Satterthwaite's degrees of freedom, and moved for the skew by
    the first Cornish-Fisher term. It is never moved inward: the sample's skew is too noisy.
    """
    parts /= (unit := unit_of(parts))
    variance, z = parts @ parts, ndtri((1 + level) / 2)
    skew = divide_or_zero(parts @ parts**2, variance**1.5)
    t = z + z * (z**2 + 1) / 4 * divide_or_zero(jnp.sum(parts**4), variance**2)
    error, move = jnp.hypot(unit * sqrt_or_zero(variance), floor), skew * (2 * z**2 + 1) / 6
    return error * (t + jnp.maximum(-move, 0)), error * (t + jnp.maximum(move, 0))
