"""Weighted split conformal prediction."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import epsilon
from jaxtl._src.inputs import boundary, checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.running.cores import core


@same_row_order
def conformal_threshold(
    scores: ArrayLike,
    *,
    coverage: ArrayLike,
    weights: ArrayLike | None = None,
    new_weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The score that a new row stays within, with at least the given probability.

    It is the smallest score ``s`` with ``Σ_{scores ≤ s} weights ≥ coverage (Σ weights +
    new_weight)`` (Tibshirani et al. 2019). With the density ratio as the weights, the promise holds
    on the target, if ``y`` given ``x`` is the same there. Gradients reach the chosen score alone.

    Args:
        scores: Of held-out source rows, shape ``(n,)``, larger for worse: ``|y - f(x)|``, say.
        coverage: Between 0 and 1, exclusive.
        weights: The ratio at those rows, times any survey weights. All ones by default.
        new_weights: The ratio at the new rows, on the same scale: one number, or shape ``(m,)``.
            ``None`` is its mean over the target, ``Σ weights² / Σ weights``.
        mask: Booleans. False rows are left out, and may hold NaN.

    Returns:
        Shaped like ``new_weights``. It is infinite where the rows are too few for the coverage.

    Example:
        >>> jaxtl.conformal_threshold(jnp.arange(1.0, 20), coverage=0.9).item()
        18.0
        >>> jaxtl.conformal_threshold([1.0, 2.0, 3.0], coverage=0.7, new_weights=[1, 2]).tolist()
        [3.0, inf]
    """
    array = checks.vector("scores", checks.numeric("scores", scores, stay=True))
    keep = checks.mask(mask, len(array))
    data = checks.finite("scores", array, keep), checks.optional_weights(weights, len(array), keep)
    data, coverage = Padding.of(len(array))(data), checks.fraction("coverage", coverage)
    if (
        new_weights is not None
        and (new := checks.numeric("new_weights", new_weights, stay=True)).ndim
    ):
        new = checks.weights("new_weights", new, allow_all_zero=True)
        padding = Padding.of(len(new))
        return padding.trim(boundary.run(threshold, padding(new), *data, coverage))
    single = checks.optional_setting("new_weights", new_weights)
    return boundary.run(threshold, single, *data, coverage)


@core
def threshold(
    new_weights: jax.Array | None, scores: jax.Array, weights: jax.Array, coverage: jax.Array
) -> jax.Array:
    """The threshold of checked input."""
    unit = weights.max()  # Equal weights then sum exactly.
    scores, weights = jax.lax.sort_key_val(scores, weights / unit)
    totals = jnp.cumsum(weights)
    new = weights @ weights / totals[-1] if new_weights is None else new_weights / unit
    # A coverage such as 0.8 is rounded up in binary, which must not cost a rank.
    place = jnp.searchsorted(totals, coverage * (totals[-1] + new) * (1 - 2 * epsilon()))
    return jnp.append(scores, jnp.inf)[place]
