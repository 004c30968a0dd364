"""Ridge or logistic regression on one design matrix."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.design import Design, by_diagonal
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.objective import Objective, best_constant
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.least_squares import Coupling
from jaxtl._src.solvers.linear import as_diagonal, diagonal_of, solve_blocks, whitening


class LinearProblem(Objective):
    """The regulariser is ``Σ_j penalty_j |params[:, j]|²``.

    Attributes:
        design: Shape ``(n, p)``, with any column of ones last.
        penalty: Shape ``(p,)``.
        start: The best constant model, where a fit begins.
        coupling: Any further penalty, on the logits.
    """

    design: Any
    penalty: jax.Array
    start: jax.Array
    coupling: Coupling | None = None

    @classmethod
    def create(
        cls, x: Any, y: Targets, weights: jax.Array, penalty: jax.Array, fit_intercept: bool = True
    ) -> Self:
        """Sets up the problem for features ``x``, with one penalty or one for each feature."""
        penalty = jnp.broadcast_to(penalty, x.shape[1:])
        totals = weights @ y.columns
        if y.num_classes:
            levels, free = best_constant(totals)
        else:
            levels, free = divide_or_zero(totals, weights.sum()), jnp.ones(len(totals), bool)
        start = jnp.zeros((len(free), x.shape[1]))
        if fit_intercept:
            x, penalty = rows.with_ones(x), jnp.pad(penalty, (0, 1))
            start = jnp.column_stack([start, levels])
        free = free[:, None] | (not fit_intercept)
        return cls(
            design=x, y=y.by_output, weights=weights, penalty=penalty, start=start, free=free
        )

    def outputs(self, params: jax.Array) -> jax.Array:
        """The logits."""
        return params @ self.design.T

    def regularizer(self, params: jax.Array) -> jax.Array:
        """The ridge and any coupling."""
        value = jnp.sum(params**2 @ self.penalty)
        return (
            value if self.coupling is None else value + self.coupling.value(self.outputs(params).T)
        )

    def invert_classes(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Factors each class's block, or for a :class:`Design` takes its diagonal."""
        curvatures, coupling = self.curvatures(params), self.coupling
        if isinstance(self.design, Design):
            added = 0 if coupling is None else coupling.curvature()
            return by_diagonal(self.design, curvatures + added, 2 * self.penalty)
        shared = as_diagonal(self.penalty) + (
            0 if coupling is None else coupling.matrix(self.design)
        )
        hessians = jax.vmap(blocks.gram, (None, 0))(self.design, curvatures) + 2 * shared
        return partial(solve_blocks, jax.vmap(whitening)(hessians)), jax.vmap(diagonal_of)(hessians)
