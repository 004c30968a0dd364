import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

import jaxtl
from benchmarks.covariate_shift.peers import logistic_regression
from benchmarks.work import relative_error
from jaxtl import fit_posterior_ratio
from tests.helpers import assert_gradients, classification, with_junk_rows

by_classes = pytest.mark.parametrize("num_classes", [2, 3])


def problem(num_classes, n=200, d=6, seed=0):
    """Target rows, labels, weights, and a log-linear source with its coefficients."""
    x, y, weights = classification(num_classes, n, d, seed)
    coef = np.random.default_rng(seed + 1).normal(size=(d, num_classes)) / (d / 6) ** 0.5
    coef[:, 0] *= num_classes > 2
    return x, y, weights, log_softmax(x @ coef + np.arange(num_classes), axis=1), coef


def exact_coef(x, y, log_probs, ridge, l1, source_coef, weights=1.0):
    """By L-BFGS-B in float64, on the positive and negative parts of ``coef + source_coef``."""
    (n, d), c = x.shape, log_probs.shape[1]
    free, x = np.arange(c) >= (c == 2), x - x.mean(axis=0)

    def objective(v):
        plus, minus = v[:-c].reshape(2, d, c)
        coef = free * (plus - minus - source_coef)
        logs = log_softmax(log_probs + x @ coef + v[-c:], axis=1)
        error = (np.exp(logs) - np.eye(c)[y]) * np.reshape(weights, (-1, 1)) / n
        slope = free * (x.T @ error + 2 * ridge * coef)
        value = (
            -np.mean(weights * logs[np.arange(n), y]) + ridge * np.sum(coef**2) + l1 * v[:-c].sum()
        )
        return value, np.concatenate(
            [(l1 + slope).ravel(), (l1 - slope).ravel(), error.sum(axis=0)]
        )

    bounds = [(0, None)] * (2 * d * c) + [(None, None)] * c
    options = {"ftol": 0, "gtol": 1e-12, "maxiter": 20_000}
    v = minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).x
    return np.subtract(*v[:-c].reshape(2, d, c)) - source_coef


@by_classes
def test_a_log_linear_source_and_no_penalty_give_the_target_mle(num_classes):
    x, y, weights, log_probs, _ = problem(num_classes)
    model = fit_posterior_ratio(x, y, log_probs, ridge=0, weights=weights)
    peer = logistic_regression(x, y, ridge=1e-12, weights=weights)
    assert relative_error(model.predict_proba(x, log_probs), peer.predict_proba(x)) < 1e-4


def test_no_correction_returns_the_source():
    x, y, _, log_probs, _ = problem(3)
    model = fit_posterior_ratio(x, y, log_probs, ridge=1e9, fit_intercept=False)
    np.testing.assert_allclose(model.predict_proba(x, log_probs), np.exp(log_probs), atol=1e-6)
    np.testing.assert_array_equal(model.predict(x, log_probs), log_probs.argmax(axis=1))


@pytest.mark.slow
@by_classes
@pytest.mark.parametrize(("n", "d"), [(200, 6), (20, 60)])
def test_l1_matches_a_bound_constrained_solver_with_exact_zeros(num_classes, n, d):
    for seed, (ridge, l1) in enumerate([(1e-2, 0.05), (1e-3, 0.1), (1e-2, 1e-3), (1e-2, 0.0)]):
        x, y, weights, log_probs, coef = problem(num_classes, n, d, seed)
        for given in (0 * coef, coef):
            settings = {"ridge": ridge, "l1": l1, "source_coef": given, "weights": weights}
            ours, exact = (
                fit_posterior_ratio(x, y, log_probs, **settings).coef,
                exact_coef(x, y, log_probs, **settings),
            )
            assert relative_error(ours, exact) < 1e-3
            np.testing.assert_array_equal(ours + given == 0, exact + given == 0)


def test_l1_with_source_coef_selects_the_targets_features():
    rng = np.random.default_rng(0)
    x, source = rng.normal(size=(200, 6)), np.array([2.0, 0, 2, 0, 0, 0])
    y = (x[:, 0] * 2 - x[:, 1] * 2 + rng.logistic(size=200) > 0).astype(int)
    logits = np.column_stack([np.zeros(200), x @ source])
    model = fit_posterior_ratio(x, y, logits, ridge=0, l1=0.08, source_coef=source)
    assert np.flatnonzero(model.coef[:, 1] + source).tolist() == [0, 1]


def test_mixed_units_and_offsets_with_l1():
    x, y, _, log_probs, _ = problem(3)
    units = np.logspace(-3, 4, 6)
    plain = fit_posterior_ratio(x, y, log_probs, ridge=0, l1=1e-9).predict_proba(x, log_probs)
    moved = fit_posterior_ratio(x * units + 1e6, y, log_probs, ridge=0, l1=1e-9)
    assert relative_error(moved.predict_proba(x * units + 1e6, log_probs), plain) < 1e-3


@by_classes
@pytest.mark.parametrize("l1", [0, 0.01])
def test_a_source_that_is_certain_and_often_wrong(num_classes, l1):
    x, y, _, log_probs, coef = problem(num_classes)
    certain = np.where(log_probs == log_probs.max(axis=1, keepdims=True), 0, -np.inf)
    model = fit_posterior_ratio(x, y, certain, ridge=1e-3, l1=l1)
    assert np.isfinite(model.logits(x, certain)).all()
    assert (
        relative_error(model.coef, exact_coef(x, y, certain.clip(-30), 1e-3, l1, 0 * coef)) < 1e-3
    )


def test_a_class_with_no_target_row_is_not_ruled_out():
    x, y, _, log_probs, _ = problem(3)
    model = fit_posterior_ratio(x, y % 2, log_probs)
    chances = model.predict_proba(x.mean(axis=0, keepdims=True), log_probs[:1])
    np.testing.assert_allclose(chances, softmax(log_probs[:1], axis=1), atol=1e-5)


def test_masked_rows_are_deleted_rows():
    x, y, _, log_probs, _ = problem(3)
    *padded, mask = with_junk_rows(x, y, log_probs)
    masked, plain = fit_posterior_ratio(*padded, mask=mask), fit_posterior_ratio(x, y, log_probs)
    assert relative_error(masked.logits(x, log_probs), plain.logits(x, log_probs)) < 1e-4


def test_separable_rows_with_no_penalty_are_reported():
    x, _, _, log_probs, _ = problem(2)
    with pytest.warns(jaxtl.ConvergenceWarning, match="raise ridge"):
        fit_posterior_ratio(x, x[:, 0] > 0, log_probs, ridge=0)


@pytest.mark.slow
def test_gradients_match_differences_of_the_exact_fit():
    x, y, _, log_probs, coef = problem(3)

    def ours(x, log_probs, ridge, l1, coef):
        model = fit_posterior_ratio(x, y, log_probs, ridge=ridge, l1=l1, source_coef=coef)
        return (model.coef**2).sum()

    def reference(x, *rest):
        return (exact_coef(x, y, *rest) ** 2).sum()

    assert_gradients(ours, reference, [x, log_probs, 0.02, 0.05, coef], rtol=2e-3, step=1e-3)
