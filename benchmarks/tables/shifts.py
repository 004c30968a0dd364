"""``adapt`` on twelve raw tables with natural shifts, beside its peers. It needs JAXTL_DATA."""

import argparse
import json
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtl
from benchmarks.tables import cases, peers
from benchmarks.timing import in_fresh_process

SIZES = 8000, 4000
COLUMNS = "task", "adapt", "linear", "LightGBM", "ratio", "stated risk", "holds", "seconds"


def tasks():
    listed = json.loads(Path(os.environ["JAXTL_DATA"], "shifts", "tasks.json").read_text())
    return {task["name"]: task for task in listed}


def draw(name, seed=0, sizes=SIZES):
    """At most so many random rows of each domain, in their order."""
    task, rng, found = tasks()[name], np.random.default_rng(seed), []
    path = Path(os.environ["JAXTL_DATA"], "shifts", task["file"])
    table = pd.read_csv(path, parse_dates=task["dates"])
    for side, size in zip(("source", "target"), sizes, strict=True):
        rows = table.query(task[side])
        rows = rows.iloc[np.sort(rng.permutation(len(rows))[:size])]
        y = rows[task["label"]].to_numpy(float if task["kind"] == "regression" else str)
        found += [rows.drop(columns=[*task["drop"], task["label"]]), y]
    return cases.Case(*found)


def measure(name, seed, **options):
    """The error, the stated risk, and the seconds from the call to the predictions."""
    warnings.simplefilter("ignore", UserWarning)
    (x, y, target, truth), start = draw(name, seed), time.perf_counter()
    fit = jaxtl.adapt(x, y, target, classify=y.dtype.kind != "f", progress=False, **options)
    error, taken = cases.error(fit.predict(target), truth), time.perf_counter() - start
    risk = fit.risk
    return error, *map(float, (risk.value, risk.low, risk.high)), bool(risk.reliable), taken


def peer_errors(name, seed):
    x, y, target, truth = draw(name, seed)
    return [cases.error(v, truth) for v in peers.predictions(x, y, target, peers.lightgbm)]


def aligned(seed):
    """On the gas sensors: ``align=True``, and logistic regression after CORAL."""
    x, y, target, truth = draw(name := "gas_drift_batches", seed)
    return measure(name, seed, align=True)[0], cases.error(peers.after_coral(x, y, target), truth)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tasks(), default=list(tasks()))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    ratios, held = [], []
    for name in options.only:
        error, value, low, high, reliable, taken = in_fresh_process(measure, name, options.seed)
        others = peer_errors(name, options.seed)
        ratios.append(error / min(others))
        held += [(low <= error <= high, (high - low) / error)] if reliable else []
        holds = ("yes" if held[-1][0] else "no") if reliable else "not reliable"
        errors = (f"{v:.3g}" for v in (error, *others))
        stated = f"{value:.3g} ({low:.3g} to {high:.3g})"
        row = name, *errors, f"{ratios[-1]:.2f}", stated, holds, f"{taken:.0f}"
        print("|", " | ".join(row), "|", flush=True)
    print(f"\nRatio: geometric mean {np.exp(np.mean(np.log(ratios))):.3f}, worst {max(ratios):.2f}")
    if held:
        holds, widths = np.transpose(held)
        print(f"{holds.sum():.0f} of {len(held)} hold; median width {np.median(widths):.2f} of it")
    print("Gas, aligned: {:.3f}; logistic after CORAL: {:.3f}".format(*aligned(options.seed)))


if __name__ == "__main__":
    main()
