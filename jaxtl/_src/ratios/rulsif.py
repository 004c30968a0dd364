"""Relative unconstrained least-squares importance fitting (RuLSIF)."""

from __future__ import annotations

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import boundary, checks, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.ratios.basis import WIDTH_FACTORS, choose_centers, own_centers
from jaxtl._src.ratios.diagnostics import warn_if_disjoint
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import eigh

_RIDGES = np.logspace(1, -4, 11)
_MAX_STEPS = 10


class LeastSquaresRatio(RowFunction, tag="jaxtl/least-squares-ratio"):
    """The relative ratio from :func:`fit_rulsif`.

    Attributes:
        weights: The ratio at the source rows; zero at masked ones.
        divergence: The relative Pearson divergence of the target from the source, on the rows that
            were fitted. It is near zero for equal distributions, and may be slightly negative.
        bandwidth: As given or chosen.
        ridge: As given or chosen.
        info: The residual is the last relative correction to the ratio.
    """

    weights: jax.Array
    divergence: jax.Array
    bandwidth: jax.Array = given_field()
    ridge: jax.Array
    info: Info
    _centers: jax.Array = given_field()
    _coef: jax.Array
    _floor: jax.Array

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The relative ratio at new rows, shape ``(n,)``."""
        return self._evaluate(LeastSquaresRatio._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        return jnp.maximum(kernels.rbf(x, self._centers, self.bandwidth) @ self._coef, self._floor)


def fit_rulsif(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    alpha: ArrayLike = 1.0,
    bandwidth: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    centers: int | ArrayLike = 100,
    mask: ArrayLike | None = None,
    key: jax.Array | None = None,
    tol: ArrayLike | None = None,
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
        ridge: ``None`` tries eleven, from 1e-4 to 10.
        centers: How many target rows to draw as centres, or an array of centres, shape ``(b, d)``.
            More than there are target rows uses them all.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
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
    source, target = tables.read_domains(x_source, x_target, mask)
    result = boundary.run(
        _rulsif,
        source.rows,
        target,
        source.mask,
        choose_centers(centers, source, target, checks.key(key)),
        checks.setting("alpha", alpha, 1),
        kernels.choose_bandwidth(bandwidth, source, target),
        checks.optional_setting("ridge", ridge),
        checks.tolerance(tol, 0.75),
        tune_bandwidth=bandwidth is None,
        max_steps=checks.count("max_steps", max_steps),
    )
    warn_if_disjoint(source, target)
    return boundary.finish("fit_rulsif", result, source, "raise ridge, or enable float64")


@compiled
def _rulsif(
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    centers: jax.Array,
    alpha: jax.Array,
    bandwidth: jax.Array,
    ridge: jax.Array | None,
    tol: jax.Array,
    *,
    tune_bandwidth: bool,
    max_steps: int,
) -> LeastSquaresRatio:
    n = len(source)
    exponents = kernels.log_rbf(jnp.concatenate([source, target]), centers, bandwidth)
    in_source = jnp.pad(rows.row_shares(source, mask), (0, len(target)))
    in_target = jnp.pad(rows.row_shares(target, None), (n, 0))
    mixture = alpha * in_source + (1 - alpha) * in_target

    if tune_bandwidth or ridge is None:
        factors = jnp.asarray(WIDTH_FACTORS if tune_bandwidth else [1], float)
        ridges = jnp.asarray(_RIDGES, float) if ridge is None else ridge[None]
        share = alpha / rows.row_count(source, mask)
        fixed = jax.lax.stop_gradient((exponents, mixture, in_target, share, factors, ridges))
        losses = _held_out_losses(*fixed)
        i, j = jnp.unravel_index(jnp.nan_to_num(losses, nan=jnp.inf).argmin(), losses.shape)
        exponents, bandwidth, ridge = exponents / factors[i] ** 2, bandwidth * factors[i], ridges[j]

    fit = _Fit.create(jnp.exp(exponents), mixture, in_target, ridge)
    coef, info = newton.minimize(fit, jnp.zeros(len(centers)), tol, max_steps, quadratic=True)
    coef = coef * jnp.sign(alpha)
    g = fit.bumps @ coef
    keep = rows.row_mask(source, mask)
    # Weights that are all zero, as disjoint domains can give, would be of no use to a fit.
    floor = jnp.where(alpha == 0, 1, jnp.where((keep & (g[:n] > 0)).any(), 0, epsilon() ** 2))
    g = jnp.maximum(g, floor)
    return LeastSquaresRatio(
        weights=jnp.where(keep, g[:n], 0),
        # The same as mean_T g - mean g² / 2 - 1/2, but it does not cancel when g is near 1.
        divergence=(in_target - mixture) @ (g - 1) - mixture @ (g - 1) ** 2 / 2,
        bandwidth=bandwidth,
        ridge=ridge,
        info=info,
        _centers=centers,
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
        values, vectors = eigh(jax.lax.stop_gradient(rows.gram(bumps, mixture)))
        noise = epsilon() * jnp.maximum(values[-1] / 8, epsilon())
        return cls(bumps, mixture, in_target, ridge, jnp.maximum(values, noise), vectors)

    def objective(self, coef: jax.Array) -> jax.Array:
        g = self.bumps @ coef
        return (self.mixture @ g**2 + self.ridge * coef @ coef) / 2 - self.in_target @ g

    def preconditioner(self, coef: jax.Array) -> tuple[Operator, jax.Array]:
        def solve(v: jax.Array) -> jax.Array:
            return self.vectors @ (v @ self.vectors / (self.values + self.ridge))

        return solve, self.vectors**2 @ self.values + self.ridge

    def step_size(self, coef: jax.Array, step: jax.Array) -> jax.Array:
        shares = self.mixture + self.in_target
        moved, size = (shares @ (self.bumps @ v) ** 2 for v in (step, coef))
        return jnp.sqrt(moved / jnp.maximum(size, 1))


def _held_out_losses(
    exponents: jax.Array,
    mixture: jax.Array,
    in_target: jax.Array,
    source_share: jax.Array,
    factors: jax.Array,
    ridges: jax.Array,
) -> jax.Array:
    """The leave-one-out loss at each width and ridge, plus a charge for its largest ratio.

    A ratio that soars at a target row with no source row near it gains there and loses nowhere. So
    the loss counts one more source row, at the target row whose ratio is largest.
    """
    own = jnp.where(in_target > 0, own_centers(exponents), exponents.shape[1])

    def at_width(factor: jax.Array) -> jax.Array:
        fit = _Fit.create(jnp.exp(exponents / factor**2), mixture, in_target, ridges)
        fitted, held_out = _leave_one_out(fit, own)
        largest = jnp.max(fitted, axis=0, where=in_target[:, None] > 0, initial=0)
        return (mixture @ held_out**2 + source_share * largest**2) / 2 - in_target @ held_out

    return jax.lax.map(at_width, factors)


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
        link = (rotated * units[own]) @ inverse
        g = rotated @ coef - link * (units @ coef / pivots)[own]
        leverage = rotated**2 @ inverse - link**2 / pivots[own]
        rest = jnp.maximum(1 - mixture[:, None] * leverage, 1e-3)
        return g, jnp.maximum((g - in_target[:, None] * leverage) / rest, 0)

    size = rows.block_rows(len(inverse))
    return rows.map_blocks(block, size, fit.bumps, own, fit.mixture, fit.in_target)
