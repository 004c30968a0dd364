"""Independent float64 solutions, by SciPy, scikit-learn and cvxopt."""

import warnings

import cvxopt
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression


def rbf(x, z, bandwidth):
    x, z = (np.asarray(v, float).reshape(len(v), -1) / np.asarray(bandwidth, float) for v in (x, z))
    return np.exp(-cdist(x, z, "sqeuclidean") / 2)


def kmm_terms(x_source, x_target, kernel, ridge=1.0):
    """The matrix and the vector of the objective ``b @ matrix @ b / 2 - kappa @ b``."""
    n = len(x_source)
    matrix = kernel(x_source, x_source) + ridge * np.eye(n)
    return matrix, n * kernel(x_source, x_target).mean(axis=1)


def solve_kmm(matrix, kappa, max_weight=1000.0, slack=0.0, tol=1e-12):
    """The weights from cvxopt. The constraints are sparse, which is its fastest form."""
    n = len(kappa)
    identity, ones = cvxopt.spmatrix(1.0, range(n), range(n)), cvxopt.matrix(1.0, (1, n))
    rows, limits, equality = [-identity, identity], [np.zeros(n), np.full(n, max_weight)], ()
    if slack:
        rows += [ones, -ones]
        limits += [[n * (1 + slack), -n * (1 - slack)]]
    else:
        equality = ones, cvxopt.matrix(float(n))
    solution = cvxopt.solvers.qp(
        cvxopt.matrix(matrix),
        cvxopt.matrix(-kappa),
        cvxopt.sparse(rows),
        cvxopt.matrix(np.concatenate(limits)),
        *equality,
        options={"show_progress": False, "abstol": tol, "reltol": tol},
    )
    return np.array(solution["x"]).ravel()


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def logistic_regression(x, y, *, ridge, weights=None, fit_intercept=True):
    """The fit from scikit-learn, solved tightly, with the ridge on jaxtl's scale."""
    model = LogisticRegression(
        C=1 / (2 * len(x) * ridge),
        fit_intercept=fit_intercept,
        solver="newton-cholesky",
        tol=1e-13,
        max_iter=1000,
    )
    with warnings.catch_warnings(action="ignore"):  # Its line search ends at rounding error.
        return model.fit(x, y, weights)


def laplacian(adjacency):
    a = np.asarray(adjacency, float)
    a = (a + a.T) / 2
    return np.diag(a.sum(axis=1)) - a


def propagate(adjacency, y, labeled, lam):
    """Label propagation by a dense solve. Unlabelled rows' equations are divided by ``2 lam``."""
    rows = np.where(labeled, 2 * lam, 1)[:, None] * laplacian(adjacency)
    mean = y[labeled].mean(axis=0)  # At a large lam, an offset would cost even float64 its digits.
    return mean + np.linalg.solve(np.diag(labeled) + rows, np.where(labeled, (y - mean).T, 0).T)
