"""The linear models that the fits return."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling, shards
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import unit_of
from jaxtl._src.base.results import Info, Result, column_field, over_batch
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.models.classifier import RowClassifier, all_classes
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.least_squares import Line
from jaxtl._src.validation.tuning import Tunable


class Linear(RowFunction):
    """An affine function, held as its slope and its value at ``origin``.

    Attributes:
        coef: The slope, in the data's units.
        info: How the solver ended.
    """

    coef: jax.Array = column_field()
    info: Info
    _level: jax.Array
    _takes_sparse = True

    @classmethod
    def _of(cls, line: Line, info: Info, **fields: Any) -> Self:
        """Builds it from a line on shifted and scaled columns."""
        coef = (line.coef.T / line.scale).T
        return cls(coef=coef, _level=line.level - line.shift @ coef, info=info, **fields)

    @classmethod
    def _from_params(
        cls, params: jax.Array, shift: jax.Array, scale: jax.Array, info: Info, **fields: Any
    ) -> Self:
        """Builds it from a row for each class, intercept last. A lone row is class 1 of two."""
        params = all_classes(params)
        return cls._of(Line(params[:, :-1].T, params[:, -1], shift, scale), info, **fields)

    @property
    def intercept(self) -> jax.Array:
        """The value at zero. With large offsets it is far less accurate than the predictions."""
        return _level_at(self, jnp.zeros_like(self.origin))

    def _affine(self, rows: jax.Array) -> jax.Array:
        return (self.coef.T @ rows.T).T + self._level  # In this order a batch needs no transpose.

    def _at_origin(self, offset: jax.Array, rows: jax.Array) -> tuple[Self, jax.Array]:
        return self._replace(_level=self._affine(offset)), rows  # A batch shares the rows.

    def _mean(self, axis: int) -> Self:
        origin = self.origin.mean(axis, keepdims=True)
        level = _level_at(self, jnp.broadcast_to(origin, self.origin.shape))
        return Result._mean(self._replace(_level=level), axis)


@core
def _level_at(model: Linear, point: jax.Array) -> jax.Array:
    return over_batch(lambda m, p: m._affine(p - m.origin), point.ndim - 1)(model, point)


class LinearRegressor(Linear, Tunable, tag="jaxtl/linear-regressor"):
    """A regression model: ``coef`` has shape ``(d,)`` or ``(d, k)``, as ``y`` had."""

    @shardable
    def predict(self, x: ArrayLike) -> jax.Array:
        """Predictions of shape ``(n,)`` or ``(n, k)``."""
        return self._evaluate(Linear._affine, x)


class LinearClassifier(Linear, Tunable, RowClassifier, tag="jaxtl/linear-classifier"):
    """A classifier: ``coef`` has shape ``(d, C)``. With two classes, class 0's column is zero."""

    def _logits(self, rows: jax.Array) -> jax.Array:
        return self._affine(rows)


def rescale(x: Any, mask: jax.Array | None, fit_intercept: bool) -> tuple[jax.Array, jax.Array]:
    """A shift and a scale that are safe to solve in, and that make a constant column zero."""
    if isinstance(x, Design):  # Its solver is quickest with centred columns and an even penalty.
        mean, deviation = jax.lax.stop_gradient(scaling.mean_and_deviation(x, mask))
        # A constant column is left as rounding error, which must get no coefficient.
        constant = (deviation == 0) & (mean != 0) & fit_intercept
        return mean * float(fit_intercept), jnp.where(constant, jnp.inf, jnp.ones_like(mean))
    # The rows' own origin lies amid them, where a far row would drag their mean away.
    x, first = jax.lax.stop_gradient((x, shards.first(x, mask)))
    constant = rows.masked(x == first, mask, True).all(axis=0) & fit_intercept
    return jnp.where(constant, first, 0), unit_of(rows.masked(x, mask), 0)
