import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from sklearn.datasets import make_moons
from sklearn.semi_supervised import LabelPropagation

import jaxtl
from benchmarks.cases import draw_labels
from benchmarks.few_labels import accuracy as few_labels
from benchmarks.few_labels.peers import laplacian, propagate
from benchmarks.work import relative_error
from jaxtl import Graph, fit_label_propagation, fit_poisson_learning
from tests.helpers import assert_gradients, needs_data, random_adjacency

A = random_adjacency()
ENDS = np.nonzero(A)
LABELED = np.arange(40) % 4 == 1
Y = np.random.default_rng(0).normal(size=40)


def from_weights(weights):
    return Graph.from_edges(*ENDS, weights, num_nodes=40)


def dense(weights):
    a = np.zeros((40, 40))
    a[ENDS] = weights
    return a


def poisson(a, ids, labeled, num_classes):
    targets, matrix = np.eye(num_classes)[ids], laplacian(a)
    u = np.linalg.pinv(matrix, 1e-12) @ (labeled[:, None] * (targets - targets[labeled].mean(0)))
    return u - np.average(u, axis=0, weights=np.diag(matrix))


@pytest.mark.slow
@pytest.mark.parametrize("lam", [0, 1e-6, 0.3, 10])
def test_digits_match_a_dense_solve(lam):
    x, y = few_labels.digits()
    graph, labeled = jaxtl.knn_graph(x), draw_labels(y, 5, seed=0)
    fit = fit_label_propagation(
        graph, np.where(labeled, y, np.nan), labeled, lam=lam, num_classes=10
    )
    assert (
        relative_error(fit.scores, propagate(graph.to_dense(), np.eye(10)[y], labeled, lam)) < 2e-3
    )
    assert fit.info.converged and fit.reached.all()


@pytest.mark.parametrize("seed", range(5))
def test_values_match_a_dense_solve_and_stay_in_range(seed):
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(-4, 0, len(ENDS[0])) * 10 ** rng.uniform(-3, 3)
    y = np.where(LABELED, 100 + rng.normal(size=40), np.nan)
    for lam in (0, 1e-6, 0.3, 10, 1e5):
        scores = fit_label_propagation(from_weights(weights), y, LABELED, lam=lam).scores
        np.testing.assert_allclose(scores, propagate(dense(weights), y, LABELED, lam), atol=1e-3)
        assert np.nanmin(y) - 1e-5 <= scores.min() and scores.max() <= np.nanmax(y) + 1e-5


def test_the_limits_of_lam():
    clamped, flat = (
        fit_label_propagation(from_weights(A[ENDS]), Y, LABELED, lam=lam).scores for lam in (0, 1e7)
    )
    np.testing.assert_allclose(clamped[LABELED], Y[LABELED], atol=1e-6)
    np.testing.assert_allclose(flat, Y[LABELED].mean(), atol=1e-4)


def test_a_long_chain_is_a_straight_line():
    nodes = np.arange(3000)
    chain = Graph.from_edges(nodes[1:], nodes[:-1], np.ones(2999), num_nodes=3000)
    fit = fit_label_propagation(chain, nodes, nodes % 2999 == 0, lam=0)
    assert relative_error(fit.scores, nodes) < 2e-3


def test_matches_scikit_learn_on_a_gaussian_graph():
    x, y = make_moons(80, noise=0.1, random_state=0)
    labeled = draw_labels(y, 3, seed=0)
    peer = LabelPropagation(gamma=8, tol=1e-10, max_iter=10**5).fit(x, np.where(labeled, y, -1))
    graph = jaxtl.gaussian_graph(x, bandwidth=0.25)
    fit = fit_label_propagation(graph, y, labeled, lam=0, num_classes=2)
    np.testing.assert_allclose(fit.scores, peer.label_distributions_, atol=1e-3)


def test_each_component_is_solved_alone_and_one_with_no_label_is_marked():
    parts = [random_adjacency(10, seed) for seed in range(4)]
    ids, labeled = np.arange(40) % 3, np.isin(np.arange(40), [0, 1, 2, 3, 10, 11, 20])
    a = scipy.linalg.block_diag(*parts)
    ends = np.nonzero(a + np.eye(40, k=1))  # An edge of weight zero joins nothing.
    graph = Graph.from_edges(*ends, a[ends], num_nodes=40)
    with pytest.warns(jaxtl.UnreachedWarning, match="10 of 40 rows"):
        spread = fit_label_propagation(graph, ids, labeled, lam=0.3, num_classes=3)
    with pytest.warns(jaxtl.UnreachedWarning):
        sourced = fit_poisson_learning(graph, ids, labeled, num_classes=3)
    with pytest.warns(jaxtl.UnreachedWarning):
        values = fit_label_propagation(graph, Y, labeled, lam=0.3)
    for fit in (spread, sourced):
        assert fit.info.converged and fit.reached.tolist() == [True] * 30 + [False] * 10
        assert fit.labels[20:].tolist() == [2] * 10 + [-1] * 10
    np.testing.assert_allclose(values.scores[30:], Y[labeled].mean(), rtol=1e-5)
    for part, rows in zip(parts, (slice(10), slice(10, 20)), strict=False):
        expected = propagate(part, np.eye(3)[ids[rows]], labeled[rows], 0.3)
        np.testing.assert_allclose(spread.scores[rows], expected, atol=1e-3)
        expected = poisson(part, ids[rows], labeled[rows], 3)
        np.testing.assert_allclose(sourced.scores[rows], expected, atol=1e-3)


@pytest.mark.parametrize("bridge", [1e-3, 1e-6, 1e-9, 1e-12, 1e-20])
def test_a_weakly_attached_cluster_is_right_or_flagged(bridge):
    a = scipy.linalg.block_diag(A[:20, :20] + 0.1, A[20:, 20:] + 0.1)
    a[1, 30] = bridge
    labeled = np.arange(40) < 4
    fit = jax.jit(fit_label_propagation)(Graph.from_adjacency(a), Y, labeled, lam=0.0)
    assert fit.info.converged or bridge < 1e-6
    assert not fit.info.converged or np.allclose(fit.scores[20:], Y[1], atol=2e-3)


def test_stopping_short_warns():
    with pytest.warns(jaxtl.ConvergenceWarning, match="max_steps"):
        fit = fit_label_propagation(from_weights(A[ENDS]), Y, LABELED, lam=0.3, max_steps=2)
    assert not fit.info.converged and fit.info.num_steps == 2


@pytest.mark.slow
def test_gradients_match_differences_of_a_dense_solve():
    def ours(weights, y, lam):
        return jnp.sin(fit_label_propagation(from_weights(weights), y, LABELED, lam=lam).scores) @ Y

    def reference(weights, y, lam):
        return np.sin(propagate(dense(weights), y, LABELED, lam)) @ Y

    assert_gradients(ours, reference, [A[ENDS], Y, 0.3], rtol=2e-3)
    slope = (reference(A[ENDS], Y, 1e-8) - reference(A[ENDS], Y, 0)) / 1e-8
    for mode in (jax.grad, jax.jacfwd):
        assert jax.jit(mode(ours, 2))(A[ENDS], Y, 0.0) == pytest.approx(slope, rel=2e-3)


def test_digits_accuracy():
    x, y = few_labels.digits()
    assert few_labels.accuracy(few_labels.methods(x, y)["propagation"], y, per_class=5) >= 0.93


@needs_data
@pytest.mark.study
def test_usps_accuracy_at_one_label_a_class():
    x, y = few_labels.usps()
    assert few_labels.accuracy(few_labels.methods(x, y)["Poisson"], y, per_class=1) >= 0.82
