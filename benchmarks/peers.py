"""Independent float64 solutions, and the packages that jaxtl is measured against.

Optional packages are imported where they are used, so that the timings run without them.
"""

import warnings

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import softmax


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
    import cvxopt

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


def densratio(x_source, x_target, **settings):
    """The ratio function that densratio fits. It draws its centres from NumPy's global state."""
    from densratio import densratio

    np.random.seed(0)
    return densratio(x_target, x_source, verbose=False, **settings).compute_density_ratio


def skada_weights(method, x_source, x_target):
    """One of skada's reweighting adapters, with its defaults, scaled to mean 1."""
    import skada

    settings = {"gamma": "scale"} if method == "KLIEP" else {}  # It has no default.
    adapter = getattr(skada, f"{method}ReweightAdapter")(**settings)
    x = np.vstack([x_source, x_target])
    domain = np.repeat([1, -2], [len(x_source), len(x_target)])
    try:
        weights = adapter.fit(x, sample_domain=domain).compute_weights(x, sample_domain=domain)
    except np.linalg.LinAlgError:  # Its Gaussians refuse features in mixed units.
        return np.full(len(x_source), np.nan)
    return weights[domain > 0] / weights[domain > 0].mean()


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def logistic_regression(x, y, *, ridge, weights=None, fit_intercept=True):
    """The fit from scikit-learn, solved tightly, with the ridge on jaxtl's scale."""
    from sklearn.linear_model import LogisticRegression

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


def expanded_design(x, task, num_tasks):
    """A sparse matrix with one block of columns for each task."""
    n, d = x.shape
    columns = (task[:, None] * d + np.arange(d)).ravel()
    return sparse.csr_matrix((x.ravel(), columns, d * np.arange(n + 1)), (n, num_tasks * d))


def task_weights(task, weights=None):
    return (1 if weights is None else weights) / np.bincount(task)[task]


def centered_with_ones(x, rows):
    return np.column_stack([rows - x.mean(axis=0), np.ones(len(rows))])


def graph_model(x, task, similarity, *, lam, ridge=0.0, fit_intercept=True):
    """The graph model as a function that gives features, and the penalty matrix on them."""
    m, d = len(similarity), x.shape[1]

    def features(rows, task):
        return expanded_design(centered_with_ones(x, rows) if fit_intercept else rows, task, m)

    ridges = np.tile([ridge] * d + [0] * fit_intercept, m)
    coupling = np.kron(2 * lam * laplacian(similarity), np.eye(d + fit_intercept))
    return features, coupling + np.diag(ridges)


def shared_model(x, task, num_tasks, *, lam, shared_lam=None, fit_intercept=True):
    """The same for the shared model, with ``w_0`` first. Its loss is halved, so this is doubled."""
    d = x.shape[1]

    def features(rows, task):
        rows = centered_with_ones(x, rows) if fit_intercept else rows
        return sparse.hstack([rows, expanded_design(rows, task, num_tasks)], "csr")

    first = [lam if shared_lam is None else shared_lam] * d + [0] * fit_intercept
    return features, 2 * np.diag(first + [lam] * len(first) * num_tasks)


def penalized_least_squares(design, y, weights, penalty):
    weighted = design.T.multiply(weights)
    matrix = (weighted @ design).toarray() + penalty
    scale = np.sqrt(np.where(np.diag(matrix) == 0, 1, np.diag(matrix)))
    scaled = matrix / scale / scale[:, None] + 1e-15 * np.eye(len(scale))
    return (np.linalg.solve(scaled, ((weighted @ y).T / scale).T).T / scale).T


def penalized_logistic(design, y, num_classes, weights, penalty):
    """A column of parameters for each class, by dense Newton steps. Two classes use one logit."""
    design, free = design.toarray(), np.eye(num_classes)[:, int(num_classes == 2) :]
    p, k = design.shape[1], free.shape[1]
    w = np.zeros((p, k))
    for _ in range(60):
        chances = softmax(design @ w @ free.T, axis=1) @ free
        gradient = design.T @ (weights[:, None] * (chances - free[y])) + 2 * penalty @ w
        bends = chances[:, :, None] * (np.eye(k) - chances[:, None]) * weights[:, None, None]
        blocks = [[design.T * bends[:, a, b] @ design for b in range(k)] for a in range(k)]
        hessian = np.block(blocks) + np.kron(np.eye(k), 2 * penalty + 1e-10 * np.eye(p))
        step = np.linalg.solve(hessian, gradient.T.ravel()).reshape(k, p).T
        w -= step
        if np.abs(gradient).max() < 1e-11 or np.abs(step).max() < 1e-9:
            return w @ free.T
    raise AssertionError("Newton's method did not converge.")
