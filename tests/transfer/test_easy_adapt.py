import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge

import jaxtl
from benchmarks.several_tasks import accuracy as several_tasks
from benchmarks.several_tasks import peers
from benchmarks.work import relative_error
from tests.helpers import needs_data, tasks


def problem(d=5, num_classes=None):
    """The stacked rows, source first, and a function that fits them."""
    x, y, task, weights = tasks((50, 10), d, num_classes=num_classes)
    x, y, task = (v[np.argsort(task, kind="stable")] for v in (x, y, task))

    def fit(**settings):
        return jaxtl.fit_easy_adapt(
            x[:50], y[:50], x[50:], y[50:], num_classes=num_classes, **settings
        )

    return x, y, task, weights, fit


@pytest.mark.parametrize("num_classes", [None, 3])
def test_equals_a_peers_fit_on_the_augmented_features(num_classes):
    x, y, task, _, fit = problem(num_classes=num_classes)
    model, lam = fit(lam=0.05, fit_intercept=False), 0.05
    z, z_target = (np.asarray(jaxtl.easy_adapt_features(x, t), float) for t in (task, 1))
    peer = LogisticRegression(C=1 / (4 * lam), tol=1e-10) if num_classes else Ridge(2 * lam)
    peer.set_params(fit_intercept=False).fit(z, y, peers.task_weights(task))
    method = "predict_proba" if num_classes else "predict"
    assert relative_error(getattr(model, method)(x, 1), getattr(peer, method)(z_target)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "num_unlabeled", "num_classes"),
    [(5, 30, None), (40, 30, None), (150, 30, None), (5, 30, 2)],
)
def test_agreement_matches_a_dense_solve(d, num_unlabeled, num_classes):
    x, y, task, weights, fit = problem(d, num_classes)
    others, new = np.split(np.random.default_rng(1).normal(size=(90, d)) + 0.3, [num_unlabeled])
    features, penalty = peers.shared_model(x, task, 2, lam=0.05)
    source, target = (features(others, np.full(len(others), m)) for m in (0, 1))
    gap = sparse.csr_matrix(source - target)
    for agreement in (0, 0.1, 100, 1e5):
        model = fit(lam=0.05, x_unlabeled=others, agreement=agreement, weights=weights)
        total = penalty + 2 * agreement * (gap.T @ gap).toarray() / len(others)
        design, shares = features(x, task), peers.task_weights(task, weights)
        if num_classes:
            w = peers.penalized_logistic(design, y, 2, shares, total)
            ours, exact = model.predict_proba(new, task), softmax(features(new, task) @ w, axis=1)
        else:
            w = peers.penalized_least_squares(design, y, shares, total)
            ours, exact = model.predict(new, task), features(new, task) @ w
        assert relative_error(ours, exact) < 1e-3, agreement


def test_hard_agreement_is_one_pooled_model():
    x, y, task, _, fit = problem()
    model = fit(lam=0.05, x_unlabeled=x[:30], agreement=1e8)
    # With equal tasks, w_0 is two thirds of w, and the penalty is 2 lam / 3.
    pooled = Ridge(4 * 0.05 / 3).fit(x, y, peers.task_weights(task))
    for domain in (0, 1):
        assert relative_error(model.predict(x, domain), pooled.predict(x)) < 1e-3


@needs_data
@pytest.mark.study
def test_office_caltech():
    ours, *baselines = several_tasks.office(num_trials=2, tuned=False)
    assert ours > max(baselines) + 1.8
    ours, *baselines = several_tasks.office(num_trials=1)
    assert ours > max(baselines)
