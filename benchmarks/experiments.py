"""A paper's table beside a NumPy loop; and what static axes, checkpoints and self-tuning cost."""

import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxtl
from benchmarks import paper_loop
from benchmarks.timing import in_fresh_process, seconds
from benchmarks.work import gaussians

EXAMPLE = Path(__file__).parents[1] / "examples" / "paper_table.py"


def warm(fn):
    return min(seconds(fn) for _ in range(4))


def tuned_table(trial, grid):
    result = jaxtl.sweep(trial, grid, static="n", progress=False)()
    return result.mean("fold").select("strength", lambda losses: losses["validation"]).mean("seed")


def swept_table(num_seeds):
    """Seconds for the table in this process, and again after an edit to the trial's last line."""
    source, times = EXAMPLE.read_text(), []
    edited = source.replace("data.y_target) ** 2).mean()", "data.y_target) ** 4).mean()")
    assert edited != source
    for code in (source, edited):
        exec(code, example := {"__name__": "example"})
        grid = example["grid"] | {"seed": jax.random.split(jax.random.key(0), num_seeds)}
        times.append(seconds(functools.partial(tuned_table, example["trial"], grid)))
    return times


def looped_table(num_seeds):
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):  # More threads only slow such small problems.
        return seconds(lambda: paper_loop.table(num_seeds))


def paper_table():
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    for num_seeds in (100, 1000):
        (cold, edited), loop = (in_fresh_process(f, num_seeds) for f in (swept_table, looped_table))
        print(
            f"paper table, {num_seeds} seeds: the loop takes {loop:.1f} s; cold, {cold:.1f} s or "
            f"{cold / loop:.2f} of it; after an edit, {edited:.1f} s or {edited / loop:.2f}",
            flush=True,
        )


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
    for part in (paper_table, static_axes, tuning):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
