import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from sklearn.datasets import make_moons

import jaxtl
from benchmarks.few_labels import self_tuned
from tests.helpers import needs_data

X, Y = make_moons(250, noise=0.06, random_state=0)
TWO_EACH = np.isin(np.arange(250), [np.flatnonzero(c == Y)[:2] for c in (0, 1)])
SOME = np.arange(250) < 60


def test_two_labels_a_class_in_any_units():
    fit = jaxtl.fit_semi_supervised(X, np.where(TWO_EACH, Y, np.nan), TWO_EACH, num_classes=2)
    plain = jaxtl.fit_logistic(X, Y, num_classes=2, mask=TWO_EACH).predict(X)
    assert np.mean(fit.labels != Y) < np.mean(plain != Y) / 2 and fit.info.converged
    np.testing.assert_allclose(fit.scores.sum(axis=1), 1, rtol=1e-5)
    assert sum(record["share"] for record in fit.candidates) == pytest.approx(1)
    again = jaxtl.fit_semi_supervised(
        X * [1e4, 1e-3] + 100, Y, TWO_EACH, num_classes=2, **fit.settings
    )
    np.testing.assert_allclose(again.scores, fit.scores, atol=0.01)


def test_it_says_which_assumption_holds_and_outlives_a_useless_graph():
    assert (
        "neighbours on the graph" in jaxtl.fit_semi_supervised(X, Y, SOME, num_classes=2).assumption
    )
    y, ends = 1 * (X[:, 0] > 0.3), np.random.default_rng(0).integers(150, size=(2, 1250))
    graph = jaxtl.Graph.from_edges(*ends, num_nodes=250)  # A hundred nodes have no edge.
    fit = jaxtl.fit_semi_supervised(X, y, SOME, graph=graph, num_classes=2)
    assert "labels alone" in fit.assumption and np.mean(fit.labels == y) > 0.95


@pytest.mark.slow
def test_regression():
    along = np.random.default_rng(0).uniform(3, 13, 250)
    spiral = along[:, None] * np.column_stack([np.cos(along), np.sin(along)])
    fit = jaxtl.fit_semi_supervised(spiral, 1e6 + along, SOME)
    assert np.mean((fit.scores - 1e6 - along) ** 2) < along.var() / 20 and not hasattr(
        fit, "labels"
    )
    line = jaxtl.fit_semi_supervised(spiral, spiral[:, 0], SOME)
    assert "labels alone" in line.assumption
    np.testing.assert_allclose(line.scores, spiral[:, 0], atol=0.1)


@pytest.mark.slow
def test_labels_that_are_noise_are_held_out():
    y = np.random.default_rng(0).integers(2, size=250)
    fit = jaxtl.fit_semi_supervised(X, y, np.arange(250) < 200, num_classes=2)
    assert min(record["validation_loss"] for record in fit.candidates) > 0.95 * np.log(2)


@pytest.mark.slow
def test_sparse_rows_with_an_empty_one():
    rng = np.random.default_rng(0)
    x = rng.random((250, 600)) < np.where(Y[:, None] == np.arange(600) % 2, 0.03, 0.003)
    x[99] = False
    with pytest.warns(jaxtl.UnreachedWarning):
        fit = jaxtl.fit_semi_supervised(scipy.sparse.csr_array(x), Y, TWO_EACH, num_classes=2)
    assert np.mean(fit.labels == Y) > 0.9 and fit.labels[99] == -1


def test_one_far_cell_in_an_unlabelled_row():
    x = X.copy()
    x[200, 0] = 999
    clean, spoiled = (jaxtl.fit_semi_supervised(v, Y, SOME, num_classes=2) for v in (X, x))
    assert np.mean(spoiled.labels == Y) > np.mean(clean.labels == Y) - 0.01 > 0.95


