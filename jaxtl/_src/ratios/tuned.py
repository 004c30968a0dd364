"""The default density ratio: logistic models of several kinds, chosen by held-out loss."""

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

# Penalties against the summed loss, strongest first.
_STRENGTHS = np.logspace(3, -2, 11)
_KERNEL_STRENGTHS = np.logspace(1, -4, 11)
_NUM_CENTERS = 100
_BANDWIDTH_ROWS = 256
_MARGIN = 1.0  # Nats of summed loss by which each kind must beat the simpler one before it.


class TunedRatio(RowFunction):
    """The ratio that :func:`fit_ratio` chose.

    Attributes:
        weights: The ratio at the source rows, with mean 1; zero at masked rows.
        info: How the chosen candidate's solver ended.
    """

    weights: jax.Array
    info: Info
    _basis: "_Basis"
    _coefs: tuple[jax.Array, ...]  # One for each kind of feature; zero unless it was chosen.
    _level: jax.Array

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(TunedRatio._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        return finite_exp(_combine(self._basis.features(x), self._coefs) + self._level)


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

    def features(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Linear, quadratic and kernel features."""
        z = (x - self.mean) / self.scale
        squares = (z**2 - 1) / 2**0.5
        # The sum lets a change of spread that all features share cost one coefficient, not d.
        quadratic = jnp.column_stack([z, squares, squares.sum(axis=1)])
        return z, quadratic, self.kernel._features(z)


def _combine(features: tuple[jax.Array, ...], coefs: tuple[jax.Array, ...]) -> jax.Array:
    return jnp.stack([f @ coef for f, coef in zip(features, coefs, strict=True)]).sum(axis=0)


@compiled
def tuned_ratio(
    source: jax.Array, target: jax.Array, mask: jax.Array | None, key: jax.Array
) -> TunedRatio:
    """Fits checked input."""
    n = len(source)
    x, pooled_mask = rows.pool(source, target, mask)
    mean, scale = scaling.mean_and_scale(x, pooled_mask)
    z = (x - mean) / scale
    bandwidth = kernels.median_distance(z, pooled_mask, size=_BANDWIDTH_ROWS) / 2
    kernel = kernel_features(z, pooled_mask, bandwidth, key, num_features=_NUM_CENTERS)
    basis = _Basis(mean, scale, kernel)
    features = basis.features(x)

    problems = [domain_problem(f, n, pooled_mask) for f in features]
    paths = _STRENGTHS, _STRENGTHS, _KERNEL_STRENGTHS
    losses, coefs, infos = zip(*map(_best_on_path, problems, paths), strict=True)
    uniform = problems[0]._replace(design=jnp.ones((len(x), 1)), penalty=jnp.zeros(1))
    losses = jnp.stack([_leave_one_out(uniform, uniform.start[:, -1:]), *losses])
    choice = jnp.argmin(losses + _MARGIN * jnp.arange(len(losses), dtype=float))
    coefs = tuple(jnp.where(choice == i + 1, coef, 0) for i, coef in enumerate(coefs))
    # Uniform weights need no solver, but they were only tested if the linear candidates converged.
    info = jax.tree.map(lambda *fields: jnp.stack(fields)[jnp.maximum(choice - 1, 0)], *infos)

    keep = rows.row_mask(source, mask)
    log_ratio = jnp.where(keep, _combine(tuple(f[:n] for f in features), coefs), -jnp.inf)
    level = jnp.log(jnp.sum(keep, dtype=float)) - jax.nn.logsumexp(log_ratio)
    return TunedRatio(
        weights=jnp.exp(log_ratio + level),
        info=info,
        origin=jnp.zeros_like(mean),
        _columns=None,
        _basis=basis,
        _coefs=coefs,
        _level=level,
    )


def _best_on_path(
    problem: LogisticProblem, strengths: np.ndarray
) -> tuple[jax.Array, jax.Array, Info]:
    """The held-out loss, the slopes and the ``Info`` of the best converged fit."""
    ridges = jnp.asarray(strengths, float)
    params, infos = problem.solve_path(ridges)
    losses = jax.lax.map(
        lambda fit: _leave_one_out(problem._replace(penalty=fit[0] * problem.penalty), fit[1]),
        (ridges, params),
    )
    losses = jnp.where(infos.converged & ~jnp.isnan(losses), losses, jnp.inf)
    best = jnp.argmin(losses)
    return losses[best], params[best, 0, :-1], jax.tree.map(lambda field: field[best], infos)


def _leave_one_out(problem: LogisticProblem, params: jax.Array) -> jax.Array:
    """The summed loss of each row under a fit without it, taken as one Newton step from ``params``.

    Unlike a held-out split, this needs no refit, wastes no rows and has no randomness.
    """
    problem, params = jax.lax.stop_gradient((problem, params))
    (curvature,), y = problem.curvatures(params), problem.indicators[1]
    variance = jnp.sum(problem.hessian_block(curvature).whiten(problem.design.T) ** 2, axis=0)
    logits = problem.design @ params[0]
    slope = jax.grad(lambda f: bernoulli_nll(f, y).sum())(logits)
    held_out = logits + slope * variance / jnp.maximum(1 - curvature * variance, 1e-3)
    return problem.weights @ bernoulli_nll(held_out, y)
