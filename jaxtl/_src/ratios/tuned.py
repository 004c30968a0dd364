"""The default density ratio: logistic models of several kinds, chosen by held-out loss."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.core import checks, kernels, rows, scaling, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import Info, RowFunction, warn_if_unconverged
from jaxtl._src.core.tracing import compiled
from jaxtl._src.models.kernel_features import KernelFeatures, kernel_features
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.objectives.losses import bernoulli_nll
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.diagnostics import warn_if_disjoint
from jaxtl._src.ratios.logistic import domain_problem
from jaxtl._src.solvers.linear import whitening

# Penalties against the summed loss, strongest first, for linear, quadratic and kernel features.
_STRENGTHS = np.outer([1, 1, 1e-2], np.logspace(3, -2, 11))
_CENTERS = 64
_CENTERS_PER_FEATURE = 24
_BANDWIDTH_ROWS = 256
_UNIFORM_LOSS = 1.0  # Held out, a constant model loses a nat for its one parameter.
_MARGIN = 1.0  # The simplest kind within this many nats of the best summed loss wins.


class TunedRatio(RowFunction):
    """The ratio that :func:`fit_ratio` chose.

    Attributes:
        weights: The ratio at the source rows, with mean 1; zero at masked rows.
        info: How the chosen candidate's solver ended.
    """

    weights: jax.Array
    info: Info
    _basis: "_Basis"
    _kind: jax.Array
    _coef: jax.Array
    _level: jax.Array

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(TunedRatio._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        return finite_exp(self._basis.features(x, self._kind) @ self._coef + self._level)


def fit_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> TunedRatio:
    """Estimates the density ratio, target over source, with nothing to tune.

    The candidates are uniform weights, and logistic classifiers of target against source on
    linear, quadratic and kernel features, each along a path of ridges. The one with the lowest
    leave-one-out log loss wins, but a richer kind must win by a nat. The features' units and
    offsets do not matter. Gradients pass through the chosen candidate, not through the choice.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        key: Draws the kernel centres. ``None`` is a fixed seed.

    Returns:
        ``weights`` at the source rows, with mean 1, ``ratio(x)`` on the same scale, and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(shift=1.0)
        >>> fit = jaxtl.fit_ratio(data.x_source, data.x_target)
        >>> bool(jnp.corrcoef(fit.weights, data.ratio)[0, 1] > 0.95)
        True
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    result = tuned_ratio(source.rows, target, source.mask, checks.key(key))
    warn_if_disjoint(source, target)
    warn_if_unconverged("fit_ratio", result.info, "rescale the features or enable float64")
    return result._placed(source)


class _Basis(NamedTuple):
    mean: jax.Array
    scale: jax.Array
    kernel: KernelFeatures

    def features(self, x: jax.Array, kind: jax.Array) -> jax.Array:
        """Linear, quadratic or kernel features, padded so that one compiled solver fits all."""
        width = max(2 * x.shape[1] + 1, len(self.kernel._centers))
        kinds = (lambda z: z), _quadratic, self.kernel._features

        def padded(fn: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
            return jnp.pad(f := fn(z), ((0, 0), (0, width - f.shape[1])))

        branches = [functools.partial(padded, fn) for fn in kinds]
        return jax.lax.switch(kind, branches, (x - self.mean) / self.scale)


def _quadratic(z: jax.Array) -> jax.Array:
    squares = (z**2 - 1) / 2**0.5
    # With the sum, a change of spread that all features share costs one coefficient rather than d.
    return jnp.column_stack([z, squares, squares.sum(axis=1)])


@compiled
def tuned_ratio(
    source: jax.Array, target: jax.Array, mask: jax.Array | None, key: jax.Array
) -> TunedRatio:
    """Fits checked input."""
    n, d = source.shape
    x, pooled_mask = rows.pool(source, target, mask)
    mean, scale = scaling.mean_and_scale(x, pooled_mask)
    z = (x - mean) / scale
    bandwidth = kernels.median_distance(z, pooled_mask, size=_BANDWIDTH_ROWS) / 2
    centers = min(_CENTERS, _CENTERS_PER_FEATURE * d)
    kernel = kernel_features(z, pooled_mask, bandwidth, key, num_features=centers)
    basis = _Basis(mean, scale, kernel)

    def fit_path(kind: jax.Array) -> tuple[tuple[jax.Array, jax.Array], Info]:
        problem = domain_problem(basis.features(x, kind), n, pooled_mask)
        return problem.solve_path(
            jnp.asarray(_STRENGTHS, float)[kind],
            lambda fitted, params: (_leave_one_out(fitted, params), params[0, :-1]),
        )

    (losses, coefs), infos = jax.lax.map(fit_path, jnp.arange(len(_STRENGTHS)))
    losses = jnp.where(infos.converged, losses, jnp.inf)
    good_enough = losses.min() + _MARGIN
    kind = jnp.argmax(losses.min(axis=1) <= good_enough)
    best = kind, losses[kind].argmin()
    keep = rows.row_mask(source, mask)
    count = jnp.sum(keep, dtype=float)
    coef = jnp.where(good_enough >= _UNIFORM_LOSS, 0, coefs[best])
    log_ratio = jnp.where(keep, basis.features(source, kind) @ coef, -jnp.inf)
    top = jax.lax.stop_gradient(log_ratio.max())
    level = -top - jnp.log(jnp.exp(log_ratio - top).sum() / count)
    return TunedRatio(
        weights=jnp.exp(log_ratio + level),
        info=jax.tree.map(lambda field: field[best], infos),
        origin=jnp.zeros(d),
        _columns=None,
        _basis=basis,
        _kind=kind,
        _coef=coef,
        _level=level,
    )


def _leave_one_out(problem: LogisticProblem, params: jax.Array) -> jax.Array:
    """The summed loss of each row under a fit without it, taken as one Newton step from ``params``.

    Unlike a held-out split, this needs no refit, wastes no rows and has no randomness. The
    constant model's training loss is subtracted row by row, so that a nat shows in a large sum.
    """
    problem, params = jax.lax.stop_gradient((problem, params))
    (curvature,), y = problem.curvatures(params), problem.ids
    whitened = problem.design @ whitening(problem.hessian_block(curvature)).T
    variance = jnp.sum(whitened**2, axis=1)
    logits = problem.design @ params[0]
    slope = jax.grad(lambda f: bernoulli_nll(f, y).sum())(logits)
    held_out = logits + slope * variance / jnp.maximum(1 - curvature * variance, 1e-3)
    return problem.weights @ (bernoulli_nll(held_out, y) - bernoulli_nll(problem.start[0, -1], y))
