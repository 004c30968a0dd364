import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import gaussian_kde, norm

import jaxtl
from tests.helpers import domains


def test_matches_a_mean_of_normal_densities_far_from_the_samples_too():
    (x, samples), width = domains(), np.array([0.3, 1.0, 2.0])
    x[0] = 40
    expected = logsumexp(norm.logpdf(x[:, None], samples, width).sum(axis=2), axis=1) - np.log(90)
    np.testing.assert_allclose(jaxtl.kde_log_density(x, samples, bandwidth=width), expected, 1e-5)


def test_the_default_is_scotts_rule_in_any_units():
    x, samples = (1e6 + 1e-3 * v[:, 0] for v in domains())
    expected = gaussian_kde(samples, 90**-0.2 * (89 / 90) ** 0.5).logpdf(x)
    np.testing.assert_allclose(jaxtl.kde_log_density(x, samples), expected, rtol=1e-4)


def test_density_weights_use_all_rows_and_survive_underflow():
    x, others = domains(d=300)
    squared = np.sum((x[:, None] - np.concatenate([x, others])) ** 2, axis=2)
    expected = np.exp(-squared / 200).sum(axis=1)
    weights = jaxtl.density_weights(x, others, bandwidth=10.0)
    np.testing.assert_allclose(weights, expected / expected.mean(), rtol=2e-4)


def test_density_weights_halve_the_slope_of_a_cubic():
    x, others = np.random.default_rng(0).normal(size=(2, 4000))
    slope = jaxtl.fit_iwls(x, x**3, weights=jaxtl.density_weights(x, others)).coef.item()
    assert slope == pytest.approx(1.5, abs=0.1)
