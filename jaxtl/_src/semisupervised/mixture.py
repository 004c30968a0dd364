"""A Gaussian for each class, fitted to labelled and unlabelled rows by EM."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, far_cells, rows, scaling
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Info, Result
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.models.classifier import ABSENT_LOGIT, RowClassifier
from jaxtl._src.solvers import fixed_point
from jaxtl._src.solvers.linear import whitening

# Covariances from a few labels are noise, and can start EM toward a poor peak.
_FIRST_SHRINKAGE = 3


class _Gaussians(Result, tag="jaxtl/gaussians"):
    """The classes' parameters, on standardised features."""

    priors: jax.Array
    means: jax.Array
    covariances: jax.Array
    roots: jax.Array  # The whitening matrix of each covariance.

    @classmethod
    def estimate(
        cls, z: jax.Array, weights: jax.Array, shrinkage: jax.Array, constant: jax.Array
    ) -> Self:
        """The M step, from the ``(C, n)`` weight of each row in each class."""

        def one_class(w: jax.Array) -> tuple[jax.Array, ...]:
            total = w.sum()
            mean = divide_or_zero(w @ z, total)
            # A constant feature has variance one in every class, so that it favours none.
            ridge = jnp.diag(shrinkage + jnp.where(constant, total, 0))
            covariance = (blocks.gram(z - mean, w) + ridge) / (total + shrinkage)
            return total, mean, covariance, whitening(covariance)

        totals, means, covariances, roots = blocks.map_items(one_class, weights, 2 * z.size)
        return cls(priors=totals / totals.sum(), means=means, covariances=covariances, roots=roots)

    def log_joint(self, z: jax.Array) -> jax.Array:
        """``log p(z, class)`` of shape ``(C, n)``; very low for a class with no labelled row."""

        def log_density(mean: jax.Array, root: jax.Array) -> jax.Array:
            white = (z - mean) @ root.T
            return jnp.log(jnp.diag(root)).sum() - jnp.vecdot(white, white) / 2

        absent = self.priors[:, None] == 0
        values = jax.lax.map(lambda p: log_density(*p), (self.means, self.roots))
        values += jnp.log(jnp.where(absent, 1, self.priors[:, None]))
        floor = jnp.max(values, axis=0, where=~absent, initial=-jnp.inf) + ABSENT_LOGIT
        return jnp.where(absent, floor, values) - z.shape[1] * math.log(2 * math.pi) / 2

    def divergence(self) -> jax.Array:
        """The sum over classes of KL(N(0, I) || N(0, covariance))."""
        diagonals = jnp.diagonal(self.roots, axis1=1, axis2=2)
        return (jnp.sum(self.roots**2) - diagonals.size) / 2 - jnp.log(diagonals).sum()


class GaussianMixture(RowClassifier, tag="jaxtl/gaussian-mixture"):
    """A classifier with one Gaussian for each class.

    Attributes:
        objective: The log-likelihood with its prior, on standardised features.
        info: How EM ended.
    """

    objective: jax.Array
    info: Info
    _gaussians: _Gaussians
    _center: jax.Array
    _scale: jax.Array  # Zero for a constant feature, which is ignored.

    @property
    def priors(self) -> jax.Array:
        """Each class's share of the rows, shape ``(C,)``."""
        return self._gaussians.priors

    @property
    def means(self) -> jax.Array:
        """Shape ``(C, d)``, in the data's units."""
        center, scale = (self.origin + self._center)[..., None, :], self._scale[..., None, :]
        return center + scale * self._gaussians.means

    @property
    def covariances(self) -> jax.Array:
        """Shape ``(C, d, d)``, in the data's units."""
        scale = self._scale[..., None, None, :]
        return scale * self._gaussians.covariances * scale.mT

    def _logits(self, rows: jax.Array) -> jax.Array:
        return self._gaussians.log_joint(_standardize(rows, self._center, self._scale)).T


