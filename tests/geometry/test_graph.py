import jax
import numpy as np
import pytest
import scipy.sparse

import jaxtl
from benchmarks.few_labels.peers import laplacian
from jaxtl import Graph
from tests.helpers import random_adjacency

A = random_adjacency(density=0.05) + np.diag(np.arange(40) % 3 == 0)
ENDS = np.nonzero(A)
BUILDERS = {
    "array": Graph.from_adjacency,
    "traced": jax.jit(Graph.from_adjacency),
    "scipy": lambda a: Graph.from_adjacency(scipy.sparse.csc_array(a)),
    "edges": lambda a: Graph.from_edges(*ENDS, a[ENDS], num_nodes=40),
    "repeated": lambda a: Graph.from_edges(
        *np.tile(ENDS, 2), np.tile(a[ENDS] / 2, 2), num_nodes=40
    ),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_every_builder_gives_the_symmetrised_graph(build):
    graph, f = build(A), np.random.default_rng(0).normal(size=(40, 3))
    np.testing.assert_allclose(graph.to_dense(), (A + A.T) / 2, rtol=1e-6)
    expected = 2 * np.trace(f.T @ laplacian(A) @ f)
    assert jaxtl.laplacian_penalty(f + 1e9, graph) == pytest.approx(expected, rel=1e-5)


def test_a_graph_with_no_edges():
    graph = Graph.from_adjacency(np.zeros((3, 3)))
    assert not graph.to_dense().any()
    assert jaxtl.laplacian_penalty([1, 2, 4], graph) == 0


def test_storage_is_linear_even_with_a_hub():
    n = 5000
    star = Graph.from_edges(np.zeros(n), np.arange(n), np.ones(n), num_nodes=n)
    assert sum(leaf.size for leaf in jax.tree.leaves(star)) < 25 * n


def test_a_large_batch_of_dense_graphs():
    rng = np.random.default_rng(0)
    a, f = rng.random((12, 300, 300)), rng.normal(size=(300, 2))
    labeled = np.arange(300) < 30

    def run(a):
        graph = Graph.from_adjacency(a)
        fit = jaxtl.fit_label_propagation(graph, f, labeled, lam=0.01)
        return jaxtl.laplacian_penalty(f, graph), fit.scores

    for one, penalty, scores in zip(a, *jax.jit(jax.vmap(run))(a), strict=True):
        assert penalty == pytest.approx(2 * np.trace(f.T @ laplacian(one) @ f), rel=1e-4)
        expected = np.linalg.solve(np.diag(labeled) + 0.02 * laplacian(one), labeled[:, None] * f)
        np.testing.assert_allclose(scores, expected, atol=2e-4)


def test_bad_traced_edges_give_nan():
    penalty = jax.jit(
        lambda ids, w: jaxtl.laplacian_penalty([0, 1], Graph.from_edges([0], ids, w, num_nodes=2))
    )
    assert penalty(np.array([1]), np.array([3.0])) == 3
    for node, weight in ((2, 3.0), (-1, 3.0), (1, -3.0), (0, -3.0)):
        assert np.isnan(penalty(np.array([node]), np.array([weight])))
