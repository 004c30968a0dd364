"""Every ratio estimator against the true ratio, beside densratio, skada and uniform weights."""

import functools
import itertools
import warnings

import numpy as np

import jaxtl
from benchmarks import cases
from benchmarks.ratios import peers
from benchmarks.timing import describe_machine

OURS = "fit_ratio", "fit_logistic_ratio", "fit_rulsif", "fit_kliep", "fit_kmm", "fit_kde_ratio"
SEEDS = range(5)


def our_weights(name, x_source, x_target):
    return getattr(jaxtl, name)(x_source, x_target).weights


ESTIMATORS = {name: functools.partial(our_weights, name) for name in OURS} | {
    "densratio": lambda source, target: peers.densratio(source, target)(source),
    **{
        f"skada {name}": functools.partial(peers.skada_weights, name)
        for name in ("KMM", "KLIEP", "Gaussian")
    },
}


def print_header(*first):
    print("\n|", *(f"{name} |" for name in (*first, *ESTIMATORS)))
    print("|---" * (len(first) + len(ESTIMATORS)) + "|")


def print_row(labels, draws):
    errors = (cases.ratio_error(weigh, draws) for weigh in ESTIMATORS.values())
    print("|", *(f"{label} |" for label in labels), *(f"{e:.2f} |" for e in errors), flush=True)


def by_shift():
    """Features have unit scale, which suits the peers' fixed grids."""
    print_header("shift", "d", "rows")
    for kind, d, n in itertools.product(cases.SHIFTS, (1, 5, 20, 50), (200, 2000)):
        print_row((kind, d, n), [cases.shifted(kind, n, d, seed) for seed in SEEDS])


def by_units():
    """A mean shift on 1,000 + 1,000 rows with five features, offset by 100 units."""
    print_header("units")
    for name, units in {"1e-3": 1e-3, "1e4": 1e4, "1e-3 to 1e4": np.logspace(-3, 4, 5)}.items():
        print_row([name], [cases.shifted("mean", 1000, 5, seed, units, 100) for seed in SEEDS])


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The peers warn of every fit that stalls.
    print(describe_machine())
    by_units()
    by_shift()
