"""The ratio of two kernel density estimates."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.geometry import density, kernels
from jaxtl._src.inputs import boundary, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.diagnostics import warn_if_disjoint

_NEIGHBORS = 10


class DensityQuotient(RowFunction, tag="jaxtl/density-quotient"):
    """The ratio from :func:`fit_kde_ratio`. Unlike other results, it holds both samples.

    Attributes:
        weights: The ratio at the source rows; zero at masked ones.
        bandwidth: As given or chosen.
        info: Whether the weights are finite. The residual is zero if so: nothing is iterated.
    """

    weights: jax.Array
    bandwidth: jax.Array
    info: Info
    _source: jax.Array = given_field()
    _target: jax.Array = given_field()
    _mask: jax.Array | None = given_field()

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(DensityQuotient._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        return _quotient(x, self._source, self._target, self._mask, self.bandwidth)


def fit_kde_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    mask: ArrayLike | None = None,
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
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.

    Returns:
        ``weights`` at the source rows, ``ratio(x)``, ``bandwidth`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_kde_ratio([0.0, 0.0, 0.0, 1.0], [0.0, 1.0], bandwidth=0.1)
        >>> [round(weight, 2) for weight in fit.weights.tolist()]
        [0.67, 0.67, 0.67, 2.0]
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    n, m = len(source.rows), len(target)
    limits.pairs("fit_kde_ratio", n, n + m, "use fit_ratio, which is linear in the rows")
    width = None if bandwidth is None else kernels.check_bandwidth(bandwidth, source)
    result = boundary.run(_kde_ratio, source.rows, target, source.mask, width)
    warn_if_disjoint(source, target)
    return boundary.finish("fit_kde_ratio", result, source, "widen bandwidth, or enable float64")


@compiled
def _kde_ratio(
    source: jax.Array, target: jax.Array, mask: jax.Array | None, bandwidth: jax.Array | None
) -> DensityQuotient:
    bandwidth = _shared_bandwidth(source, target, mask) if bandwidth is None else bandwidth
    ratio = _quotient(source, source, target, mask, bandwidth)
    weights = jnp.where(rows.row_mask(source, mask), ratio, 0)
    ok = jnp.isfinite(weights.sum()) & (weights > 0).any()
    return DensityQuotient(
        weights=nan_unless(ok, weights),
        bandwidth=nan_unless(ok, bandwidth),
        info=Info._of_formula(ok),
        _source=source,
        _target=target,
        _mask=mask,
    )


def _quotient(
    x: jax.Array, source: jax.Array, target: jax.Array, mask: jax.Array | None, width: jax.Array
) -> jax.Array:
    gap = density.log_density(x, target, width) - density.log_density(x, source, width, mask)
    return finite_exp(jnp.maximum(gap, math.log(jnp.finfo(gap.dtype).tiny) / 2))  # Never zero.


def _shared_bandwidth(source: jax.Array, target: jax.Array, mask: jax.Array | None) -> jax.Array:
    _, deviation = scaling.mean_and_deviation(*rows.pool(source, target, mask))
    n, d = rows.row_count(source, mask), jnp.sum(deviation > 0, dtype=float)
    scott = jnp.minimum(n, len(target)) ** (-1 / (d + 4))
    # Between standard normal rows, the kernel at width h averages (1 + 2 / h²) ** (-d / 2).
    reach = jnp.sqrt(2 / (jnp.maximum(n / _NEIGHBORS, 2) ** (2 / jnp.maximum(d, 1)) - 1))
    return jnp.where(deviation == 0, 1, jnp.maximum(scott, reach) * deviation)
