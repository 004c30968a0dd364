"""The ratio of two kernel density estimates."""

from __future__ import annotations

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.geometry import density, kernels
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.result import RatioFunction, warn_of_ratio

_NEIGHBORS = 10


class DensityQuotient(RatioFunction, tag="jaxtl/density-quotient"):
    """The ratio from :func:`fit_kde_ratio`. Unlike other results, it holds both samples.

    Attributes:
        bandwidth: As given or chosen.
        info: Whether the weights are finite. The residual is zero if so: nothing is iterated.
    """

    bandwidth: jax.Array
    info: Info
    _source: jax.Array = given_field()
    _target: jax.Array = given_field()
    _mask: jax.Array | None = given_field()  # What each row counts for, as booleans or floats.
    _target_mask: jax.Array | None = given_field()

    def _ratio(self, x: jax.Array) -> jax.Array:
        source, target = Sample(self._source, self._mask), Sample(self._target, self._target_mask)
        return _quotient(x, source, target, self.bandwidth)


@public(
    check=partial(limits.all_pairs, fix="use fit_ratio, which is linear in the rows"),
    report=warn_of_ratio,
    fix="widen bandwidth, or enable float64",
    bandwidth=kernels.read_positive_kernel,
)
def fit_kde_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> DensityQuotient:
    """Divides a kernel density estimate of the target by one of the source.

    This is the baseline that the other estimators improve on: it is weak beyond a few features,
    and its time is quadratic in the rows. Both estimates use one bandwidth.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        bandwidth: One width, or one for each feature. ``None`` is Scott's rule for the smaller
            sample, on the deviations of both together. In many dimensions it is widened until a
            row's own bump is about a tenth of the source's density there.
        kernel: Replaces the RBF, as in :func:`fit_kmm`, but must never be negative.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.

    Returns:
        ``weights`` at the source rows, ``ratio(x)``, ``bandwidth`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_kde_ratio([0.0, 0.0, 0.0, 1.0], [0.0, 1.0], bandwidth=0.1)
        >>> [round(weight, 2) for weight in fit.weights.tolist()]
        [0.67, 0.67, 0.67, 2.0]
    """
    bandwidth = _shared_bandwidth(x_source, x_target) if bandwidth is None else bandwidth
    weights = x_source.masked(_quotient(x_source.rows, x_source, x_target, bandwidth))
    ok = jnp.isfinite(total := weights.sum()) & (total > 0)
    return DensityQuotient(
        weights=nan_unless(ok, weights),
        bandwidth=bandwidth,
        info=Info._of_formula(ok),
        _source=x_source.rows,
        _target=x_target.rows,
        _mask=x_source.used,
        _target_mask=x_target.used,
    )


def _quotient(x: jax.Array, source: Sample, target: Sample, width: jax.Array) -> jax.Array:
    gap = density.log_density(x, target, width) - density.log_density(x, source, width)
    return finite_exp(jnp.maximum(gap, math.log(jnp.finfo(gap.dtype).tiny) / 2))  # Never zero.


def _shared_bandwidth(source: Sample, target: Sample) -> jax.Array:
    deviation = with_scales(source, target)[0].scales.pooled_deviation
    n, d = source.total, jnp.sum(deviation > 0, dtype=float)
    scott = jnp.minimum(n, target.total) ** (-1 / (d + 4))
    # Between standard normal rows, the kernel at width h averages (1 + 2 / h²) ** (-d / 2).
    wide = jnp.sqrt(2 / (jnp.maximum(n / _NEIGHBORS, 2) ** (2 / jnp.maximum(d, 1)) - 1))
    return one_if_zero(jnp.maximum(scott, wide) * deviation)
