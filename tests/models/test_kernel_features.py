import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.ratios.peers import rbf
from tests.helpers import domains


def product(features, x, z):
    return np.asarray(features.transform(x)) @ np.asarray(features.transform(z)).T


@pytest.mark.parametrize("bandwidth", [0.3, 50.0, [1.0, 2.0, 0.5]])
def test_every_row_as_a_centre_reproduces_the_kernel(bandwidth):
    x, z = domains()
    x[1::2] = x[0]
    features = jaxtl.fit_kernel_features(x, num_features=500, bandwidth=bandwidth)
    assert features.transform(z).shape == (len(z), len(x))
    np.testing.assert_allclose(product(features, x, z), rbf(x, z, bandwidth), atol=2e-3)


def test_more_centres_approximate_better():
    x, _ = domains(n=400)
    fits = [jaxtl.fit_kernel_features(x, num_features=k, bandwidth=2.0) for k in (5, 80)]
    few, many = (np.abs(product(fit, x, x) - rbf(x, x, 2.0)).mean() for fit in fits)
    assert many < 1e-3 < few


def test_a_thousand_centres_of_a_singular_kernel():
    x = np.linspace(0, 1, 1000)
    features = jaxtl.fit_kernel_features(x, num_features=1000, bandwidth=5.0)
    np.testing.assert_allclose(product(features, x, x), rbf(x, x, 5.0), atol=2e-4)


def test_default_ignores_units_and_offsets():
    x, _ = domains()
    other = x * [1e-3, 1, 1e4] + [0, 1e6, 0]
    ours, theirs = (
        product(jaxtl.fit_kernel_features(v, num_features=20), v, v) for v in (x, other)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_key_draws_the_centres():
    x, _ = domains()
    keys = jax.numpy.stack([jax.random.key(seed) for seed in (1, 1, 2)])
    batch = jax.vmap(lambda key: jaxtl.fit_kernel_features(x, num_features=20, key=key))(keys)
    first, same, other = batch.transform(x)
    np.testing.assert_allclose(first, same, atol=1e-5)
    assert np.abs(first - other).max() > 0.1
