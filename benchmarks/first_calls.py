"""What a user waits for in a fresh process: first calls, new row counts and new widths.

``python -m benchmarks.first_calls --against PATH`` also times the jaxtl in another checkout.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtl


def rows(n=1000, m=900, d=10):
    rng = np.random.default_rng(n)
    x, target = rng.normal(size=(n, d)), rng.normal(size=(m, d)) + d**-0.5
    return x, x.sum(axis=1) + x[:, 0] ** 2 + rng.normal(size=n), target


def main_call(*sizes):
    x, y, target = rows(*sizes)
    return jaxtl.fit_covariate_shift(x, y, target).predict(target)


def three_classes():
    x, y, target = rows()
    return jaxtl.fit_covariate_shift(x, np.digitize(y, [0, 2]), target, num_classes=3).predict(
        target
    )


def adapt():
    x, y, target = rows(1000, 1000)
    return jaxtl.adapt(x, y, target, progress=False).predict(target)


def ten_classes(n, d):
    """Like embeddings: each class has a mean, and a few directions hold much of the variance."""
    rng, y = np.random.default_rng(0), np.arange(n) % 10
    means, directions = rng.normal(size=(2, 10, d))
    x, target = (
        means[y] / 2 + rng.normal(size=(2, n, 10)) @ directions / 3 + rng.normal(size=(2, n, d))
    )
    return jaxtl.adapt(x, y, target + 0.3, classify=True, progress=False).predict(target)


def five_pieces(*sizes):
    x, y, target = rows(*sizes)
    own = np.arange(len(x))
    return (
        jaxtl.fit_iwls(x, y, weights=jaxtl.fit_rulsif(x, target).weights),
        jaxtl.fit_label_propagation(jaxtl.knn_graph(x), y, own % 10 == 0, lam=0.1),
        jaxtl.fit_multitask_shared(x, y, own % 5, num_tasks=5, lam=0.1),
    )


def small_sweep():
    def fit(x, y, *, bandwidth, ridge, mask):
        return jaxtl.fit_iwls(jax.numpy.tanh(x / bandwidth), y, ridge=ridge, mask=mask).coef

    x, _, _ = rows(250, 1, 50)
    grid = {"bandwidth": np.linspace(1, 3, 15), "ridge": np.logspace(-3, 0, 5)}
    grid["mask"] = np.arange(250) % 3 != np.arange(3)[:, None]
    return jaxtl.sweep(fit, grid)(x, np.sin(x[:, :10]))


def multitask_sweep():
    x, y, _ = rows(600, 1, 8)
    task = np.arange(600) % 6

    def trial(x, y, *, method, loss, metric, lam, fold):
        model = method(x, y, task, num_tasks=6, lam=lam, mask=fold)
        return metric(loss(model.predict(x, task) - y), ~fold)

    grid = {
        "method": [jaxtl.fit_multitask_shared, jaxtl.fit_multitask_sparse],
        "loss": [jnp.square, jnp.abs],
        "metric": {
            "by row": lambda losses, mask: jaxtl.weighted_risk(losses, mask=mask),
            "by task": lambda losses, mask: jaxtl.multitask_risk(
                losses, task, num_tasks=6, mask=mask
            ),
        },
        "lam": np.logspace(-3, 0, 8),
        "fold": np.arange(600) % 5 != np.arange(5)[:, None],
    }
    return jaxtl.sweep(trial, grid, progress=False)(x, y)


def graph_sweep():
    x, y, _ = rows(600, 1, 8)
    ids = np.digitize(y, [0, 2])

    def trial(x, *, k, method, count, key):
        labeled = jax.random.permutation(key, len(x)) < count
        fit = method(jaxtl.knn_graph(x, k=k), ids, labeled, num_classes=3)
        return jnp.mean(fit.labels == ids)

    grid = {
        "k": [5, 10],
        "method": [
            functools.partial(jaxtl.fit_label_propagation, lam=0.1),
            jaxtl.fit_poisson_learning,
        ],
        "count": [15, 30, 60],
        "key": jax.random.split(jax.random.key(0), 10),
    }
    return jaxtl.sweep(trial, grid, static=["k", "count"], progress=False)(x)


def training_sweep():
    x, y, target = rows(500, 500, 8)

    def trial(x, y, target, *, estimator, optimizer, tau, key):
        weights = jaxtl.flattened_weights(estimator(x, target).weights, tau=tau)

        def objective(params, _):
            outputs = jnp.tanh(x @ params[0]) @ params[1]
            return jaxtl.weighted_risk((outputs - y) ** 2, weights=weights)

        start = jax.random.normal(key, (8, 16)) / 3, jnp.zeros(16)
        return jaxtl.train(objective, start, optimizer=optimizer(0.01), num_steps=100).losses[-1]

    grid = {
        "estimator": [jaxtl.fit_logistic_ratio, jaxtl.fit_kmm, jaxtl.fit_kde_ratio],
        "optimizer": [optax.adam, optax.sgd, optax.rmsprop],
        "tau": [0.0, 0.5, 1.0],
        "key": jax.random.split(jax.random.key(0), 3),
    }
    return jaxtl.sweep(trial, grid, progress=False)(x, y, target)


def under_jit(name):
    x, y, target = rows(500, 500, 8)
    data = {"fit_iwls": (x, y), "fit_covariate_shift": (x, y, target)}.get(name, (x, target))
    return jax.jit(getattr(jaxtl, name))(*data)


def thirty_sizes(job):
    for sizes in np.random.default_rng(0).integers(300, 3001, (30, 2)).tolist():
        jax.block_until_ready(job(*sizes))


def hundred_widths():
    for d in range(1, 101):
        main_call(300, 300, d)


JITTED = (
    *("fit_iwls", "fit_covariate_shift", "fit_logistic_ratio", "fit_kmm", "fit_kde_ratio"),
    *("fit_rulsif", "fit_ratio"),
)
JOBS = {
    "main call": main_call,
    "main call, three classes": three_classes,
    "adapt": adapt,
    "adapt, ten classes": lambda: ten_classes(2000, 12),
    "adapt, 1,024 columns": lambda: ten_classes(900, 1024),
    "five pieces": five_pieces,
    "sweep": small_sweep,
    "static axes, multi-task": multitask_sweep,
    "static axes, graph": graph_sweep,
    "static axes, training": training_sweep,
    **{f"jit of {name}": functools.partial(under_jit, name) for name in JITTED},
    "main call, 30 sizes": lambda: thirty_sizes(main_call),
    "five pieces, 30 sizes": lambda: thirty_sizes(five_pieces),
    "main call, 100 widths": hundred_widths,
}


def time_here(name):
    warnings.simplefilter("ignore")
    jax.devices()
    start, used = time.perf_counter(), time.process_time()
    jax.block_until_ready(JOBS[name]())
    maps = Path("/proc/self/maps")
    print(
        time.perf_counter() - start,
        time.process_time() - used,
        maps.read_text().count("\n") if maps.exists() else 0,
    )


def measure(name, checkout=Path(__file__).parents[1]):
    """Seconds, processor seconds and memory mappings in a fresh process; NaN if it aborts."""
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-P", __file__, "--here", name]
    run = subprocess.run(command, env=env | {"PYTHONPATH": str(checkout)}, capture_output=True)
    return (np.nan,) * 3 if run.returncode else tuple(map(float, run.stdout.split()))


def report(names, against=None):
    print(
        "| work | seconds | mappings |"
        + " of the other checkout's processor time |" * bool(against)
    )
    print("|---" * (3 + bool(against)) + "|")
    for name in names:
        seconds, used, mappings = measure(name)
        other = f" {used / measure(name, against)[1]:.2f} |" if against else ""
        print(f"| {name} | {seconds:.1f} | {mappings:,.0f} |{other}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--against", type=Path)
    parser.add_argument("--here", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    time_here(options.here) if options.here else report(options.only, options.against)
