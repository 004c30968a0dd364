"""Independent float64 solutions, which the tests use too."""

import numpy as np


def laplacian(adjacency):
    a = np.asarray(adjacency, float)
    a = (a + a.T) / 2
    return np.diag(a.sum(axis=1)) - a


def propagate(adjacency, y, labeled, lam):
    """Label propagation by a dense solve. Unlabelled rows' equations are divided by ``2 lam``."""
    rows = np.where(labeled, 2 * lam, 1)[:, None] * laplacian(adjacency)
    mean = y[labeled].mean(axis=0)  # At a large lam, an offset would cost even float64 its digits.
    return mean + np.linalg.solve(np.diag(labeled) + rows, np.where(labeled, (y - mean).T, 0).T)
