"""Kernel mean matching."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base import reductions, rows
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info, Result, row_field
from jaxtl._src.base.tracing import is_traced, nan_unless
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.custom_kernel import check_kernel
from jaxtl._src.inputs import boundary, checks, limits
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.sharded import shardable_given
from jaxtl._src.ratios.kmm_terms import Dense, LowRank, custom_terms, rbf_terms
from jaxtl._src.ratios.result import finish_ratio
from jaxtl._src.running.cores import core
from jaxtl._src.solvers import active_set
from jaxtl._src.solvers.box_qp import BoxQP
from jaxtl._src.solvers.linear import rounding_jitter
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


@same_row_order
@shardable_given("rank")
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
    key: jax.Array | None = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    tol: ArrayLike | None = None,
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
        target_weights: Likewise.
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
    weights = source_weights, target_weights
    domains = read_domains(
        x_source,
        x_target,
        mask,
        weights,
        raw=kernel is not None,
        fine=rank is None,
    )
    source, target, n = domains.source, domains.target, domains.num_source
    rank, key = None if rank is None else checks.count("rank", rank), checks.key(key)
    if rank is None:
        fix = "pass rank=128, or use fit_ratio. Both are linear in the rows"
        limits.at_most("x_source", n, "rows", _MAX_SOURCE_ROWS, fix)
    else:
        limits.centers("rank", rank := min(rank, n + domains.num_target), n)
    ridge, slack = checks.setting("ridge", ridge), checks.setting("slack", slack)
    cap = checks.setting("max_weight", max_weight, positive=True)
    fix = "it must be at least 1, or the mean weight could not be 1"
    checks.require("max_weight + slack", cap + slack, lambda total: total >= 1, fix)
    cap = nan_unless(cap + slack >= 1, cap) if is_traced(cap, slack) else cap
    tol = checks.tolerance(tol)
    max_steps = checks.count("max_steps", max_steps)
    if kernel is None:
        width = kernels.choose_bandwidth(bandwidth, domains.table, source, target)
        terms = rbf_terms(width, source, target, key, rank=rank)
    else:
        check_kernel(kernel, bandwidth)
        terms = custom_terms(kernel, source, target, key, rank=rank)
    if isinstance(terms, Dense):
        data = terms, source.mask, source.weights, ridge, cap, slack, tol
        result = boundary.run(_match, *data, max_steps=max_steps)
    else:
        room = slack if is_traced(slack) or slack > 0 else None  # None saves a solve.
        steps = min(max_steps, _MAX_NEWTON_STEPS)
        result = boundary.run(
            _match_features, terms, source.counts, ridge, cap, room, tol, max_steps=steps
        )
    fix = "raise ridge or max_steps, standardise the features of a custom kernel, or enable float64"
    return finish_ratio("fit_kmm", result, domains, fix)


@core
def _match(
    terms: Dense,
    mask: jax.Array | None,
    counts: jax.Array | None,
    ridge: jax.Array,
    cap: jax.Array,
    slack: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> KernelMeanMatch:
    """With ``b = 1 + x / c``, the objective is ``x @ (K + ridge) @ x / 2 + slope @ x``.

    ``c`` is what each row counts for. The large terms of the gradient so cancel once, in ``slope``.
    """
    kernel, c = terms.matrix, rows.row_counts(terms.gap, mask if counts is None else counts)
    keep, n, most = (c != 0).astype(float), reductions.total(c), reductions.largest(c)
    slope = keep * (n * terms.gap + ridge)  # (K + ridge * I) @ b - kappa, at b = 1.
    if counts is not None:
        kernel += jnp.diag(ridge * (divide_or_zero(1.0, c) - keep / most))
    qp = BoxQP(kernel, ridge / most, slope, lower=-c, upper=c * (cap - 1), max_sum=n * slack)
    excess, info = active_set.minimize(qp, tol, max_steps)
    # No residual shows the rounding of the slope itself, which moves the weights by it over ridge.
    rounding = n * epsilon() * reductions.largest(keep * jnp.diag(terms.matrix)) / 4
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
