"""Timers, and a description of the machine."""

import functools
import importlib.metadata
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

PACKAGES = "jax", "jaxlib", "numpy", "scikit-learn", "cvxopt", "densratio", "graphlearning", "skada"


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def median_seconds(fn, budget):
    """Repeats until the budget of seconds is spent."""
    times = [seconds(fn)]
    while sum(times) < budget:
        times.append(seconds(fn))
    return float(np.median(times))


def time_jaxtl(fn):
    """The median warm time, what the first call took beyond it to compile, and the result."""
    results = []
    first = seconds(lambda: results.append(fn()) or results)
    warm = median_seconds(fn, budget=3)
    return warm, first - warm, results[0]


def time_peer(fn):
    """The median time with one BLAS thread or with all, whichever is faster."""
    from threadpoolctl import threadpool_limits

    times = []
    for threads in (1, None):
        with threadpool_limits(threads):
            times.append(median_seconds(fn, budget=2))
    return min(times)


def ceilings():
    """The best rates of a full-precision matrix product, and of reading memory."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square, tall = jnp.ones((side, side)), jnp.ones((2**18, 1024))
    product = jax.jit(functools.partial(jnp.matmul, precision="highest"))

    def best(a, b):
        return min(seconds(lambda: product(a, b)) for _ in range(6))

    reading = min(best(tall, tall[0]), best(tall[:, 0], tall))
    return {"flops": 2 * side**3 / best(square, square), "bytes_per_second": tall.nbytes / reading}


def share_of_ceiling(cost, taken, ceilings):
    """Of whichever ceiling the given operations and bytes come nearer to."""
    rates = ceilings["flops"], ceilings["bytes_per_second"]
    shares = dict(zip(("products", "memory"), np.divide(cost, rates) / taken, strict=True))
    return {"ceiling": max(shares, key=shares.get), "share_of_ceiling": float(max(shares.values()))}


def fresh_processes(count):
    """So that nothing is compiled yet, the peak memory is each call's own, and the device free."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def in_fresh_process(fn, *args):
    with fresh_processes(1) as pool:
        return pool.submit(fn, *args).result()


def peak_memory_mib():
    """An accelerator's peak use, or else the whole process's, as Linux reports it."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**20
    return int(linux_fact("self/status", "VmHWM", "0").split()[0]) / 1024


def linux_fact(file, name, default):
    path = Path("/proc", file)
    found = path.exists() and re.search(rf"{name}\s*:\s*(.*)", path.read_text())
    return found[1] if found else default


def describe_machine():
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in PACKAGES}
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "processor": linux_fact("cpuinfo", "model name", platform.processor()),
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }
