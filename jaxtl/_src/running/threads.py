"""Starts work in other threads, and keeps BLAS to one thread for small work.

OpenBLAS's threads spin while they wait for each other. On a busy machine, a small factorisation
then takes many times as long as on one thread.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl

T = TypeVar("T")

_lock = threading.Lock()
_limit = contextlib.ExitStack()
_holders = 0


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX factors with SciPy's copy, which it loads late.
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the process's, so the last thread to leave restores it."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


def submit(pool: ThreadPoolExecutor, fn: Callable[[], T]) -> Future[T]:
    """Starts ``fn`` in the pool. Pools close with the main thread, and then it runs at once."""
    with contextlib.suppress(RuntimeError):
        return pool.submit(fn)
    done = Future[T]()
    done.set_result(fn())
    return done
