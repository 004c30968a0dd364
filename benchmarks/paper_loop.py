"""The experiment of ``examples/paper_table.py``, as the NumPy loop that a researcher would write.

It estimates each ratio once, and fits the uncorrected model once for all the strengths.
"""

import cvxopt
import numpy as np
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import LogisticRegression

STRENGTHS, FOLDS = np.linspace(0, 1, 6), 5
WEIGHTS = (
    lambda ratio, strength: ratio**strength,
    lambda ratio, strength: ratio / ((1 - strength) * ratio + strength) if strength else ratio**0,
)


def draw(rng, n):
    x, target = rng.normal(size=(n, 2)), rng.normal(size=(200, 2)) + 2**-0.5
    sums = [v.sum(axis=1) / 2**0.5 for v in (x, target)]
    y, y_target = (u + u**2 / 2 + 0.3 * rng.normal(size=len(u)) for u in sums)
    return x, y, target, y_target


def logistic(x, target):
    ids = np.r_[np.zeros(len(x)), np.ones(len(target))]
    logits = LogisticRegression().fit(np.vstack([x, target]), ids).decision_function(x)
    return np.exp(logits) * len(x) / len(target)


def kmm(x, target):
    n, width = len(x), np.median(pdist(np.vstack([x, target])))
    own, cross = (np.exp(-cdist(x, v, "sqeuclidean") / (2 * width**2)) for v in (x, target))
    bounds = np.vstack([-np.eye(n), np.eye(n)]), np.r_[np.zeros(n), np.full(n, 1000.0)]
    terms = own + np.eye(n), -n * cross.mean(axis=1), *bounds, np.ones((1, n)), np.array([1.0 * n])
    found = cvxopt.solvers.qp(*map(cvxopt.matrix, terms), options={"show_progress": False})
    return np.ravel(found["x"]).clip(0)


def kde(x, target):
    width = max(min(len(x), len(target)) ** (-1 / 6), (2 / (len(x) / 10 - 1)) ** 0.5)
    own, cross = (np.exp(-cdist(x, v, "sqeuclidean") / (2 * width**2)) for v in (x, target))
    return cross.mean(axis=1) / own.mean(axis=1)


def losses(a, y, a_target, y_target, ratio, weights):
    """The validation loss and the test loss."""

    def fit(w):
        return np.linalg.solve(a.T * w @ a, a.T * w @ y)

    held_out = np.arange(len(y)) % FOLDS == np.arange(FOLDS)[:, None]
    validation = [np.mean(ratio[h] * (a[h] @ fit(weights * ~h) - y[h]) ** 2) for h in held_out]
    return np.mean(validation), np.mean((a_target @ fit(weights) - y_target) ** 2)


def table(num_seeds, sizes=(50, 100, 200), draw=draw, weightings=WEIGHTS):
    """The tuned test loss, by weighting, estimator, size and seed."""
    found = np.empty((1 + len(weightings), 3, len(sizes), num_seeds))
    for k, seed in np.ndindex(len(sizes), num_seeds):
        x, y, target, y_target = draw(np.random.default_rng(seed), sizes[k])
        data = np.c_[x, np.ones(len(x))], y, np.c_[target, np.ones(len(target))], y_target
        scale = np.vstack([x, target]).std(axis=0)
        for j, estimator in enumerate((logistic, kmm, kde)):
            ratio = estimator(x / scale, target / scale)
            found[0, j, k, seed] = losses(*data, ratio, np.ones(len(x)))[1]
            for i, weights in enumerate(weightings, 1):
                found[i, j, k, seed] = min(
                    losses(*data, ratio, weights(ratio, s)) for s in STRENGTHS
                )[1]
    return found
