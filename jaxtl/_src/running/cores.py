"""How jaxtl compiles its mathematics."""

import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.tracing import any_in_batch, is_direct, is_eager, is_plain, plain_backend
from jaxtl._src.running import versions
from jaxtl._src.running.programs import kind_of, program

P = ParamSpec("P")
T = TypeVar("T")

# On a CPU, unoptimised code compiles in less than half the time and runs about four times slower.
# A direct call asks for it when its arguments hold at most this many numbers.
_FEW_NUMBERS = 2**16
_VERY_FEW_NUMBERS = 2**12
_REHEARSALS = 256  # How many to remember, for each staged function.
_MOST_THREADS = 4
_rehearsal = contextvars.ContextVar[Executor | None]("rehearsal", default=None)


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


def compiled(fn: Callable[P, T]) -> Callable[P, T]:
    """Jits ``fn`` at full precision. Its keyword-only arguments are static."""
    return _compiled(fn, _FEW_NUMBERS)


def light(fn: Callable[P, T]) -> Callable[P, T]:
    """:func:`compiled`, for work that is nearly all matrix products, which a library does."""
    return _compiled(fn, 8 * _FEW_NUMBERS)


def intensive(fn: Callable[P, T]) -> Callable[P, T]:
    """:func:`compiled`, for work that compares rows in pairs or passes over them many times."""
    return _compiled(fn, _VERY_FEW_NUMBERS)


def staged(fn: Callable[P, T]) -> Callable[P, T]:
    """:func:`compiled`, but a direct call runs ``fn`` in Python, where it calls compiled stages.

    The stages are then shared with other functions, and one that is not needed is never compiled.
    A first call is rehearsed on made-up values, so that each stage compiles in another thread while
    Python traces the next. So ``fn`` must neither warn nor raise on its stages' outputs.
    """
    whole, seen = compiled(fn), functools.lru_cache(_REHEARSALS)(lambda key: threading.Event())

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_direct():
            return whole(*args, **kwargs)
        if not _rehearsal.get() and not (done := seen((kind_of(args), *kwargs.items()))).is_set():
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
                context = contextvars.copy_context()
                context.run(_rehearsal.set, pool)
                context.run(fn, *args, **kwargs)
            done.set()
        return fn(*args, **kwargs)

    return call


def map_where(fn: Callable[..., T], wanted: Any, *items: Any, default: Any = None) -> T:
    """In a ``staged`` function, stacks ``fn`` over leading axes.

    An item that is not wanted may be skipped, and its entry is then not to be read. If none may be
    wanted, pass a ``default`` to stand for the whole.
    """
    if is_direct():
        items, flags = jax.device_get((items, wanted))
        if not flags.any():
            return default
        found = {i: fn(*jax.tree.map(itemgetter(i), items)) for i in np.flatnonzero(flags)}
        filled = (found.get(i, found[min(found)]) for i in np.arange(len(flags)))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *filled)
    shapes = jax.eval_shape(fn, *jax.tree.map(itemgetter(0), items))

    def skip(*_: Any) -> T:
        return jax.tree.map(jnp.zeros_like, shapes)

    return jax.lax.map(lambda p: jax.lax.cond(p[0], fn, skip, *p[1]), (any_in_batch(wanted), items))


def repeat(fn: Callable[[T], T], start: T, count: int) -> T:
    """In a ``staged`` function, applies ``fn`` so many times."""
    if is_direct():
        return functools.reduce(lambda value, _: fn(value), range(count), start)
    return jax.lax.fori_loop(0, count, lambda _, value: fn(value), start)


def scan(fn: Callable[[T, Any], tuple[T, Any]], start: T, items: Any) -> tuple[T, Any]:
    """In a ``staged`` function, ``lax.scan``."""
    if not is_direct():
        return jax.lax.scan(fn, start, items)
    items, found = jax.device_get(items), []
    for i in range(len(jax.tree.leaves(items)[0])):
        start, output = fn(start, jax.tree.map(itemgetter(i), items))
        found.append(output)
    return start, jax.tree.map(lambda *leaves: np.stack(leaves), *found)


def in_this_mode(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn`` for another thread, which would not see this one's float type or default device."""
    x64, device = jnp.result_type(float) == np.float64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return fn(*args, **kwargs)

    return call


def cpu_options(effort: bool = True) -> dict[str, Any]:
    """The compiler's options for a direct call, which alone may have any."""
    if not is_direct() or _backend() != "cpu":
        return {}
    return versions.CPU_OPTIONS | ({} if effort else {"xla_backend_optimization_level": 0})


def _backend() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def _compiled(fn: Callable[P, T], few: int) -> Callable[P, T]:
    static = inspect.getfullargspec(fn).kwonlyargs
    # One for each value of is_plain, which jit does not know to be part of a trace.
    inner = [jax.jit(precise(fn), static_argnames=static) for _ in (False, True)]

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_eager():
            return inner[is_plain()](*args, **kwargs)
        size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args))
        backend = _backend() if is_direct() else None

        def bound(*args: Any) -> T:
            token = plain_backend.set(backend)
            try:
                return precise(fn)(*args, **kwargs)
            finally:
                plain_backend.reset(token)

        bound.__name__ = fn.__name__
        found = program((fn, backend, *kwargs.items()), bound, args, **cpu_options(size > few))
        if pool := _rehearsal.get():
            found.compile_in(pool, args)
            return jax.tree.map(_made_up, found.outputs)
        return found(*args)

    return call


def _made_up(like: jax.ShapeDtypeStruct) -> Any:
    """Flags that say that all went well, and otherwise zeros, which take no memory until read."""
    if like.weak_type and not like.shape:
        return np.zeros((), like.dtype).item()
    return (np.ones if like.dtype == bool else np.zeros)(like.shape, like.dtype)
