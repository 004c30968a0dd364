import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import cases

needs_data = pytest.mark.skipif(not cases.has_data(), reason="JAXTL_DATA is not set")


def domains(n=120, m=90, d=3, seed=0, shift=0.4):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)), rng.normal(size=(m, d)) + shift


def regression(n=200, d=4, seed=0):
    """Rows, targets and weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    y = x @ rng.normal(size=d) + 0.5 * x[:, 0] ** 2 + 2 + 0.3 * rng.normal(size=n)
    return x, y, rng.lognormal(size=n)


def classification(num_classes, n=300, d=4, seed=0):
    """Rows, class ids and weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    logits = x @ rng.normal(size=(d, num_classes)) + rng.gumbel(size=(n, num_classes))
    return x, logits.argmax(axis=1), rng.lognormal(sigma=0.7, size=n)


def with_junk_rows(*arrays, seed=0):
    """The arrays with NaN rows mixed in, and the mask that hides them."""
    n = len(arrays[0])
    mask = np.random.default_rng(seed).permutation(np.arange(n + n // 3) < n)
    padded = [np.full((len(mask), *np.shape(a)[1:]), np.nan) for a in arrays]
    for target, array in zip(padded, arrays, strict=True):
        target[mask] = array
    return *padded, mask


def assert_gradients(ours, reference, args, rtol, step=1e-5):
    """Compares ``jax.grad(ours)`` with central differences of ``reference``, in every argument."""
    args = [np.asarray(arg, float) for arg in args]
    gradients = jax.jit(jax.grad(ours, argnums=range(len(args))))(*args)
    compare_gradients(gradients, reference, args, rtol, step)


def compare_gradients(gradients, reference, args, rtol, step):
    rng = np.random.default_rng(0)
    for i, (arg, gradient) in enumerate(zip(args, gradients, strict=True)):
        direction = rng.normal(size=arg.shape) * np.abs(arg)
        ends = [reference(*args[:i], arg + h * direction, *args[i + 1 :]) for h in (step, -step)]
        expected = float(ends[0] - ends[1]) / (2 * step)
        terms = np.asarray(gradient) * direction
        assert abs(expected) > 1e-7, f"argument {i} does not affect the output"
        # The terms have random signs, so their sum can be far smaller than any error in them.
        size = max(abs(expected), np.linalg.norm(terms))
        assert abs(terms.sum() - expected) <= rtol * size, (i, terms.sum(), expected)


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    events = []

    def listen(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            events.append(kwargs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def random_adjacency(n=40, seed=0, density=0.1):
    """Directed weights over a ring, which keeps the graph connected, and a hub."""
    rng = np.random.default_rng(seed)
    edges = (rng.random((n, n)) < density) | np.roll(np.eye(n, dtype=bool), 1, axis=0)
    edges[0, : n // 2] = True
    return edges * rng.uniform(0.1, 2, (n, n)) * (1 - np.eye(n))


def tasks(sizes=(50, 20, 1, 0, 3, 46), d=5, seed=0, num_classes=None):
    """Shuffled rows, targets or class ids, task ids and weights."""
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=(len(task), d)) + rng.normal(size=(len(sizes), d))[task] / 2
    k = num_classes or 1
    coef = (rng.normal(size=(d, k)) + rng.normal(size=(len(sizes), d, k)) / 2) / (d / 5) ** 0.5
    y = np.einsum("nd,ndk->nk", x, coef[task]) + rng.normal(size=(len(task), k))
    y = y.argmax(axis=1) if num_classes else y[:, 0] + task
    return x, y, task, rng.lognormal(sigma=0.5, size=len(task))


def on_four_devices(module, num_processes):
    """Runs a module that calls ``start_four_devices``, in one process or two."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, pipe = [sys.executable, "-W", "error::UserWarning", "-m", module], subprocess.PIPE
    processes = [
        subprocess.Popen(command + rest, cwd=Path(__file__).parents[1], stdout=pipe, stderr=pipe)
        for rest in ([[]] if num_processes == 1 else [[address, "0"], [address, "1"]])
    ]
    try:
        for process in processes:
            printed, errors = process.communicate(timeout=900)
            assert process.returncode == 0, errors.decode()
            assert b"4 devices agree" in printed
    finally:
        for process in processes:
            process.kill()


def start_four_devices():
    """Returns whether this process has them all."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    return not sys.argv[1:]
