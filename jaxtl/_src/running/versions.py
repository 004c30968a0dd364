"""Workarounds for particular versions of JAX, to be deleted when those are no longer supported."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax

_VERSION = jax.__version_info__[:2]

# A batched CPU factorisation blocks its thread while it waits for others in the same pool, so two
# that run at once deadlock a two-core machine.
BATCHED_LAPACK_DEADLOCKS = _VERSION < (0, 12)


def cpu_options(brief: bool, long: bool) -> dict[str, Any]:
    """The compiler's options for a stage. A ``brief`` one is not worth optimising."""
    # Stages compile side by side, so splitting each among the cores only adds work.
    options: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": 1} if brief else {}
    # The older code generator compiles in half the time, and its loops are often slower.
    if _VERSION == (0, 10) and (brief or not long):
        options |= {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
    if BATCHED_LAPACK_DEADLOCKS:  # This schedule runs one operation at a time.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if brief:
        options["xla_backend_optimization_level"] = 0
    return options


def library_bytes(hlo: str) -> int:
    """The largest array inside a product that XLA fused for its CPU library, YNNPACK.

    That library allocates for itself, so XLA's own count leaves these arrays out.
    """
    names = set(re.findall(r"calls=(%[\w.]+).*__ynn_fusion", hlo))
    bodies = re.findall(r"^(%[\w.]+) .*{\n((?:  .*\n)*)", hlo, re.MULTILINE)
    inner = "".join(body for name, body in bodies if name in names and " dot(" in body)
    arrays = re.findall(r"^  %\S+ = [a-z]+(\d+)\[([\d,]+)\]\S* (?!parameter)", inner, re.MULTILINE)
    return max((int(n) // 8 * math.prod(map(int, s.split(","))) for n, s in arrays), default=0)


def uses_lapack(factor: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of arrays that factors a matrix. It must not be differentiated.

    Where batches can deadlock, any nest of ``vmap``s becomes one loop over it on a CPU.
    """
    if not BATCHED_LAPACK_DEADLOCKS:
        return factor

    @jax.jit  # So that it is traced once, whatever the settings when a rule needs it.
    def fn(*args: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return factor(*args)

    single = jax.custom_batching.custom_vmap(fn)

    @jax.custom_batching.custom_vmap
    def stacked(*args: jax.Array) -> Any:
        return jax.lax.platform_dependent(
            *args, cpu=lambda *v: jax.lax.map(lambda one: fn(*one), v), default=jax.vmap(fn)
        )

    def whole_batch(size: int, batched: list[bool], args: Any) -> list[jax.Array]:
        pairs = zip(args, batched, strict=True)
        return [v if own else jax.lax.broadcast(v, (size,)) for v, own in pairs]

    @single.def_vmap
    def first_axis(size: int, batched: list[bool], *args: jax.Array) -> Any:
        outputs = stacked(*whole_batch(size, batched, args))
        return outputs, jax.tree.map(lambda _: True, outputs)

    @stacked.def_vmap
    def further_axis(size: int, batched: list[bool], *args: jax.Array) -> Any:
        merged = stacked(*(jax.lax.collapse(v, 0, 2) for v in whole_batch(size, batched, args)))
        outputs = jax.tree.map(lambda v: v.reshape(size, len(v) // size, *v.shape[1:]), merged)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return single
