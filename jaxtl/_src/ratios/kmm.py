"""Kernel mean matching."""

import jax
import jax.numpy as jnp

from jaxtl._src.core import checks, kernels, rows, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import Info, Result, warn_if_unconverged
from jaxtl._src.core.tracing import compiled, nan_unless, precise
from jaxtl._src.ratios.diagnostics import warn_if_disjoint
from jaxtl._src.solvers.box_qp import BoxQP, solve_box_qp

_MAX_SOURCE_ROWS = 25_000  # A 2.5 GB kernel matrix in float32.


class KernelMeanMatch(Result):
    """Weights from :func:`fit_kmm`. The method gives no ratio at new rows.

    Attributes:
        weights: One for each source row; zero at masked rows.
        info: How the solver ended.
    """

    weights: jax.Array
    info: Info


def fit_kmm(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    ridge: ArrayLike = 1.0,
    max_weight: ArrayLike = 1000.0,
    slack: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = 20_000,
) -> KernelMeanMatch:
    """Kernel mean matching: the source weights that bring its kernel mean nearest the target's.

    Minimises ``b @ (K + ridge * I) @ b / 2 - kappa @ b`` subject to ``0 <= b <= max_weight`` and
    ``|mean(b) - 1| <= slack``, where ``K`` is the source's kernel matrix and ``kappa[i]`` is
    ``n_source`` times row ``i``'s mean kernel with the target. Gradients need ``ridge > 0``.

    Args:
        x_source: Shape ``(n_source, d)``, at most 25,000 rows.
        x_target: Shape ``(n_target, d)``.
        bandwidth: Of the RBF kernel: one width, or one for each feature. ``None`` is each feature's
            standard deviation times the median distance between standardised rows of both domains.
        kernel: Replaces the RBF: a positive semi-definite JAX function from raw rows ``(n, d)`` and
            ``(m, d)`` to ``(n, m)``.
        ridge: Zero is the classic problem, whose weights are noisy and barely determined.
        max_weight: The cap on each weight.
        slack: How far the mean weight may stray from 1.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        tol: The root-mean-square error in the weights at which to stop. ``None`` suits the float
            type.
        max_steps: The most iterations to take.

    Returns:
        ``weights`` at the source rows, and ``info``, whose residual is the root mean square of the
        projected gradient. Divided by ``ridge``, it bounds the error in the weights.

    Example:
        >>> fit = jaxtl.fit_kmm([0.0, 0.0, 0.0, 1.0], [0.0, 1.0], ridge=0.0)
        >>> [round(weight, 2) for weight in fit.weights.tolist()]
        [0.67, 0.67, 0.67, 2.0]
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    if len(source.rows) > _MAX_SOURCE_ROWS:
        raise ValueError(
            f"x_source has {len(source.rows):,} rows, but fit_kmm builds a dense kernel matrix and "
            f"takes at most {_MAX_SOURCE_ROWS:,}; use fit_ratio, which is linear in the rows."
        )
    ridge, slack = checks.setting("ridge", ridge), checks.setting("slack", slack)
    cap = checks.setting("max_weight", max_weight, positive=True)
    fix = "it must be at least 1, or the mean weight could not be 1"
    checks.require("max_weight + slack", cap + slack, lambda total: total >= 1, fix)
    tol = checks.tolerance(tol)
    max_steps = checks.count("max_steps", max_steps)
    if kernel is None:
        width = kernels.choose_bandwidth(bandwidth, source, target)
        matrix, gap = _rbf_terms(source.rows, target, source.mask, width)
    elif bandwidth is None:
        raw_source = tables.read("x_source", x_source, mask, center=False).rows
        raw_target = tables.read("x_target", x_target, center=False).rows
        matrix, gap = _custom_terms(
            kernel, jnp.asarray(raw_source), jnp.asarray(raw_target), source.mask
        )
    else:
        raise ValueError("bandwidth belongs to the RBF kernel, which kernel replaces; pass one.")
    result = _match(matrix, gap, source.mask, ridge, cap, slack, tol, max_steps=max_steps)
    warn_if_disjoint(source, target)
    fix = "raise ridge or max_steps, standardise the features of a custom kernel, or enable float64"
    warn_if_unconverged("fit_kmm", result.info, fix)
    return result


def _terms(
    kernel: kernels.Kernel, source: jax.Array, target: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The source's kernel matrix, and at each source row the gap between the kernel means."""
    matrix = kernel(source, source)
    # The solver multiplies the gap by the row count, so each mean is summed about a rough one.
    level = jax.lax.stop_gradient(rows.row_shares(source, mask) @ matrix)

    def mean(z: jax.Array, mask: jax.Array | None) -> jax.Array:
        shares = rows.row_shares(z, mask)
        return kernels.kernel_sum(lambda a, b: kernel(a, b) - level, source, z, shares)

    return matrix, mean(source, mask) - mean(target, None)


@compiled
def _rbf_terms(
    source: jax.Array, target: jax.Array, mask: jax.Array | None, bandwidth: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return _terms(lambda a, b: kernels.rbf(a, b, bandwidth), source, target, mask)


@precise
def _custom_terms(
    kernel: kernels.Kernel, source: jax.Array, target: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Calls the user's kernel outside the compiled solver, so a new one does not recompile it."""
    if not callable(kernel):
        raise TypeError(f"kernel is {kernel!r}; pass a function kernel(a, b), or None for the RBF.")
    if mask is not None:  # A kernel such as the cosine is undefined at the zeros of a masked row.
        source = jnp.where(mask[:, None], source, source[mask.argmax()])

    def checked(a: jax.Array, b: jax.Array) -> jax.Array:
        matrix = checks.numeric("kernel", kernel(a, b))
        if matrix.shape != (len(a), len(b)):
            raise ValueError(
                f"kernel returned shape {matrix.shape} for {len(a)} and {len(b)} rows; "
                "return one value for each pair of rows."
            )
        fix = "return finite values"
        return jnp.asarray(checks.require("kernel", checks.narrow(matrix), checks.is_finite, fix))

    return _terms(checked, source, target, mask)


@compiled
def _match(
    matrix: jax.Array,
    gap: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array,
    cap: jax.Array,
    slack: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> KernelMeanMatch:
    keep = rows.row_mask(gap, mask).astype(float)
    n = keep.sum()
    cap = nan_unless((cap + slack >= 1) & (n > 0), cap)
    # The unknowns are b - 1, so the large part of the gradient cancels once and not at every step.
    linear = keep * (n * gap + ridge)
    qp = BoxQP(matrix, ridge, linear, lower=-keep, upper=keep * (cap - 1), max_sum=n * slack)
    excess, info = solve_box_qp(qp, tol, max_steps)
    weights = keep * (1 + excess)
    return KernelMeanMatch(weights=jnp.where(weights > cap, cap, weights), info=info)
