"""A linear model's squared or logistic loss, in the form that Newton's method needs.

Parameters and outputs have a row for each output or class. Two classes have one row, for class 1.
"""

import abc

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Result
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.models.classifier import ABSENT_LOGIT
from jaxtl._src.objectives.losses import one_hot, row_losses
from jaxtl._src.solvers.implicit import Operator

MAX_STEPS = 60


class Objective(Result):
    """``Σ_i weights_i loss_i`` plus a regulariser.

    Attributes:
        y: Class ids as floats, shape ``(n,)``; or values, shape ``(outputs, n)``.
        weights: Shape ``(n,)``.
        free: Which parameters are fitted. It broadcasts to their shape.
    """

    y: jax.Array
    weights: jax.Array
    free: jax.Array

    @abc.abstractmethod
    def outputs(self, params: jax.Array) -> jax.Array:
        """The part of the logits that is linear in the parameters, shape ``(rows, n)``."""

    @abc.abstractmethod
    def regularizer(self, params: jax.Array) -> jax.Array:
        """What is added to the weighted loss."""

    @abc.abstractmethod
    def invert_classes(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """About the inverse of each class's own block of the Hessian, and its diagonal."""

    def logits(self, params: jax.Array) -> jax.Array:
        """The model's logits or values, shape ``(rows, n)``."""
        return self.outputs(params)

    def losses(self, params: jax.Array) -> jax.Array:
        """The loss of each row."""
        return row_losses(self.logits(params), self.y)

    def objective(self, params: jax.Array) -> jax.Array:
        """The value to minimise."""
        return self.weights @ self.losses(params) + self.regularizer(params)

    def curvatures(self, params: jax.Array) -> jax.Array:
        """The weighted second derivative of the loss in each logit."""
        if self.y.ndim > 1:
            return 2 * self.weights[None]
        if len(logits := self.logits(params)) == 1:
            return self.weights * (jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits))
        p, true = jax.nn.softmax(logits, axis=0), one_hot(self.y, len(logits))
        others = jnp.sum(p, axis=0, where=~true)  # 1 - p rounds to zero too soon.
        return self.weights * (p * jnp.where(true, others, 1 - p))

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts the classes' blocks, which for two classes are the whole Hessian."""
        solve, diagonal = self.invert_classes(params)
        return lambda v: self.project(solve(self.project(v))), diagonal

    def project(self, v: jax.Array) -> jax.Array:
        """Keeps the free entries, less their mean over the classes.

        Adding one vector to every class changes no probability, so the minimum has sum zero.
        """
        if len(v) > 1 and self.y.ndim == 1:
            count = jnp.sum(self.free, axis=0, dtype=float)
            v = v - divide_or_zero(jnp.sum(v, axis=0, where=self.free), count)
        return jnp.where(self.free, v, 0)

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The RMS change in the outputs, relative to the values or to each logit's size."""
        moved, shares = self.outputs(step), self.weights / self.weights.sum() / len(params)
        if self.y.ndim > 1:
            change, size = moved**2 @ shares, self.y**2 @ shares
            return nan_unless(
                jnp.isfinite(change).all(), jnp.sqrt(divide_or_zero(change, size).max())
            )
        # A typical size is a geometric mean, since one far row must not excuse the others' steps.
        sizes = jnp.abs(self.logits(params))
        typical = jnp.exp(jnp.sum(jnp.log(jnp.maximum(sizes, 1)) @ shares))
        change = jnp.sum((moved / jnp.maximum(sizes, typical)) ** 2 @ shares)
        return nan_unless(jnp.isfinite(typical), jnp.sqrt(change))


def best_constant(totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best constant logits for each class's total weight, and which rows can be fitted.

    A class with no weight would need an infinite intercept, so its row is held.
    """
    totals = jax.lax.stop_gradient(totals)
    present = totals != 0
    logits = jnp.log(jnp.where(present, totals, 1))
    logits = jnp.where(present, logits - logits.mean(where=present), ABSENT_LOGIT)
    free = present & (present.sum() > 1)
    return (logits[1:] - logits[0], free[1:]) if len(totals) == 2 else (logits, free)
