import jax
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import Ridge

import jaxtl
from benchmarks.work import relative_error
from tests.helpers import regression


def wavy(seed, n=250):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 5))
    return x, np.sin(2 * x[:, 1]) + np.abs(x[:, 3]), 0.1 * rng.normal(size=n)


def test_with_no_centres_it_is_ridge_on_the_folds_of_kfold_masks():
    (x, y, w), key, groups = regression(), jax.random.key(1), np.arange(200) // 4
    model = jaxtl.fit_kernel_model(
        x, y, weights=w, groups=groups, ridge=0.1, num_centers=0, key=key
    )
    z = (x - x.mean(axis=0)) / x.std(axis=0)

    def peer(rows):
        return Ridge(0.1 * w.sum()).fit(z[rows], y[rows], w[rows]).predict(z)

    assert relative_error(model.predict(x), peer(w > 0)) < 1e-4
    for train in np.asarray(jaxtl.kfold_masks(key, 200, num_folds=5, groups=groups)):
        assert relative_error(model.held_out[~train], peer(train)[~train]) < 1e-4


def test_it_is_kernel_ridge_on_its_own_centres_in_its_own_metric():
    x, truth, noise = wavy(0)
    model = jaxtl.fit_kernel_model(x, y := truth + noise, ridge=1e-3)
    with jax.numpy_rank_promotion("allow"):
        u = np.asarray(
            model._squash.apply(np.float32(x - model.origin)) @ model._kernel.metric, float
        )
    centers = np.asarray(model._kernel.centers, float)[np.asarray(model._kernel.real)]

    def laplace(a, b):
        return np.exp(-np.sqrt(np.sum((a[:, None] - b) ** 2, axis=2) + 0.02**2) / 2)

    bumps = laplace(u, centers)
    kernel = bumps @ np.linalg.pinv(laplace(centers, centers)) @ bumps.T + u @ u.T / 4 + 100
    expected = kernel @ np.linalg.solve(kernel + 0.25 * np.eye(250), y - y.mean()) + y.mean()
    assert relative_error(model.predict(x), expected) < 3e-3


def test_it_learns_which_columns_matter():
    (x, truth, noise), (new, expected, _) = wavy(0), wavy(1)
    learnt, plain = (jaxtl.fit_kernel_model(x, truth + noise, num_rounds=k) for k in (4, 0))
    errors = [np.mean((model.predict(new) - expected) ** 2) for model in (learnt, plain)]
    assert errors[0] < 0.03 and errors[0] < errors[1] / 3
    assert learnt.relevance[1] + learnt.relevance[3] > 0.95


def test_copies_do_not_predict_each_other():
    x, _, noise = wavy(0, 64)
    rows = np.arange(250) % 64
    held_out = jaxtl.fit_kernel_model(x[rows], noise[rows]).held_out
    assert np.mean((held_out - noise[rows]) ** 2) > 0.7 * noise.var()


def test_probabilities_are_calibrated():
    (x, truth, _), (new, expected, _) = wavy(0, 1000), wavy(1, 1000)
    y = np.random.default_rng(2).random(1000) < expit(3 * truth - 2)
    p = np.asarray(jaxtl.fit_kernel_model(x, y, num_classes=2).predict_proba(new))[:, 1]
    assert np.abs(p - expit(3 * expected - 2)).mean() < 0.08
    for part in np.array_split(np.argsort(p), 5):
        assert p[part].mean() == pytest.approx(expit(3 * expected[part] - 2).mean(), abs=0.05)


@pytest.mark.slow
def test_many_rows_in_blocks():
    x, truth, noise = wavy(0, 30_000)
    model = jaxtl.fit_kernel_model(x, truth + noise, num_centers=128)
    few = jaxtl.fit_kernel_model(x[:1000], (truth + noise)[:1000], num_centers=128)
    held_out, fitted, from_few = (
        np.mean((found - truth) ** 2).item()
        for found in (model.held_out, model.predict(x), few.predict(x))
    )
    assert fitted < held_out < min(1.2 * fitted, from_few / 2)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 10, 40])
@pytest.mark.parametrize("size", [300, 1000, 1e5])
def test_a_far_subgroup_is_fitted_with_the_other_rows(count, size):
    rng = np.random.default_rng(count)
    x = rng.normal([100, 0], [5, 1], (1000, 2))
    x[:count, 0] = size
    y = 3 * x[:, 0] + rng.normal(size=1000)
    model = jaxtl.fit_kernel_model(x, y)
    assert model.info.converged
    np.testing.assert_allclose(model.predict(x[:count]), 3 * size, rtol=0.02)
