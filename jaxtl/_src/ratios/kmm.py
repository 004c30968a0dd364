"""Kernel mean matching."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info, Result, row_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import checks, limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import READERS, Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.ratios.kmm_terms import Dense, LowRank, dense_terms, low_rank_terms
from jaxtl._src.ratios.result import warn_of_ratio
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers.box_qp import BoxQP, solve_box_qp
from jaxtl._src.solvers.linear import diagonal_of, rounding_jitter
from jaxtl._src.solvers.moment_matching import Moments, match_moments

_LARGEST_ERROR = 0.01  # In the weights of a fit that converged; with a rank, twice that.
_MAX_SOURCE_ROWS = 25_000  # A 2.5 GB kernel matrix in float32.
_MAX_NEWTON_STEPS = 300


class KernelMeanMatch(Result, tag="jaxtl/kernel-mean-match"):
    """Weights from :func:`fit_kmm`. The method gives no ratio at new rows.

    Attributes:
        weights: One for each source row; zero at masked rows.
        info: How the solver ended.
    """

    weights: jax.Array = row_field()
    info: Info


def _check(call: Call) -> None:
    if call["rank"] is None:
        fix = "pass rank=128, or use fit_ratio. Both are linear in the rows"
        limits.at_most("x_source", call.num_rows, "rows", _MAX_SOURCE_ROWS, fix)


def _read_rank(name: str, value: int, call: Call) -> int:
    call.rows = Rows()  # The work is then linear in the rows.
    return READERS[name](name, value, call)


def _read_slack(name: str, value: ArrayLike, call: Call) -> jax.Array | None:
    """Gives ``None`` for a slack that is known to be zero, which saves a solve."""
    slack, cap = checks.setting(name, value), call["max_weight"]
    fix = "it must be at least 1, or the mean weight could not be 1"
    total = checks.require("max_weight + slack", cap + slack, _is_one_or_more, fix)
    return slack + 0 * total if is_traced(total) or slack > 0 else None


def _is_one_or_more(total: Any) -> Any:
    return total >= 1


@public(
    Rows(quadratic=True),
    check=_check,
    report=warn_of_ratio,
    fix="raise ridge or max_steps, standardise the features of a custom kernel, or enable float64",
    jit=composite,
    shardable="rank",
    rank=_read_rank,
    slack=_read_slack,
)
def fit_kmm(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    ridge: ArrayLike = 1.0,
    max_weight: ArrayLike = 1000.0,
    slack: ArrayLike = 0.0,
    rank: int | None = None,
    key: OrDefault = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    tol: OrDefault = None,
    max_steps: int = 20_000,
) -> KernelMeanMatch:
    """Kernel mean matching: the source weights that bring its kernel mean nearest the target's.

    Minimises ``b @ (K + ridge * I) @ b / 2 - kappa @ b`` subject to ``0 <= b <= max_weight`` and
    ``|mean(b) - 1| <= slack``, where ``K`` is the source's kernel matrix and ``kappa[i]`` is
    ``n_source`` times row ``i``'s mean kernel with the target. Gradients need ``ridge > 0``.

    Args:
        x_source: Shape ``(n_source, d)``; without ``rank``, at most 25,000 rows.
        x_target: Shape ``(n_target, d)``.
        bandwidth: Of the RBF kernel: one width, or one for each feature. ``None`` is each feature's
            standard deviation times the median distance between standardised rows of both domains.
        kernel: Replaces the RBF: a positive semi-definite JAX function from raw rows ``(n, d)`` and
            ``(m, d)`` to ``(n, m)``.
        ridge: Zero is the classic problem, whose weights are noisy and barely determined.
        max_weight: The cap on each weight.
        slack: How far the mean weight may stray from 1.
        rank: Replaces the kernel by this many Nyström features, which makes time and memory linear
            in the rows. 128 suits about ten features.
        key: Draws their centres, from both domains. ``None`` is a fixed seed.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        tol: The root-mean-square error in the weights at which to stop. ``None`` suits the float
            type.
        max_steps: The most iterations to take.

    Returns:
        ``weights`` at the source rows, and ``info``, whose residual is the root mean square of the
        projected gradient. Divided by ``ridge``, it bounds the error in the weights. With ``rank``,
        it is the last step's change in the weights.

    Example:
        >>> fit = jaxtl.fit_kmm([0.0, 0.0, 0.0, 1.0], [0.0, 1.0], ridge=0.0)
        >>> [round(weight, 2) for weight in fit.weights.tolist()]
        [0.67, 0.67, 0.67, 2.0]
    """
    width = kernels.bandwidth_or_default(bandwidth, x_source, x_target)
    settings = ridge, max_weight, slack, tol
    if rank is None:
        terms = dense_terms(x_source, x_target, width)
        return _match(terms, x_source.mask, x_source.weights, *settings, max_steps=max_steps)
    features, steps = (
        low_rank_terms(x_source, x_target, width, key, rank=rank),
        min(max_steps, _MAX_NEWTON_STEPS),
    )
    return _match_features(features, x_source.used, *settings, max_steps=steps)


@core
def _match(
    terms: Dense,
    mask: jax.Array | None,
    counts: jax.Array | None,
    ridge: jax.Array,
    cap: jax.Array,
    slack: jax.Array | None,
    tol: jax.Array,
    *,
    max_steps: int,
) -> KernelMeanMatch:
    """With ``b = 1 + x / c``, the objective is ``x @ (K + ridge) @ x / 2 + slope @ x``.

    ``c`` is what each row counts for. The large terms of the gradient so cancel once, in ``slope``.
    """
    kernel, c = terms.matrix, Sample(terms.gap, mask, counts).counts
    keep, n, most = (c != 0).astype(float), jnp.sum(c), jnp.max(c)
    slope = keep * (n * terms.gap + ridge)  # (K + ridge * I) @ b - kappa, at b = 1.
    if counts is not None:
        kernel += jnp.diag(ridge * (divide_or_zero(1.0, c) - keep / most))
    qp = BoxQP(
        kernel,
        ridge / most,
        slope,
        lower=-c,
        upper=c * (cap - 1),
        max_sum=n * (0 if slack is None else slack),
    )
    excess, info = solve_box_qp(qp, tol, max_steps)
    # No residual shows the rounding of the slope itself, which moves the weights by it over ridge.
    rounding = n * epsilon() * jnp.max(keep * diagonal_of(terms.matrix)) / 4
    error = jnp.maximum(rounding, info.residual)
    info = info._and((ridge == 0) | (error <= jnp.maximum(tol, _LARGEST_ERROR) * ridge))
    weights = keep + divide_or_zero(excess, c)
    return KernelMeanMatch(weights=jnp.where(weights > cap, cap, weights), info=info)


@core
def _match_features(
    terms: LowRank,
    mask: jax.Array | None,
    ridge: jax.Array,
    cap: jax.Array,
    slack: jax.Array | None,
    tol: jax.Array,
    *,
    max_steps: int,
) -> KernelMeanMatch:
    features, means, gap, rounding = terms
    shares = rows.row_shares(features, mask)
    # The dual needs a ridge. This one changes the squared MMD by about its rounding error.
    size = jax.lax.stop_gradient(means @ means + jnp.sum(shares @ features**2))
    strength = jnp.where(ridge == 0, epsilon() * size, ridge / rows.row_count(features, mask))
    problem = Moments(features, means, gap, shares, strength, cap, None)
    weights, slopes, info = match_moments(problem, slack, tol, max_steps)
    # No residual shows the directions among the centres that rounding hid from the features. What
    # it holds back stands for them, and understates them the more, the smaller the ridge is.
    held_back = jnp.sqrt(strength * jnp.sum((slopes @ rounding) ** 2)) * (size / ridge) ** 0.25 / 2
    error = jnp.fmin(held_back, rounding_jitter(rounding) * size / strength)
    info = info._and((ridge == 0) | (error <= 2 * _LARGEST_ERROR))
    return KernelMeanMatch(weights=weights, info=info)
