"""Captures what a user's objective computes now, so that a compiled loop is never out of date."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxtl._src.base.messages import shown
from jaxtl._src.running import fingerprints, flags


@dataclasses.dataclass(frozen=True)
class Captured:
    """An objective's operations, apart from the arrays that it closes over.

    ``jit`` knows a function by identity alone, so it would go on using the old value of a variable
    that has changed. Two of these are equal if their operations, and those of their gradients, are.
    """

    computation: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, constants: list[jax.Array], key: jax.Array, params: Any) -> jax.Array:
        return self.outputs(constants, key, params)[0]

    def outputs(self, constants: list[jax.Array], key: jax.Array, params: Any) -> list[jax.Array]:
        """The loss, the leaves of whatever came with it, and whether its fits converged."""
        # A line search may try float64 values of float32 parameters.
        types = (cast(Any, variable.aval).dtype for variable in self.jaxpr.invars[1:])
        pairs = zip(jax.tree.leaves(params), types, strict=True)
        leaves = [leaf if leaf.dtype == dtype else leaf.astype(dtype) for leaf, dtype in pairs]
        return jax.core.eval_jaxpr(self.jaxpr, constants, key, *leaves)

    @property
    def record(self) -> Any:
        """The shape and type of the vector that holds the loss and any aux."""
        return self.jaxpr.outvars[1].aval


def capture(
    name: str,
    fn: Any,
    call: Callable[[Any, jax.Array], Any],
    params: Any,
    key: jax.Array,
    gradient: bool = True,
) -> tuple[Captured, list[jax.Array]]:
    """Traces ``call(params, key)``, which calls the user's ``fn``, and gives the arrays it read."""
    if not callable(fn):
        raise TypeError(f"{name} is {shown(fn)}; pass a function of the parameters.")
    closed, _ = fingerprints.trace(lambda key, params: call(params, key), key, params)
    meshes = [v.aval.sharding.mesh for v in closed.jaxpr.constvars if hasattr(v.aval, "sharding")]
    if (
        explicit := [v for v in meshes if v.explicit_axes]
    ) and jax.sharding.get_abstract_mesh().empty:
        with jax.sharding.use_abstract_mesh(explicit[0]):  # A gradient over its rows needs it.
            return capture(name, fn, call, params, key, gradient)
    rules = fingerprints.of_derivative(closed) if gradient else None
    closed = flags.exposed(closed)
    jaxpr = closed.replace(consts=[None] * len(closed.consts)).jaxpr  # Some versions keep them.
    return Captured((fingerprints.of_jaxpr(closed), rules), jaxpr), list(closed.consts)


def scalar(name: str, value: Any, fix: str, integer: bool = False) -> jax.Array:
    """Requires that a user's function returned one float, or if allowed an ``integer``."""
    if integer and isinstance(value, int | float | np.generic):
        value = jnp.asarray(value)
    kinds = ("real floating", "integral") if integer else "real floating"
    if getattr(value, "shape", None) != () or not jnp.isdtype(value.dtype, kinds):
        found = jax.typeof(value) if isinstance(value, jax.Array) else type(value).__name__
        raise TypeError(f"{name} returned {found}; {fix}, as one float.")
    return jnp.asarray(value, float if integer else None)
