"""Captures what a user's objective computes now, so that a compiled loop is never out of date."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxtl._src.base.messages import shown
from jaxtl._src.running import fingerprints

Objective = Callable[[Any, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Captured:
    """An objective's operations, apart from the arrays that it closes over.

    ``jit`` knows a function by identity alone, so it would go on using the old value of a variable
    that has changed. Two of these are equal if their operations, and those of their gradients, are.
    """

    computation: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, constants: list[jax.Array], key: jax.Array, params: Any) -> jax.Array:
        # A line search may try float64 values of float32 parameters.
        pairs = zip(jax.tree.leaves(params), self.jaxpr.invars[1:], strict=True)
        leaves = [leaf.astype(cast(Any, variable.aval).dtype) for leaf, variable in pairs]
        return jax.core.eval_jaxpr(self.jaxpr, constants, key, *leaves)[0]

    @property
    def uses_key(self) -> bool:
        """Whether the loss may differ from step to step."""
        return any(v is self.jaxpr.invars[0] for eqn in self.jaxpr.eqns for v in eqn.invars)


def capture(
    objective: Objective, call: Callable[[Any, jax.Array], Any], params: Any, key: jax.Array
) -> tuple[Captured, list[jax.Array]]:
    """Traces ``call(params, key)``, which calls the objective, and gives the arrays it read."""
    if not callable(objective):
        raise TypeError(f"objective is {shown(objective)}; pass a function of the parameters.")

    def loss(key: jax.Array, params: Any) -> jax.Array:
        value = call(params, key)
        if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
            found = jax.typeof(value) if isinstance(value, jax.Array) else type(value).__name__
            raise TypeError(f"objective returned {found}; return the loss alone, as one float.")
        return value

    closed, _ = fingerprints.trace(loss, key, params)
    computation = fingerprints.of_jaxpr(closed), fingerprints.of_derivative(closed)
    return Captured(computation, closed.jaxpr), list(closed.consts)
