import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import jaxtl
from benchmarks.covariate_shift.peers import logistic_regression
from benchmarks.work import relative_error
from tests.helpers import classification, compilations, regression, with_junk_rows

KEY = jax.random.key(3)
STRENGTHS, RIDGES = [0.0, 0.3, 1.0], [0.1, 1e-4, 3.0]
UNITS = np.array([1e-3, 1, 1e4, 1])


def brute_force(x, y, ratio, weightings, fit, loss):
    """The validation losses from one peer fit for each cell and fold, and a way to refit."""
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    weightings = [c / c.mean() for c in weightings]
    losses = np.zeros((len(weightings), len(RIDGES)))
    for train in np.asarray(jaxtl.kfold_masks(KEY, len(x), num_folds=5)):
        for i, j in np.ndindex(losses.shape):
            model = fit(z[train], y[train], weightings[i][train], RIDGES[j])
            losses[i, j] += np.mean(ratio[~train] * loss(model, z[~train], y[~train])) / 5
    i, j = np.unravel_index(losses.argmin(), losses.shape)
    return losses, (STRENGTHS[i], RIDGES[j]), weightings[i], fit(z, y, weightings[i], RIDGES[j]), z


def ridge_fit(x, y, weights, ridge):
    return Ridge(len(x) * ridge).fit(x, y, weights)


def squared_loss(model, x, y):
    return np.sum((model.predict(x) - y).reshape(len(x), -1) ** 2, axis=1)


@pytest.mark.parametrize("axis", ["tau", "alpha"])
def test_regression_matches_brute_force(axis):
    x, y, _ = regression(n=203)
    ratio = 3 * np.exp(x[:, 0]) * (x[:, 0] > -1)
    x = x * UNITS + [0, 1e6, 0, 0]
    if axis == "tau":
        weightings = [ratio**tau for tau in STRENGTHS]
    else:
        y = np.column_stack([y, -(y**2)])
        weightings = [ratio / ((1 - a) * ratio + a) if a else np.ones(203) for a in STRENGTHS]
    losses, best, weights, peer, z = brute_force(x, y, ratio, weightings, ridge_fit, squared_loss)
    grid = {f"{axis}s": STRENGTHS, "ridges": RIDGES}
    fit = jaxtl.fit_covariate_shift(x, y, x[:50], ratio=ratio, key=KEY, **grid)
    assert list(fit.cv.grid) == [axis, "ridge"]
    np.testing.assert_allclose(fit.cv.value, losses, rtol=1e-4)
    assert (fit.settings[axis], fit.settings["ridge"]) == pytest.approx(best)
    np.testing.assert_allclose(fit.weights, weights, rtol=1e-5)
    np.testing.assert_allclose(fit.source_ratio, ratio, rtol=1e-6)
    np.testing.assert_allclose(fit.model.coef, (peer.coef_ / x.std(axis=0)).T, rtol=1e-3)
    assert relative_error(fit.predict(x), peer.predict(z)) < 1e-5
    assert fit.diagnostics.max_weight == pytest.approx(weights.max(), rel=1e-5)


@pytest.mark.parametrize("kind", ["almost noiseless", "collinear"])
def test_validation_losses_stay_accurate(kind):
    x, y, ratio = regression(n=203)
    if kind == "collinear":
        x[:, 3] = x[:, 1] - x[:, 2]
    else:
        y = 100 * x.sum(axis=1) + 0.01 * y
    weightings = [ratio**tau for tau in STRENGTHS]
    losses, *_ = brute_force(x, y, ratio, weightings, ridge_fit, squared_loss)
    grid = {"taus": STRENGTHS, "ridges": RIDGES}
    fit = jaxtl.fit_covariate_shift(x, y, x[:50], ratio=ratio, key=KEY, **grid)
    np.testing.assert_allclose(fit.cv.value, losses, rtol=5e-3)


@pytest.mark.parametrize("num_classes", [2, 4])
def test_classification_matches_brute_force(num_classes):
    x, y, _ = classification(num_classes, n=203)
    ratio, x = np.exp(x[:, 0]), x * UNITS
    losses, best, _, peer, z = brute_force(
        x,
        y,
        ratio,
        [ratio**tau for tau in STRENGTHS],
        lambda x, y, weights, ridge: logistic_regression(x, y, weights=weights, ridge=ridge),
        lambda model, x, y: -model.predict_log_proba(x)[np.arange(len(y)), y],
    )
    options = {"taus": STRENGTHS, "ridges": RIDGES, "num_classes": num_classes}
    fit = jaxtl.fit_covariate_shift(x, y, x[:50], ratio=ratio, key=KEY, **options)
    np.testing.assert_allclose(fit.cv.value, losses, rtol=2e-3)
    assert (fit.settings["tau"], fit.settings["ridge"]) == pytest.approx(best)
    np.testing.assert_allclose(fit.model.predict_proba(x), peer.predict_proba(z), atol=1e-4)
    np.testing.assert_array_equal(fit.predict(x), peer.predict(z))

    y[y == 0] = 1
    y[7] = 0  # One fold now trains without this class.
    fit = jaxtl.fit_covariate_shift(x, y, x[:50], ratio=ratio, key=KEY, **options)
    assert np.isfinite(fit.cv.value).all()


