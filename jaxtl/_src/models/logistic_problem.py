"""The weighted logistic objective, in the form that Newton's method needs."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.core import rows
from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import default_tolerance, divide_or_zero, nan_unless
from jaxtl._src.models.classifier import ABSENT_LOGIT, all_classes
from jaxtl._src.objectives.losses import bernoulli_nll, categorical_nll, one_hot
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import whitening

T = TypeVar("T")

MAX_STEPS = 60


class LogisticProblem(NamedTuple):
    """``sum_i weights_i nll_i + sum_j penalty_j |params[:, j]|²``.

    Parameters have one row for each class, or a single row, for class 1, when there are two.
    A class with no weight would need an infinite intercept, so its row is held at the start.

    Attributes:
        design: Shape ``(n, p)``, with any column of ones last.
        ids: Class ids as floats, shape ``(n,)``.
        weights: Shape ``(n,)``.
        penalty: Shape ``(p,)``.
        start: The best constant model, where a fit begins.
        free: Ones for the rows of parameters that are fitted, shape ``(rows, 1)``.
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
        totals = jax.lax.stop_gradient(one_hot(ids, num_classes).astype(float) @ weights)
        present = totals != 0
        log_prior = jnp.log(jnp.where(present, totals, 1))
        log_prior = jnp.where(present, log_prior - log_prior.mean(where=present), ABSENT_LOGIT)
        free = present & (present.sum() > 1)
        if num_classes == 2:
            log_prior, free = log_prior[1:] - log_prior[0], free[1:]
        start = jnp.zeros((len(free), x.shape[1]))
        if not fit_intercept:
            return cls(x, ids, weights, penalty, start, jnp.ones((len(free), 1)))
        return cls(
            rows.with_ones(x),
            ids,
            weights,
            jnp.pad(penalty, (0, 1)),
            jnp.column_stack([start, log_prior]),
            free[:, None].astype(float),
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
        self, ridges: jax.Array, summarize: Callable[[Self, jax.Array], T]
    ) -> tuple[T, Info]:
        """Solves with the penalty times each ridge in turn; the strongest should come first.

        Returns:
            ``summarize(problem, params)`` and the ``Info`` at each ridge.
        """
        # From a warm start, the error left after a Newton step is about the square of that step.
        tol = default_tolerance() ** 0.5

        def advance(start: jax.Array, ridge: jax.Array) -> tuple[jax.Array, tuple[T, Info]]:
            problem = self._replace(penalty=ridge * self.penalty)
            params, info = problem.solve(start, tol)
            return jnp.where(info.converged, params, start), (summarize(problem, params), info)

        return jax.lax.scan(advance, self.start, ridges)[1]

    def losses(self, params: jax.Array) -> jax.Array:
        """The negative log-likelihood of each row."""
        logits = params @ self.design.T
        if len(params) == 1:
            return bernoulli_nll(logits[0], self.ids)
        return categorical_nll(logits, self.ids)

    def probabilities(self, params: jax.Array) -> jax.Array:
        """The class probabilities of each row, shape ``(C, n)``."""
        return jax.nn.softmax(all_classes(params) @ self.design.T, axis=0)

    def objective(self, params: jax.Array) -> jax.Array:
        """The weighted loss plus the penalty."""
        value = self.weights @ self.losses(params) + self.penalty @ jnp.sum(params**2, axis=0)
        return value if self.coupling is None else value + jnp.vdot(params @ self.coupling, params)

    def curvatures(self, params: jax.Array) -> jax.Array:
        """The weighted second derivative of the loss in each logit."""
        logits = params @ self.design.T
        if len(params) == 1:
            return self.weights * jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits)
        p, true = jax.nn.softmax(logits, axis=0), one_hot(self.ids, len(params))
        others = jnp.sum(p, axis=0, where=~true)  # 1 - p rounds to zero too soon.
        return self.weights * p * jnp.where(true, others, 1 - p)

    def hessian_block(self, curvature: jax.Array) -> jax.Array:
        """The Hessian of one row of parameters."""
        block = rows.gram(self.design, curvature) + jnp.diag(2 * self.penalty)
        return block if self.coupling is None else block + 2 * self.coupling

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts each class's own block of the Hessian, which for two classes is all of it."""
        blocks = jax.vmap(self.hessian_block)(self.curvatures(params))
        roots = jax.vmap(whitening)(blocks)

        def project(v: jax.Array) -> jax.Array:
            # Adding one vector to every class changes no probability; the minimum has sum zero.
            if len(v) > 1:
                v = v - divide_or_zero(self.free.T @ v, self.free.sum())
            return self.free * v

        def precondition(v: jax.Array) -> jax.Array:
            return project(jax.vmap(lambda w, row: (w @ row) @ w)(roots, project(v)))

        return precondition, jnp.diagonal(blocks, axis1=1, axis2=2)

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The root-mean-square change in the logits, relative to their size if that exceeds 1."""
        shares = self.weights / self.weights.sum() / len(params)
        change, size = (jnp.sum((v @ self.design.T) ** 2 @ shares) for v in (step, params))
        return nan_unless(jnp.isfinite(size), jnp.sqrt(change / jnp.maximum(size, 1)))
