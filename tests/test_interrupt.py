"""Ctrl-C ends a long call at once, and the next call works."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, threading, time, warnings
import jax, numpy as np, optax, jaxtl

warnings.simplefilter("ignore")
many = np.random.default_rng(0).normal(size=(5000, 5))
x = many[:1500]
adam = optax.adam(1e-3)
def objective(w, key):
    return (jax.numpy.tanh(x @ w) ** 2).sum()
def spin(*, a):
    return jax.lax.fori_loop(0, a, lambda _, v: jax.numpy.sin(v), jax.numpy.ones(1000))
call = {call}

call()
start = time.perf_counter()
expected = call()
whole = time.perf_counter() - start
threading.Timer(whole / 10, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    start = time.perf_counter()
    call()
except KeyboardInterrupt:
    print(time.perf_counter() - start < 0.7 * whole, np.array_equal(call(), expected))
"""
CALLS = {
    "fit": "lambda: jaxtl.fit_kmm(many, x + 1, ridge=1e-4, tol=1e-12, bandwidth=0.7).weights",
    "sweep": "lambda: jaxtl.sweep(spin, {'a': [600_000]})().value",
    "train": "lambda: jaxtl.train(objective, np.ones((5, 9)), optimizer=adam, num_steps=10_000, "
    "progress=False).params",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_does_not_wait_for_the_end(name):
    script = SCRIPT.format(call=CALLS[name])
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["True", "True"]
