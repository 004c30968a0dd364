"""How jaxtl's mathematics is marked, so that the runner can compile each part of it once."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from jaxtl._src.running import devices, fingerprints, jaxprs
from jaxtl._src.running.plans import Plan, is_unusual

P = ParamSpec("P")
T = TypeVar("T")

_KEPT_PLANS = 1024
with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_direct() -> bool:
    """Whether this code runs outside ``jit``, ``vmap``, ``grad`` and every other transformation."""
    return get_opaque_trace_state() == _UNTRANSFORMED


def precise(fn: Callable[P, T]) -> Callable[P, T]:
    """Gives every matrix product in ``fn`` the highest precision.

    The default is TF32 on recent GPUs and bfloat16 on TPUs, too coarse for a linear solve.
    ``fn`` may also broadcast, whatever the caller's rank-promotion setting.
    """

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return fn(*args, **kwargs)

    return wrapped


def core(fn: Callable[P, T]) -> Callable[P, T]:
    """Jits ``fn`` at full precision, as one stage. Its keyword-only arguments are static."""
    return _runnable(precise(fn), jaxprs.CORE + fn.__name__)


def stage(fn: Callable[P, T]) -> Callable[P, T]:
    """:func:`core`, for a user's own operations, which keep the precision that they were given."""
    return _runnable(fn, jaxprs.CORE + jaxprs.USERS + fn.__name__)


def composite(fn: Callable[P, T]) -> Callable[P, T]:
    """:func:`core`, for a function that calls cores and leaves each a stage of its own."""
    return _runnable(precise(fn), fn.__name__)


def _runnable(fn: Callable[P, T], name: str) -> Callable[P, T]:
    named = functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))
    named.__name__ = name
    static = inspect.getfullargspec(inspect.unwrap(fn)).kwonlyargs
    jitted = jax.jit(named, static_argnames=static)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten(args)
        if not is_direct() or is_unusual(leaves):
            return jitted(*args, **kwargs)
        kind, settings = jax.dtypes.canonicalize_dtype(float), tuple(sorted(kwargs.items()))
        plan, outputs = _plan(jitted, structure, (*map(jax.typeof, leaves),), settings, kind)
        found = plan(*leaves)
        if devices.platform(found) == "cpu":  # NumPy will read it, and Ctrl-C cannot end that wait.
            jax.block_until_ready(found)
        return jax.tree.unflatten(outputs, found)

    return call


@functools.lru_cache(_KEPT_PLANS)
def _plan(
    jitted: Any, structure: Any, avals: tuple[Any, ...], static: Any, _: Hashable
) -> tuple[Plan, Any]:
    args = jax.tree.unflatten(structure, map(jaxprs.shape_of, avals))
    closed, outputs = fingerprints.trace(functools.partial(jitted, **dict(static)), *args)
    return Plan(closed), jax.tree.structure(outputs)
