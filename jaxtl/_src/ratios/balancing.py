"""Entropy balancing: the weights nearest to uniform that give the source the target's means."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, scaling
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import boundary, checks, frames, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.models.linear import Linear
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.logistic import LogLinear
from jaxtl._src.ratios.result import RatioFunction
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import whitening

_MAX_STEPS = 200
_NAMED = 5  # Columns in one error.


class BalancingRatio(RatioFunction, LogLinear, tag="jaxtl/balancing-ratio"):
    """The ratio from :func:`fit_entropy_balancing`. Its logarithm is ``x @ coef + intercept``."""

    def _ratio(self, x: jax.Array) -> jax.Array:
        return finite_exp(self._affine(x))


@same_row_order
def fit_entropy_balancing(
    x_source: ArrayLike,
    x_target: ArrayLike | None = None,
    *,
    means: ArrayLike | Mapping[str, float] | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = _MAX_STEPS,
) -> BalancingRatio:
    """Weights the source so that each column has the target's mean (Hainmueller 2012).

    The ratio is in proportion to ``exp(x @ θ)``, where ``θ`` minimises ``log mean_S exp((x -
    mean_T x) @ θ) + ridge * |θ|²`` on standardised columns. On indicator columns this is raking.
    To balance spreads or interactions too, add those columns.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        means: The target's means, in place of its rows: shape ``(d,)``, or by column name.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Likewise.
        ridge: Zero balances exactly, and means that no weights can reach are then an error. A
            positive value trades balance for evener weights.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        tol: The imbalance, in standard deviations, at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take.

    Returns:
        ``weights`` at the source rows, with mean 1, ``ratio(x)``, ``coef``, ``intercept`` and
        ``info``.

    Example:
        >>> fit = jaxtl.fit_entropy_balancing([0.0, 0.0, 0.0, 1.0], means=[0.5])
        >>> [round(weight, 2) for weight in fit.weights.tolist()]
        [0.67, 0.67, 0.67, 2.0]
    """
    if (x_target is None) == (means is None) or (x_target is None and target_weights is not None):
        raise ValueError("Pass either x_target, with any target_weights, or means; not both.")
    name = "means of x_target" if means is None else "given means"
    rows_or_means = _as_row(means, x_source) if x_target is None else x_target
    domains = read_domains(x_source, rows_or_means, mask, (source_weights, target_weights))
    if means is not None:  # One row that is all of its domain needs no padding.
        table = domains.table
        given = tables.read_like("means", rows_or_means, "x_source", table.origin, table.columns)
        domains = domains._replace(target=Sample(given))
    limits.features("x_source", len(domains.table.origin))
    settings = checks.setting("ridge", ridge), checks.tolerance(tol)
    steps = checks.count("max_steps", max_steps)
    fit, blame = boundary.run(_balance, domains.source, domains.target, *settings, max_steps=steps)
    if not is_traced(blame) and (sizes := np.asarray(fetch(blame))).any():
        worst = [i for i in np.argsort(-sizes)[:_NAMED].tolist() if sizes[i] > sizes.max() / 4]
        columns = [domains.table.columns[i] for i in worst] if domains.table.columns else worst
        raise ValueError(
            f"No weights on x_source can reach the {name} in columns {columns}; "
            "drop those columns, or pass a positive ridge to balance them in part."
        )
    fit = check_conditioning(
        fit, domains.table, domains.table.mask, settings[0], intercept=True, standardize=1
    )
    fix = "raise ridge or max_steps, or enable float64"
    return boundary.finish("fit_entropy_balancing", fit._fitted_on(domains), None, fix)


def _as_row(means: Any, x_source: ArrayLike) -> Any:
    names = frames.column_names(x_source)
    if isinstance(means, Mapping) or (names and hasattr(means, "keys")):
        by_name = {str(name): mean for name, mean in means.items()}
        if not names or set(by_name) != set(names):
            raise ValueError(
                f"means has {list(by_name)} but x_source has columns {names}; pass one for each."
            )
        means = [by_name[name] for name in names]
    row = checks.numeric("means", means).reshape(1, -1)
    width = (*checks.numeric("x_source", x_source).shape, 1, 1)[1]
    if row.shape[1] != width:
        raise ValueError(
            f"means has {row.shape[1]} entries but x_source has {width} features; pass as many."
        )
    checks.require("means", row[0], checks.is_finite, "every value must be finite")
    return row


class _Dual(NamedTuple):
    """``gaps`` are the standardised rows less the target's means, whitened by ``root``.

    Parameters have shape ``(1, d)``, and times ``root`` are the slopes that the ridge acts on.
    """

    gaps: jax.Array
    shares: jax.Array
    ridge: jax.Array
    root: jax.Array

    def tilted(self, params: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log of the mean of the exponentials, and each row's share of it."""
        logits = jnp.where(self.shares == 0, -jnp.inf, self.gaps @ params[0])
        top = jax.lax.stop_gradient(logits.max())
        terms = self.shares * jnp.exp(logits - top)
        return top + jnp.log(terms.sum()), terms / terms.sum()

    def objective(self, params: jax.Array) -> jax.Array:
        # The constant keeps it away from zero, where its rounding error would not shrink with it.
        return self.tilted(params)[0] + self.ridge * jnp.sum((params @ self.root) ** 2) - 1

    def gradient(self, params: jax.Array) -> jax.Array:
        return (
            self.tilted(params)[1] @ self.gaps + 2 * self.ridge * params @ self.root @ self.root.T
        )

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        weights = self.tilted(params)[1]
        hessian = blocks.gram(self.gaps - weights @ self.gaps, weights)
        damping = 2 * self.ridge * self.root @ self.root.T + epsilon() * jnp.eye(len(hessian))
        return self.objective(params), self.gradient(params), hessian + damping

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        return newton.factored(self, params)

    def is_unbounded(self, params: jax.Array) -> jax.Array:
        """Whether a hyperplane has every row on one side of the target's means."""
        highest = jnp.max(self.gaps @ params[0], where=self.shares > 0, initial=-jnp.inf)
        return (self.ridge == 0) & (highest < -1 - epsilon() ** 0.5 * jnp.linalg.norm(params))

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.where(self.is_unbounded(params), 0, jnp.abs(self.gradient(params)).max())


