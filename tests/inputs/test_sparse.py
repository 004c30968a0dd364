"""Sparse rows against the same rows dense, which other tests hold to independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from sklearn.linear_model import LogisticRegression, Ridge

import jaxtl

RNG = np.random.default_rng(0)


def words(n, d=600):
    """Counts with a few common columns, many empty ones, an empty row and a constant column."""
    x = RNG.poisson(3 / (1 + np.arange(d)) ** 0.8 * (np.arange(d) < d / 3), (n, d)).astype(float)
    x[3], x[:, 7] = 0, 0.3
    return scipy.sparse.csr_array(x[:, ::-1])


X, Z, TALL = words(60), words(50), words(900)
Y = X @ RNG.normal(size=600) + RNG.normal(size=60)
IDS, TASK, W = Y.argsort().argsort() // 20, np.arange(60) % 2, RNG.uniform(0.5, 2, 60)
KNOWN, LOGS = np.arange(60) % 3 > 0, RNG.normal(size=(60, 3))
GRAPH, C = (
    jaxtl.Graph.from_edges(np.arange(59), np.arange(1, 60), W[1:], num_nodes=60),
    {"num_classes": 3},
)
GRID = {"taus": [0.0, 1.0], "ridges": [0.3, 3.0]}

# fmt: off
FITS = {
    "iwls": lambda x, z, w: jaxtl.fit_iwls(x, Y, weights=w, ridge=0.01, mask=KNOWN).predict(z),
    "logistic": lambda x, z, w: jaxtl.fit_logistic(x, IDS, weights=w, **C).predict_proba(z),
    "ratio": lambda x, z, w: jaxtl.fit_logistic_ratio(x, z, source_weights=w).ratio(z),
    "easy adapt": lambda x, z, w: jaxtl.fit_easy_adapt(
        x, Y, z, Y[:50], lam=0.02, x_unlabeled=z, agreement=w[0]).predict(z, 1),
    "posterior": lambda x, z, w: jaxtl.fit_posterior_ratio(
        x, IDS, LOGS, weights=w, ridge=0.05).predict_proba(z, LOGS[:50]),
    "laplacian": lambda x, z, w: jaxtl.fit_laplacian_ridge(
        x, Y, KNOWN, GRAPH, lam=w[0], ridge=0.1).predict(z),
}
MORE = {
    "least norm": lambda x, z, w: jaxtl.fit_iwls(x, np.c_[Y, W], weights=w).predict(z),
    "no intercept": lambda x, z, w: jaxtl.fit_logistic(
        x, IDS % 2, num_classes=2, weights=w, fit_intercept=False).coef,
    "shift": lambda x, z, w: jaxtl.fit_covariate_shift(x, Y, z, ratio=w, **GRID).cv.value,
    "shift of classes": lambda x, z, w: jaxtl.fit_covariate_shift(
        x, IDS, z, ratio=w, **GRID, **C).predict_proba(z),
    "shared": lambda x, z, w: jaxtl.fit_multitask_shared(
        x, IDS, TASK, num_tasks=2, weights=w, lam=0.02, standardize=True, **C).coef,
    "tuned": lambda x, z, w: jaxtl.fit_easy_adapt(x, Y, z, Y[:50] * w[0]).predict(z, 1),
    "l1": lambda x, z, w: jaxtl.fit_posterior_ratio(
        x, IDS, LOGS, weights=w, ridge=0.05, l1=0.01, source_coef=np.eye(600, 3) + 0.1).coef,
    "laplacian classes": lambda x, z, w: jaxtl.fit_laplacian_ridge(
        x, IDS, KNOWN, GRAPH, lam=w[0], standardize=True, **C).predict_proba(z),
    "neighbours": lambda x, z, w: jaxtl.predict_from_neighbors(x, w, z, k=4, metric="cosine"),
}
# fmt: on
CASES = [*FITS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)]
pytestmark = pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")


def close(found, expected, share=3e-3):
    np.testing.assert_allclose(found, expected, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("name", CASES)
def test_a_fit_is_the_dense_one(name):
    fit = (FITS | MORE)[name]
    close(fit(X, Z, W), fit(X.toarray(), Z.toarray(), W))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(k, marks=pytest.mark.slow if k in FITS else pytest.mark.study)
        for k in FITS | MORE
        if k != "least norm"  # Dense rows give NaN where the solution is not unique.
    ],
)
def test_its_gradient_under_jit_is_the_dense_one(name):
    def total(w, x, z):
        return jnp.sum(jnp.sin((FITS | MORE)[name](x, z, w)))

    found = jax.jit(jax.grad(total))(W, jaxtl.sparse_rows(X), jaxtl.sparse_rows(Z))
    close(found, jax.jit(jax.grad(total))(W, X.toarray(), Z.toarray()), 0.02)


@pytest.mark.slow
def test_the_gradient_in_the_entries():
    rows = jaxtl.sparse_rows(X)
    found = jax.grad(lambda v: FITS["iwls"](rows._replace(data=v), Z, W).sum())(rows.data)
    expected = jax.grad(lambda x: FITS["iwls"](x, Z, W).sum())(X.toarray())
    close(found[: X.nnz], np.asarray(expected)[X.nonzero()])


@pytest.mark.parametrize("kind", [scipy.sparse.csc_matrix, BCOO.from_scipy_sparse])
def test_a_sweep_against_scikit_learn(kind):
    y = 1 * (TALL @ np.cos(np.arange(600)) > 0)
    ridges = np.array([1e-3, 0.1])

    def trial(x, *, ridge):
        return jaxtl.fit_logistic(x, y, num_classes=2, ridge=ridge)

    found = jaxtl.sweep(trial, {"ridge": ridges})(kind(TALL)).value
    assert found.info.converged.all()
    for ridge, p in zip(ridges, found.predict_proba(kind(Z)), strict=True):
        peer = LogisticRegression(C=1 / (1800 * ridge), tol=1e-9, max_iter=5000).fit(TALL, y)
        close(p, peer.predict_proba(Z))


def test_a_million_columns_and_a_wide_dense_table():
    wide = scipy.sparse.csr_array((X.data, X.indices * 1000, X.indptr), (60, 10**6))
    model, peer = jaxtl.fit_iwls(wide, Y, ridge=0.1), Ridge(6).fit(X.toarray(), Y)
    close(np.asarray(model.coef)[:600_000:1000], peer.coef_)
    assert np.count_nonzero(model.coef) <= 200
    dense = np.random.default_rng(0).normal(size=(60, 30_000)) + 100
    close(jaxtl.fit_iwls(dense, Y, ridge=1.0).coef, Ridge(60).fit(dense, Y).coef_)


@pytest.mark.study
def test_a_wide_dense_table_that_conjugate_gradient_cannot_solve():
    rng = np.random.default_rng(0)
    x = np.cos(rng.normal(size=(200, 3)) @ rng.normal(0, 0.6, (3, 2100)) + 6 * rng.random(2100))
    y, graph = rng.normal(size=200), jaxtl.knn_graph(x)
    expected = Ridge(200 * 1e-7, solver="svd").fit(x, y).predict(x)
    close(jaxtl.fit_iwls(x, y, ridge=1e-7).predict(x), expected, 0.01)
    fit = jaxtl.fit_laplacian_ridge(x, y, np.ones(200, bool), graph, lam=0.5, ridge=1e-7)
    x, laplacian = x - x.mean(axis=0), scipy.sparse.csgraph.laplacian(graph.to_scipy())
    dual = np.linalg.solve((np.eye(200) + laplacian) @ x @ x.T + 2e-5 * np.eye(200), y - y.mean())
    close(x @ np.asarray(fit.coef, float), x @ x.T @ dual, 0.01)


def test_a_dense_fit_takes_sparse_rows():
    dense = X.toarray()
    for model in (
        jaxtl.fit_iwls(dense, Y, ridge=1.0).predict,
        jaxtl.fit_logistic_ratio(dense, Z).ratio,
    ):
        close(model(Z), model(Z.toarray()), 1e-4)


@pytest.mark.slow
def test_the_main_call_estimates_a_linear_ratio():
    fit = jaxtl.fit_covariate_shift(X, Y, Z, **GRID)
    close(fit.ratio(Z), jaxtl.fit_logistic_ratio(X, Z).ratio(Z), 0.01)
    expected = jaxtl.shift_diagnostics(X.toarray(), Z.toarray(), fit.weights)
    close(fit.diagnostics.imbalance_after, expected.imbalance_after)


def test_products_and_untidy_entries():
    places = np.array([[2, 0, 2, 0], [299, 5, 299, 1]])
    matrix = scipy.sparse.coo_array((np.uint8([200, 1, 200, 2]), places), (4, 300))
    dense, v = np.zeros((4, 300)), np.sin(np.arange(600.0)).reshape(300, 2)
    dense[2, 299], dense[0, [5, 1]] = 400, [1, 2]
    for given in (matrix, BCOO((1.0 * matrix.data, places.T), shape=(4, 300))):
        x = jaxtl.sparse_rows(given)
        close(x.T @ (x @ v), dense.T @ dense @ v, 1e-6)
        close(W[:4] @ x.T.T, W[:4] @ dense, 1e-6)
        np.testing.assert_array_equal(x.T.toarray(), dense.T)
    assert matrix.nnz == 4
    with pytest.raises(ValueError, match=r"cannot multiply shape \(4,\)"):
        x @ W[:4]


def test_features_stacks_and_graphs_stay_sparse():
    dense = X.toarray()
    found = jaxtl.easy_adapt_features(X, TASK, shared=dense[:, :2])
    expected = jaxtl.easy_adapt_features(dense, TASK, shared=dense[:, :2])
    assert found.format == "csr"
    close(found.toarray(), expected, 1e-6)
    traced = jax.jit(jaxtl.easy_adapt_features)(jaxtl.sparse_rows(X), TASK)
    close(traced.T.toarray().T, jaxtl.easy_adapt_features(dense, TASK), 1e-6)
    close(jaxtl.stack_tasks([(X, Y), (Z, Y[:50])])[0][60:].toarray(), Z.toarray(), 1e-6)
    x = dense * np.random.default_rng(0).random(dense.shape)  # With no ties.
    x[3], x[9] = 0, x[8]
    graphs = (jaxtl.knn_graph(v, k=4, metric="cosine") for v in (scipy.sparse.csr_array(x), x))
    close(*(graph.to_dense() for graph in graphs))


def test_bad_input():
    spoiled = X.tolil()
    spoiled[6, 500] = np.nan
    with pytest.raises(ValueError, match="x has nan at row 6, column 500"):
        jaxtl.fit_iwls(spoiled, Y)
    close(FITS["iwls"](spoiled, Z, W), FITS["iwls"](X, Z, W), 1e-4)  # That row is masked.
    assert not jax.jit(jaxtl.fit_iwls)(jaxtl.sparse_rows(spoiled), Y).info.converged
    with pytest.raises(ValueError, match="x_target has 599 features but x_source has 600"):
        jaxtl.fit_logistic_ratio(X, Z[:, 1:])
    with pytest.raises(TypeError, match=r"x is traced; convert it with jaxtl\.sparse_rows"):
        jax.jit(jaxtl.fit_iwls)(BCOO.from_scipy_sparse(X), Y)
    with pytest.raises(ValueError, match="this function takes only dense rows"):
        jaxtl.fit_coral(*[scipy.sparse.csr_array((1000, 10**6))] * 2)
    close(jaxtl.fit_iwls(scipy.sparse.csr_array((60, 600)), Y).predict(Z), np.full(50, Y.mean()))
