"""The problems that accuracy is measured on. Real tables come from the folder ``JAXTL_DATA``."""

import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy.stats import norm

import jaxtl


class Case(NamedTuple):
    x_source: np.ndarray
    y_source: np.ndarray
    x_target: np.ndarray
    y_target: np.ndarray


def has_data():
    return "JAXTL_DATA" in os.environ


def load(name):
    with np.load(Path(os.environ["JAXTL_DATA"]) / f"{name}.npz", allow_pickle=False) as file:
        return {key: file[key].astype(float) for key in file}


def table(name):
    import pandas as pd

    return pd.read_csv(next(Path(os.environ["JAXTL_DATA"]).glob(f"{name}.csv*")))


def split(x, y, source, target):
    return Case(x[source], y[source], x[target], y[target])


def draw_labels(y, per_class, seed):
    rng, labeled = np.random.default_rng(seed), np.zeros(len(y), bool)
    for label in np.unique(y):
        labeled[rng.choice(np.flatnonzero(y == label), per_class, replace=False)] = True
    return labeled


def airfoil_table():
    data = load("airfoil")
    data["x"][:, [0, 4]] = np.log(data["x"][:, [0, 4]])
    return data["x"], data["y"]


def airfoil(seed):
    """Half the rows are the source; the rest are resampled with weight exp(x4 - x0)."""
    rng = np.random.default_rng(seed)
    x, y = airfoil_table()
    source, rest = np.array_split(rng.permutation(len(x)), 2)
    weight = np.exp(x[rest, 4] - x[rest, 0])
    target = []
    while len(target) <= len(rest) / 4:
        target.extend(rest[rng.random(len(rest)) < weight / weight.max()])
    return split(x, y, source, target)


def between_domains(name, source_ids, target_ids):
    """A table's own domains, less rows with gaps."""
    data = load(name)
    domain = np.where(np.isfinite(data["x"]).all(axis=1), data["domain"], -1)
    return split(data["x"], data["y"], np.isin(domain, source_ids), np.isin(domain, target_ids))


def abalone(seed):
    """Adults to infants. The rows are fixed, so the seed only draws the fit's folds and centres."""
    return between_domains("abalone", [0, 1], [2])


def california(seed):
    """Coast to inland, where prices differ for reasons that the features miss."""
    return between_domains("california_housing", [0, 3, 4], [1])


def wine(seed):
    """White to red."""
    return between_domains("wine_quality", [1], [0])


def digits(seed, strength=2.0):
    """Selection on the first principal component, with one-hot labels."""
    from sklearn.datasets import load_digits  # Here, so that the timings run without it.

    x, y = load_digits(return_X_y=True)
    key = jax.random.key(seed)
    data = jaxtl.datasets.impose_selection_bias(key, x, np.eye(10)[y], strength=strength)
    return Case(data.x_source, data.y_source, data.x_target, data.y_target)


def digits_reversed(seed):
    return digits(seed, strength=-2.0)


def at_random(x, y, seed):
    return split(x, y, *np.array_split(np.random.default_rng(seed).permutation(len(x)), 2))


def diabetes_unshifted(seed):
    from sklearn.datasets import load_diabetes

    return at_random(*load_diabetes(return_X_y=True), seed)


def airfoil_unshifted(seed):
    return at_random(*airfoil_table(), seed)


def abalone_unshifted(seed):
    data = load("abalone")
    return at_random(data["x"], data["y"], seed)


def target_error(fit, case):
    """The error rate for one-hot labels, and otherwise the mean squared error."""
    predictions = np.asarray(fit.predict(case.x_target))
    if predictions.ndim == 2:
        return np.mean(predictions.argmax(axis=1) != case.y_target.argmax(axis=1))
    return np.mean((predictions - case.y_target) ** 2)


def adaptation_errors(draw, seeds=range(10), num_rows=(None, None)):
    """Mean target error of the default fit, and of the same call with a ratio of ones.

    Fitting only the first ``num_rows`` of each domain gives every seed one compiled program.
    """
    errors = []
    for seed in seeds:
        case, key = draw(seed), jax.random.key(seed)
        x, y = case.x_source[: num_rows[0]], case.y_source[: num_rows[0]]
        fits = (
            jaxtl.fit_covariate_shift(x, y, case.x_target[: num_rows[1]], ratio=ratio, key=key)
            for ratio in (None, np.ones(len(x)))
        )
        errors.append([target_error(fit, case) for fit in fits])
    return np.mean(errors, axis=0)


def relative_ratio_error(num_features, seeds=range(10), **shift):
    """Median RMSE of ``fit_ratio`` to the true ratio, over that of uniform weights."""
    units = np.logspace(-3, 4, num_features)
    errors = []
    for seed in seeds:
        data = jaxtl.datasets.make_gaussian_shift(
            jax.random.key(seed), num_target=700, num_features=num_features, **shift
        )
        x_source, x_target, ratio = map(np.asarray, (data.x_source, data.x_target, data.ratio))
        weights = np.asarray(jaxtl.fit_ratio(x_source * units, x_target * units).weights)
        errors.append([np.sqrt(np.mean((w - ratio) ** 2)) for w in (weights, 1)])
    fitted, uniform = np.median(errors, axis=0)
    return fitted / uniform


SHIFTS = "mean", "spread", "two modes", "interaction"


def shifted(kind, n, d, seed, units=1.0, offset=0.0):
    """Source rows, target rows and the true ratio. The source is standard normal.

    Each kind is about as strong in every dimension. A mean shift has length 1, and a change of
    spread is shared by all features. The target has two modes in its first feature alone, or
    favours rows where the first and last features agree in sign (at d = 1, those far from zero).
    """
    rng = np.random.default_rng(seed)
    source, target = rng.normal(size=(2, n, d))
    if kind == "mean":
        target += d**-0.5
        ratio = np.exp(source.sum(axis=1) / d**0.5 - 0.5)
    elif kind == "spread":
        scale = 0.5**d**-0.5
        target *= scale
        ratio = np.exp(np.sum(norm.logpdf(source, 0, scale) - norm.logpdf(source), axis=1))
    elif kind == "two modes":
        target[:, 0] = rng.normal(rng.choice([-1, 1], n), 0.4)
        ratio = norm.pdf(source[:, :1], [-1, 1], 0.4).mean(axis=1) / norm.pdf(source[:, 0])
    else:

        def chance(x):
            return norm.cdf(2 * x[:, 0] * x[:, -1] - 2 * (d == 1))

        pool = rng.normal(size=(max(20 * n, 100_000), d))
        target = pool[rng.random(len(pool)) < chance(pool)][:n]
        ratio = chance(source) / chance(pool).mean()
    return (source + offset) * units, (target + offset) * units, ratio


def ratio_error(weigh, draws):
    """The median over draws of the RMSE to the true ratio, as a share of uniform weights'."""
    return np.median(
        [np.linalg.norm(np.asarray(weigh(s, t)) - r) / np.linalg.norm(1 - r) for s, t, r in draws]
    )


def sinc_error(num_trials):
    """Mean target MSE with the true ratio and ten folds, all trials in one program."""

    def trial(key):
        data = jaxtl.datasets.make_sinc(key)
        fit = jaxtl.fit_covariate_shift(
            data.x_source, data.y_source, data.x_target, ratio=data.ratio, num_folds=10
        )
        return ((fit.predict(data.x_target) - data.y_target) ** 2).mean()

    return float(jax.jit(jax.vmap(trial))(jax.random.split(jax.random.key(0), num_trials)).mean())