def test_a_row_that_nothing_bears_on_has_no_class():
    ends = np.random.default_rng(0).integers(150, size=(2, 1250))
    graph = jaxtl.Graph.from_edges(*ends, num_nodes=250)
    with pytest.warns(jaxtl.UnreachedWarning, match="100 of 250 rows"):
        fit = jaxtl.fit_semi_supervised(0 * X + 7, Y, SOME, graph=graph, num_classes=2)
    assert fit.reached.tolist() == (fit.labels >= 0).tolist() == [i < 150 for i in range(250)]
    assert (fit.scores[150:] == 0.5).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labeled": np.arange(250) == 0}, "only one labelled row to validate on; label more"),
        ({"graph": jaxtl.Graph.from_edges([], [], num_nodes=3)}, "250 rows but graph has 3 nodes"),
        ({"shares": [1.0]}, "shares has shape .*; pass 9 numbers"),
        ({"temperatures": np.ones(7), "num_classes": None}, "temperatures is for classes"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        jaxtl.fit_semi_supervised(X, Y, **{"labeled": SOME, "num_classes": 2} | changes)


@needs_data
@pytest.mark.study
def test_cora_and_chapelles_sets():
    assert self_tuned.cora()[0] >= 0.815
    for name in ("digit1", "g241c", "coil"):
        ours, plain = self_tuned.chapelle(name, 100, 2).mean(axis=0)
        assert ours < 0.7 * plain


def graphs():
    x = np.vstack([X[:20], X[:3], X[:3]])  # With copies.
    a = np.abs(np.sin(np.outer(np.arange(26), np.arange(26)))) * (1 - np.eye(26))  # 0 has no edge.
    yield jaxtl.Graph.from_adjacency(a)
    yield jaxtl.Graph.from_adjacency(scipy.sparse.csr_array(a * (a > 0.9)))
    yield jaxtl.knn_graph(x, k=4)


def test_a_graphs_products_and_smoothing():
    f = np.cos(np.arange(52.0)).reshape(26, 2)
    for graph in graphs():
        a = np.asarray(graph.to_dense(), float)
        np.testing.assert_allclose(graph.to_scipy().toarray(), a, atol=1e-6)
        np.testing.assert_allclose(graph.degrees, a.sum(axis=1), atol=1e-5)
        np.testing.assert_allclose(graph.adjacency(f[:, 0]), a @ f[:, 0], atol=1e-5)
        for normalize in (False, True):
            laplacian = scipy.sparse.csgraph.laplacian(a, normed=normalize)
            found = graph.laplacian(f, normalize=normalize)
            np.testing.assert_allclose(found, laplacian @ f, atol=1e-5)
        expected = (np.diag(np.diag(laplacian)) - laplacian) @ f
        np.testing.assert_allclose(graph.adjacency(f, normalize=True), expected, atol=1e-5)
        expected = scipy.linalg.solve(np.eye(26) + 3 * scipy.sparse.csgraph.laplacian(a), f)
        np.testing.assert_allclose(jaxtl.smooth(f, graph, lam=3), expected, atol=2e-4)
    with pytest.raises(ValueError, match="f has 25 rows but graph has 26 nodes"):
        graph.laplacian(f[1:])


def test_gradients_reach_the_edge_weights_beside_a_lone_node():
    ends, f = (np.array([0, 1, 2]), np.array([1, 2, 0])), np.array([1.0, -2, 4, 3])

    def total(w):
        graph = jaxtl.Graph.from_edges(*ends, w, num_nodes=4)
        products = graph.adjacency(f, normalize=True) + graph.laplacian(f) + graph.degrees
        return products @ f

    w, step = np.array([1.0, 2, 3]), 0.01 * np.eye(3)
    expected = [(total(w + d) - total(w - d)) / 0.02 for d in step]
    np.testing.assert_allclose(jax.grad(total)(w), expected, rtol=2e-3)


def test_each_listed_pair_is_joined_once():
    def build(senders, receivers):
        return jaxtl.Graph.from_edges(senders, receivers, num_nodes=4).to_dense()

    ends = np.array([[0, 1, 0, 2, 3], [1, 0, 1, 1, 3]])
    expected = [[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    assert build(*ends).tolist() == jax.jit(build)(*ends).tolist() == expected
    assert not build([], []).any()
