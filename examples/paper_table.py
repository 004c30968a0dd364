"""Makes a paper's table and figure: three weightings, three ratio estimators, three sizes.

Each of 100 seeds is tuned by importance-weighted validation, and scored on the target.
"""

import sys

import jax
import numpy as np

import jaxtl

WEIGHTS = {
    "no correction": lambda ratio, strength: ratio**0,
    "flattened": lambda ratio, strength: jaxtl.flattened_weights(ratio, tau=strength),
    "relative": lambda ratio, strength: jaxtl.relative_weights(ratio, alpha=strength),
}
RATIOS = {"logistic": jaxtl.fit_logistic_ratio, "KMM": jaxtl.fit_kmm, "KDE": jaxtl.fit_kde_ratio}


def trial(*, weights, estimator, n, seed, strength, fold):
    data = jaxtl.datasets.make_gaussian_shift(seed, num_source=n, num_target=200, num_features=2)
    x, y, ratio = data.x_source, data.y_source, estimator(data.x_source, data.x_target).weights
    train = np.arange(n) % 5 != fold
    held_out = jaxtl.fit_iwls(x, y, weights=weights(ratio, strength), mask=train)
    model = jaxtl.fit_iwls(x, y, weights=weights(ratio, strength))
    return {
        "validation": jaxtl.weighted_risk(
            (held_out.predict(x) - y) ** 2, weights=ratio, mask=~train
        ),
        "test": ((model.predict(data.x_target) - data.y_target) ** 2).mean(),
    }


grid = {
    "weights": WEIGHTS,
    "estimator": RATIOS,
    "n": [50, 100, 200],
    "seed": jax.random.split(jax.random.key(0), 100),
    "strength": np.linspace(0, 1, 6),
    "fold": np.arange(5),
}

if __name__ == "__main__":
    result = jaxtl.sweep(trial, grid, static="n")()
    tuned = result.mean("fold").select("strength", lambda losses: losses["validation"])
    mean, error = (
        v.to_xarray()["test"].to_series() for v in (tuned.mean("seed"), tuned.sem("seed"))
    )
    print((mean.map("{:.3f}".format) + error.map(" ± {:.3f}".format)).unstack("n"))

    curves = tuned.sel(estimator="logistic")
    ax = jaxtl.plot.sweep(
        curves, over="seed", score=lambda v: v["test"], label="target squared error"
    )
    ax.figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "paper_table.png", dpi=110)
