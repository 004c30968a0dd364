"""The conditions under which the calls on raw tables work."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.warning_types import OverlapWarning, muted
from jaxtl._src.running import threads


@contextlib.contextmanager
def on_the_host() -> Iterator[Callable[..., Future[Any]]]:
    """Holds back the parts' warnings of overlap, and gives a way to run one part beside others."""
    x64, device = jax.dtypes.canonicalize_dtype(float) == np.float64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(fn: Callable[..., Any], *args: Any) -> Any:
        muted.set(OverlapWarning)
        with jax.enable_x64(x64), jax.default_device(device):  # Each thread has its own.
            return fn(*args)

    token = muted.set(OverlapWarning)
    try:
        with threads.one_blas_thread(), ThreadPoolExecutor(1) as helper:
            yield lambda *args: threads.submit(helper, lambda: call(*args))
    finally:
        muted.reset(token)
