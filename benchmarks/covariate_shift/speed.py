"""This family's timed lines, and their rivals. Each line takes 1 for the usual size, or 10."""

import warnings
from functools import partial

import numpy as np
from scipy.special import log_softmax

import jaxtl
from benchmarks.work import Rival, Work, gaussians

TAUS, RIDGES, FOLDS = np.linspace(0, 1, 21), np.logspace(-6, 1, 50), 5


def first_call(scale):
    x, y, target, ratio = gaussians(n := 1000 * scale, 10)
    return Work(
        f"{n:,} + {n:,} x 10",
        partial(jaxtl.fit_covariate_shift, x, y, target),
        lambda fit: fit.source_ratio,
        lambda _: (2 * 65**2 * (33 * min(n, 10_000) + 3 * n), 2 * x.nbytes),
        truth=ratio,
    )


def default_job(scale):
    return first_call(100 * scale)


def regression_grid(scale):
    x, y, target, ratio = gaussians(n := 20_000 * scale, 64)
    grid = x, y, ratio, TAUS, RIDGES, np.asarray(jaxtl.kfold_masks(None, n, num_folds=FOLDS))
    return Work(
        f"{n:,} x 64, 21 x 50 x 5",
        partial(jaxtl.fit_covariate_shift, x, y, target, ratio=ratio, taus=TAUS, ridges=RIDGES),
        lambda fit: fit.cv.value,
        lambda _: (22 * n * 66**2, x.nbytes),
        {
            "NumPy": partial(numpy_grid, *grid),
            "RidgeCV": partial(ridge_cv, *grid),
            "Ridge loop": partial(ridge_loop, *grid),
        },
    )


def classification_grid(scale, num_classes=2):
    x, y, target, ratio = gaussians(n := 5000 * scale, 20)
    y = np.digitize(y, np.quantile(y, np.arange(1, num_classes) / num_classes))
    taus, ridges = np.linspace(0, 1, 5), np.logspace(0, -5, 11)
    settings = {"ratio": ratio, "taus": taus, "ridges": ridges, "num_classes": num_classes}
    folds = np.asarray(jaxtl.kfold_masks(None, n, num_folds=FOLDS))
    return Work(
        f"{n:,} x 20, {num_classes} classes, 5 x 11 x 5",
        partial(jaxtl.fit_covariate_shift, x, y, target, **settings),
        lambda fit: fit.cv.value,
        lambda _: (275 * n * 21**2 * (num_classes - 1), x.nbytes),
        {"LogisticRegressionCV": partial(logistic_cv, x, y, ratio, taus, ridges, folds)},
    )


def multiclass_grid(scale):
    return classification_grid(scale, num_classes=5)


def iwls_sweep(scale):
    def fit(x, y, ratio, *, tau, ridge):
        return jaxtl.fit_iwls(x, y, weights=jaxtl.flattened_weights(ratio, tau=tau), ridge=ridge)

    x, y, _, ratio = gaussians(n := 20_000 * scale, 64)
    return Work(
        f"{n:,} x 64, 21 x 50",
        partial(jaxtl.sweep(fit, {"tau": TAUS, "ridge": RIDGES}), x, y, ratio),
        lambda result: result.value.coef,
        lambda _: (21 * n * 66**2, x.nbytes),
    )


def iwls(scale, n=1_000_000, d=32):
    x, y, _, ratio = gaussians(n := n * scale, d)
    return Work(
        f"{n:,} x {d}",
        partial(jaxtl.fit_iwls, x, y, weights=ratio, ridge=0.1),
        lambda fit: fit.coef,
        lambda _: (n * (d + 2) ** 2, x.nbytes),
        {"Ridge": partial(one_ridge, x, y, ratio)},
    )


def small_iwls(scale):
    return iwls(scale, 500, 8)


def one_ridge(x, y, weights):
    from sklearn.linear_model import Ridge

    return Rival(lambda _: Ridge(0.1 * len(x)).fit(x, y, weights).coef_)


