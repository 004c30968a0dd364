import numpy as np
import pytest

import jaxtl
from benchmarks.few_labels.accuracy import usps
from benchmarks.few_labels.neighbors import edges, propagation_accuracy, recall, smooth
from jaxtl._src.geometry import neighbors
from tests.helpers import needs_data


@pytest.mark.parametrize(
    "load", [lambda: smooth(4500), pytest.param(usps, marks=[needs_data, pytest.mark.study])]
)
def test_most_edges_are_found_and_labels_spread_as_well(load, monkeypatch):
    monkeypatch.setattr(neighbors, "_ALWAYS_EXACT", 0)
    x, y = load()
    graph, exact = (jaxtl.knn_graph(x, approximate=flag) for flag in (True, False))
    assert 0.9 <= recall(x, edges(graph), len(x)) < recall(x, edges(exact), len(x))
    assert propagation_accuracy(graph, y) > propagation_accuracy(exact, y) - 1
    assert not np.any(graph._loops)
