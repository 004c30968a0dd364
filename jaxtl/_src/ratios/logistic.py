"""The density ratio from a linear classifier of source against target."""

import jax
import jax.numpy as jnp

from jaxtl._src.core import checks, rows, scaling, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import warn_if_unconverged
from jaxtl._src.core.tracing import compiled
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import SEPARABLE_FIX
from jaxtl._src.models.logistic_problem import MAX_STEPS, LogisticProblem
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.diagnostics import warn_if_disjoint


class LogisticRatio(Linear):
    """A ratio whose logarithm is ``x @ coef + intercept``.

    Attributes:
        weights: The ratio at the source rows; zero at masked ones.
    """

    weights: jax.Array

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(LogisticRatio._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        return finite_exp(self._affine(x))

    def _mean(self, axis: int) -> "LogisticRatio":
        return super(Linear, self)._mean(axis)  # The mean log ratio is not the mean ratio.


def fit_logistic_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
) -> LogisticRatio:
    """Estimates a log-linear density ratio by logistic regression of target against source.

    The classifier minimises ``mean(nll) + ridge * |w|²`` over the rows of both domains, with ``w``
    on standardised features. Its logit plus ``log(n_source / n_target)`` is the log ratio.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        ridge: ``None`` is ``1 / (2 * (n_source + n_target))``, which fades as the samples grow.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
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
    source, target = tables.read_domains(x_source, x_target, mask)
    result = _logistic_ratio(
        source.rows,
        target,
        source.mask,
        checks.optional_setting("ridge", ridge),
        checks.tolerance(tol),
        max_steps=checks.count("max_steps", max_steps),
    )
    warn_if_disjoint(source, target)
    warn_if_unconverged("fit_logistic_ratio", result.info, SEPARABLE_FIX)
    return result._placed(source)


def domain_labels(x: jax.Array, num_source: int, mask: jax.Array | None) -> tuple[jax.Array, ...]:
    """For stacked rows, source first: one for a target row, and one for a row that is kept."""
    return (jnp.arange(len(x)) >= num_source).astype(float), rows.row_mask(x, mask).astype(float)


def domain_problem(features: jax.Array, num_source: int, mask: jax.Array | None) -> LogisticProblem:
    """Classifying stacked rows, source first, by summed loss and a unit penalty."""
    is_target, keep = domain_labels(features, num_source, mask)
    return LogisticProblem.create(features, is_target, 2, keep, jnp.ones(()))


@compiled
def _logistic_ratio(
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array | None,
    tol: jax.Array | None,
    *,
    max_steps: int,
) -> LogisticRatio:
    x, pooled_mask = rows.pool(source, target, mask)
    mean, scale = scaling.mean_and_scale(x, pooled_mask)
    problem = domain_problem((x - mean) / scale, len(source), pooled_mask)
    strength = 0.5 if ridge is None else ridge * problem.weights.sum()
    problem = problem._replace(penalty=strength * problem.penalty)
    (params,), info = problem.solve(tol=tol, max_steps=max_steps)
    log_size_ratio = problem.start[0, -1]  # The constant model's logit: log(n_target / n_source).
    line = Linear._from_scaled(params[:-1], params[-1] - log_size_ratio, mean, scale, info)
    weights = jnp.where(rows.row_mask(source, mask), finite_exp(line._affine(source)), 0)
    return LogisticRatio(weights=weights, **vars(line))
