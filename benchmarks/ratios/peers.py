"""Independent float64 solutions, which the tests use too."""

import numpy as np
from scipy.spatial.distance import cdist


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
