import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxtl
from benchmarks.ratios.peers import rbf
from tests.helpers import domains

X, NEW = domains(n=60, m=20, d=6)


def chosen(distances, k):
    """Each row's local-width weights on its k nearest columns."""
    last = np.sort(distances, axis=1)[:, k - 1 : k]
    return (distances <= last) * np.exp(-4 * (distances / last) ** 2)


@pytest.mark.parametrize(
    ("k", "bandwidth"), [(10, None), (59, None), (10, 1.5), (10, np.inf), (10, np.arange(1.0, 7))]
)
def test_knn_graph_matches_brute_force(k, bandwidth):
    z = X if np.ndim(bandwidth) == 0 else X / bandwidth
    a = chosen(cdist(z, z) + 1e9 * np.eye(60), k)
    a = a if bandwidth is None else (a > 0) * rbf(X, X, bandwidth)
    graph = jaxtl.knn_graph(X + 1e6, k=k, bandwidth=bandwidth)
    np.testing.assert_allclose(graph.to_dense(), (a + a.T) / 2, rtol=2e-5)


def test_gaussian_graph_is_the_kernel_less_its_diagonal():
    dense = jaxtl.gaussian_graph(X, bandwidth=1.5).to_dense()
    np.testing.assert_allclose(dense, rbf(X, X, 1.5) - np.eye(60), rtol=2e-5)


@pytest.mark.parametrize("bandwidth", [None, 1.0, np.inf])
def test_copies_and_outliers_give_finite_edges_and_no_loops(bandwidth):
    x = X.copy()
    x[:15], x[20] = x[0], 1e30
    a = np.asarray(jaxtl.knn_graph(x, bandwidth=bandwidth).to_dense())
    assert np.isfinite(a).all() and not a.diagonal().any()
    assert (a[:15, :15].sum(axis=1) >= 5).all()
    assert bandwidth == 1.0 or a[20].sum() > 0


def test_a_sweep_over_bandwidths_searches_once():
    def graph(x, bandwidth):
        return jaxtl.knn_graph(x, bandwidth=bandwidth)

    program = jax.jit(jax.vmap(graph, (None, 0))).lower(X, np.arange(1.0, 38)).as_text()
    searches = [line for line in program.splitlines() if "top_k" in line or "topk" in line]
    assert searches and not any("<37x" in line for line in searches)


def test_new_points_take_a_weighted_mean_of_their_neighbours():
    scores, weights = 1e3 + X[:, :2], chosen(cdist(NEW, X), 7)
    expected = weights @ scores / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(jaxtl.predict_from_neighbors(X, scores, NEW, k=7), expected, 2e-7)


def documents():
    rng, topic = np.random.default_rng(0), np.arange(400) % 2
    rates = np.where(np.arange(600) % 2 == topic[:, None], 0.04, 0.01)
    counts = rng.poisson(rates) + np.eye(600)[rng.integers(600, size=400)] * rng.random((400, 1))
    x = counts / np.linalg.norm(counts, axis=1, keepdims=True)
    x[[5, 50, 200]] = 0
    return x


def test_cosine_leaves_out_rows_of_zeros_and_euclidean_warns_of_them():
    x = documents()
    keep = x.any(axis=1)
    found = np.asarray(jaxtl.knn_graph(x * np.arange(1, 401)[:, None], metric="cosine").to_dense())
    np.testing.assert_allclose(found[keep][:, keep], jaxtl.knn_graph(x[keep]).to_dense(), atol=1e-4)
    assert not found[~keep].any()
    with pytest.warns(UserWarning, match='Row (5|50|200) of x is a neighbour .*metric="cosine"'):
        jaxtl.knn_graph(x)


def test_new_points_beside_unreached_rows_stay_unknown():
    x, reached = np.array([0.0, 1, 2, 10, 11, 12]), np.arange(6) < 3
    scores = np.where(reached[:, None], [0.0, 1.0], 0)
    found = jaxtl.predict_from_neighbors(x, scores, [5.0, 9.0], k=3, reached=reached)
    np.testing.assert_allclose(found, [[0, 1], [np.nan, np.nan]])
