"""Tells arrays and computations apart by their contents, in this process or a later one."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxtl._src.running import jaxprs

_DERIVATIVE_RULES = "custom_jvp_call", "custom_vjp_call"
# Beside the jaxpr that they compute, these hold the function it came from, or how to transform it.
_TRACED = *_DERIVATIVE_RULES, "custom_vmap_call", "remat2", "reduce"


class Fingerprint(NamedTuple):
    """Equal only for jaxprs that compute the same.

    Attributes:
        text: A hash of everything that can be read.
        hidden: For each Python function that it holds, such as a callback, the primitive's name
            and a token that is shared with no other trace.
    """

    text: str
    hidden: tuple[tuple[str, object], ...]


def digest(*parts: Any) -> str:
    """A hash of the parts' reprs."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def of_array(array: Any) -> str:
    """Text that only equal arrays share. A tracer's is shared with nothing."""
    if isinstance(array, jax.core.Tracer):
        return uuid.uuid4().hex
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    data = np.ascontiguousarray(jax.random.key_data(array) if is_key else array)
    return f"{array.dtype}{array.shape}{hashlib.sha256(data.tobytes()).hexdigest()}"


@jaxprs.per_jaxpr
def of_jaxpr(jaxpr: Jaxpr) -> Fingerprint:
    """Of the operations and shapes, but not of the values of the jaxpr's own constants."""
    made = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    places, hidden = {v: i for i, v in enumerate(made)}, list[tuple[str, object]]()

    def operand(v: Any) -> Any:
        return (repr(v.aval), of_array(v.val)) if isinstance(v, Literal) else places[v]

    def parameter(item: Any, primitive: str) -> Any:
        if isinstance(item, ClosedJaxpr | Jaxpr):
            hidden.extend((inner := of_closed(item)).hidden)
            return inner.text
        if hasattr(item, "key_shape"):  # A kind of random key, which holds its functions.
            return item.name
        if type(item).__module__.startswith("jax._src.numpy") and hasattr(item, "params"):
            # JAX 0.12 traces some NumPy functions to objects that their settings define.
            return type(item).__name__, parameter(sorted(item.params.items()), primitive)
        if isinstance(item, tuple | list):
            return [parameter(part, primitive) for part in item]
        if isinstance(item, np.ndarray | jax.Array):
            return of_array(item)
        text = repr(sorted(map(repr, item)) if isinstance(item, frozenset) else item)
        if " at 0x" in text or (callable(item) and not isinstance(item, type | jax.sharding.Mesh)):
            if primitive not in _TRACED:
                hidden.append((primitive, object()))
            return None
        return text

    def step(eqn: JaxprEqn) -> Any:
        name = eqn.primitive.name
        settings = {k: parameter(v, name) for k, v in sorted(eqn.params.items()) if k != "name"}
        return name, settings, [*map(operand, eqn.invars)], repr(eqn.ctx)

    steps, outputs = [*map(step, jaxpr.eqns)], [*map(operand, jaxpr.outvars)]
    return Fingerprint(digest([repr(v.aval) for v in made], steps, outputs), tuple(hidden))


def of_closed(closed: Any) -> Fingerprint:
    """:func:`of_jaxpr`, with the values of its constants."""
    text, hidden = of_jaxpr(closed)
    return Fingerprint(digest(text, *map(of_array, getattr(closed, "consts", ()))), hidden)


@jaxprs.collection_paused()
def trace(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """The closed jaxpr of ``fn`` as it is now, and the shapes of what it returns.

    The jaxpr may be kept, but not its constants; see :func:`jaxprs.detached`.
    """
    errors = []

    def attempt(*args: Any) -> Iterator[Any]:
        """JAX keeps a trace that fails, and its constants, for good; so here none fails.

        A generator that is left waiting does not hold its callers, so the error keeps no trace.
        """
        found = None
        try:
            found = fn(*args)
        except Exception as error:
            errors.append(error)
        yield found

    # Through a new function, so that JAX does not answer from an earlier trace.
    closed, shapes = jax.make_jaxpr(lambda *v: next(attempt(*v)), return_shape=True)(*args)
    if errors:
        del closed
        raise errors.pop()
    return jaxprs.detached(closed), shapes


def of_derivative(closed: Any) -> Fingerprint | None:
    """Of what a user's own derivative rules add to the gradient of the first output."""
    if not _has_own_rule(closed):
        return None

    def gradient(*args: Any) -> Any:
        outputs, pull = jax.vjp(
            lambda *v: jax.core.eval_jaxpr(closed.jaxpr, constants, *v)[0], *args
        )
        return pull(outputs)

    constants, read = closed.consts, {id(constant) for constant in closed.consts}
    backward, _ = trace(gradient, *map(jaxprs.shape_of, closed.in_avals))
    text, hidden = of_jaxpr(backward)
    others = (of_array(constant) for constant in backward.consts if id(constant) not in read)
    return Fingerprint(digest(text, *others), hidden)


@jaxprs.per_jaxpr
def _has_own_rule(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name in _DERIVATIVE_RULES
        or (not jaxprs.is_core(eqn) and any(map(_has_own_rule, jaxprs_in_params(eqn.params))))
        for eqn in jaxpr.eqns
    )
