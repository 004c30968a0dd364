import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import jaxtl
from benchmarks.cases import draw_labels
from benchmarks.few_labels import accuracy as few_labels


def test_reaches_a_fixed_point_as_tight_as_scikit_learns_and_votes():
    x, y = few_labels.digits()
    labeled = draw_labels(y, 30, seed=0)
    model = jaxtl.fit_cluster_labels(x, y, labeled, num_classes=10, num_clusters=20)
    squared = cdist(x, model.centers, "sqeuclidean")
    members = squared.argmin(axis=1)
    for cluster, center in enumerate(model.centers):
        np.testing.assert_allclose(center, x[members == cluster].mean(axis=0), atol=1e-5)
        votes = np.bincount(y[labeled & (members == cluster)], minlength=10)
        assert votes[model.cluster_labels[cluster]] == votes.max()
    assert squared.min(axis=1).sum() < 1.02 * KMeans(20, n_init=4, random_state=0).fit(x).inertia_
    np.testing.assert_array_equal(model.predict(x), model.cluster_labels[members])


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1, 1e9), (1e-25, 0), (1e25, 0)])
def test_ties_and_clusters_with_no_label(unit, offset):
    x = offset + unit * np.array([0, 1, 3, 100, 101, 102, 130, 131, 132])
    y = np.array([0, 2, np.nan, 1, 1, 0, np.nan, np.nan, np.nan])
    model = jaxtl.fit_cluster_labels(x, y, ~np.isnan(y), num_classes=3, num_clusters=3)
    assert model.predict(x).tolist() == [2, 2, 2, 1, 1, 1, 1, 1, 1]


def test_more_clusters_than_distinct_rows():
    x = np.arange(9) % 2
    model = jaxtl.fit_cluster_labels(x, x + 1, np.arange(9) < 2, num_classes=3, num_clusters=3)
    assert model.info.converged and model.predict(x).tolist() == (x + 1).tolist()
