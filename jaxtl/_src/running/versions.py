"""Workarounds for particular versions of JAX, to be deleted when those are no longer supported."""

import math
import re
from typing import Any

import jax

_VERSION = jax.__version_info__[:2]

# In 0.10, the older CPU code generator compiles a third sooner, and its first level of optimisation
# a tenth sooner again, to code about as fast.
CPU_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
    if _VERSION == (0, 10)
    else {}
)

# A batched CPU factorisation blocks its thread while it waits for others in the same pool, so two
# that run at once deadlock a two-core machine.
BATCHED_LAPACK_DEADLOCKS = _VERSION < (0, 12)


def matvec(matrix: jax.Array, v: jax.Array) -> jax.Array:
    """For a large matrix. On a CPU, each version is two to six times slower the other way."""
    return matrix @ v if _VERSION == (0, 10) else (matrix * v).sum(axis=1)


def library_bytes(hlo: str) -> int:
    """The largest array inside a product that XLA fused for its CPU library, YNNPACK.

    That library allocates for itself, so XLA's own count leaves these arrays out.
    """
    names = set(re.findall(r"calls=(%[\w.]+).*__ynn_fusion", hlo))
    bodies = re.findall(r"^(%[\w.]+) .*{\n((?:  .*\n)*)", hlo, re.MULTILINE)
    inner = "".join(body for name, body in bodies if name in names and " dot(" in body)
    arrays = re.findall(r"^  %\S+ = [a-z]+(\d+)\[([\d,]+)\]\S* (?!parameter)", inner, re.MULTILINE)
    return max((int(n) // 8 * math.prod(map(int, s.split(","))) for n, s in arrays), default=0)
