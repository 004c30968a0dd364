"""The conditions under which the calls on raw tables work."""

import contextlib
from collections.abc import Iterator

from jaxtl._src.base.warning_types import OverlapWarning, muted
from jaxtl._src.running import threads


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Holds back the parts' warnings of overlap, and keeps BLAS to one thread."""
    token = muted.set(OverlapWarning)
    try:
        with threads.one_blas_thread():
            yield
    finally:
        muted.reset(token)
