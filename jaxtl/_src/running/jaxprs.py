"""Reads and rearranges jaxprs. Nothing here compiles or runs one."""

import contextlib
import functools
import gc
import operator
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

T = TypeVar("T")

# The runner knows a call by the name that its ``jit`` was given.
CORE, RARELY = "jaxtl.", "jaxtl_rarely"
USERS = "users."  # After CORE, for one that is mostly a user's own operations.


def per_jaxpr(fn: Callable[[Jaxpr], T]) -> Callable[[Any], T]:
    """Remembers ``fn`` of a jaxpr, open or closed, for as long as the jaxpr lives."""
    known = weakref.WeakKeyDictionary[Jaxpr, T]()

    @functools.wraps(fn)
    def call(jaxpr: Any) -> T:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        if jaxpr not in known:
            known[jaxpr] = fn(jaxpr)
        return known[jaxpr]

    return call


def name_of(eqn: JaxprEqn) -> str:
    """The name of a ``jit`` call, or else nothing."""
    return eqn.params["name"] if eqn.primitive.name == "jit" else ""


def is_core(eqn: JaxprEqn) -> bool:
    """Whether it is the call of a core."""
    return name_of(eqn).startswith(CORE)


def wraps_core(eqn: JaxprEqn) -> bool:
    """Whether it is a ``jit`` or a ``scan`` with a core's call inside."""
    if is_core(eqn) or eqn.primitive.name not in ("jit", "scan"):
        return False
    return _calls_core(eqn.params["jaxpr"])


@per_jaxpr
def _calls_core(jaxpr: Jaxpr) -> bool:
    return any(is_core(eqn) or wraps_core(eqn) for eqn in jaxpr.eqns)


def scan_operands(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a ``scan``'s operands are constants or the carry, and how many are the carry."""

    def count_unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    body = eqn.params["jaxpr"].jaxpr
    return count_unsliced(eqn.invars, body.invars), count_unsliced(eqn.outvars, body.outvars)


def variables(operands: Sequence[Any]) -> list[Var]:
    """The operands that are not literals."""
    return [v for v in operands if not isinstance(v, Literal)]


class Flat(NamedTuple):
    """Equations in order, with the values of the constants that they read."""

    constants: dict[Var, Any]
    inputs: list[Var]
    eqns: list[JaxprEqn]
    outputs: list[Any]


# Given an equation and that of the call around it: a closed jaxpr to put in its place, or None.
Expansion = Callable[[JaxprEqn, JaxprEqn | None], Any]


def flatten(closed: Any, expansion: Expansion) -> Flat:
    """Inlines what ``expansion`` gives, as a function of the equation's last operands."""
    constants: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []

    def inline(closed: Any, operands: Sequence[Any], caller: JaxprEqn | None) -> list[Any]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars[::-1], operands[::-1], strict=False))
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[variable] = Var(variable.aval)
            constants[names[variable]] = value

        def renamed(operands: Sequence[Any]) -> list[Any]:
            return [v if isinstance(v, Literal) else names[v] for v in operands]

        for old in jaxpr.eqns:
            new = old.replace(
                invars=renamed(old.invars), outvars=[Var(v.aval) for v in old.outvars]
            )
            if (body := expansion(new, caller)) is None:
                eqns.append(new)
            outputs = new.outvars if body is None else inline(body, new.invars, new)
            names.update(zip(old.outvars, outputs, strict=True))
        return renamed(jaxpr.outvars)

    inputs = [Var(v.aval) for v in closed.jaxpr.invars]
    outputs = inline(closed, inputs, None)
    found = Flat(dict(constants), inputs, eqns, outputs)
    constants.clear()  # inline refers to itself, so it lives until garbage is collected.
    return found


def detached(closed: Any) -> Any:
    """With what a user's ``jit`` closes over among its constants, and copies of other arrays.

    JAX reuses its float32 form of a NumPy array while anything holds that form, even once the array
    has changed or float64 is enabled. So no jaxpr that is kept may hold one.
    """
    if _closes_over(closed):
        constants, inputs, eqns, outputs = flatten(
            closed, lambda eqn, _: eqn.params["jaxpr"] if _is_closure(eqn) else None
        )
        jaxpr = assemble(closed.jaxpr, inputs, eqns, outputs).replace(constvars=[*constants])
        closed = ClosedJaxpr(jaxpr, [*constants.values()])
    bare = closed.replace(consts=[None] * len(closed.consts))  # From JAX 0.12, its jaxpr has them.
    return ClosedJaxpr(_with_copies(bare.jaxpr), closed.consts)


