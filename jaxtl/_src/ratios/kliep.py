"""The Kullback-Leibler importance estimation procedure (KLIEP)."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.floats import default_tolerance, epsilon
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.experiments.folds import Folds
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import boundary, checks, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.basis import WIDTH_FACTORS, choose_centers, own_centers
from jaxtl._src.ratios.diagnostics import warn_if_disjoint
from jaxtl._src.solvers.simplex import best_mixture

_MAX_STEPS = 100
_FOLDS = 5
_TUNING_ROWS = 5000  # Of the target; each of the 45 trial fits passes over them many times.
_TUNING_TOL = 1e-3


class LikelihoodRatio(RowFunction, tag="jaxtl/likelihood-ratio"):
    """The ratio from :func:`fit_kliep`.

    Attributes:
        weights: The ratio at the source rows, with mean 1; zero at masked rows.
        bandwidth: As given or chosen.
        info: The residual is the most by which ``mean_T(φ / ratio) / mean_S φ`` exceeds 1 for any
            bump ``φ``. It bounds the distance to the maximum of the objective.
    """

    weights: jax.Array
    bandwidth: jax.Array = given_field()
    info: Info
    _centers: jax.Array = given_field()
    _log_coef: jax.Array

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(LikelihoodRatio._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        exponents = kernels.log_rbf(x, self._centers, self.bandwidth)
        return finite_exp(logsumexp(exponents + self._log_coef, axis=1))


def fit_kliep(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    centers: int | ArrayLike = 100,
    mask: ArrayLike | None = None,
    key: jax.Array | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = _MAX_STEPS,
) -> LikelihoodRatio:
    """KLIEP: the non-negative sum of Gaussian bumps under which the target is most likely.

    Maximises ``mean_T log ratio`` subject to ``mean_S ratio = 1``. Memory is the rows times the
    centres. Gradients do not pass through the choice of bandwidth.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        bandwidth: One width, or one for each feature, in the data's units. ``None``
            cross-validates nine multiples of :func:`rbf_kernel`'s default.
        centers: How many target rows to draw as centres, or an array of centres, shape ``(b, d)``.
            More than there are target rows uses them all.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        key: Draws the centres and the folds. ``None`` is a fixed seed.
        tol: How far the optimality conditions may be violated. ``None`` suits the float type.
        max_steps: The most Newton steps to take.

    Returns:
        ``weights`` at the source rows, with mean 1, ``ratio(x)``, ``bandwidth`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_kliep([0.0, 0.0, 0.0, 1.0], [0.0, 1.0], bandwidth=0.1)
        >>> [round(weight, 2) for weight in fit.weights.tolist()]
        [0.67, 0.67, 0.67, 2.0]
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    key = checks.key(key)
    result = boundary.run(
        _kliep,
        source.rows,
        target,
        source.mask,
        choose_centers(centers, source, target, key),
        kernels.choose_bandwidth(bandwidth, source, target),
        key,
        checks.tolerance(default_tolerance() / 16 if tol is None else tol),
        tune_bandwidth=bandwidth is None,
        max_steps=checks.count("max_steps", max_steps),
    )
    warn_if_disjoint(source, target)
    return boundary.finish("fit_kliep", result, source, "raise tol or max_steps, or enable float64")


@compiled
def _kliep(
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    centers: jax.Array,
    bandwidth: jax.Array,
    key: jax.Array,
    tol: jax.Array,
    *,
    tune_bandwidth: bool,
    max_steps: int,
) -> LikelihoodRatio:
    keep = rows.row_mask(source, mask)
    at_source, at_target = (kernels.log_rbf(x, centers, bandwidth) for x in (source, target))
    if tune_bandwidth:
        factor = _best_factor(*jax.lax.stop_gradient((at_source, at_target)), keep, key)
        at_source, at_target = at_source / factor**2, at_target / factor**2
        bandwidth *= factor
    # With each bump scaled to mean 1 over the source, the ratio is a mixture of them.
    bumps, log_means = _unit_bumps(at_source, keep)
    w, info = best_mixture(at_target - log_means, rows.row_shares(target, None), tol, max_steps)
    return LikelihoodRatio(
        weights=bumps @ w,
        bandwidth=bandwidth,
        info=info,
        _centers=centers,
        _log_coef=jnp.log(w) - log_means,
    )


def _unit_bumps(exponents: jax.Array, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bumps over their means, and the logs of those means, which may be far below underflow."""
    exponents = jnp.where(keep[:, None], exponents, -jnp.inf)
    top = jax.lax.stop_gradient(exponents.max(axis=0))
    bumps = jnp.exp(exponents - top)
    means = rows.row_shares(bumps, keep) @ bumps
    return bumps / means, top + jnp.log(means)


def _best_factor(
    at_source: jax.Array, at_target: jax.Array, keep: jax.Array, key: jax.Array
) -> jax.Array:
    """The width with the least held-out ``mean_S ratio - mean_T log ratio``.

    The target's likelihood alone rewards a bump whose mean over the source came out low by chance,
    so each source row is also scored as if it had not been in that mean. As in RuLSIF, the loss
    counts one more source row, at the target row whose ratio is largest.
    """
    at_target, _ = rows.sample_rows(at_target, None, _TUNING_ROWS)
    n, (m, size) = jnp.sum(keep, dtype=float), at_target.shape
    own, folds = own_centers(at_target), Folds.create(key, m, None, _FOLDS).masks(m)

    def loss(factor: jax.Array) -> jax.Array:
        bumps, log_means = _unit_bumps(at_source / factor**2, keep)
        held_out_means = jnp.sum(bumps / jnp.maximum(n - bumps, n * epsilon()), 0) * (1 - 1 / n)

        def validate(train: jax.Array) -> tuple[jax.Array, jax.Array]:
            present = jnp.ones(size, bool).at[jnp.where(train, size, own)].set(False, mode="drop")
            present |= ~present.any()
            logs = jnp.where(present, at_target / factor**2 - log_means, -jnp.inf)
            w, _ = best_mixture(logs, rows.row_shares(logs, train), _TUNING_TOL, _MAX_STEPS)
            log_ratio = jnp.where(train, 0, logsumexp(logs + jnp.log(w), axis=1))
            return log_ratio, held_out_means @ jnp.where(present, w, 0)

        log_ratios, source_means = jax.lax.map(validate, folds)
        return source_means.mean() + jnp.exp(log_ratios.max()) / n - log_ratios.sum() / m

    factors = jnp.asarray(WIDTH_FACTORS, float)
    return factors[jnp.nan_to_num(jax.lax.map(loss, factors), nan=jnp.inf).argmin()]
