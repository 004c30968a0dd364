"""Rare fallbacks, which take long to compile, are compiled only once the quick way has failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from jaxtl._src.base.tracing import is_direct

T = TypeVar("T")

_deferred: ContextVar[tuple[Any, list[jax.Array]] | None] = ContextVar("deferred", default=None)


def with_fallback(attempt: Callable[[bool], T], worked: Callable[[T], jax.Array]) -> T:
    """``attempt(False)`` if it is seen to have worked, now or later; else ``attempt(True)``."""
    if (deferred := _deferred.get()) and deferred[0] == get_opaque_trace_state():
        deferred[1].append(worked(result := attempt(False)))
        return result
    if is_direct() and worked(result := attempt(False)):
        return result
    return attempt(True)


@contextmanager
def deferring() -> Iterator[list[jax.Array]]:
    """Leaves out the fallbacks at this level of tracing, and collects whether each was not needed.

    The caller must return those flags from its program, and run another if any is False.
    """
    flags: list[jax.Array] = []
    token = _deferred.set((get_opaque_trace_state(), flags))
    try:
        yield flags
    finally:
        _deferred.reset(token)
