"""The density ratio from a linear classifier of source against target."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxtl._src.base.design import as_design, is_matrix_free
from jaxtl._src.base.rows import Sample, standardized
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import SEPARABLE_FIX, ridge_or_default
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.models.problem import LinearProblem
from jaxtl._src.ratios.classifiers import DomainClassifier, Part
from jaxtl._src.ratios.far_rows import stratify
from jaxtl._src.ratios.result import ClassifierRatio, warn_of_ratio
from jaxtl._src.solvers import newton

_OWN_PULL = 0.1  # The most that the default ridge lets a row move its own log weight.


class LogLinear(Linear):
    """A function whose logarithm is ``x @ coef + intercept``."""

    def _at_origin(self, offset: jax.Array, rows: jax.Array) -> tuple[Self, jax.Array]:
        return self, rows + offset

    def _mean(self, axis: int) -> Self:
        return super(Linear, self)._mean(axis)  # The mean log ratio is not the mean ratio.


class LogisticRatio(ClassifierRatio, LogLinear, tag="jaxtl/logistic-ratio"):
    """A ratio whose logarithm is ``x @ coef + intercept``, except at rows with a far cell."""

    def _log_ratio(self, x: jax.Array) -> jax.Array:
        return self._affine(x)


@public(
    Rows(sparse=True, scaled=True),
    check=limits.linear,
    report=warn_of_ratio,
    fix=SEPARABLE_FIX,
    shardable=True,
)
def fit_logistic_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
) -> LogisticRatio:
    """Estimates a log-linear density ratio by logistic regression of target against source.

    The classifier minimises ``mean(nll) + ridge * |w|²`` over the rows of both domains, with ``w``
    on standardised features. Its logit plus ``log(n_source / n_target)`` is the log ratio.
    Rows with a far cell are counted apart, as in :func:`fit_ratio`, unless they are sparse.

    Args:
        x_source: Shape ``(n_source, d)``, dense or sparse.
        x_target: Shape ``(n_target, d)``.
        ridge: ``None`` is ``1 / (2 * (n_source + n_target))``, which fades as the samples grow.
            With under twenty rows a feature, that would let each row lower its own weight. The
            default then grows to prevent it, and the ratio is scaled to a mean weight of 1.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        tol: As in :func:`fit_logistic`.
        max_steps: As in :func:`fit_logistic`.

    Returns:
        ``weights`` at the source rows, ``ratio(x)``, the ``coef`` and ``intercept`` of the log
        ratio in the data's units, and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(num_source=5000, num_target=5000, shift=1.0)
        >>> fit = jaxtl.fit_logistic_ratio(data.x_source, data.x_target)
        >>> round(fit.coef.item(), 1), round(fit.intercept.item(), 1)
        (1.0, -0.5)
    """
    return logistic_ratio(x_source, x_target, ridge, tol, max_steps)


def logistic_ratio(
    source: Sample, target: Sample, ridge: jax.Array | None, tol: jax.Array, max_steps: int
) -> LogisticRatio:
    """Fits the log-linear ratio to samples that have their scales."""
    near, scales = stratify(source, target), source.scales
    n, m = near.source.total, near.target.total
    strength, wide = ridge_or_default(ridge, n + m) * (n + m), False
    if ridge is None:  # A row moves its own logit by about d / 2 over the curvature.
        width = jnp.sum(scales.deviation + target.scales.deviation > 0, dtype=float)
        needed = (width / (2 * _OWN_PULL) - (n + m) / 4) / 2
        strength, wide = jnp.maximum(strength, needed), needed > strength  # type: ignore[assignment]

    features = Partial(standardized, mean=scales.pooled_mean, scale=scales.scale)
    if is_matrix_free(source.rows):
        x, signs, counts = Part.pooled(near.source, near.target)
        y = Targets(values=(1 - signs) / 2, origin=jnp.zeros(()), num_classes=2)
        by_products = LinearProblem.create(features(as_design(x, always=True)), y, counts, strength)
        (params,), info = newton.minimize(by_products, by_products.start, tol, max_steps)
    else:
        problem = DomainClassifier.create(
            Part.pair(near.source, near.target), features, strength, jnp.log(m / n)
        )
        end, info = jax.lax.stop_gradient(problem).descend(
            problem.start, jax.lax.stop_gradient(tol), max_steps
        )
        params = newton.differentiable_minimum(problem, end.params(tol))

    coef = params[:-1] / scales.scale
    logits = source.rows @ coef
    level = params[-1] - scales.pooled_mean @ coef + jnp.log(n / m)
    if ridge is None:
        level = jnp.where(wide, -near.source.log_mean_exp(logits), level)
    level += near.level
    return LogisticRatio(
        weights=near.weights(logits + level), coef=coef, info=info, _level=level, _far=near.far
    )
