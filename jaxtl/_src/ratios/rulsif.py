"""Relative unconstrained least-squares importance fitting (RuLSIF)."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows, shards
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.rows import Sample, distinct, entry
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.custom_kernel import CustomKernel
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.ratios.basis import WIDTH_FACTORS, choose_centers, own_centers
from jaxtl._src.ratios.result import RatioFunction, warn_of_ratio
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import eigh
from jaxtl._src.validation.folds import NUM_FOLDS, Folds

_RIDGES = np.logspace(1, -4, 11)
_MAX_STEPS = 10
_NO_BUMP = -1e30  # An exponent.


class LeastSquaresRatio(RatioFunction, tag="jaxtl/least-squares-ratio"):
    """The relative ratio from :func:`fit_rulsif`.

    Attributes:
        divergence: The relative Pearson divergence of the target from the source, on the rows that
            were fitted. It is near zero for equal distributions, and may be slightly negative.
        bandwidth: As given or chosen.
        ridge: As given or chosen.
        info: The residual is the last relative correction to the ratio.
    """

    divergence: jax.Array
    bandwidth: jax.Array = given_field()
    ridge: jax.Array
    info: Info
    _centers: jax.Array = given_field()
    _coef: jax.Array
    _floor: jax.Array

    def _ratio(self, x: jax.Array) -> jax.Array:
        return jnp.maximum(kernels.rbf(x, self._centers, self.bandwidth) @ self._coef, self._floor)


@public(
    Rows(copies=True),
    report=warn_of_ratio,
    fix="raise ridge, or enable float64",
    jit=composite,
    bandwidth=kernels.read_positive_kernel,
    tol=partial(checks.tolerance, power=0.75),
)
def fit_rulsif(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    alpha: ArrayLike = 1.0,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    ridge: ArrayLike | None = None,
    centers: int | ArrayLike = 100,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
    tol: OrDefault = None,
    max_steps: int = _MAX_STEPS,
) -> LeastSquaresRatio:
    """RuLSIF: fits the relative ratio ``p_T / ((1 - alpha) p_T + alpha p_S)`` by least squares.

    The ratio is ``max(0, g)``, where ``g`` is the sum of Gaussian bumps, with coefficients ``θ``,
    that minimises ``(alpha mean_S g² + (1 - alpha) mean_T g² + ridge |θ|²) / 2 - mean_T g``. A
    setting left as ``None`` is chosen by leave-one-out, and gradients do not pass through that
    choice. Memory is the rows times the centres.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        alpha: 1 is the plain ratio (uLSIF), and 0 gives ones. The RuLSIF paper and densratio use
            ``1 - alpha``.
        bandwidth: One width, or one for each feature, in the data's units. ``None`` tries nine
            multiples of :func:`rbf_kernel`'s default.
        kernel: Replaces the RBF, as in :func:`fit_kmm`, but must never be negative.
        ridge: ``None`` tries eleven, from 1e-4 to 10.
        centers: How many target rows to draw as centres, or an array of centres, shape ``(b, d)``.
            More than there are target rows uses them all.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: Of rows that validate together, as in :func:`fit_ratio`.
        target_groups: A group id for each target row.
        key: Draws the centres. ``None`` is a fixed seed.
        tol: The relative correction to the ratio at which to stop. ``None`` suits the float type.
        max_steps: The most corrections to make. The first is the closed form.

    Returns:
        ``weights`` at the source rows, ``ratio(x)``, ``divergence``, ``bandwidth``, ``ridge`` and
        ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(shift=1.0)
        >>> fit = jaxtl.fit_rulsif(data.x_source, data.x_target, alpha=0.5)
        >>> truth = jaxtl.relative_weights(data.ratio, alpha=0.5)
        >>> bool(jnp.abs(fit.weights - truth).mean() < 0.1)
        True
    """
    source, target = distinct(x_source, x_target)
    width = kernels.bandwidth_or_default(bandwidth, source, target)
    centers = choose_centers(centers, target, key)
    factor: Any
    terms, factor = _terms(source, target, centers, alpha, width), np.ones((), alpha.dtype)
    if bandwidth is None or ridge is None:
        factors = checks.narrow(WIDTH_FACTORS if bandwidth is None else np.ones(1))
        ridges = checks.narrow(_RIDGES) if ridge is None else ridge[None]
        factor, ridge = _tune(source, target, terms, alpha, factors, ridges, key)
    return _solve(source, centers, terms, alpha, width, factor, ridge, tol, max_steps=max_steps)


class _Terms(NamedTuple):
    """For each of the stacked rows.

    Attributes:
        exponents: Those of the bumps, at the default width.
        mixture: Its share of the mixture of the domains.
        in_target: Its share of the target.
        own: The centre that sits on it, or the number of centres if none does.
    """

    exponents: jax.Array
    mixture: jax.Array
    in_target: jax.Array
    own: jax.Array


@core
def _terms(
    source: Sample, target: Sample, centers: Sample, alpha: jax.Array, bandwidth: jax.Array
) -> _Terms:
    x = jnp.concatenate([source.rows, target.rows])
    exponents = closeness = centers.masked(
        kernels.log_rbf(x, centers.rows, bandwidth).T, _NO_BUMP
    ).T
    if isinstance(bandwidth, CustomKernel):
        closeness = centers.masked(-kernels.squared_distances(centers.rows, x), _NO_BUMP).T
    in_source = jnp.pad(source.shares, (0, len(target.rows)))
    in_target = jnp.pad(target.shares, (len(source.rows), 0))
    own = jnp.where(in_target > 0, own_centers(closeness), exponents.shape[1])
    return _Terms(exponents, alpha * in_source + (1 - alpha) * in_target, in_target, own)


@core
def _tune(
    source: Sample,
    target: Sample,
    terms: _Terms,
    alpha: jax.Array,
    factors: jax.Array,
    ridges: jax.Array,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    folds = None
    if source.groups is not None or target.groups is not None:
        each = (
            Folds.create(key, len(v.rows), v.used, NUM_FOLDS, v.groups) for v in (source, target)
        )
        folds = jnp.concatenate([domain.masks() for domain in each], axis=1)
    terms, share, ridges = jax.lax.stop_gradient((terms, alpha / source.total, ridges))

    losses = _held_out_losses(terms, share, factors, ridges, folds)
    return entry(factors, losses.min(axis=1).argmin()), entry(ridges, losses.min(axis=0).argmin())


@core
def _solve(
    source: Sample,
    centers: Sample,
    terms: _Terms,
    alpha: jax.Array,
    bandwidth: jax.Array,
    factor: jax.Array,
    ridge: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> LeastSquaresRatio:
    n, (exponents, mixture, in_target, _) = len(source.rows), terms
    fit = _Fit.create(jnp.exp(exponents / factor**2), mixture, in_target, ridge)
    coef, info = newton.minimize(
        fit, jnp.zeros(len(centers.rows)), tol, max_steps, newton.tight, safeguard=False
    )
    coef = centers.masked(coef * jnp.sign(alpha))
    g = fit.bumps @ coef
    # Weights that are all zero, as disjoint domains can give, would be of no use to a fit.
    floor = jnp.where(alpha == 0, 1, jnp.where(source.masked(g[:n]).max() > 0, 0, epsilon() ** 2))
    g = jnp.maximum(g, floor)
    return LeastSquaresRatio(
        weights=source.masked(g[:n]),
        # The same as mean_T g - mean g² / 2 - 1/2, but it does not cancel when g is near 1.
        divergence=(in_target - mixture) @ (g - 1) - mixture @ (g - 1) ** 2 / 2,
        bandwidth=jax.tree.map(lambda width: width * factor, bandwidth),
        ridge=ridge,
        info=info,
        _centers=centers.rows,
        _coef=coef,
        _floor=floor,
    )


class _Fit(NamedTuple):
    """The objective over the stacked rows. One ``eigh`` of its Gram matrix serves every ridge."""

    bumps: jax.Array
    mixture: jax.Array
    in_target: jax.Array
    ridge: jax.Array
    values: jax.Array
    vectors: jax.Array

    @classmethod
    def create(
        cls, bumps: jax.Array, mixture: jax.Array, in_target: jax.Array, ridge: jax.Array
    ) -> Self:
        values, vectors = eigh(jax.lax.stop_gradient(blocks.gram(bumps, mixture)))
        noise = epsilon() * jnp.maximum(values[-1] / 8, epsilon())
        return cls(bumps, mixture, in_target, ridge, jnp.maximum(values, noise), vectors)

    def objective(self, coef: jax.Array) -> jax.Array:
        g = self.bumps @ coef
        return (self.mixture @ g**2 + self.ridge * coef @ coef) / 2 - self.in_target @ g

    def preconditioner(self, coef: jax.Array) -> tuple[Operator, jax.Array]:
        shifted = self.values + self.ridge
        return lambda v: self.vectors @ (v @ self.vectors / shifted), self.vectors**2 @ shifted

    def step_size(self, coef: jax.Array, step: jax.Array) -> jax.Array:
        shares = self.mixture + self.in_target
        moved, size = (shares @ (self.bumps @ v) ** 2 for v in (step, coef))
        return jnp.sqrt(moved / jnp.maximum(size, 1))


def _held_out_losses(
    terms: _Terms,
    source_share: jax.Array,
    factors: jax.Array,
    ridges: jax.Array,
    folds: jax.Array | None,
) -> jax.Array:
    """The held-out loss at each width and ridge, plus a charge for its largest ratio.

    A ratio that soars at a target row with no source row near it gains there and loses nowhere. So
    the loss counts one more source row, at the target row whose ratio is largest.
    """
    exponents, mixture, in_target, own = terms

    def held_out_fold(bumps: jax.Array, train: jax.Array) -> jax.Array:
        size = bumps.shape[1]
        bumps *= jnp.ones(size).at[jnp.where(train, size, own)].set(0, mode="drop")
        a, b = (rows.row_shares(v, jnp.where(train, v, 0)) for v in (mixture, in_target))
        fit = _Fit.create(bumps, a, b, ridges)
        coef = (fit.in_target @ bumps @ fit.vectors)[:, None] / (fit.values[:, None] + ridges)
        return jnp.where(train[:, None], 0, jnp.maximum(bumps @ (fit.vectors @ coef), 0))

    def at_width(factor: jax.Array) -> jax.Array:
        bumps = jnp.exp(exponents / factor**2)
        if folds is None:
            fitted, held_out = _leave_one_out(_Fit.create(bumps, mixture, in_target, ridges), own)
        else:
            fitted = held_out = blocks.sum_over(lambda train: held_out_fold(bumps, train), folds)
        largest = jnp.max(fitted, axis=0, where=in_target[:, None] > 0, initial=0)
        return (mixture @ held_out**2 + source_share * largest**2) / 2 - in_target @ held_out

    return jnp.fmin(jax.lax.map(at_width, factors), jnp.inf)


def _leave_one_out(fit: _Fit, own: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row and ridge, ``g`` without its own centre, and the ratio without the row too."""
    inverse = 1 / (fit.values[:, None] + fit.ridge)
    coef = inverse * (fit.in_target @ fit.bumps @ fit.vectors)[:, None]
    # Deleting a centre is a rank-one change of the inverse. The added row stands for no centre.
    units = jnp.pad(fit.vectors, ((0, 1), (0, 0)))
    pivots = jnp.pad(fit.vectors**2 @ inverse, ((0, 1), (0, 0)), constant_values=1)

    def block(
        bumps: jax.Array, own: jax.Array, mixture: jax.Array, in_target: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        rotated = bumps @ fit.vectors
        link = (rotated * shards.take(units, own)) @ inverse
        g = rotated @ coef - link * shards.take(units @ coef / pivots, own)
        leverage = rotated**2 @ inverse - link**2 / shards.take(pivots, own)
        rest = jnp.maximum(1 - mixture[:, None] * leverage, 1e-3)
        return g, jnp.maximum((g - in_target[:, None] * leverage) / rest, 0)

    size = blocks.size(len(inverse))
    return blocks.map_rows(block, size, fit.bumps, own, fit.mixture, fit.in_target)
