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
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.models.problem import LinearProblem
from jaxtl._src.running.cores import core
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.fixed_point import Pair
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
    """The ratio-weighted and the plain losses, in an array ``(candidates, ridges, 2)``."""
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

    pose = functools.partial(LinearProblem.create, x, y)

    def along_path(weights: jax.Array) -> jax.Array:
        """Each fit starts from the last ridge's."""

        def at_ridge(params: jax.Array, ridge: jax.Array) -> tuple[jax.Array, jax.Array]:
            # The folds' Hessians are alike, so one preconditioner serves them all.
            pooled = jax.lax.stop_gradient(pose(training.mean(axis=0) * weights, ridge))
            inverse, diagonal = pooled.invert_classes(params.mean(axis=0))

            def fit(shares: jax.Array, held_out: jax.Array, last: jax.Array) -> Pair:
                problem = pose(shares * weights, ridge)
                project = jax.lax.stop_gradient(problem).project
                shared = lambda v: project(inverse(project(v))), diagonal
                rule = functools.partial(newton.conjugate, shared=shared)
                found, info = newton.minimize(problem, last, tol, MAX_STEPS, rule)
                loss = jnp.where(
                    info.converged, validating @ (problem.losses(found) * held_out), jnp.nan
                )
                return jax.lax.stop_gradient(jnp.where(info.converged, found, last)), loss

            found, losses = jax.vmap(fit)(training, validation, params)
            return found, losses.sum(axis=0)

        start = jax.vmap(lambda shares: pose(shares * weights, ridges[0]).start)(training)
        return jax.lax.scan(at_ridge, jax.lax.stop_gradient(start), ridges[order])[1]

    return jax.lax.map(along_path, candidates)[:, jnp.argsort(order)]
