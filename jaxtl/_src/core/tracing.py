"""How jaxtl compiles its mathematics, and how compiled code reports bad values."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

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
    if jax.__version_info__[:2] != (0, 10):
        return jitted
    # This version's older CPU code generator compiles a third sooner, to code about as fast. Only
    # an outermost jit may ask for it.
    options = {"xla_cpu_use_fusion_emitters": False}
    outermost = jax.jit(precise(fn), static_argnames=static, compiler_options=options)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        direct = is_eager(args, kwargs) and jax.default_backend() == "cpu"
        return (outermost if direct else jitted)(*args, **kwargs)

    return call


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: Any) -> bool:
    """Whether work on these values would run at once. Inside ``jit``, even constants' would not."""
    return not is_traced(trees) and not is_traced(jax.device_put(False))


def all_finite(*trees: Any) -> jax.Array:
    """Whether every entry of every leaf is finite."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()


def nan_unless(ok: jax.Array, tree: T) -> T:
    """Turns the floating leaves to NaN where ``ok`` is False.

    It multiplies, because selecting NaN would leave a gradient of zero. It adds too, because XLA
    turns a product with converted booleans into a selection, which drops the NaN where False.
    """

    def poison(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf * jnp.where(ok, 1.0, jnp.nan) + jnp.where(ok, 0.0, jnp.nan)

    return jax.tree.map(poison, tree)


def select(flag: jax.Array, if_true: T, if_false: T) -> T:
    """``where`` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether the flag is set in any member of the enclosing ``vmap``s.

    A ``cond`` on a batched flag runs both branches; one on this runs a single branch.
    """
    return flag


@any_in_batch.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags.any()), False


def divide_or_zero(numerator: jax.Array | float, denominator: jax.Array) -> jax.Array:
    """Divides, giving zero, with a finite gradient, where the denominator is zero."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def sqrt_or_zero(x: jax.Array) -> jax.Array:
    """``sqrt``, with a gradient of zero rather than infinity at zero."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def epsilon() -> float:
    """The rounding unit of the working float type: float32, or float64 once enabled."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def default_tolerance() -> float:
    """Where iterative fits stop: about 7e-5 in float32 and 4e-10 in float64."""
    return epsilon() ** 0.6