def sample(seed=0):
    data = jaxtl.datasets.make_gaussian_shift(
        jax.random.key(seed), num_source=150, num_target=100, num_features=2
    )
    return [np.asarray(v, float) for v in (data.x_source, data.y_source, data.x_target)]


@pytest.mark.slow
def test_defaults_use_fit_ratio_and_ignore_units_and_offsets():
    x, y, x_target = sample()
    fit = jaxtl.fit_covariate_shift(x, y, x_target)
    np.testing.assert_array_equal(fit.source_ratio, jaxtl.fit_ratio(x, x_target).weights)
    odd_source, odd_target = (v * [1e-3, 1e4] + [1e3, 0] for v in (x, x_target))
    with compilations() as compiled:
        odd = jaxtl.fit_covariate_shift(odd_source, y, odd_target)
    assert not compiled
    assert relative_error(odd.predict(odd_target), fit.predict(x_target)) < 1e-4
    assert len(repr(fit)) < 300


@pytest.mark.slow
def test_masked_rows_are_deleted_rows():
    x, y, x_target = sample()
    *padded, mask = with_junk_rows(x, y)
    fit = jaxtl.fit_covariate_shift(*padded, x_target, mask=mask)
    expected = jaxtl.fit_covariate_shift(x, y, x_target)
    np.testing.assert_allclose(fit.cv.value, expected.cv.value, rtol=1e-3)
    assert relative_error(fit.predict(x_target), expected.predict(x_target)) < 1e-4
    assert not fit.weights[~mask].any()


def test_no_overlap_warns_and_stays_finite():
    x, y, x_target = sample()
    with pytest.warns(jaxtl.OverlapWarning):
        fit = jaxtl.fit_covariate_shift(x, y, x_target + 100)
    assert np.isfinite(fit.predict(x_target + 100)).all()


@pytest.mark.slow
def test_a_batched_result_works_like_its_members():
    samples = [sample(seed) for seed in range(3)]
    batch = jax.jit(jax.vmap(jaxtl.fit_covariate_shift))(*map(np.stack, zip(*samples, strict=True)))
    settings, _ = batch.cv.best()
    np.testing.assert_array_equal(settings["ridge"], batch.settings["ridge"])
    new = samples[0][2]
    for i, data in enumerate(samples):
        single = jaxtl.fit_covariate_shift(*data)
        assert relative_error(batch.predict(new)[i], single.predict(new)) < 1e-3
        assert relative_error(batch.cv.sel(tau=0.5).value[i], single.cv.sel(tau=0.5).value) < 1e-3


@pytest.mark.slow
def test_a_large_grid_holds_no_array_of_grid_by_rows_by_features():
    x, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((20_000, 64), (20_000,)))
    grid = {"taus": np.linspace(0, 1, 21), "ridges": np.logspace(-6, 1, 50)}
    job = jax.jit(lambda x, y, r: jaxtl.fit_covariate_shift(x, y, x, ratio=r, **grid))
    memory = job.lower(x, y, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 21 * 20_000 * 64 * 4


def test_probabilities_and_the_ratio_at_new_rows():
    x, ids, _ = classification(3)
    fit = jaxtl.fit_covariate_shift(x, ids, x + 0.5, num_classes=3)
    np.testing.assert_array_equal(fit.predict_proba(x), fit.model.predict_proba(x))
    np.testing.assert_allclose(fit.ratio(x), fit.source_ratio, rtol=1e-4)
    np.testing.assert_allclose(fit.ratio(x + 1), jaxtl.fit_ratio(x, x + 0.5).ratio(x + 1), 1e-4)


def test_any_fitted_ratio_plugs_in():
    class Own:
        def ratio(self, x):
            return np.exp(np.asarray(x)[:, 0] / 2)

    x, z = np.random.default_rng(0).normal(size=(2, 200, 3)) + np.array([0, 0.3])[:, None, None]
    y, mask = x[:, 0] ** 2, np.arange(200) > 0
    elsewhere, spoiled = jaxtl.fit_logistic_ratio(x[::-1], z), np.where(mask[:, None], x, np.nan)
    kmm = jaxtl.fit_kmm(x, z)
    for given, values in (
        (Own(), Own().ratio(x)),
        (kmm, kmm.weights),
        (elsewhere, elsewhere.ratio(x)),
    ):
        fit = jaxtl.fit_covariate_shift(spoiled, y, z, ratio=given, mask=mask)
        np.testing.assert_allclose(fit.source_ratio[1:], values[1:], rtol=1e-5)
    np.testing.assert_array_equal(fit.ratio(z), elsewhere.ratio(z))
    first, second = (jaxtl.estimate_risk(x, y, z, ratio=v).value for v in (Own(), Own().ratio(x)))
    assert first == second
