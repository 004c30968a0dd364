"""The linear models that the fits return."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import scaling
from jaxtl._src.base.design import Design
from jaxtl._src.base.results import Info, Result, over_batch
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.inputs.tables import Table
from jaxtl._src.models.classifier import RowClassifier, all_classes
from jaxtl._src.running.cores import core
from jaxtl._src.validation.tuning import Tunable

_LARGEST_PENALTY = 1e30  # For a unit ridge; it keeps a feature in tiny units from overflowing.


class Linear(RowFunction):
    """An affine function, held as its slope and its value at ``origin``.

    Attributes:
        coef: The slope, in the data's units.
        info: How the solver ended.
    """

    coef: jax.Array
    info: Info
    _level: jax.Array
    _takes_sparse = True

    @classmethod
    def _from_scaled(
        cls, coef: jax.Array, level: jax.Array, shift: jax.Array, scale: jax.Array, info: Info
    ) -> Self:
        """Builds the function ``(x - shift) / scale @ coef + level``."""
        coef = (coef.T / scale).T
        return cls(coef=coef, _level=level - shift @ coef, info=info)

    @classmethod
    def _from_params(
        cls, params: jax.Array, shift: jax.Array, scale: jax.Array, info: Info
    ) -> Self:
        """Builds it from a row for each class, intercept last. A lone row is class 1 of two."""
        params = all_classes(params)
        return cls._from_scaled(params[:, :-1].T, params[:, -1], shift, scale, info)

    @property
    def intercept(self) -> jax.Array:
        """The value at zero. With large offsets it is far less accurate than the predictions."""
        return _level_at(self, jnp.zeros_like(self.origin))

    def _placed(self, x: Table) -> Self:
        return super()._placed(x)._replace(**self._widened(x))

    def _widened(self, x: Table) -> dict[str, jax.Array]:
        """The fields with an entry for each column."""
        return {"coef": x.widened(self.coef)}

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


def rescale(
    x: jax.Array, mask: jax.Array | None, ridge: jax.Array, fit_intercept: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A shift and scale that are safe to solve in, and ``ridge`` for each feature in them."""
    if isinstance(x, Design):  # Its solver is quickest with centred columns and an even penalty.
        mean, deviation = scaling.mean_and_deviation(x, mask)
        shift = jax.lax.stop_gradient(mean) * float(fit_intercept)
        # A constant column is left as rounding error, which must get no coefficient.
        scale = jnp.where((deviation == 0) & (shift != 0), jnp.inf, 1)
        return shift, scale, jnp.full(len(mean), ridge)
    shift, scale = scaling.bounds(x, mask)
    if not fit_intercept:
        shift, scale = jnp.zeros_like(shift), jnp.where(shift == 0, scale, jnp.abs(shift))
    return shift, scale, ridge * jnp.minimum(scale**-2, _LARGEST_PENALTY)
