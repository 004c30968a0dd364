"""How jaxtl compiles its mathematics."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxtl._src.base import versions
from jaxtl._src.base.tracing import is_eager

P = ParamSpec("P")
T = TypeVar("T")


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
    static = inspect.getfullargspec(fn).kwonlyargs
    jitted = jax.jit(precise(fn), static_argnames=static)
    # Only an outermost jit may have compiler options.
    outermost = jax.jit(precise(fn), static_argnames=static, compiler_options=versions.CPU_OPTIONS)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        direct = is_eager(args, kwargs) and jax.default_backend() == "cpu"
        return (outermost if direct else jitted)(*args, **kwargs)

    return call
