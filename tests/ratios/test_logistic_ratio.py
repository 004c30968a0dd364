import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from benchmarks.covariate_shift.peers import logistic_regression
from benchmarks.work import relative_error
from tests.helpers import assert_gradients, domains, with_junk_rows


def peer_weights(x_source, x_target, ridge):
    x = np.vstack([x_source, x_target])
    x, n = (x - x.mean(axis=0)) / x.std(axis=0), len(x_source)
    model = logistic_regression(x, np.arange(len(x)) >= n, ridge=ridge)
    return np.exp(model.decision_function(x[:n])) * n / len(x_target)


@pytest.mark.parametrize("ridge", [None, 0.0, 0.1])
def test_matches_scikit_learn(ridge):
    x_source, x_target = domains()
    fit = jaxtl.fit_logistic_ratio(x_source, x_target, ridge=ridge)
    expected = peer_weights(x_source, x_target, 0.5 / 210 if ridge is None else ridge + 1e-14)
    assert relative_error(fit.weights, expected) < 1e-4
    by_hand = np.exp(x_source @ np.asarray(fit.coef) + float(fit.intercept))
    assert relative_error(by_hand, expected) < 1e-4


@pytest.mark.parametrize(("n", "m"), [(40_000, 2000), (2000, 40_000)])
def test_recovers_the_gaussian_log_ratio_at_unequal_sizes(n, m):
    fit = jaxtl.fit_logistic_ratio(*domains(n, m, d=1, shift=1.0))
    assert fit.coef[0] == pytest.approx(1, abs=0.08)  # Three standard errors.
    assert fit.intercept == pytest.approx(-0.5, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "rtol"), [(False, 1e-3), (True, 1e-6)])
def test_gradients_match_differences_of_scikit_learn(x64, rtol):
    with jax.enable_x64(x64):
        assert_gradients(
            lambda s, t, ridge: jnp.sum(jaxtl.fit_logistic_ratio(s, t, ridge=ridge).weights ** 2),
            lambda s, t, ridge: np.sum(peer_weights(s, t, ridge) ** 2),
            (*domains(), 0.02),
            rtol,
            step=1e-4,
        )


@pytest.mark.slow
@pytest.mark.parametrize("rare", [False, True], ids=["by subsample", "by the fallback"])
def test_many_rows_reach_the_same_minimum(rare):
    source, target = domains(30_000, 5000, d=4)
    if rare:  # A column that the subsample hardly sees.
        source[:, 3], target[:, 3] = np.arange(30_000) < 9, np.arange(5000) < 1
    x, units = np.vstack([source, target]), np.array([1e-3, 1, 1e4, 1])
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    model = logistic_regression(z, np.arange(len(x)) >= 30_000, ridge=1e-6)
    padded, mask = with_junk_rows(source * units)
    fit = jaxtl.fit_logistic_ratio(padded, target * units, ridge=1e-6, mask=mask)
    expected = 6 * np.exp(model.decision_function(z[:30_000]))
    np.testing.assert_allclose(fit.weights[mask], expected, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, 30, 100])
def test_rows_of_a_rare_category_get_exact_weights(count):
    source, target = domains(60_000, 60_000, d=4)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        source[:, 3], target[:, 3] = (rng.permutation(60_000) < k for k in (count, count // 2))
        weights = jaxtl.fit_logistic_ratio(source, target).weights
        np.testing.assert_allclose(weights, peer_weights(source, target, 0.5 / 120_000), rtol=1e-3)


@pytest.mark.slow
def test_many_rows_have_gradients():
    source, target = domains(20_000, 20_000, d=1)

    def slope(shift):
        return jaxtl.fit_logistic_ratio(source, jnp.asarray(target) + shift).coef[0]

    expected = float(slope(0.05) - slope(-0.05)) / 0.1
    assert jax.jit(jax.grad(slope))(0.0) == pytest.approx(expected, rel=1e-2)
