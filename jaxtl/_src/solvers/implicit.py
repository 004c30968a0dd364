"""Gradients of a solver's answer, from its optimality conditions rather than its iterations."""

from collections.abc import Callable

import jax

from jaxtl._src.base.tracing import is_plain

Operator = Callable[[jax.Array], jax.Array]
Solver = Callable[[Operator, jax.Array], jax.Array]


def differentiable_root(
    equation: Operator, root: jax.Array, solve: Solver, solve_transposed: Solver | None = None
) -> jax.Array:
    """Returns ``root``, with derivatives of any order in whatever ``equation`` closes over.

    Args:
        equation: Zero at the root.
        root: Found from inputs that went through ``stop_gradient``.
        solve: ``solve(jacobian, b)`` applies the inverse of the equation's Jacobian to ``b``.
        solve_transposed: The same for its transpose, unless the Jacobian is symmetric.
    """
    if is_plain():
        return root
    return jax.lax.custom_root(
        equation,
        jax.lax.stop_gradient(root),
        lambda _, x: x,
        lambda jacobian, b: jax.lax.custom_linear_solve(
            jacobian, b, solve, solve_transposed, symmetric=solve_transposed is None
        ),
    )
