"""More columns than rows."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import jaxtl
from benchmarks.covariate_shift.peers import logistic_regression
from benchmarks.work import relative_error
from tests.helpers import assert_gradients, domains

X, Z = domains(50, 40, 300, shift=0.15)
Y, RATIO = X[:, :30].sum(axis=1), np.exp(X[:, 0] / 2)


def standardized(x, like=X):
    return (x - like.mean(axis=0)) / like.std(axis=0)


@pytest.mark.parametrize("num_classes", [None, 2])
def test_the_main_call_is_the_fit_on_all_columns(num_classes):
    y = Y > 0 if num_classes else Y
    fit = jaxtl.fit_covariate_shift(X, y, Z, ratio=RATIO, num_classes=num_classes)
    ridge, weights = fit.settings["ridge"].item(), np.asarray(fit.weights, float)
    if num_classes:
        peer = logistic_regression(standardized(X), y, ridge=ridge, weights=weights)
        assert relative_error(fit.predict_proba(Z), peer.predict_proba(standardized(Z))) < 1e-3
    else:
        peer = Ridge(50 * ridge).fit(standardized(X), y, weights)
        assert relative_error(fit.predict(Z), peer.predict(standardized(Z))) < 1e-3


def test_the_ratios():
    both = np.vstack([X, Z])
    peer = logistic_regression(standardized(both, both), np.arange(90) >= 50, ridge=0.1)
    expected = 50 / 40 * np.exp(peer.decision_function(standardized(X, both)))
    assert relative_error(jaxtl.fit_logistic_ratio(X, Z, ridge=0.1).weights, expected) < 1e-3
    fit, new = jaxtl.fit_ratio(X, Z), domains(2000, 1, 300, seed=1)[0]
    assert np.corrcoef(np.log(fit.ratio(new)), new.sum(axis=1))[0, 1] > 0.4


def test_rows_that_any_hyperplane_could_separate_show_no_shift():
    for seed in range(3):
        fit = jaxtl.fit_ratio(*domains(50, 40, 300, seed, shift=0))
        assert jaxtl.effective_sample_size(fit.weights) > 40


@pytest.mark.study
def test_gradients_and_memory():
    def total(x, z):
        fit = jaxtl.fit_covariate_shift(x, Y, z, taus=1.0, ridges=1.0)
        return fit.predict(Z).sum()

    with jax.enable_x64():
        assert_gradients(total, total, [X, Z], rtol=2e-3, step=1e-6)
    x = np.ones((200, 5000), np.float32)
    program = jax.jit(jaxtl.fit_covariate_shift).lower(x, x[:, 0], x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**29