@public(Rows(scaled=True), check=limits.square, fix="raise max_steps or shrinkage")
def fit_gaussian_mixture(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    *,
    num_classes: int,
    unlabeled_weight: ArrayLike = 1.0,
    shrinkage: ArrayLike = 1.0,
    tol: OrDefault = None,
    max_steps: int = 2000,
) -> GaussianMixture:
    """Fits a Gaussian to each class by EM, starting from the labelled rows' fit.

    On standardised features it climbs ``Σ_labelled log p(x, y) + unlabeled_weight * Σ_unlabelled
    log p(x) - shrinkage * Σ_classes KL(N(0, I) || N(0, covariance))``, so units do not matter.
    Gradients are those of the local maximum that it reaches.

    Args:
        x: Shape ``(n, d)``.
        y: Class ids, shape ``(n,)``; ignored where ``labeled`` is False, and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        num_classes: Two or more. A class with no label gets a probability near zero.
        unlabeled_weight: What an unlabelled row counts for, in the standardisation too. Zero is
            the supervised fit.
        shrinkage: How many imagined rows of standard normal noise join each covariance. Much more
            than 1 can let one class swallow the others, if the features are correlated.
        tol: The root-mean-square change in the rows' class probabilities at which to stop. ``None``
            suits the float type.
        max_steps: The most EM steps to take.

    Returns:
        A classifier with ``predict(x)``, ``predict_proba(x)``, ``logits(x)``, ``priors``,
        ``means``, ``covariances``, ``objective`` and ``info``, whose residual is the last change.

    Example:
        >>> x, y = jnp.array([0.0, 1.0, 2.0, 8.0, 9.0, 10.0]), [0, 0, 0, 1, 0, 0]
        >>> model = jaxtl.fit_gaussian_mixture(x, y, (x == 0) | (x == 8), num_classes=2)
        >>> model.predict(x).tolist()
        [0, 0, 0, 1, 1, 1]
    """
    bound = far_cells.lone_bound(x)
    used = labeled | far_cells.without_far_rows(x, bound).keep
    near, weights = (
        rows.masked(x.rows, used),
        jnp.where(labeled, 1, jnp.where(used, unlabeled_weight, 0)),
    )
    center, scale = scaling.mean_and_deviation(near, weights, bound)
    given = rows.masked(y.columns, labeled).T
    problem = _Problem(_standardize(near, center, scale), weights, shrinkage, given, scale == 0)
    fixed = jax.lax.stop_gradient(problem)

    def step(p: jax.Array) -> tuple[jax.Array, jax.Array]:
        following = fixed.update(p)
        return following, jnp.sqrt(
            jnp.mean(jnp.sum((following - p) ** 2, 0), where=fixed.weights != 0)
        )

    start = fixed._replace(shrinkage=_FIRST_SHRINKAGE * fixed.shrinkage).update(given)
    p, info = fixed_point.iterate(step, start, tol, max_steps)
    gaussians = problem.estimate(
        fixed_point.differentiable_fixed_point(lambda p, problem: problem.update(p), problem, p)
    )
    joint = gaussians.log_joint(problem.z)
    likelihoods = jnp.where(
        labeled, jnp.sum(joint, axis=0, where=given > 0), jax.nn.logsumexp(joint, axis=0)
    )
    objective = weights @ likelihoods - shrinkage * gaussians.divergence()
    return GaussianMixture(
        objective=objective,
        info=info._and(jnp.isfinite(objective)),
        _gaussians=gaussians,
        _center=center,
        _scale=scale,
    )


def _standardize(x: jax.Array, center: jax.Array, scale: jax.Array) -> jax.Array:
    return (x - center) * divide_or_zero(1.0, scale)


class _Problem(NamedTuple):
    """``given`` has a one-hot column for each labelled row, and zeros for the others."""

    z: jax.Array
    weights: jax.Array
    shrinkage: jax.Array
    given: jax.Array
    constant: jax.Array

    def estimate(self, p: jax.Array) -> _Gaussians:
        """The M step."""
        return _Gaussians.estimate(self.z, p * self.weights, self.shrinkage, self.constant)

    def update(self, p: jax.Array) -> jax.Array:
        """An M step and an E step."""
        posterior = jax.nn.softmax(self.estimate(p).log_joint(self.z), axis=0)
        present = self.given.any(axis=1, keepdims=True)
        return jnp.where(self.given.any(axis=0), self.given, jnp.where(present, posterior, 0))
