"""Lets a sweep see whether the fits inside a function converged, though it returns none of them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxtl._src.running import fingerprints, jaxprs

T = TypeVar("T")

_MARK = "jaxtl_converged"


def mark(converged: jax.Array) -> None:
    """Leaves a traced flag in the jaxpr, under a name. Unless it is collected, it costs nothing."""
    checkpoint_name(converged, _MARK)


def collected(fn: Callable[[], T]) -> tuple[T, jax.Array]:
    """``fn()``, and whether every flag that it marked is True, inside ``jit`` and ``scan`` too."""
    closed, shapes = fingerprints.trace(fn)
    outputs, converged = _evaluate(closed)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), converged


def _evaluate(closed: Any, *args: Any) -> tuple[list[Any], jax.Array]:
    constants, inputs, eqns, outputs = jaxprs.flatten(closed, _opened)
    flags = [eqn.invars[0] for eqn in eqns if _is_mark(eqn)]
    eqns = jaxprs.live(eqns, [*outputs, *flags])
    jaxpr = jaxprs.assemble(closed.jaxpr, [*constants, *inputs], eqns, [*outputs, *flags])
    found = jax.core.eval_jaxpr(jaxpr, (), *constants.values(), *args)
    every = [*map(jnp.all, found[len(outputs) :])] or [jnp.array(True)]
    return found[: len(outputs)], functools.reduce(jnp.logical_and, every)


def _opened(eqn: JaxprEqn, _: JaxprEqn | None) -> Any:
    """What to put in place of a call or a loop, so that its marks are outside it."""
    if not _hides_mark(eqn):
        return None
    body = eqn.params["jaxpr"]
    if eqn.primitive.name == "jit":
        return body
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
    opens = eqn.primitive.name in ("jit", "scan") and not jaxprs.is_core(eqn)
    return opens and any(map(_has_mark, jaxprs_in_params(eqn.params)))


@jaxprs.per_jaxpr
def _has_mark(jaxpr: Jaxpr) -> bool:
    return any(_is_mark(eqn) or _hides_mark(eqn) for eqn in jaxpr.eqns)
