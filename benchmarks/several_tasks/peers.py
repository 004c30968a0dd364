"""Independent float64 solutions, which the tests use too."""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from benchmarks.few_labels.peers import laplacian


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
