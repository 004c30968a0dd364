"""Importance-weighted cross-validation of linear models over weightings and ridges.

Every candidate trains with its own weights, but all are validated with the full ratio: validating
with the weights being tuned would reward weights that merely shrink the loss. The plain
loss is kept too, for where the ratio leaves too few rows to tell the ridges apart.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import default_tolerance
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.models.ridge_problem import RidgeProblem
from jaxtl._src.running.cores import core
from jaxtl._src.solvers import newton
from jaxtl._src.validation.folds import Folds
from jaxtl._src.validation.ridge import validate_ridges


@core
def validation_losses(
    x: Any,
    y: Targets,
    candidates: jax.Array,
    ratio: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> jax.Array:
    """For standardised ``x``, shape ``(candidates, ridges, 2)``: weighted by the ratio, and plain."""
    validating = jnp.stack([ratio, jnp.ones_like(ratio)])
    if y.num_classes or isinstance(x, Design):
        return _iterated_losses(x, y, candidates, validating, ridges, folds, counts)
    return validate_ridges(x, y.columns, candidates, validating, ridges, folds, counts).losses.sum(
        axis=1
    )


def _iterated_losses(
    x: Any,
    y: Targets,
    candidates: jax.Array,
    validating: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> jax.Array:
    """Fits by Newton's method, for classes or for a design. An unconverged cell's loss is NaN."""
    training, validation = folds.shares(counts)
    order = jnp.argsort(-ridges)

    # From a warm start, the error left after a Newton step is about the square of that step.
    tol = default_tolerance() ** 0.5

    def pose(weights: jax.Array, ridge: jax.Array) -> Any:
        if y.num_classes:
            return LogisticProblem.create(x, y, weights, ridge)
        return RidgeProblem.create(x, y.values, weights, ridge)

    def along_path(moves: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each fit starts from the last ridge's, moved as it moved for the last candidate."""

        def at_ridge(params: jax.Array, cell: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            ridge, move = cell
            # The folds' Hessians are alike, so one preconditioner serves them all.
            pooled = jax.lax.stop_gradient(pose(training.mean(axis=0) * weights, ridge))
            guess = jax.lax.stop_gradient(jnp.mean(params + move, axis=0))
            inverse, diagonal = pooled.invert_classes(guess)

            def fit(shares: Any, held_out: Any, last: Any, move: Any) -> tuple[Any, Any]:
                problem = pose(shares * weights, ridge)
                project = jax.lax.stop_gradient(problem).project
                shared = lambda v: project(inverse(project(v))), diagonal
                rule = functools.partial(newton.conjugate, shared=shared)
                start = last + project(move)
                found, info = newton.minimize(problem, start, tol, MAX_STEPS, rule)
                loss = jnp.where(
                    info.converged, validating @ (problem.losses(found) * held_out), jnp.nan
                )
                return jax.lax.stop_gradient(jnp.where(info.converged, found, last)), loss

            found, losses = jax.vmap(fit)(training, validation, params, move)
            return found, (found - params, losses.sum(axis=0))

        start = jax.vmap(lambda shares: pose(shares * weights, ridges[0]).start)(training)
        return jax.lax.scan(at_ridge, start, (ridges[order], moves))[1]

    moves = jnp.zeros((len(ridges), len(training), *pose(training[0], ridges[0]).start.shape))
    return jax.lax.scan(along_path, moves, candidates)[1][:, jnp.argsort(order)]
