"""Compiles stages side by side, and keeps a bounded amount of their code.

Each compiled kernel takes a few memory mappings, and Linux ends a process that has 65,530. JAX
frees a program when its ``jit`` object goes, so every program here has an object of its own.
"""

import collections
import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxtl._src.running import devices, jaxprs, threads, versions

MOST_OPERATIONS = 60_000  # About 20,000 mappings.
_LEAST_OPERATIONS = 20  # What even the smallest program is charged.
# Compiling takes time in proportion to the operations, and saves it in proportion to the work.
_BRIEF, _LONG = 4e4, 5e5  # Numbers for each operation, from which more effort repays.
_READS_ALL = "dot", "reduce", "arg", "scatter", "top_k"  # Their outputs understate their work.
_PASSES = {"sort": 50, "cumsum": 25}
_USUAL_TURNS = 10  # Of a while loop.
_FACTORISATIONS = "cholesky", "eigh", "svd", "qr", "geqrf", "lu", "triangular_solve"
_THREADED_SIDE = 2048  # From here on, a factorisation repays its threads.
_programs: collections.OrderedDict[Hashable, "Program"] = collections.OrderedDict()
_lock = threading.Lock()
_compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "jaxtl-compile")


class Program:
    """A jaxpr that is compiled, or is being compiled in another thread."""

    @jaxprs.collection_paused()
    def __init__(self, name: str, jaxpr: Jaxpr, constants: list[Any], like: Sequence[Any]):
        def evaluate(*args: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, (), *constants, *args)

        evaluate.__name__ = name
        self.size, work = _LEAST_OPERATIONS + _operations(jaxpr), _work(jaxpr)
        self._brief = work < _BRIEF * self.size
        long = work > _LONG * self.size or name.startswith(jaxprs.USERS)
        on_cpu = devices.platform(like) == "cpu"
        options = versions.cpu_options(self._brief, long) if on_cpu else None
        self._one_thread = on_cpu and 0 < _factored_side(jaxpr) < _THREADED_SIDE
        # A CPU allocates for work as it is queued, so queued stages would hold every array.
        self._waits = on_cpu and (self._one_thread or not self._brief)
        self._jitted = jax.jit(evaluate, compiler_options=options)
        self._compiled = threads.submit(_compilers, self._jitted.lower(*like).compile)

    def __call__(self, *args: Any) -> list[Any]:
        """Runs it, once it is compiled."""
        self._compiled.exception()  # Waits. If that failed, the call tries again and raises.
        with threads.one_blas_thread() if self._one_thread else contextlib.nullcontext():
            outputs = self._jitted(*args)
            return jax.block_until_ready(outputs) if self._waits else outputs

    @functools.cached_property
    def working_bytes(self) -> float:
        """What it allocates beside its inputs and outputs."""
        try:
            compiled = self._compiled.result()
        except jax.errors.JaxRuntimeError as error:  # An accelerator's compiler may refuse it.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return math.inf
        sizes: Any = compiled.memory_analysis()
        if sizes is None:  # The backend does not say, so there is no ground to refuse.
            return 0
        unseen = 0 if self._brief else versions.library_bytes(compiled.as_text() or "")
        return sizes.temp_size_in_bytes + unseen


def find(key: Hashable, create: Callable[[], Program]) -> Program:
    """The program with that key. A new one pushes out those that were used least recently."""
    with _lock:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
    new = create()
    with _lock:
        new = _programs.setdefault(key, new)
        excess = sum(kept.size for kept in _programs.values()) - MOST_OPERATIONS
        while excess > 0 and len(_programs) > 1:
            excess -= _programs.popitem(last=False)[1].size
    return new


@jaxprs.per_jaxpr
def _operations(jaxpr: Jaxpr) -> int:
    return sum(1 + sum(map(_operations, _inside(eqn))) for eqn in jaxpr.eqns)


def _inside(eqn: JaxprEqn) -> list[Jaxpr]:
    """Its jaxprs. Of those for each platform, one is compiled, and the CPU's stands for it."""
    return [*jaxprs_in_params(eqn.params)][: 1 if eqn.params.get("branches_platforms") else None]


@jaxprs.per_jaxpr
def _factored_side(jaxpr: Jaxpr) -> int:
    """The side of the largest matrix that a jaxpr factors, or zero."""

    def of(eqn: Any) -> int:
        if eqn.primitive.name in _FACTORISATIONS:
            return min(eqn.invars[0].aval.shape[-2:])
        return max(map(_factored_side, jaxprs_in_params(eqn.params)), default=0)

    return max(map(of, jaxpr.eqns), default=0)


@jaxprs.per_jaxpr
def _work(jaxpr: Jaxpr) -> float:
    """Roughly how many numbers it goes through."""

    def of(eqn: JaxprEqn) -> float:
        reads_all = eqn.primitive.name.startswith(_READS_ALL)
        if not reads_all and (inner := [*map(_work, _inside(eqn))]):
            if eqn.primitive.name == "while":
                return _USUAL_TURNS * sum(inner)
            return eqn.params.get("length", 1) * max(inner)
        if passes := _PASSES.get(eqn.primitive.name):
            return passes * eqn.outvars[0].aval.size  # type: ignore[attr-defined]
        arrays = eqn.invars if reads_all else []
        return max((getattr(v.aval, "size", 1) for v in (*arrays, *eqn.outvars)), default=1)

    return sum(map(of, jaxpr.eqns))
