import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxtl
from benchmarks import cases
from benchmarks.few_labels.accuracy import with_prior
from tests.helpers import needs_data

X, Y = (v[:600] for v in load_digits(return_X_y=True))
LABELED, PRIOR = cases.draw_labels(Y, 1, 0), np.bincount(Y) / len(Y)


def propagate(**settings):
    return jaxtl.fit_label_propagation(jaxtl.knn_graph(X), Y, LABELED, lam=0, **settings)


def poisson(**settings):
    return jaxtl.fit_poisson_learning(jaxtl.knn_graph(X), Y, LABELED, **settings)


@pytest.mark.parametrize("fit", [propagate, poisson])
@pytest.mark.parametrize("prior", [PRIOR, np.arange(10) / 45])
def test_a_constant_for_each_class_gives_the_shares(fit, prior):
    found = fit(num_classes=10, class_prior=prior)
    np.testing.assert_allclose(np.bincount(found.labels) / len(Y), prior, atol=0.01)
    assert (
        np.ptp(np.asarray(found.scores - fit(num_classes=10).scores), axis=0).max()
        < 1e-6 * np.abs(found.scores).max()
    )


def test_bad_priors():
    for prior, message in (
        (PRIOR[1:], "a share for each of 10 classes"),
        (PRIOR * 2, "sum to 1"),
        (np.r_[-0.1, 1.1, np.zeros(8)], "class_prior has -0.1"),
    ):
        with pytest.raises(ValueError, match=message):
            poisson(num_classes=10, class_prior=prior)
    with pytest.raises(ValueError, match="pass num_classes too"):
        propagate(class_prior=PRIOR)


@needs_data
@pytest.mark.study
def test_usps():
    plain, matched = with_prior()[:2]
    assert matched >= plain + 2
