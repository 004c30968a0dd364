"""Keeps BLAS to one thread for small work.

OpenBLAS's threads spin while they wait for each other. On a busy machine, a small factorisation
then takes many times as long as on one thread.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator

import threadpoolctl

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
