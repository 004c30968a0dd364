"""Gradients of a solver's answer, from its optimality conditions rather than its iterations."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxtl._src.running.cores import precise

Operator = Callable[[jax.Array], jax.Array]
Equation = Callable[[jax.Array, Any], jax.Array]
Solver = Callable[[Operator, jax.Array, Any], jax.Array]


def differentiable_root(
    equation: Equation,
    data: Any,
    root: jax.Array,
    solve: Solver,
    factors: Any = None,
    solve_transposed: Solver | None = None,
) -> jax.Array:
    """Returns ``root``, with derivatives of any order in ``data``.

    Unlike ``custom_root``, it traces nothing until a derivative is asked for. So the functions
    must not close over any array.

    Args:
        equation: ``equation(root, data)`` is zero.
        data: A pytree.
        root: However it was found.
        solve: ``solve(jacobian, b, factors)`` applies the Jacobian's inverse to ``b``.
        factors: Anything that helps it to.
        solve_transposed: The same for its transpose, unless the Jacobian is symmetric.
    """
    return _root(equation, (solve, solve_transposed), data, jax.lax.stop_gradient(root), factors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _root(equation: Equation, solvers: Any, data: Any, root: jax.Array, factors: Any) -> jax.Array:
    return root


@_root.defjvp
@precise
def _root_jvp(
    equation: Equation, solvers: Any, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    data, factors = primals[0], jax.lax.stop_gradient(primals[2])
    root = _root(equation, solvers, *primals)
    _, change = jax.jvp(lambda data: equation(root, data), (data,), tangents[:1])
    _, jacobian = jax.linearize(lambda x: equation(x, data), root)

    solve, transposed = (fn and (lambda op, b, fn=fn: fn(op, b, factors)) for fn in solvers)
    return root, jax.lax.custom_linear_solve(jacobian, -change, solve, transposed, not transposed)
