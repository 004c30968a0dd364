"""``adapt`` against the better of a linear model and boosted trees. It needs JAXTL_DATA."""

import argparse
import warnings

import jax
import numpy as np
import pandas as pd

import jaxtl
from benchmarks.tables import cases, peers

WITH_LABELS = "wine, white to red", "abalone, adults to infants", "California, the rest to inland"


def errors(draw, seed, size=1000):
    """Of adapt, the linear peer and the trees; and whether adapt was reliable."""
    x, y, target, truth = cases.sampled(draw, seed, size)
    fit = jaxtl.adapt(x, y, target, key=jax.random.key(seed), progress=False)
    found = fit.predict(target), *peers.predictions(x, y, target)
    return *(cases.error(predicted, truth) for predicted in found), float(fit.reliable)


def errors_with_labels(draw, seed, count=50):
    """On the other rows: adapt's; then both peers' on the source, the target, and both pooled."""
    x, y, target, truth = cases.sampled(draw, seed)
    known = np.where(np.arange(len(truth)) < count, truth, np.nan)
    fit = jaxtl.adapt(x, y, target, y_target=known, key=jax.random.key(seed), progress=False)
    few, rest = target[:count], target[count:]
    pooled = (
        pd.concat([x.assign(site=0), few.assign(site=1)]),
        np.append(y, truth[:count]),
        rest.assign(site=1),
    )
    rivals = (x, y, rest), (few, truth[:count], rest), pooled
    found = fit.predict(rest), *(p for data in rivals for p in peers.predictions(*data))
    return [cases.error(predicted, truth[count:]) for predicted in found]


def airfoil_intervals(seed):
    x, y, target, truth = cases.NINE["airfoil"](seed)
    low, high = jaxtl.adapt(
        x, y, target, key=jax.random.key(seed), progress=False
    ).predict_interval(target)
    return np.mean((low <= truth) & (truth <= high)), np.median(high - low)


def table(draws, seeds):
    print("| case | adapt | linear | trees | ratio | reliable |\n" + "|---" * 6 + "|")
    ratios = []
    for name, draw in draws.items():
        *found, reliable = np.mean([errors(draw, seed) for seed in seeds], axis=0)
        ratios.append(found[0] / min(found[1:]))
        print(
            f"| {name} |",
            *(f"{e:.3g} |" for e in found),
            f"{ratios[-1]:.2f} | {reliable:.0%} |",
            flush=True,
        )
    print(f"| geometric mean | | | | {np.exp(np.mean(np.log(ratios))):.2f} | |\n")


def main():
    parts = "NINE", "labels", "intervals"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    seeds = range(options.seeds)
    for part in options.only:
        if part == "labels":
            for name in WITH_LABELS:
                ours, *rivals = np.mean(
                    [errors_with_labels(cases.NINE[name], seed) for seed in seeds], axis=0
                )
                print(f"{name}, 50 labels: {ours / min(rivals):.2f}", flush=True)
        elif part == "intervals":
            coverage, width = np.mean(
                [airfoil_intervals(seed) for seed in range(4 * len(seeds))], axis=0
            )
            print(f"airfoil: coverage {coverage:.3f}, median width {width:.1f}")
        else:
            table(getattr(cases, part), seeds)


if __name__ == "__main__":
    main()
