"""The peers' side of each timed comparison. What a function does before it returns is not timed.

Imports are inside the functions, so that a peer that is not installed can be skipped.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_softmax

from benchmarks import peers


class Rival(NamedTuple):
    """A peer's call.

    Attributes:
        run: Takes a tolerance, and returns the numbers.
        tolerances: To try, loosest first.
        part: Indexes the matching numbers of jaxtl; ``None`` if it computes something else.
        factor: The whole job's time over that of ``run``.
    """

    run: Callable
    tolerances: Any = (None,)
    part: Any = ...
    factor: float = 1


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


def logistic_ratio(source, target):
    """L-BFGS, given its stacked rows. They are already on one scale, which is its best case."""
    from sklearn.linear_model import LogisticRegression

    x, y = np.vstack([source, target]), np.repeat([0, 1], [len(source), len(target)])

    def run(tol):
        return np.exp(LogisticRegression(tol=tol).fit(x, y).decision_function(source))

    return Rival(run, (1e-3, 1e-4, 1e-5, 1e-6))


def cvxopt_kmm(source, target, bandwidth):
    """It is given the kernel matrix."""
    terms = peers.kmm_terms(source, target, functools.partial(peers.rbf, bandwidth=bandwidth))
    return Rival(lambda tol: peers.solve_kmm(*terms, tol=tol), (1e-6, 1e-7, 1e-8, 1e-9))


def densratio(source, target):
    """Its default call, which searches a fixed grid of 9 widths and 9 ridges."""
    return Rival(lambda _: peers.densratio(source, target)(source), part=None)


def graphlearning(x, y, labeled):
    import graphlearning
    from sklearn.neighbors import NearestNeighbors

    def run(tol):
        distances, indices = NearestNeighbors(n_neighbors=11).fit(x).kneighbors(x)
        weights = graphlearning.weightmatrix.knn(None, 10, knn_data=(indices, distances))
        return graphlearning.ssl.laplace(weights, tol=tol).fit(np.flatnonzero(labeled), y[labeled])

    return Rival(run, (1e-3, 1e-4, 1e-5, 1e-6))


def sparse_ridge(x, y, task, lams):
    """The shared model as one sparse design, with a block of columns for each task."""
    from sklearn.linear_model import Ridge

    d, weights = x.shape[1], peers.task_weights(task)
    design = sparse.hstack([x, peers.expanded_design(x, task, task.max() + 1)], "csr")

    def coef(lam, tol):
        w = Ridge(2 * lam, fit_intercept=False, tol=tol).fit(design, y, weights).coef_
        return w[:d] + w[d:].reshape(-1, d)

    return Rival(lambda tol: [coef(lam, tol) for lam in lams], (1e-4, 1e-6, 1e-7, 1e-8))
