"""Keeps a bounded amount of compiled code, and drops what was used least recently.

Each compiled kernel takes a few memory mappings, and Linux ends a process that has 65,530. JAX
frees a program when its ``jit`` object goes, so every program here has an object of its own.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxtl._src.base.tracing import is_direct

_MOST_OPERATIONS = 60_000  # About 20,000 mappings.
_LEAST_OPERATIONS = 40  # What even the smallest program is charged.
_programs: collections.OrderedDict[Hashable, "Program"] = collections.OrderedDict()
_lock = threading.Lock()


class Program:
    """A function, jitted for arguments of one kind."""

    def __init__(self, fn: Callable[..., Any], args: Any, options: dict[str, Any]):
        self.jitted = jax.jit(functools.partial(fn), compiler_options=options or None)
        traced = self.jitted.trace(*args)
        self.size = _LEAST_OPERATIONS + _operations(traced.jaxpr.jaxpr)
        self.outputs = traced.out_info
        self._started = False

    def compile_in(self, pool: Executor, args: Any) -> None:
        """Compiles in another thread, for a later call to find."""
        if not self._started:
            self._started = True
            pool.submit(self.jitted.lower(*args).compile)

    def __call__(self, *args: Any) -> Any:
        """Runs it. Ctrl-C interrupts the wait here, but not one in a later conversion to NumPy."""
        self._started = True
        result = self.jitted(*args)
        return jax.block_until_ready(result) if is_direct() else result


def kind_of(args: Any) -> Hashable:
    """What a program depends on: its arguments, and the working float type."""
    leaves, structure = jax.tree.flatten(args)
    return jax.dtypes.canonicalize_dtype(float), structure, *map(jax.typeof, leaves)


def program(owner: Hashable, fn: Callable[..., Any], args: Any, **options: Any) -> Program:
    """``fn``, jitted for arguments like ``args``. Equal owners must have the same ``fn``."""
    key = owner, kind_of(args), *options.items()
    with _lock:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
    new = Program(fn, args, options)
    with _lock:
        _programs[key] = new
        excess = sum(kept.size for kept in _programs.values()) - _MOST_OPERATIONS
        while excess > 0 and len(_programs) > 1:
            excess -= _programs.popitem(last=False)[1].size
    return new


def _operations(jaxpr: Jaxpr) -> int:
    return sum(1 + sum(map(_operations, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)
