"""What a sweep's conveniences cost: static axes, checkpoints, and a fit that tunes itself."""

import functools
import itertools
import runpy
import tempfile
import warnings
from pathlib import Path

import numpy as np

import jaxtl
from benchmarks.timing import seconds
from benchmarks.work import gaussians

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "paper_table.py"))


def warm(fn):
    return min(seconds(fn) for _ in range(4))


def paper_table():
    """The Python loop runs two seeds, and is scaled up. It estimates each ratio once."""
    trial, grid = EXAMPLE["trial"], EXAMPLE["grid"]
    run = jaxtl.sweep(trial, grid, static="n", progress=False)
    print(f"paper table: {seconds(run):.0f} s cold", flush=True)

    def loop(seeds):
        for fit, n, seed in itertools.product(grid["estimator"].values(), grid["n"], seeds):
            data = jaxtl.datasets.make_gaussian_shift(
                seed, num_source=n, num_target=200, num_features=2
            )
            x, y = np.asarray(data.x_source), np.asarray(data.y_source)
            ratio = np.asarray(fit(x, data.x_target).weights)
            for weights, strength in itertools.product(grid["weights"].values(), grid["strength"]):
                w = weights(ratio, strength)
                for fold in (-1, *grid["fold"]):
                    jaxtl.fit_iwls(x, y, weights=w, mask=np.arange(n) % 5 != fold).predict(x)

    cold, each = (seconds(lambda i=i: loop(grid["seed"][i : i + 1])) for i in range(2))
    print(f"  in a Python loop: {cold + 99 * each:.0f} s", flush=True)


def static_axes():
    (x, y, *_), ridges = gaussians(20_000, 30), {"ridge": np.logspace(-3, 1, 200)}

    def trial(x, y, *, n, ridge):
        return jaxtl.fit_iwls(x[:n], y[:n], weights=abs(y[:n]) ** ridge, ridge=ridge).coef

    sizes = [5000, 10_000, 20_000]
    ours = jaxtl.sweep(trial, {"n": sizes} | ridges, static="n", progress=False)
    runs = [jaxtl.sweep(functools.partial(trial, n=n), ridges) for n in sizes]
    share = warm(lambda: ours(x, y)) / warm(lambda: [run(x, y) for run in runs])
    print(f"static axes, over a loop of sweeps: {share:.2f}", flush=True)

    def long(**settings):
        grid = {"ridge": np.linspace(0, 1, 80_000)}
        return seconds(lambda: jaxtl.sweep(whole, grid, chunk={"ridge": 1000}, **settings)(x, y))

    whole = functools.partial(trial, n=len(x))
    jaxtl.sweep(whole, {"ridge": np.zeros(2000)}, chunk={"ridge": 1000})(x, y)  # Compiles it.
    with tempfile.TemporaryDirectory() as folder:
        plain, kept = long(), long(checkpoint=folder)
    print(f"a checkpoint adds {kept - plain:.2f} s to {plain:.1f} s", flush=True)


def tuning():
    x, y, *_ = gaussians(10_000, 30)
    fit = functools.partial(
        jaxtl.fit_multitask_shared, x, y, task := np.arange(len(x)) % 100, num_tasks=100
    )

    def trial(*, lam, fold):
        errors = (fit(lam=lam, mask=fold).predict(x, task) - y) ** 2
        return jaxtl.weighted_risk(errors, mask=~fold)

    grid = {"lam": fit().cv.grid["lam"], "fold": jaxtl.kfold_masks(None, len(x), num_folds=5)}
    share = warm(fit) / warm(jaxtl.sweep(trial, grid))
    print(f"tuning, over a sweep of its lams and folds: {share:.2f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    static_axes()
    tuning()
    paper_table()
