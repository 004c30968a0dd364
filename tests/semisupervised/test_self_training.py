import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import SelfTrainingClassifier

import jaxtl
from benchmarks.cases import draw_labels
from tests.helpers import classification


@pytest.mark.parametrize("threshold", [0.6, 0.8, 1.0])
@pytest.mark.parametrize("num_classes", [2, 3])
def test_matches_scikit_learn(num_classes, threshold):
    x, y, _ = classification(num_classes, n=150)
    labeled = draw_labels(y, 6, seed=0)
    base = LogisticRegression(solver="newton-cg", tol=1e-9)
    if threshold < 1:
        peer = SelfTrainingClassifier(base, threshold=threshold, max_iter=None)
        labels = peer.fit(x, np.where(labeled, y, -1)).transduction_
        assert peer.n_iter_ > 2
    else:
        peer, labels = base.fit(x[labeled], y[labeled]), np.where(labeled, y, -1)
    model = jaxtl.fit_self_training(
        x, np.where(labeled, y, np.nan), labeled, num_classes=num_classes, threshold=threshold
    )
    np.testing.assert_array_equal(model.labels, labels)
    np.testing.assert_allclose(model.predict_proba(x), peer.predict_proba(x), atol=1e-3)
    assert model.info.converged


def test_stopping_short_warns():
    x, y, _ = classification(2, n=150)
    labeled = draw_labels(y, 6, seed=0)
    with pytest.warns(jaxtl.ConvergenceWarning):
        model = jaxtl.fit_self_training(x, y, labeled, num_classes=2, threshold=0.6, max_steps=1)
    np.testing.assert_array_equal(model.labels, np.where(labeled, y, -1))
