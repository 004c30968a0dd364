"""Entropy balancing: the weights nearest to uniform that give the source the target's means."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, scaling
from jaxtl._src.base.floats import epsilon, one_if_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import checks, limits, readers, tables
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.inputs.tables import Table
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.logistic import LogLinear
from jaxtl._src.ratios.result import RatioFunction
from jaxtl._src.running.devices import fetch
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.least_squares import Line
from jaxtl._src.solvers.linear import whitening

_MAX_STEPS = 200
_NAMED = 5  # Columns in one error.


class BalancingRatio(RatioFunction, LogLinear, tag="jaxtl/balancing-ratio"):
    """The ratio from :func:`fit_entropy_balancing`. Its logarithm is ``x @ coef + intercept``."""

    def _ratio(self, x: jax.Array) -> jax.Array:
        return finite_exp(self._affine(x))


def _read_means(name: str, means: Any, call: Call) -> jax.Array:
    """Reads them as one row, about the source's origin."""
    names, width = call.table.columns, call.width
    if isinstance(means, Mapping) or (names and hasattr(means, "keys")):
        by_name = {str(name): mean for name, mean in means.items()}
        if not names or set(by_name) != set(names):
            raise ValueError(
                f"means has {list(by_name)} but x_source has columns {names}; pass one for each."
            )
        means = [by_name[name] for name in names]
    row = checks.numeric(name, means).reshape(1, -1)
    if row.shape[1] != width:
        raise ValueError(
            f"means has {row.shape[1]} entries but x_source has {width} features; pass as many."
        )
    checks.require(name, row[0], checks.is_finite, "every value must be finite")
    return tables.read_like(name, row, call.table).rows


def _read_source(name: str, value: ArrayLike, call: Call) -> Table:
    target, means, weights = (call.given[v] for v in ("x_target", "means", "target_weights"))
    if (target is None) == (means is None) or (target is None and weights is not None):
        raise ValueError("Pass either x_target, with any target_weights, or means; not both.")
    return readers.table(name, value, call)


def _refuse_unreachable(call: Call, _: BalancingRatio, blame: jax.Array) -> None:
    if (sizes := fetch(blame)).any():
        worst = [i for i in np.argsort(-sizes)[:_NAMED].tolist() if sizes[i] > sizes.max() / 4]
        columns = [call.table.columns[i] for i in worst] if call.table.columns else worst
        name = "means of x_target" if call["means"] is None else "given means"
        raise ValueError(
            f"No weights on x_source can reach the {name} in columns {columns}; "
            "drop those columns, or pass a positive ridge to balance them in part."
        )


@public(
    check=limits.square,
    report=_refuse_unreachable,
    fix="raise ridge or max_steps, or enable float64",
    x_source=_read_source,
    means=_read_means,
)
def fit_entropy_balancing(
    x_source: ArrayLike,
    x_target: ArrayLike | None = None,
    *,
    means: ArrayLike | Mapping[str, float] | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    tol: OrDefault = None,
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
        target_weights: Survey weights for the target's rows.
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
    source, target = x_source, Sample(means) if x_target is None else x_target  # type: ignore[arg-type]
    scale = one_if_zero(scaling.mean_and_deviation(source.rows, source.used).deviation)
    goal = scaling.mean_and_deviation(target.rows, target.used).mean
    gaps = (source.rows - goal) / scale
    # Two close columns can each be balanced while their difference is not, so it is magnified.
    covariance = blocks.gram(*jax.lax.stop_gradient((gaps - source.shares @ gaps, source.shares)))
    root = whitening(covariance + epsilon() ** 0.5 * jnp.eye(len(goal)))
    dual = _Dual(gaps @ root.T, source.shares, ridge, root)
    params, info = newton.minimize(dual, jnp.zeros(len(goal)), tol, max_steps, newton.direct)

    # If the means are out of reach, each column's part in that.
    outside = jnp.maximum(*(source.masked(v, jnp.inf).min(axis=0) for v in (gaps, -gaps)))
    outside = (ridge == 0) & (outside > tol)
    along = jnp.where(dual.is_unbounded(params), jnp.abs(params @ root), 0)
    blame = jax.lax.stop_gradient(jnp.where(outside.any(), outside.astype(float), along))

    level = -dual.tilted(params)[0]
    weights = source.masked(finite_exp(dual.gaps @ params + level))
    fit = BalancingRatio._of(
        Line(params @ root, level, goal, scale), info._and(~blame.any()), weights=weights
    )
    return fit, Conditioning(ridge=ridge, standardize=1), blame  # type: ignore[return-value]


class _Dual(NamedTuple):
    """``gaps`` are the standardised rows less the target's means, whitened by ``root``.

    The parameters times ``root`` are the slopes that the ridge acts on.
    """

    gaps: jax.Array
    shares: jax.Array
    ridge: jax.Array
    root: jax.Array

    def tilted(self, params: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log of the mean of the exponentials, and each row's share of it."""
        logits = jnp.where(self.shares == 0, -jnp.inf, self.gaps @ params)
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
        return newton.inverted(self.derivatives(params)[2])

    def is_unbounded(self, params: jax.Array) -> jax.Array:
        """Whether a hyperplane has every row on one side of the target's means."""
        highest = jnp.max(self.gaps @ params, where=self.shares > 0, initial=-jnp.inf)
        return (self.ridge == 0) & (highest < -1 - epsilon() ** 0.5 * jnp.linalg.norm(params))

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.where(self.is_unbounded(params), 0, jnp.abs(self.gradient(params)).max())
