"""A Laplace kernel whose metric is learnt from the labels (Radhakrishnan et al. 2024).

Each round fits a ridge regression on Nyström features, and makes the mean outer product of the
fit's gradient the new metric. Columns that matter then count for more.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, far_cells, rows, scaling
from jaxtl._src.base.floats import divide_or_zero, epsilon, sqrt_or_zero
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.models.kernel_features import nystrom_root
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.linear import solve_ridged, whitening

_WIDTH = 2.0  # In root-mean-square distances between the centres.
_SMOOTHING = 0.02  # It rounds the kernel's peak, where a distance by products is inaccurate.
_LINEAR, _CONSTANT = 0.5, 10.0  # The weights of those features beside the kernel's.
_RARE = 0.35  # The least scale of an indicator, so that a rare one does not dominate distances.
_STEADY_CENTERS = 512
_ROUND_RIDGE = 0.3  # Over the number of rows.


class Squash(Result, tag="jaxtl/squash"):
    """Standardises columns, after drawing long tails in by ``asinh`` if ``width`` is not None."""

    center: jax.Array
    width: jax.Array | None
    mean: jax.Array
    factor: jax.Array  # Zero for a constant column, which new rows then cannot move.

    @classmethod
    def create(cls, sample: Sample, tails: bool) -> Self:
        """Fits a sample that has its scales. Far cells do not count."""
        (bound, center, spread, *_), keep = sample.scales, sample.keep[:, None]
        x = far_cells.bulk(sample.rows, bound)
        z, width = divide_or_zero(x - center, spread), None
        if tails:  # One step toward a centre and a scale that the tails do not set.
            weights = sample.shares[:, None] / (1 + z**2)
            weights /= weights.sum(axis=0)
            shift = jnp.sum(weights * z, axis=0, where=keep)
            width = (
                2.4 * spread * sqrt_or_zero(jnp.sum(weights * (z - shift) ** 2, axis=0, where=keep))
            )
            center += spread * shift
            z = jnp.arcsinh(divide_or_zero(x - center, width))
        mean, deviation = scaling.mean_and_deviation(z, sample.used)
        low, high = (
            jnp.min(z, 0, where=keep, initial=jnp.inf),
            jnp.max(z, 0, where=keep, initial=-jnp.inf),
        )
        indicator = jnp.all(
            jnp.minimum(z - low, high - z) <= 1e-4 * (high - low), axis=0, where=keep
        )
        deviation = jnp.where(indicator, jnp.maximum(deviation, _RARE * (high - low)), deviation)
        if not tails:
            mean, deviation = mean * spread, deviation * spread
        return cls(center=center, width=width, mean=mean, factor=divide_or_zero(1.0, deviation))

    def apply(self, x: jax.Array) -> jax.Array:
        """The standardised rows."""
        z = x - self.center
        z = z if self.width is None else jnp.arcsinh(divide_or_zero(z, self.width))
        return (z - self.mean) * self.factor


class LearnedKernel(Result, tag="jaxtl/learned-kernel"):
    """Features of standardised rows: kernels to the centres, the rows in the metric, and a one."""

    metric: jax.Array  # Rows are multiplied by it.
    centers: jax.Array
    real: jax.Array

    def features(self, z: jax.Array) -> jax.Array:
        """The features of some rows, before any whitening."""
        u = z @ self.metric
        return jnp.hstack([self.bumps(u)[0], _LINEAR * u, jnp.full((len(u), 1), _CONSTANT)])

    def bumps(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The kernel at each centre, and the distance to it."""
        squared = kernels.rough_squared_distances(u, self.centers)
        distances = jnp.sqrt(jnp.maximum(squared, 0) + _SMOOTHING**2)
        return jnp.where(self.real, jnp.exp(-distances / _WIDTH), 0), distances


class Nystrom(NamedTuple):
    """A kernel, with the whitening under which a ridge is its norm. ``None`` is the linear one."""

    kernel: LearnedKernel | None
    root: jax.Array | None

    def design(self, z: jax.Array) -> jax.Array:
        """The whitened features."""
        found = features(self.kernel, z)
        if self.root is None:
            return found
        return jnp.hstack([found[:, : len(self.root)] @ self.root.T, found[:, len(self.root) :]])

    def solve(self, gram: jax.Array, ridge: jax.Array, b: jax.Array) -> jax.Array:
        """A ridge fit of the design, as coefficients of the kernel's own features."""
        if self.root is None:
            return solve_ridged(gram, ridge, b)
        coef = solve_ridged(_steadied(gram, size := len(self.root)), ridge, b)
        return jnp.vstack([self.root.T @ coef[:size], coef[size:]])


def features(kernel: LearnedKernel | None, z: jax.Array) -> jax.Array:
    """A kernel's features; or with none, the rows and a constant that a ridge barely shrinks."""
    return (
        jnp.pad(z, ((0, 0), (0, 1)), constant_values=_CONSTANT**2)
        if kernel is None
        else kernel.features(z)
    )


@core
def nystrom(centers: Sample, importance: jax.Array) -> Nystrom:
    """The kernel on standardised centres whose metric is the square root of ``importance``."""
    d = len(importance)
    importance = importance + 1e-4 / d * jnp.eye(d)
    metric = importance @ whitening(importance).T
    u = centers.rows @ metric
    size = sqrt_or_zero(2 * jnp.sum(centers.shares @ (u - centers.shares @ u) ** 2))
    unit = divide_or_zero(1.0, size)
    kernel = LearnedKernel(metric=unit * metric, centers=unit * u, real=centers.keep)
    matrix = _steadied(kernel.bumps(kernel.centers)[0], len(u))
    # Distances by products round in proportion to the squared length, so a far centre needs more.
    rounding = epsilon() * jnp.sum(kernel.centers**2, axis=1) / (_SMOOTHING * _WIDTH)
    return Nystrom(kernel, nystrom_root(matrix + jnp.diag(8 * rounding), centers.keep))


def _steadied(matrix: jax.Array, num_centers: int) -> jax.Array:
    """Few rows give as many centres as their size class, on which the jitter must not depend."""
    return matrix * (1 + max(_STEADY_CENTERS - num_centers, 0) * epsilon() * jnp.eye(len(matrix)))


@core
def relearn(basis: Nystrom, sample: Sample, y: jax.Array, mixing: jax.Array) -> jax.Array:
    """The mean outer product of a quick fit's gradient, with trace 1.

    Its entries off the diagonal are multiplied by ``mixing``.
    """
    kernel, shares, design = basis.kernel, sample.shares, basis.design(sample.rows)
    assert kernel is not None
    weighted, size = design.T * shares, len(kernel.centers)
    coef = basis.solve(weighted @ design, _ROUND_RIDGE * shares @ shares, weighted @ y)
    u = sample.rows @ kernel.metric
    bumps, distances = kernel.bumps(u)
    slopes = bumps / distances / _WIDTH

    def outer_product(coef: jax.Array) -> jax.Array:
        pulls = slopes @ (coef[:size, None] * rows.with_ones(kernel.centers))
        gradient = (pulls[:, :-1] - pulls[:, -1:] * u + _LINEAR * coef[size:-1]) @ kernel.metric.T
        return gradient.T * shares @ gradient

    product = blocks.sum_over(outer_product, coef.T)
    product *= mixing + (1 - mixing) * jnp.eye(len(product))
    return divide_or_zero(product, jnp.trace(product))
