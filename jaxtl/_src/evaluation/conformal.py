"""Weighted split conformal prediction."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import epsilon
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault


def _read_new_weights(name: str, value: ArrayLike, call: Call) -> Any:
    """Reads one weight, or a weight for each of some new rows."""
    array = checks.numeric(name, value, stay=True)
    if not array.ndim:
        return checks.setting(name, array)
    weights = checks.weights(name, array, allow_all_zero=True)
    call.lengths[name] = len(weights)
    return call.padding(name)(weights)


@public(returns=("new_weights",), new_weights=_read_new_weights)
def conformal_threshold(
    scores: ArrayLike,
    *,
    coverage: ArrayLike,
    weights: OrDefault = None,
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
    unit = weights.max()  # Equal weights then sum exactly.
    scores, weights = jax.lax.sort_key_val(scores, weights / unit)
    totals = jnp.cumsum(weights)
    new = weights @ weights / totals[-1] if new_weights is None else new_weights / unit
    # A coverage such as 0.8 is rounded up in binary, which must not cost a rank.
    place = jnp.searchsorted(totals, coverage * (totals[-1] + new) * (1 - 2 * epsilon()))
    return jnp.append(scores, jnp.inf)[place]
