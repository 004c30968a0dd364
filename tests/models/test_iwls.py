import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import jaxtl
from benchmarks import cases
from benchmarks.work import relative_error
from tests.helpers import assert_gradients, needs_data, regression, with_junk_rows


def lstsq(x, y, weights, ridge=0.0):
    """The float64 solution of least norm, as slopes and an intercept."""
    x_mean, y_mean = (np.average(v, axis=0, weights=weights) for v in (x, y))
    root = np.sqrt(weights / len(x))
    design = np.vstack([(x - x_mean) * root[:, None], np.sqrt(ridge) * np.eye(x.shape[1])])
    coef = np.linalg.lstsq(design, np.pad((y - y_mean) * root, (0, x.shape[1])), rcond=1e-12)[0]
    return coef, y_mean - x_mean @ coef


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 1e-3, 10.0])
@pytest.mark.parametrize("units", [1.0, [1e-3, 1.0, 1e4, 30.0]])
def test_matches_scikit_learn(fit_intercept, ridge, units):
    x, y, w = regression()
    x, y = (x + 1) * units, np.column_stack([y, y**2])
    model = jaxtl.fit_iwls(x, y, weights=w, ridge=ridge, fit_intercept=fit_intercept)
    peer = Ridge(len(x) * ridge, fit_intercept=fit_intercept, solver="svd").fit(x, y, w)
    assert model.coef.dtype == np.float32
    np.testing.assert_allclose(model.coef, peer.coef_.T, rtol=5e-4)
    np.testing.assert_allclose(model.intercept, peer.intercept_, rtol=1e-4, atol=1e-5)
    assert relative_error(model.predict(x), peer.predict(x)) < 1e-5


def singular_design(kind):
    x, y, w = regression()
    if kind == "more features than rows":
        return np.random.default_rng(1).normal(size=(30, 80)), y[:30], w[:30]
    extra = {
        "one-hot": np.eye(4)[np.arange(len(x)) % 4],
        "constant": np.full((len(x), 2), [0.1, 0.0]),
        "duplicate": np.column_stack([2 * x[:, 0], x[:, 1] - x[:, 2]]),
    }
    return np.column_stack([x, extra[kind]]), y, w


@pytest.mark.parametrize("ridge", [0.0, 1e-9, 1e-6, 1e-3])
@pytest.mark.parametrize("kind", ["one-hot", "constant", "duplicate", "more features than rows"])
def test_singular_design_gets_the_least_norm_solution(kind, ridge):
    x, y, w = singular_design(kind)
    model = jaxtl.fit_iwls(x, y, weights=w, ridge=ridge)
    coef, intercept = lstsq(x, y, w, ridge)
    assert relative_error(model.coef, coef) < 1e-3
    assert relative_error(model.predict(x), x @ coef + intercept) < 1e-5


@pytest.mark.parametrize("ridge", [0.0, 1e-6, 1e-2])
def test_singular_design_in_mixed_units(ridge):
    x, y, w = regression()
    x = np.column_stack([x, x[:, :3], np.eye(2)[np.arange(len(x)) % 2]])
    x *= [1e-3, 1e4, 1, 1, 2e-3, 1e4, 1e4, 1, 1]
    units = x.std(axis=0) if ridge == 0 else 1  # Even float64 needs help to find the rank.
    coef, intercept = lstsq(x / units, y, w, ridge)
    model = jaxtl.fit_iwls(x, y, weights=w, ridge=ridge)
    assert relative_error(model.predict(x), x / units @ coef + intercept) < 1e-4


def test_ill_conditioned_design_keeps_its_weak_directions():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(3000, 1)) ** np.arange(1, 7)  # The Gram matrix has condition 1e8.
    y, w = np.sin(9 * x[:, 0]) + 0.01 * rng.normal(size=3000), rng.lognormal(size=3000)
    coef, intercept = lstsq(x, y, w)
    model = jaxtl.fit_iwls(x, y, weights=w)
    assert relative_error(model.coef, coef) < 2e-3
    assert relative_error(model.predict(x), x @ coef + intercept) < 1e-3


def test_design_at_the_edge_of_float32_is_reported():
    x, y, _ = regression()
    x[:, 1] = x[:, 0] + 6e-6 * x[:, 1]
    with pytest.warns(jaxtl.ConvergenceWarning, match="collinear"):
        assert not jaxtl.fit_iwls(x, y).info.converged