@core
def _balance(
    source: Sample, target: Sample, ridge: jax.Array, tol: jax.Array, *, max_steps: int
) -> tuple[BalancingRatio, jax.Array]:
    """The fit, and if the means are out of reach, each column's part in that."""
    (_, scale), goal = (
        scaling.mean_and_scale(source.rows, source.counts),
        scaling.mean_and_deviation(target.rows, target.counts)[0],
    )
    gaps = (source.rows - goal) / scale
    # Two close columns can each be balanced while their difference is not, so it is magnified.
    covariance = blocks.gram(*jax.lax.stop_gradient((gaps - source.shares @ gaps, source.shares)))
    root = whitening(covariance + epsilon() ** 0.5 * jnp.eye(len(goal)))
    dual = _Dual(gaps @ root.T, source.shares, ridge, root)
    params, info = newton.minimize(
        dual, jnp.zeros((1, len(goal))), tol, max_steps, direction=newton.direct
    )
    fixed, direction = jax.lax.stop_gradient((dual, params))
    unbounded, keep = fixed.is_unbounded(direction), source.keep[:, None]
    outside = jnp.maximum(*(jnp.min(v, 0, where=keep, initial=jnp.inf) for v in (gaps, -gaps)))
    outside = (ridge == 0) & (outside > tol)
    blame = jnp.where(
        outside.any(), outside.astype(float), jnp.where(unbounded, jnp.abs(direction[0] @ root), 0)
    )
    level = -dual.tilted(params)[0]
    line = Linear._from_scaled(params[0] @ root, level, goal, scale, info._and(~blame.any()))
    weights = jnp.where(source.keep, finite_exp(dual.gaps @ params[0] + level), 0)
    return BalancingRatio(weights=weights, **vars(line)), blame
