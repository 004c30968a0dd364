import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

import jaxtl
from benchmarks.few_labels.peers import laplacian
from benchmarks.work import relative_error
from tests.helpers import classification, random_adjacency, regression

A = random_adjacency(60)
LABELED = np.arange(60) % 4 == 0


def fit(x, y, **settings):
    graph = jaxtl.Graph.from_adjacency(A)
    return jaxtl.fit_laplacian_ridge(x, np.where(LABELED, y, np.nan), LABELED, graph, **settings)


@pytest.mark.parametrize(("lam", "ridge"), [(0, 0), (0.05, 0), (0.05, 0.3), (20, 1e-3)])
@pytest.mark.parametrize("design", ["plain", "mixed units", "collinear"])
def test_regression_matches_the_normal_equations(design, lam, ridge):
    x, y, _ = regression(n=60)
    x = x * [1e-3, 1, 1e4, 1] if design == "mixed units" else x
    x[:, 3] = x[:, 0] - x[:, 1] if design == "collinear" else x[:, 3]
    z = (x - x[LABELED].mean(axis=0)) / x.std(axis=0)
    matrix = z.T @ (np.diag(LABELED) / 15 + 2 * lam / 60 * laplacian(A)) @ z
    matrix += np.diag(ridge / x.var(axis=0))
    expected = z @ np.linalg.pinv(matrix, 1e-12) @ z[LABELED].T @ y[LABELED] / 15
    predictions = fit(x + 1e6, y, lam=lam, ridge=ridge).predict(x + 1e6)
    assert relative_error(predictions - y[LABELED].mean(), expected) < 1e-3


@pytest.mark.parametrize("num_classes", [2, 3])
def test_classification_minimises_the_stated_objective(num_classes):
    x, ids, _ = classification(num_classes, n=60)

    def unpack(params):
        params = params.reshape(5, -1)
        params = np.column_stack([np.zeros(5), params]) if num_classes == 2 else params
        return params[:4], x @ params[:4] + params[4]

    def objective(params):
        coef, f = unpack(params)
        loss = -log_softmax(f, axis=1)[np.arange(60), ids][LABELED].mean()
        return loss + 0.01 * np.sum(coef**2) + 0.02 / 60 * 2 * np.trace(f.T @ laplacian(A) @ f)

    best = minimize(objective, np.zeros(5 if num_classes == 2 else 15), tol=1e-10).x
    model = fit(x, ids, lam=0.02, ridge=0.01, num_classes=num_classes)
    np.testing.assert_allclose(model.predict_proba(x), softmax(unpack(best)[1], axis=1), atol=2e-4)


def test_lam_zero_is_the_supervised_classifier_with_its_default_ridge():
    x, ids, _ = classification(3, n=60)
    supervised = jaxtl.fit_logistic(x[LABELED], ids[LABELED], num_classes=3)
    assert relative_error(fit(x, ids, lam=0, num_classes=3).coef, supervised.coef) < 1e-3
