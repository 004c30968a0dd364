"""Logistic regression on one design matrix."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.design import Design, by_diagonal
from jaxtl._src.base.floats import default_tolerance
from jaxtl._src.base.results import Info
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.models.logistic_objective import MAX_STEPS, LogisticObjective, best_constant
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import row_space, solve_blocks, whitening


class LogisticProblem(LogisticObjective):
    """The regulariser is ``Σ_j penalty_j |params[:, j]|²``.

    Attributes:
        design: Shape ``(n, p)``, with any column of ones last.
        penalty: Shape ``(p,)``.
        start: The best constant model, where a fit begins.
        coupling: A positive semi-definite ``(p, p)`` matrix, which adds ``w @ coupling @ w`` for
            each row of parameters. Beside a :class:`Design`, an object with that ``value(params)``,
            and the ``curvature()`` that it adds to each row's.
    """

    design: Any
    penalty: jax.Array
    start: jax.Array
    coupling: Any = None

    @classmethod
    def create(
        cls,
        x: jax.Array,
        ids: jax.Array,
        num_classes: int,
        weights: jax.Array,
        penalty: jax.Array,
        fit_intercept: bool = True,
    ) -> Self:
        """Sets up the problem for features ``x``, with one penalty or one for each feature."""
        penalty = jnp.broadcast_to(penalty, x.shape[1:])
        log_prior, free = best_constant(one_hot(ids, num_classes).astype(float) @ weights)
        start = jnp.zeros((len(free), x.shape[1]))
        if fit_intercept:
            x, penalty = rows.with_ones(x), jnp.pad(penalty, (0, 1))
            start = jnp.column_stack([start, log_prior])
        free = free[:, None] | (not fit_intercept)
        return cls(design=x, ids=ids, weights=weights, penalty=penalty, start=start, free=free)

    def narrowed(self) -> tuple[Self, Operator]:
        """With more features than rows, the problem in their span; and the parameters' way back.

        It must have an intercept, and one penalty for all the features.
        """
        if isinstance(self.design, Design) or self.design.shape[1] - 1 <= len(self.design):
            return self, lambda params: params
        x, n = self.design[:, :-1], len(self.design)
        span = row_space(jnp.where(self.weights[:, None] > 0, x, 0))
        last = {"penalty": self.penalty[-n - 1 :], "start": self.start[:, -n - 1 :]}
        problem = self._replace(design=rows.with_ones(x @ span), **last)
        return problem, lambda params: jnp.hstack([params[:, :-1] @ span.T, params[:, -1:]])

    def solve(
        self,
        start: jax.Array | None = None,
        tol: jax.Array | float | None = None,
        max_steps: int = MAX_STEPS,
    ) -> tuple[jax.Array, Info]:
        """Minimises the objective, from an earlier solution if one is given."""
        tol = default_tolerance() if tol is None else tol
        return newton.minimize(self, self.start if start is None else start, tol, max_steps)

    def outputs(self, params: jax.Array) -> jax.Array:
        """The logits."""
        return params @ self.design.T

    def probabilities(self, params: jax.Array) -> jax.Array:
        """The class probabilities of each row, shape ``(C, n)``."""
        return jax.nn.softmax(all_classes(params) @ self.design.T, axis=0)

    def regularizer(self, params: jax.Array) -> jax.Array:
        """The ridge and any coupling."""
        value = self.penalty @ jnp.sum(params**2, axis=0)
        if self.coupling is None:
            return value
        if isinstance(self.design, Design):
            return value + self.coupling.value(params)
        return value + jnp.vdot(params @ self.coupling, params)

    def hessian_block(self, curvature: jax.Array) -> jax.Array:
        """The Hessian of one row of parameters."""
        block = blocks.gram(self.design, curvature) + jnp.diag(2 * self.penalty)
        return block if self.coupling is None else block + 2 * self.coupling

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For two classes: the objective, its gradient and its Hessian."""
        value, gradient = jax.value_and_grad(self.objective)(params)
        return value, gradient, self.hessian_block(self.curvatures(params)[0])

    def invert_classes(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Factors each class's block, or for a :class:`Design` takes its diagonal."""
        if isinstance(self.design, Design):
            added = 0 if self.coupling is None else self.coupling.curvature()
            return by_diagonal(self.design, self.curvatures(params) + added, 2 * self.penalty)
        hessians = jax.vmap(self.hessian_block)(self.curvatures(params))
        roots = jax.vmap(whitening)(hessians)
        return functools.partial(solve_blocks, roots), jnp.diagonal(hessians, axis1=1, axis2=2)
