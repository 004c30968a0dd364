import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import jaxtl
from benchmarks.ratios.peers import rbf
from tests.helpers import assert_gradients, domains


@pytest.mark.parametrize("d", [1, 3, 37])
@pytest.mark.parametrize("per_feature", [False, True])
def test_rbf_matches_scipy_despite_an_offset(d, per_feature):
    x, z = (v + 1e6 for v in domains(d=d))
    bandwidth = d**0.5 * (np.linspace(0.5, 2, d) if per_feature else 1)
    kernel = jaxtl.rbf_kernel(x, z, bandwidth=bandwidth)
    np.testing.assert_allclose(kernel, rbf(x, z, bandwidth), atol=1e-6)


@pytest.mark.parametrize("d", [1, 4, 25])
def test_a_narrow_kernel_on_a_long_range(d):
    x = np.arange(0, 30_000, 100.0)[:, None] * np.arange(1, d + 1)
    kernel = jaxtl.rbf_kernel(x, x + 1, bandwidth=d**0.5)
    np.testing.assert_allclose(kernel, np.exp(-0.5) * np.eye(300), atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("n", [2, 7, 8, 301])
@pytest.mark.parametrize("ties", [False, True])
def test_median_bandwidth_is_the_median_non_zero_distance(n, seed, ties):
    x = np.random.default_rng(seed).normal(size=(n, 2))
    if ties:
        x = np.vstack([x[1:].round(), [[9, 9]]])
    distances = pdist(x)
    assert jaxtl.median_bandwidth(x) == pytest.approx(np.median(distances[distances > 0]), rel=1e-5)


def test_median_bandwidth_of_equal_rows_and_of_a_periodic_table():
    assert jaxtl.median_bandwidth(np.ones((5, 2))) == 1
    assert jaxtl.median_bandwidth(np.tile([0.0, 3.0], 10_240)) == 3


def mmd(x_source, x_target, bandwidth, weights):
    b = weights / len(weights)
    ss, st, tt = (
        rbf(*pair, bandwidth) for pair in ((x_source,) * 2, (x_source, x_target), (x_target,) * 2)
    )
    return b @ ss @ b + tt.mean() - 2 * b @ st.mean(axis=1)


@pytest.mark.parametrize("n", [120, 3000])
def test_squared_mmd_and_its_gradients(n):
    args = *domains(n), 1.3, np.random.default_rng(0).uniform(0, 2, n)

    def ours(x_source, x_target, bandwidth, weights):
        return jaxtl.squared_mmd(x_source, x_target, bandwidth=bandwidth, weights=weights)

    assert ours(*args) == pytest.approx(mmd(*args), rel=1e-4)
    assert_gradients(ours, mmd, args, rtol=1e-3)


def test_default_bandwidth_and_its_gradients():
    def reference(x_source, x_target):
        pooled = np.vstack([x_source, x_target])
        width = pooled.std(axis=0) * np.median(pdist(pooled / pooled.std(axis=0)))
        return mmd(x_source, x_target, width, np.ones(len(x_source)))

    args = [x * [1e-3, 1, 1e4] for x in domains(20, 15)]
    assert jaxtl.squared_mmd(*args) == pytest.approx(reference(*args), rel=1e-4)
    assert_gradients(jaxtl.squared_mmd, reference, args, rtol=1e-3, step=1e-7)


def test_identical_samples_have_no_discrepancy_and_finite_gradients():
    x = domains()[0].round() * [1, 1, 0]
    value, gradient = jax.jit(jax.value_and_grad(jaxtl.squared_mmd))(x, x)
    assert 0 <= value < 1e-6
    assert np.isfinite(gradient).all()