@pytest.mark.parametrize(("units", "offset"), [(1, 1e6), (1, 1.7e9), (1e-25, 0), (1e25, 0)])
def test_offsets_and_extreme_units_cost_no_accuracy(units, offset):
    x, y, w = regression()
    coef, intercept = lstsq(x, y, w)
    model = jaxtl.fit_iwls(x * units + offset, y, weights=w)
    assert relative_error(np.asarray(model.coef, float) * units, coef) < 1e-5
    assert relative_error(model.predict(x * units + offset), x @ coef + intercept) < 1e-5


def test_offset_in_y_leaves_the_slopes():
    x, y, w = regression()
    assert relative_error(jaxtl.fit_iwls(x, y + 1e7, weights=w).coef, lstsq(x, y, w)[0]) < 1e-5


def test_offset_survives_a_closure_under_jit():
    x, y, w = regression()
    far = x + 1e6
    fit = jax.jit(lambda w, mask: jaxtl.fit_iwls(far, y, weights=w, mask=mask).predict(far))
    coef, intercept = lstsq(x, y, w)
    assert relative_error(fit(w, np.ones(len(x), bool)), x @ coef + intercept) < 1e-5


def test_weights_on_a_distant_cluster():
    x, y, w = regression()
    x[:40] += 1000
    x[:40, 3], w[40:] = 7.0, 0
    assert relative_error(jaxtl.fit_iwls(x, y, weights=w).coef, lstsq(x, y, w)[0]) < 1e-3


def test_masked_rows_are_deleted_rows():
    x, y, w = regression()
    *padded, weights, mask = with_junk_rows(x, y, w)
    coef, _ = lstsq(x, y, w, 0.1)
    for fit in (jaxtl.fit_iwls, jax.jit(jaxtl.fit_iwls)):
        assert relative_error(fit(*padded, weights=weights, mask=mask, ridge=0.1).coef, coef) < 1e-5


def test_one_row():
    model = jaxtl.fit_iwls([[1.0, 2.0]], [3.0])
    np.testing.assert_allclose(model.predict([[5.0, 5.0]]), [3.0])


def test_batch_mixes_both_solvers_and_predicts_for_every_member():
    x, y, w = singular_design("one-hot")
    ridges = np.array([0.0, 1.0])
    models = jax.vmap(lambda ridge: jaxtl.fit_iwls(x, y, weights=w, ridge=ridge))(ridges)
    assert models.info.num_steps.tolist() == [2, 1]
    for i, ridge in enumerate(ridges):
        coef, intercept = lstsq(x, y, w, ridge)
        assert relative_error(models.predict(x)[i], x @ coef + intercept) < 1e-5
        assert models.intercept[i] == pytest.approx(intercept, rel=1e-4)


@pytest.mark.parametrize(("x64", "rtol"), [(False, 1e-3), (True, 1e-6)])
def test_gradients_match_differences_of_numpy(x64, rtol):
    x, y, w = regression()
    new = x[:5] + 1

    def reference(x, y, w, ridge):
        coef, intercept = lstsq(x, y, w, ridge)
        return np.sum((new @ coef + intercept) ** 2)

    def ours(x, y, w, ridge):
        return jnp.sum(jaxtl.fit_iwls(x, y, weights=w, ridge=ridge).predict(new) ** 2)

    with jax.enable_x64(x64):
        assert_gradients(ours, reference, (x, y, w, 0.1), rtol)


def test_gradients_on_a_singular_design():
    x, y, w = singular_design("one-hot")
    assert_gradients(
        lambda y, w: jnp.sum(jaxtl.fit_iwls(x, y, weights=w).coef ** 2),
        lambda y, w: np.sum(lstsq(x, y, w)[0] ** 2),
        (y, w),
        rtol=1e-3,
    )


def test_second_derivative():
    x, y, w = regression()
    ours = jax.jit(jax.hessian(lambda r: jaxtl.fit_iwls(x, y, weights=w, ridge=r).coef[0]))(0.5)
    low, middle, high = (lstsq(x, y, w, 0.5 + h)[0][0] for h in (-1e-3, 0, 1e-3))
    assert ours == pytest.approx((low - 2 * middle + high) / 1e-6, rel=1e-3)


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("name", ["school", "abalone", "california_housing", "wine_quality"])
def test_real_tables(name):
    data = cases.load(name)
    mask = np.isfinite(data["x"]).all(axis=1)
    x, y = data["x"][mask], data["y"][mask]
    coef, intercept = lstsq(x, y, np.ones(len(x)))
    model = jaxtl.fit_iwls(data["x"], data["y"], mask=mask)
    assert relative_error(model.predict(x), x @ coef + intercept) < 1e-4
