"""Tells arrays and computations apart by their contents, in this process or a later one."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxtl._src.base.tracing import is_traced


def fingerprint(array: Any) -> str:
    """Text that only equal arrays share. A tracer's is shared with nothing."""
    if is_traced(array):
        return uuid.uuid4().hex
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    data = np.ascontiguousarray(jax.random.key_data(array) if is_key else array)
    return f"{array.dtype}{array.shape}{hashlib.sha256(data.tobytes()).hexdigest()}"


def digest(*parts: Any) -> str:
    """A short hash of the parts' reprs, less any memory addresses."""
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", repr(parts)).encode()).hexdigest()[:12]


def of_computation(fn: Callable[..., Any], *args: Any) -> str:
    """Of what ``fn`` does to arguments like these, with every value that it closes over."""
    seen: dict[int, str] = {}

    def describe(item: Any) -> Any:
        if isinstance(item, ClosedJaxpr | Jaxpr):
            if id(item) not in seen:
                jaxpr: Any = getattr(item, "jaxpr", item)
                constants = map(fingerprint, getattr(item, "consts", ()))
                seen[id(item)] = digest(*constants, *steps(jaxpr))
            return seen[id(item)]
        if isinstance(item, tuple | list):
            return list(map(describe, item))
        return item if isinstance(item, str | int | float | np.dtype) else type(item).__name__

    def steps(jaxpr: Jaxpr) -> Iterator[Any]:
        made = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
        places = {variable: i for i, variable in enumerate(made)}

        def operand(v: Any) -> Any:
            return fingerprint(v.val) if isinstance(v, Literal) else places[v]

        yield [str(v.aval) for v in made], list(map(operand, jaxpr.outvars))
        for eqn in jaxpr.eqns:
            settings = {name: describe(value) for name, value in sorted(eqn.params.items())}
            yield eqn.primitive.name, settings, list(map(operand, eqn.invars))

    # Through a new function, so that JAX does not answer from an earlier trace.
    return describe(jax.make_jaxpr(lambda *args: fn(*args))(*args))
