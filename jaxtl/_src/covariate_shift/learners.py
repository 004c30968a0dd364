"""What the main call needs of a kind of model: to score a grid, and to refit the best of it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.design import Design
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.covariate_shift.cross_validation import iterated_losses, squared_losses
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.iwls import iwls
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import logistic
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.linear import row_space


class Standardized(NamedTuple):
    """Rows less ``mean``, over ``scale``, and times any ``span``."""

    rows: Any
    mean: jax.Array
    scale: jax.Array
    span: jax.Array | None

    @classmethod
    def create(cls, x: Sample, mean: jax.Array, deviation: jax.Array) -> Self:
        """More features than rows are reduced to the rows' span, which changes no fit."""
        scale = jnp.where(deviation == 0, 1, deviation)
        if isinstance(x.rows, SparseRows):
            return cls((Design.of(x.rows) - mean) / scale, mean, scale, None)
        z = jnp.where(x.keep[:, None], x.rows - mean, 0) / scale
        if z.shape[1] <= len(z):
            return cls(z, mean, scale, None)
        span = row_space(z)
        return cls(z @ span, mean, scale, span)


class Learner(NamedTuple):
    """A kind of model. It is static, so a compiled function may take it by keyword.

    Attributes:
        taus: The default strengths of the correction.
        ridges: The default penalties.
        num_matrices: Given the targets and the number of strengths, how many matrices with a row
            and a column for each feature one fold holds.
        score: ``score(x, y, weightings, ratio, ridges, folds, counts)`` is the held-out loss of
            each weighting and ridge, with the ratio and without.
        refit: ``refit(standardized, y, weights, mask, ridge, tol, max_steps=)`` is the model, in
            the data's units.
    """

    taus: tuple[float, ...]
    ridges: tuple[float, ...]
    num_matrices: Callable[[Any, int], int]
    score: Callable[..., jax.Array]
    refit: Callable[..., Linear]


def for_targets(y: Targets) -> Learner:
    """The linear learner for values, or for classes."""
    return _LOGISTIC if y.num_classes else _LEAST_SQUARES


def _in_data_units(model: Linear, x: Standardized) -> Linear:
    coef = model.coef if x.span is None else x.span @ model.coef
    return model._from_scaled(coef, model._level, x.mean, x.scale, model.info)


@core
def _refit_least_squares(
    x: Standardized,
    y: Targets,
    weights: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> Linear:
    return _in_data_units(iwls(x.rows, y, weights, mask, ridge), x)


@core
def _refit_logistic(
    x: Standardized,
    y: Targets,
    weights: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> Linear:
    return _in_data_units(logistic(x.rows, y, weights, mask, ridge, tol, max_steps=max_steps), x)


_LEAST_SQUARES = Learner(
    taus=tuple(np.linspace(0, 1, 11)),
    ridges=tuple(np.logspace(-6, 2, 17)),
    num_matrices=lambda y, num_strengths: num_strengths + 2,
    score=squared_losses,
    refit=_refit_least_squares,
)
# Each cell is an iterative fit, so this grid is coarser.
_LOGISTIC = Learner(
    taus=tuple(np.linspace(0, 1, 5)),
    ridges=tuple(np.logspace(-5, 0, 11)),
    num_matrices=lambda y, num_strengths: y.num_classes,
    score=iterated_losses,
    refit=_refit_logistic,
)
