"""jaxtl's Newton solver, for a smooth convex objective of your own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Info, Result, static_field
from jaxtl._src.inputs import boundary, checks, trees
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.running.cores import core, precise
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.training import parameters
from jaxtl._src.training.objective import Captured, capture, scalar

_DENSE = 512  # Up to so many parameters, the Hessian is factored.


class Minimum(Result, tag="jaxtl/minimum"):
    """What :func:`minimize` found.

    Attributes:
        params: The minimiser.
        value: The objective there.
        info: The residual is the last step, relative to the parameters, in the Hessian's scale.
    """

    params: Any
    value: jax.Array
    info: Info


def minimize(
    objective: Callable[..., jax.Array],
    params: Any,
    *args: Any,
    tol: ArrayLike | None = None,
    max_steps: int = 100,
) -> Minimum:
    """Minimises a smooth convex ``objective(params, *args)`` by Newton's method.

    The result has implicit gradients in ``args`` and in whatever the objective closes over, and
    works under ``jit``, ``vmap`` and :func:`sweep`. An objective with no minimum does not converge.
    Beyond 512 parameters no Hessian is formed, and they should then be on like scales.

    Args:
        objective: Returns a scalar, and has two continuous derivatives.
        params: Where to start: any pytree, whose real floating-point leaves are fitted.
        *args: Arrays, or pytrees of them.
        tol: The relative step at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take.

    Returns:
        ``params``, ``value`` and ``info``.

    Example:
        >>> def solve(y):
        ...     return jaxtl.minimize(lambda w, y: jnp.exp(w) - y * w, 0.0, y).params
        >>> [round(v.item(), 3) for v in jax.value_and_grad(solve)(2.0)]  # The log, and its slope.
        [0.693, 0.5]
    """
    start = parameters.trained_part(params, None)
    if any(map(jnp.iscomplexobj, jax.tree.leaves(start))):
        raise TypeError("params has complex leaves; pass their real and imaginary parts.")
    args = tuple(trees.as_arrays(f"argument {i}", value) for i, value in enumerate(args))
    key = checks.key(None)

    def call(now: Any, _: jax.Array) -> jax.Array:
        value = precise(objective)(parameters.completed(now[0], params), *now[1])
        return scalar("objective", value, "return the loss alone")

    loss, constants = capture("objective", objective, call, (start, args), key)
    problem = _Problem(loss=loss, constants=constants, key=key, start=start, args=args)
    found = _minimize(
        problem, checks.tolerance("tol", tol), max_steps=checks.count("max_steps", max_steps)
    )
    fix = "check that the objective is smooth, convex and bounded below, or enable float64"
    return boundary.finish(
        "minimize", found._replace(params=parameters.merge(found.params, params)), fix
    )


class _Problem(Result):
    """The objective, as a function of one vector."""

    loss: Captured = static_field()
    constants: list[jax.Array]
    key: jax.Array
    start: Any
    args: tuple[Any, ...]

    def objective(self, flat: jax.Array) -> jax.Array:
        start, unravel = ravel_pytree(self.start)
        params = unravel(flat.astype(start.dtype))
        return self.loss(self.constants, self.key, (params, self.args)).astype(float)

    def preconditioner(self, flat: jax.Array) -> tuple[Operator, jax.Array]:
        if len(flat) > _DENSE:
            signs = jnp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], len(flat)), float)
            product = jax.jvp(jax.grad(self.objective), (flat,), (signs,))[1]
            return lambda v: v, jnp.full_like(flat, jnp.abs(signs @ product) / len(flat))
        return newton.inverted(jax.hessian(self.objective)(flat))

    def step_size(self, flat: jax.Array, step: jax.Array) -> jax.Array:
        scale = jnp.sqrt(self.preconditioner(flat)[1])
        start = ravel_pytree(self.start)[0].astype(float)
        size = jnp.abs(flat + step) + jnp.abs(start)
        change = divide_or_zero(jnp.linalg.norm(scale * step), jnp.linalg.norm(scale * size))
        # A slope that only fades, as it does with no minimum, ends by underflowing to a flat.
        return jnp.where(jnp.any((scale == 0) & (flat + step != start)), 1, change)


@core
def _minimize(problem: _Problem, tol: jax.Array, *, max_steps: int) -> Minimum:
    start, unravel = ravel_pytree(problem.start)
    flat, info = newton.minimize(problem, start.astype(float), tol, max_steps, newton.tight)
    value = problem.objective(flat)
    # A minimum of exactly zero is as good as any other here.
    info = info._replace(converged=(info.residual <= tol) & jnp.isfinite(value))
    return Minimum(params=unravel(flat.astype(start.dtype)), value=value, info=info)
