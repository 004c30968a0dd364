"""The Kullback-Leibler importance estimation procedure (KLIEP)."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

from jaxtl._src.base import rows
from jaxtl._src.base.floats import default_tolerance, epsilon
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.rows import Sample, distinct
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.custom_kernel import CustomKernel
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.basis import WIDTH_FACTORS, choose_centers, sits_on
from jaxtl._src.ratios.far_rows import supported
from jaxtl._src.ratios.result import RatioFunction, warn_of_ratio
from jaxtl._src.solvers.simplex import best_mixture
from jaxtl._src.validation.folds import NUM_FOLDS, Folds

_MAX_STEPS = 100
_TUNING_ROWS = 5120  # Of the target; each of the 45 trial fits passes over them many times.
_TUNING_TOL = 1e-3


class LikelihoodRatio(RatioFunction, tag="jaxtl/likelihood-ratio"):
    """The ratio from :func:`fit_kliep`.

    Attributes:
        weights: The ratio at the source rows, with mean 1; zero at masked rows.
        bandwidth: As given or chosen.
        info: The residual is the most by which ``mean_T(φ / ratio) / mean_S φ`` exceeds 1 for any
            bump ``φ``. It bounds the distance to the maximum of the objective.
    """

    bandwidth: jax.Array = given_field()
    info: Info
    _centers: jax.Array = given_field()
    _log_coef: jax.Array

    def _ratio(self, x: jax.Array) -> jax.Array:
        exponents = kernels.log_rbf(x, self._centers, self.bandwidth)
        return finite_exp(logsumexp(exponents + self._log_coef, axis=1))


def _read_tol(name: str, value: ArrayLike | None) -> jax.Array:
    return checks.tolerance(name, default_tolerance() / 16 if value is None else value)


@public(
    Rows(scaled=True, copies=True),
    report=warn_of_ratio,
    fix="raise tol or max_steps, or enable float64",
    bandwidth=kernels.read_positive_kernel,
    tol=_read_tol,
)
def fit_kliep(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    centers: int | ArrayLike = 100,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
    tol: OrDefault = None,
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
        kernel: Replaces the RBF, as in :func:`fit_kmm`, but must never be negative.
        centers: How many target rows to draw as centres, or an array of centres, shape ``(b, d)``.
            More than there are target rows uses them all.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: Of rows that validate together, as in :func:`fit_ratio`.
        target_groups: A group id for each target row.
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
    source, target = distinct(x_source, x_target)
    # A bump where no source row lies has no mean to be scaled by, and its row would pick the width.
    near = target if isinstance(bandwidth, CustomKernel) else supported(source, target)
    centers, width = (
        choose_centers(centers, near, key).rows,
        kernels.bandwidth_or_default(bandwidth, source, target),
    )
    at_source, at_target = (kernels.log_rbf(x.rows, centers, width) for x in (source, target))
    if bandwidth is None:
        samples = source._replace(rows=at_source), near._replace(rows=at_target)
        factor = _best_factor(*jax.lax.stop_gradient(samples), key)
        at_source, at_target, width = at_source / factor**2, at_target / factor**2, width * factor
    # With each bump scaled to mean 1 over the source, the ratio is a mixture of them.
    bumps, log_means = _unit_bumps(at_source, source)
    w, info = best_mixture(at_target - log_means, target.shares, tol, max_steps)
    return LikelihoodRatio(
        weights=bumps @ w,
        bandwidth=width,
        info=info,
        _centers=centers,
        _log_coef=jnp.log(w) - log_means,
    )


def _unit_bumps(exponents: jax.Array, source: Sample) -> tuple[jax.Array, jax.Array]:
    """The bumps over their means, and the logs of those means, which may be far below underflow."""
    exponents = source.masked(exponents, -jnp.inf)
    top = jax.lax.stop_gradient(exponents.max(axis=0))
    bumps = jnp.exp(exponents - top)
    means = source.shares @ bumps
    return bumps / means, top + jnp.log(means)


def _best_factor(source: Sample, target: Sample, key: jax.Array) -> jax.Array:
    """The widest width whose held-out loss is within a nat for each domain of the least.

    The loss is ``Σ_T (mean_S ratio - log ratio)``.
    The target's likelihood alone rewards a bump whose mean over the source came out low by chance,
    so each source row is also scored as if it had not been in that mean. As in RuLSIF, the loss
    counts one more source row, at the target row whose ratio is largest.
    """
    target = target.at_most(_TUNING_ROWS)
    folds = Folds.create(key, len(target.rows), target.used, NUM_FOLDS, target.groups).masks()

    def loss(factor: jax.Array) -> jax.Array:
        bumps, log_means = _unit_bumps(source.rows / factor**2, source)
        parts, shares = map(source.by_group, (source.shares[:, None] * bumps, source.shares))
        held_out_means = (1 - shares) @ (parts / jnp.maximum(1 - parts, epsilon()))

        def validate(train: jax.Array) -> tuple[jax.Array, jax.Array]:
            present = ~jnp.any(sits_on(target.rows) & ~train[:, None], axis=0)
            present |= ~present.any()
            logs = jnp.where(present, target.rows / factor**2 - log_means, -jnp.inf)
            shares = rows.row_shares(logs, jnp.where(train, target.shares, 0))
            w, _ = best_mixture(logs, shares, _TUNING_TOL, _MAX_STEPS)
            log_ratio = jnp.where(train, 0, logsumexp(logs + jnp.log(w), axis=1))
            return log_ratio, held_out_means @ jnp.where(present, w, 0)

        log_ratios, source_means = jax.lax.map(validate, folds)
        largest = jnp.exp(log_ratios.max()) / source.total
        return source_means.mean() + largest - log_ratios.sum(axis=0) @ target.shares

    factors = jnp.asarray(WIDTH_FACTORS, float)
    losses = jnp.fmin(jax.lax.map(loss, factors), jnp.inf)
    return factors[jnp.argmax(losses <= losses.min() + 1 / target.total + 1 / source.total)]
