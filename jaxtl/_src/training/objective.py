"""Captures what a user's objective computes now, so that a compiled loop is never out of date."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxtl._src.running.fingerprints import fingerprint

Objective = Callable[[Any, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Captured:
    """An objective's operations, apart from the arrays that it closes over.

    ``jit`` knows a function by identity alone, so it would go on using the old value of a variable
    that has changed. Two of these are equal only if their operations are too.
    """

    identity: int
    operations: tuple[Hashable, ...]
    owner: Objective = dataclasses.field(compare=False)  # Keeps the identity from being reused.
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
        raise TypeError(f"objective is {objective!r}; pass a function of the parameters.")

    def loss(key: jax.Array, params: Any) -> jax.Array:
        value = call(params, key)
        if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
            found = jax.typeof(value) if isinstance(value, jax.Array) else type(value).__name__
            raise TypeError(f"objective returned {found}; return the loss alone, as one float.")
        return value

    traced = jax.make_jaxpr(loss)(key, params)
    operations = _operations(traced.jaxpr)
    if _has_own_rule(
        traced.jaxpr
    ):  # What a derivative rule closes over shows only in the gradient.
        backward = jax.make_jaxpr(jax.grad(loss, 1, allow_int=True))(key, params)
        read = {id(constant) for constant in traced.consts}
        others = [constant for constant in backward.consts if id(constant) not in read]
        operations += (*_operations(backward.jaxpr), *map(fingerprint, others))
    return Captured(id(objective), operations, objective, traced.jaxpr), list(traced.consts)


def _has_own_rule(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name in ("custom_vjp_call", "custom_jvp_call")
        or (eqn.primitive.name != "jit" and any(map(_has_own_rule, jaxprs_in_params(eqn.params))))
        for eqn in jaxpr.eqns
    )


def _operations(jaxpr: Jaxpr) -> tuple[Hashable, ...]:
    """What ``str(jaxpr)`` would tell apart, in a fraction of its time."""
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    numbers = {variable: i for i, variable in enumerate(variables)}

    def operand(v: Any) -> Hashable:
        return v.aval, np.asarray(v.val).tobytes() if isinstance(v, Literal) else numbers[v]

    def settings(eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name == "jit":  # It has one jaxpr object for as long as it is unchanged.
            return eqn.params["jaxpr"]
        return str(eqn) if list(jaxprs_in_params(eqn.params)) else repr(eqn.params)

    steps = [(eqn.primitive, settings(eqn), *map(operand, eqn.invars)) for eqn in jaxpr.eqns]
    return *steps, *map(operand, [*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars])
