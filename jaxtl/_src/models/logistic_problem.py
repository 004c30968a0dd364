"""The weighted logistic objective, in the form that Newton's method needs."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.core import rows
from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import default_tolerance
from jaxtl._src.models import logit_loss
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import solve_blocks, whitening

T = TypeVar("T")

MAX_STEPS = 60


class LogisticProblem(NamedTuple):
    """``sum_i weights_i nll_i + sum_j penalty_j |params[:, j]|²``.

    Parameters have one row for each class, or a single row, for class 1, when there are two.

    Attributes:
        design: Shape ``(n, p)``, with any column of ones last.
        ids: Class ids as floats, shape ``(n,)``.
        weights: Shape ``(n,)``.
        penalty: Shape ``(p,)``.
        start: The best constant model, where a fit begins.
        free: Which rows of parameters are fitted, shape ``(rows, 1)``.
        coupling: A positive semi-definite ``(p, p)`` matrix, which adds ``w @ coupling @ w`` for
            each row of parameters.
    """

    design: jax.Array
    ids: jax.Array
    weights: jax.Array
    penalty: jax.Array
    start: jax.Array
    free: jax.Array
    coupling: jax.Array | None = None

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
        log_prior, free = logit_loss.best_constant(
            one_hot(ids, num_classes).astype(float) @ weights
        )
        start = jnp.zeros((len(free), x.shape[1]))
        if not fit_intercept:
            return cls(x, ids, weights, penalty, start, jnp.ones((len(free), 1), bool))
        return cls(
            rows.with_ones(x),
            ids,
            weights,
            jnp.pad(penalty, (0, 1)),
            jnp.column_stack([start, log_prior]),
            free[:, None],
        )

    def solve(
        self,
        start: jax.Array | None = None,
        tol: jax.Array | float | None = None,
        max_steps: int = MAX_STEPS,
    ) -> tuple[jax.Array, Info]:
        """Minimises the objective, from an earlier solution if one is given."""
        tol = default_tolerance() if tol is None else tol
        return newton.minimize(self, self.start if start is None else start, tol, max_steps)

    def solve_path(
        self,
        ridges: jax.Array,
        summarize: Callable[[Self, jax.Array], T],
        direction: newton.DirectionRule | None = None,
    ) -> tuple[T, Info]:
        """Solves with the penalty times each ridge in turn; the strongest should come first.

        Returns:
            ``summarize(problem, params)`` and the ``Info`` at each ridge.
        """
        # From a warm start, the error left after a Newton step is about the square of that step.
        tol = default_tolerance() ** 0.5

        def advance(start: jax.Array, ridge: jax.Array) -> tuple[jax.Array, tuple[T, Info]]:
            problem = self._replace(penalty=ridge * self.penalty)
            params, info = newton.minimize(problem, start, tol, MAX_STEPS, direction=direction)
            return jnp.where(info.converged, params, start), (summarize(problem, params), info)

        return jax.lax.scan(advance, self.start, ridges)[1]

    def losses(self, params: jax.Array) -> jax.Array:
        """The negative log-likelihood of each row."""
        return logit_loss.losses(params @ self.design.T, self.ids)

    def probabilities(self, params: jax.Array) -> jax.Array:
        """The class probabilities of each row, shape ``(C, n)``."""
        return jax.nn.softmax(all_classes(params) @ self.design.T, axis=0)

    def objective(self, params: jax.Array) -> jax.Array:
        """The weighted loss plus the penalty."""
        value = self.weights @ self.losses(params) + self.penalty @ jnp.sum(params**2, axis=0)
        return value if self.coupling is None else value + jnp.vdot(params @ self.coupling, params)

    def curvatures(self, params: jax.Array) -> jax.Array:
        """The weighted second derivative of the loss in each logit."""
        return self.weights * logit_loss.curvatures(params @ self.design.T, self.ids)

    def hessian_block(self, curvature: jax.Array) -> jax.Array:
        """The Hessian of one row of parameters."""
        block = rows.gram(self.design, curvature) + jnp.diag(2 * self.penalty)
        return block if self.coupling is None else block + 2 * self.coupling

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For two classes: the objective, its gradient and its Hessian."""
        value, gradient = jax.value_and_grad(self.objective)(params)
        return value, gradient, self.hessian_block(self.curvatures(params)[0])

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts each class's own block of the Hessian, which for two classes is all of it."""
        blocks = jax.vmap(self.hessian_block)(self.curvatures(params))
        roots = jax.vmap(whitening)(blocks)

        def precondition(v: jax.Array) -> jax.Array:
            solved = solve_blocks(roots, logit_loss.project(v, self.free))
            return logit_loss.project(solved, self.free)

        return precondition, jnp.diagonal(blocks, axis1=1, axis2=2)

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The relative change in the logits."""
        return logit_loss.relative_change(
            step @ self.design.T, params @ self.design.T, self.weights
        )