def standardized(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def weightings(ratio, taus):
    powers = ratio ** np.float32(taus)[:, None]
    return powers / powers.mean(axis=1, keepdims=True)


def numpy_grid(x, y, ratio, taus, ridges, folds):
    """The algorithm of jaxtl in float32: a Gram matrix for each weighting and fold, and an eigh.

    It uses BLAS's symmetric product, and does no input checks, refit or diagnostics.
    """
    d, ridges = x.shape[1], np.float32(ridges)

    def run(_):
        data = np.column_stack([standardized(x), y, np.ones_like(y)])
        roots = np.sqrt(np.vstack([weightings(ratio, taus), ratio]))
        blocks = [(data[~fold], roots[:, ~fold]) for fold in folds]
        grams = np.array([[(z := b * r[:, None]).T @ z for r in rs] for b, rs in blocks])
        training = (grams.sum(axis=0) - grams)[:, :-1] / np.float32(folds[0].sum())
        mean = training[..., -1, :-1] / training[..., -1, -1:]
        scatter = training[..., :-1, :-1] - training[..., :-1, -1:] * mean[..., None, :]
        values, vectors = np.linalg.eigh(scatter[..., :d, :d])
        coefs = vectors @ (vectors.mT @ scatter[..., :d, d:] / (values[..., None] + ridges))
        levels = mean[..., None, d:] - mean[..., None, :d] @ coefs
        errors = np.concatenate([coefs, -np.ones_like(levels), levels], axis=2)
        return np.sum(errors * (grams[:, -1:] @ errors), axis=(0, 2)) / len(x)

    return Rival(run)


def ridge_loop(x, y, ratio, taus, ridges, folds):
    """Five cells of the grid, scaled up to all."""
    from sklearn.linear_model import Ridge

    z, weights = standardized(x), weightings(ratio, taus)
    splits = [(fold, z[fold], y[fold], z[~fold], y[~fold], ratio[~fold]) for fold in folds]
    cells = [0, 5, 10, 15, 20], [0, 12, 25, 37, 49]

    def loss(i, j, fold, z_train, y_train, z_test, y_test, r_test):
        model = Ridge(len(z_train) * ridges[j]).fit(z_train, y_train, weights[i, fold])
        return np.mean(r_test * (model.predict(z_test) - y_test) ** 2)

    def run(_):
        return [np.mean([loss(*cell, *s) for s in splits]) for cell in zip(*cells, strict=True)]

    return Rival(run, part=cells, factor=len(taus) * len(ridges) / 5)


def ridge_cv(x, y, ratio, taus, ridges, folds):
    """One tau, scaled up to all. It scores by leave-one-out, so its losses differ."""
    from sklearn.linear_model import RidgeCV

    z, model = standardized(x), RidgeCV(len(x) * ridges)
    return Rival(lambda _: model.fit(z, y, ratio).coef_, part=None, factor=len(taus))


def logistic_cv(x, y, ratio, taus, ridges, folds):
    """One call for each tau. Its own score would use the training weights, so paths are scored."""
    from sklearn.linear_model import LogisticRegressionCV

    z, splits = standardized(x), [(np.flatnonzero(f), np.flatnonzero(~f)) for f in folds]
    design = np.column_stack([z, np.ones_like(ratio)])

    def losses(weights, tol):
        model = LogisticRegressionCV(
            Cs=1 / (2 * folds[0].sum() * ridges), cv=splits, tol=tol, use_legacy_attributes=False
        )
        with warnings.catch_warnings(action="ignore"):  # Of defaults that will change.
            paths = model.fit(z, y, weights).coefs_paths_[:, 0]
        total = 0
        for path, (_, test) in zip(paths, splits, strict=True):
            logits = np.pad(path, ((0, 0), (int(path.shape[1] == 1), 0), (0, 0))) @ design[test].T
            total -= log_softmax(logits, axis=1)[:, y[test], np.arange(len(test))] @ ratio[test]
        return total / len(x)

    return Rival(lambda tol: [losses(w, tol) for w in weightings(ratio, taus)], (1e-3, 1e-4, 1e-5))


LINES = (
    first_call,
    default_job,
    regression_grid,
    classification_grid,
    multiclass_grid,
    iwls_sweep,
    iwls,
    small_iwls,
)
