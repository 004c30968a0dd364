"""Timers, and a description of the machine."""

import os
import platform
import time
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from threadpoolctl import threadpool_limits


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def time_jaxtl(fn, repeats=15):
    """The median warm time, and what the first call took beyond it to compile."""
    first = seconds(fn)
    warm = np.median([seconds(fn) for _ in range(repeats)])
    return warm, first - warm


def time_peer(fn, repeats=3):
    """The median time with one BLAS thread or with all, whichever is faster."""
    times = []
    for threads in (1, None):
        with threadpool_limits(threads):
            fn()
            times.append(np.median([seconds(fn) for _ in range(repeats)]))
    return min(times)


def peak_memory_mib():
    """The process's peak resident memory, as Linux reports it."""
    status = Path("/proc/self/status")
    if not status.exists():
        return np.nan
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024


def describe_machine():
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "scikit-learn", "cvxopt"))
    device = jax.devices()[0].device_kind
    return f"{device}, {os.cpu_count()} cores, Python {platform.python_version()}, {packages}"
