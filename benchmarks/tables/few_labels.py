"""``adapt`` and ``assess`` with a hundred target labels, on the twelve shifts; and their speed.

It needs JAXTL_DATA and LightGBM.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import jaxtl
from benchmarks.tables import cases, peers, shifts

SIZES, LABELS = (3000, 1500), 100


def draw(name, seed):
    """A shift, and which of the target's rows have a label."""
    case = shifts.draw(name, seed, SIZES)
    return *case, np.random.default_rng(seed).permutation(len(case[2])) < LABELS


def measure(name, seed):
    """Scores on the other rows.

    They are the error over the best peer's, whether the risk's interval holds, the coverage, and
    the stated risk over the error.
    """
    x, y, target, truth, known = draw(name, seed)
    fit = jaxtl.adapt(x, y, target, y_target=pd.Series(truth).where(known), progress=False)
    others = peers.with_labels(x, y, target[known], truth[known], target[~known])
    target, truth = target[~known], truth[~known]
    error = cases.error(fit.predict(target), truth)
    if fit.classes is None:
        low, high = fit.predict_interval(target)
        covered = (low <= truth) & (truth <= high)
    else:
        covered = (fit.predict_set(target) & (fit.classes == truth[:, None])).any(axis=1)
    ratio = error / min(cases.error(v, truth) for v in others)
    return (
        ratio,
        bool(fit.risk.low <= error <= fit.risk.high),
        covered.mean(),
        float(fit.risk.value) / error,
    )


def bank(seed):
    """LightGBM's log loss after ``correct``, over that before. It is trained on half the source."""
    import lightgbm

    x, y, target, truth, known = draw("bank_years", seed)
    _, _, (x, target) = peers.encoded(x, target)
    model = lightgbm.LGBMClassifier(verbose=-1).fit(x[::2], y[::2])
    p, q = model.predict_proba(x[1::2]), model.predict_proba(target)
    found = jaxtl.assess(x[1::2], y[1::2], p, target, q, y_target=pd.Series(truth).where(known))
    after, before = (log_loss(truth[~known], v[~known]) for v in (found.correct(target, q), q))
    return after / before


def covariate_shift(seed, n=4000, d=6):
    """Two tables, their labels, and a model that misses a term and is miscalibrated."""
    rng, found = np.random.default_rng(seed), []
    for mean in (0, 0.7):
        x = rng.normal(size=(n, d)) + mean * (np.arange(d) < 2)
        y = rng.random(n) < expit(x[:, 0] + x[:, 2] * (1.5 - x[:, 1]) - 1)
        found += [pd.DataFrame(x), y, expit(3 * x[:, 0] + 4 * x[:, 2] + 1)]
    return found


def auc(seed):
    """The estimate's error, and that of the source's AUC."""
    x, y, p, target, truth, q = covariate_shift(seed)
    found = jaxtl.assess(x, y, p, target, q).metrics["auc"]
    return np.array([found.value, found.source_value]) - roc_auc_score(truth, q)


def warm(call, repeats):
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return np.median(times)


def speed():
    x, y, p, target, _, q = covariate_shift(0, 10_000, 20)
    print(f"assess, 10,000 x 20 a side: {warm(lambda: jaxtl.assess(x, y, p, target, q), 3):.2f} s")
    for name in ("bank_years", "hotel_rate_later"):
        x, y, target, truth, known = draw(name, 0)
        for labels in (None, pd.Series(truth).where(known)):
            fit, row = jaxtl.adapt(x, y, target, y_target=labels, progress=False), target[:1]
            taken = 1000 * warm(lambda fit=fit, row=row: fit.predict(row), 100)
            print(f"One row of {name}, {'no' if labels is None else LABELS} labels: {taken:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=shifts.tasks(), default=list(shifts.tasks()))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options, found = parser.parse_args(), []
    warnings.simplefilter("ignore", UserWarning)
    for name in options.only:
        found.append([measure(name, seed) for seed in options.seeds])
        print(
            name,
            *(f"| {r:.2f} {held} {covered:.2f}" for r, held, covered, _ in found[-1]),
            flush=True,
        )
    if found:
        ratios, held, covered, stated = np.moveaxis(found, 2, 0)
        by_task = np.exp(np.log(ratios).mean(axis=1))
        print(f"Ratio {np.exp(np.log(ratios).mean()):.3f}; worst task {by_task.max():.2f}")
        print(f"Worst draw {ratios.max():.2f}; {held.mean():.0%} hold; cover {covered.mean():.1%}")
        print(f"Stated over true risk: {stated.mean():.2f}, above it in {np.mean(stated > 1):.0%}")
    print("Bank, log loss after over before:", np.round([*map(bank, options.seeds)], 2))
    errors = np.abs([*map(auc, range(10))])
    print("AUC's error, and the source's: mean", errors.mean(0).round(3), errors.max(0).round(3))
    speed()


if __name__ == "__main__":
    main()
