"""Lets a sweep see whether the fits inside a function converged, though it returns none of them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxtl._src.running import fingerprints, jaxprs

T = TypeVar("T")

_MARK = "jaxtl_converged"


def mark(converged: jax.Array) -> jax.Array:
    """Leaves a traced flag in the jaxpr, under a name. Unless it is collected, it costs nothing.

    ``grad`` drops a mark inside a ``jit`` or a loop, unless something depends on what this returns.
    """
    return checkpoint_name(converged, _MARK)


def collected(fn: Callable[[], T]) -> tuple[T, jax.Array]:
    """``fn()``, and whether every flag that it marked is True."""
    closed, shapes = fingerprints.trace(fn)
    outputs, converged = _evaluate(closed)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), converged


def exposed(closed: Any) -> Any:
    """A closed jaxpr whose last output says whether every flag that it marks is True."""
    if not has_mark(closed):
        always = jax.make_jaxpr(lambda: True)().jaxpr.outvars
        return closed.replace(jaxpr=closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, *always]))
    shapes = map(jaxprs.shape_of, closed.in_avals)
    return fingerprints.trace(functools.partial(_evaluate, closed), *shapes)[0]


def _evaluate(closed: Any, *args: Any) -> tuple[list[Any], jax.Array]:
    flags = []

    def expansion(eqn: JaxprEqn, _: JaxprEqn | None) -> Any:
        if not _is_mark(eqn):
            return _opened(eqn) if _hides_mark(eqn) else None
        flags.append(eqn.invars[0])
        return jax.make_jaxpr(lambda flag: flag)(jaxprs.shape_of(eqn.invars[0].aval))

    constants, inputs, eqns, outputs = jaxprs.flatten(closed, expansion)
    eqns = jaxprs.live(eqns, [*outputs, *flags])
    jaxpr = jaxprs.assemble(closed.jaxpr, [*constants, *inputs], eqns, [*outputs, *flags])
    found = jax.core.eval_jaxpr(jaxpr, (), *constants.values(), *args)
    every = [*map(jnp.all, found[len(outputs) :])] or [jnp.array(True)]
    return found[: len(outputs)], functools.reduce(jnp.logical_and, every)


def _opened(eqn: JaxprEqn) -> Any:
    """What to put in place of a call, a checkpoint or a loop, so that its marks are outside it."""
    body = eqn.params["jaxpr"]
    if eqn.primitive.name != "scan":
        return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
    whole, carried = jaxprs.scan_operands(eqn)

    def loop(*args: Any) -> list[Any]:
        def turn(carry: list[Any], items: Any) -> Any:
            outputs, converged = _evaluate(body, *args[: whole - carried], *carry, *items)
            return outputs[:carried], (outputs[carried:], converged)

        start, options = [*args[whole - carried : whole]], eqn.params
        carry, (stacked, converged) = jax.lax.scan(
            turn, start, args[whole:], options["length"], options["reverse"]
        )
        mark(converged)
        return [*carry, *stacked]

    return jax.make_jaxpr(loop)(*(jaxprs.shape_of(v.aval) for v in eqn.invars))


def _is_mark(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "name" and eqn.params["name"] == _MARK


def _hides_mark(eqn: JaxprEqn) -> bool:
    opens = eqn.primitive.name in ("jit", "remat2", "scan") and not jaxprs.is_core(eqn)
    return opens and any(map(has_mark, jaxprs_in_params(eqn.params)))


@jaxprs.per_jaxpr
def has_mark(jaxpr: Jaxpr) -> bool:
    """Whether it has a mark that can be collected."""
    return any(_is_mark(eqn) or _hides_mark(eqn) for eqn in jaxpr.eqns)