def _is_closure(eqn: JaxprEqn) -> bool:
    body: Any = name_of(eqn) and not is_core(eqn) and eqn.params["jaxpr"]
    return bool(body and (body.consts or _closes_over(body)))


@per_jaxpr
def _closes_over(jaxpr: Jaxpr) -> bool:
    return any(map(_is_closure, jaxpr.eqns))


def _with_copies(item: Any) -> Any:
    """A jaxpr or a part of one. Whatever holds no NumPy array stays the same object."""
    if isinstance(item, np.ndarray):
        return item if getattr(item, "weak_type", False) else item.copy()
    if isinstance(item, Literal):
        return item if (value := _with_copies(item.val)) is item.val else Literal(value, item.aval)
    if type(item) in (list, tuple):
        parts = [*map(_with_copies, item)]
        return item if all(map(operator.is_, parts, item)) else type(item)(parts)
    if isinstance(item, JaxprEqn):
        invars, values = _with_copies(item.invars), [*item.params.values()]
        copies = values if is_core(item) else _with_copies(values)
        if invars is item.invars and copies is values:
            return item
        return item.replace(invars=invars, params=dict(zip(item.params, copies, strict=True)))
    kinds = (Jaxpr, ("eqns", "outvars")), (ClosedJaxpr, ("jaxpr", "consts"))  # Or both at once.
    names = [name for kind, own in kinds if isinstance(item, kind) for name in own]
    old = {name: v for name in names if (v := getattr(item, name)) is not item}
    changes = {name: copy for name, v in old.items() if (copy := _with_copies(v)) is not v}
    return item.replace(**changes) if changes else item


def live(eqns: Sequence[JaxprEqn], outputs: Sequence[Any]) -> list[JaxprEqn]:
    """The equations that the outputs depend on, and those with an effect."""
    needed, kept = set(variables(outputs)), []
    for eqn in reversed(eqns):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def assemble(like: Jaxpr, inputs: list[Var], eqns: list[JaxprEqn], outputs: list[Any]) -> Jaxpr:
    """A jaxpr of some of another's equations."""
    effects = frozenset[Any]().union(*(eqn.effects for eqn in eqns))
    return like.replace(constvars=[], invars=inputs, eqns=eqns, outvars=outputs, effects=effects)


def _wraps_rare(eqn: JaxprEqn) -> bool:
    return name_of(eqn) == RARELY or (bool(name_of(eqn)) and has_rare_branch(eqn.params["jaxpr"]))


@per_jaxpr
def has_rare_branch(jaxpr: Jaxpr) -> bool:
    """Whether it calls ``rarely``, outside any loop or other branch."""
    return any(map(_wraps_rare, jaxpr.eqns))


def without_rare_branches(closed: Any) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes each usual branch, and its constants, which are its first inputs.

    After the outputs come the indices of those ``cond``s. The outputs hold if all are zero.
    """
    indices = []

    def expansion(eqn: JaxprEqn, caller: JaxprEqn | None) -> Any:
        if eqn.primitive.name == "cond" and caller is not None and name_of(caller) == RARELY:
            indices.append(eqn.invars[0])
            return eqn.params["branches"][0]
        return eqn.params["jaxpr"] if _wraps_rare(eqn) else None

    constants, inputs, eqns, outputs = flatten(closed, expansion)
    outputs = [*outputs, *indices]
    jaxpr = assemble(closed.jaxpr, [*constants, *inputs], live(eqns, outputs), outputs)
    return jaxpr, list(constants.values())


def shape_of(aval: Any, place: Any = None) -> jax.ShapeDtypeStruct:
    """What stands for a value in tracing and lowering, on its own mesh or at a given place."""
    sharding = place if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def size_in_bytes(variable: Any) -> int:
    """The bytes that a variable's value takes."""
    return variable.aval.size * variable.aval.dtype.itemsize


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Tracing makes many objects that live long. Searching them for garbage adds a third."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def released_on_failure() -> Iterator[None]:
    """A notebook keeps the last error, which must hold no constant; see :func:`detached`."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            for frame, _ in traceback.walk_tb(cause.__traceback__):
                # JAX leaves its own frames out of a traceback, but those that it called hold them.
                for caller in [v for v, _ in traceback.walk_stack(frame)]:
                    with contextlib.suppress(RuntimeError):  # It is still running.
                        caller.clear()
            cause = cause.__cause__ or cause.__context__
        gc.collect()
        raise
