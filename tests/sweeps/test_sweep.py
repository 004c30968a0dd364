import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import jaxtl
from benchmarks.ratios.peers import rbf
from benchmarks.work import relative_error
from jaxtl._src.sweeps import memory
from tests.helpers import classification, compilations, regression, with_junk_rows

X, Y, RATIO = regression(n=60)
FOLDS = jaxtl.kfold_masks(None, 60, num_folds=3)
# Not in alphabetical order, which is how jit would sort a dict.
GRID = {"tau": [0.0, 0.3, 0.6, 1.0], "ridge": np.logspace(-3, 1, 5), "fold": FOLDS}


def trial(x, y, ratio, *, tau, ridge, fold):
    weights = jaxtl.flattened_weights(ratio, tau=tau)
    model = jaxtl.fit_iwls(x, y, weights=weights, mask=fold, ridge=ridge)
    return jaxtl.weighted_risk((model.predict(x) - y) ** 2, weights=ratio, mask=~fold)


@pytest.fixture(scope="module")
def expected():
    losses = np.zeros((4, 5, 3))
    for i, j, k in np.ndindex(losses.shape):
        train = np.asarray(FOLDS[k])
        model = Ridge(40 * GRID["ridge"][j]).fit(X[train], Y[train], RATIO[train] ** GRID["tau"][i])
        losses[i, j, k] = np.mean((RATIO * (model.predict(X) - Y) ** 2)[~train])
    return losses


@pytest.mark.parametrize("chunk", [None, {"ridge": 2}, {"tau": 1, "ridge": 99, "fold": 2}], ids=str)
def test_matches_a_loop_of_scikit_learn(expected, chunk):
    result = jaxtl.sweep(trial, GRID, chunk=chunk)(X, Y, RATIO)
    assert list(result.grid) == list(GRID)
    np.testing.assert_allclose(result.value, expected, rtol=1e-4)
    settings, loss = result.mean("fold").best()
    i, j = np.unravel_index(expected.mean(axis=2).argmin(), (4, 5))
    assert settings == pytest.approx({"tau": GRID["tau"][i], "ridge": GRID["ridge"][j]})
    assert loss == pytest.approx(expected[i, j].mean(), rel=1e-4)


def test_composes_with_jit_and_grad(expected):
    def best_loss(scale):
        result = jaxtl.sweep(trial, GRID)(X, scale * jnp.asarray(Y), RATIO)
        return result.mean("fold").best()[1], result

    gradient, result = jax.jit(jax.grad(best_loss, has_aux=True))(1.0)
    assert gradient == pytest.approx(2 * expected.mean(axis=2).min(), rel=1e-3)
    np.testing.assert_allclose(result.sel(tau=0.3).value, expected[1], rtol=1e-4)


def test_new_values_do_not_recompile():
    def fn(x, *, a, key):
        return a * x.sum() + jax.random.normal(key) - 7

    keys = jax.random.split(jax.random.key(0), 2)
    with compilations() as first:
        jaxtl.sweep(fn, {"a": [1.0, 2.0], "key": keys})(X)
    with compilations() as second:
        jaxtl.sweep(fn, {"a": [3.0, 4.0], "key": keys})(X + 1)
    assert [event["fun_name"] for event in first].count("jit(stage)") == 1
    assert not second


def test_work_is_shared_across_the_axes_it_ignores():
    def fn(x, *, width, b):
        return jaxtl.rbf_kernel(x, x, bandwidth=width).sum(axis=0)[0] * b

    program = str(jax.make_jaxpr(jaxtl.sweep(fn, {"b": np.ones(7), "width": np.ones(5)}))(X))
    assert "f32[5,60,60]" in program
    assert "7,60" not in program and "7,5,60" not in program


def test_chunk_bounds_memory():
    def memory(chunk):
        run = jaxtl.sweep(lambda x, *, a: jnp.sort(a * x)[9], {"a": np.arange(40.0)}, chunk=chunk)
        return jax.jit(run).lower(np.ones(10_000)).compile().memory_analysis().temp_size_in_bytes

    assert memory({"a": 2}) < memory(None) / 10


def spread(x, *, level, width):
    """Its kernel matrix is large, and depends on one axis only."""
    kernel = jaxtl.rbf_kernel(x, x, bandwidth=width)
    return level * jnp.sum((kernel.sum(axis=0) @ kernel) ** 2)


def test_the_chunk_that_a_refusal_advises_works(monkeypatch):
    x, grid = np.linspace(0, 1, 500), {"level": np.arange(50.0), "width": np.linspace(1, 2, 40)}
    monkeypatch.setattr(memory, "capacity", lambda devices: 2e7)
    with pytest.raises(ValueError, match=r"needs .* GiB .* pass chunk={'width': \d+}") as refusal:
        jaxtl.sweep(spread, grid)(x)
    chunk = ast.literal_eval(re.search("{.*}", str(refusal.value))[0])
    value = jaxtl.sweep(spread, grid, chunk=chunk)(x).value
    kernel = rbf(x, x, 2)
    assert value[1, -1] == pytest.approx(np.sum((kernel.sum(axis=0) @ kernel) ** 2), rel=1e-4)


@pytest.mark.parametrize(
    ("fn", "rows", "message"),
    [
        (spread, 10_000, "pass chunk="),
        (lambda x, *, level, width: width * jnp.outer(x, x), 10_000, "data and results alone"),
        (lambda x, *, level, width: jnp.sort(width * jnp.outer(x, x))[9, 9], 10**6, "one cell at"),
    ],
)
def test_terabytes_are_refused_before_anything_is_allocated(fn, rows, message):
    with pytest.raises(ValueError, match=message):
        jaxtl.sweep(fn, {"level": [1.0], "width": np.arange(1.0, 10_000)})(np.ones(rows))


@pytest.mark.parametrize("devices", [[], 4, ["cpu"], jax.devices()[:1] * 2], ids=str)
def test_bad_devices(devices):
    with pytest.raises((ValueError, TypeError), match="devices is"):
        jaxtl.sweep(trial, GRID, devices=devices)


def test_axes_of_keys_lists_and_pytrees():
    keys = [jax.random.key(i) for i in range(3)]
    grid = {"key": keys, "p": {"w": np.eye(2), "b": (5.0, 7.0)}, "n": range(4)}

    def fn(*, key, p, n):
        return jax.random.normal(key) + p["w"][0] + p["b"] + n.astype(float)

    result = jaxtl.sweep(fn, grid, chunk={"key": 2})()
    draws = np.array([jax.random.normal(key) for key in keys])
    expected = draws[:, None, None] + np.array([[6], [7]]) + np.arange(4)
    np.testing.assert_allclose(result.value, expected, rtol=1e-6)
    settings, value = result.best(maximize=True)
    assert fn(**settings) == pytest.approx(value) == expected.max()


def test_swept_models_predict_and_average():
    def fit(x, y, *, ridge, fold):
        return jaxtl.fit_iwls(x, y, mask=fold, ridge=ridge)

    result = jaxtl.sweep(fit, {"ridge": [0.0, 1.0], "fold": FOLDS})(X, Y)
    predictions = result.value.predict(X)
    single = fit(X, Y, ridge=1.0, fold=FOLDS[2]).predict(X)
    assert relative_error(predictions[1, 2], single) < 1e-5
    assert relative_error(result.isel(fold=-1).sel(ridge=1).value.predict(X), single) < 1e-5
    assert relative_error(result.mean("fold").value.predict(X), predictions.mean(axis=1)) < 1e-5


def test_unconverged_cells_warn_and_are_skipped():
    x, *_ = classification(2)

    def fit(x, *, ridge, repeat):
        model = jaxtl.fit_logistic(x, x[:, 0] > 0, num_classes=2, ridge=ridge, max_steps=12)
        return -model.coef[0, 1], model.info

    with pytest.warns(jaxtl.ConvergenceWarning, match="2 of the sweep's 6 cells"):
        result = jaxtl.sweep(fit, {"ridge": [0.0, 0.1, 1.0], "repeat": [0, 1]})(x).mean("repeat")
    assert result.value[0].argmin() == 0
    assert result.best()[0]["ridge"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("grid", "chunk", "message"),
    [
        (GRID | {"tau": [0.5, 2.0, 0.0]}, None, "tau is 2"),
        (GRID | {"ridge": [1.0, -1.0]}, None, "ridge is -1"),
        (GRID | {"ridge": 1.0}, None, r"grid\['ridge'\] has shapes"),
        (GRID | {"ridge": []}, None, r"grid\['ridge'\] has shapes"),
        (GRID | {"ridge": "a"}, None, r"grid\['ridge'\] is static, so pass a list"),
        (GRID | {"lam": [1.0]}, None, "unexpected keyword argument 'lam'"),
        ({}, None, "grid must map"),
        (GRID, {"alpha": 2}, "chunk names 'alpha'"),
        (GRID, {"tau": 0}, r"chunk\['tau'\] is 0"),
    ],
)
def test_bad_grids(grid, chunk, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxtl.sweep(trial, grid, chunk=chunk)(X, Y, RATIO)


@pytest.mark.parametrize(
    "fn",
    [
        lambda *, a, k: a * jaxtl.fit_kernel_features(X, num_features=k).bandwidth,
        lambda *, a, k: a * jnp.ones(k).sum(),
        lambda *, a, k: a if k > 2 else -a,
    ],
)
def test_a_static_setting_as_an_axis_is_named(fn):
    with pytest.raises(TypeError, match="uses k as a static value"):
        jaxtl.sweep(fn, {"a": [1.0, 2.0], "k": [2, 3]})()


def test_bad_data_is_named_on_a_later_call_too():
    run = jaxtl.sweep(trial, GRID)
    run(X, Y, RATIO)
    with pytest.raises(ValueError, match="ratio has -"):
        run(X, Y, -RATIO)


def test_masked_rows_may_hold_nan():
    def fn(x, y, valid, *, ridge):
        model = jaxtl.fit_iwls(x, y, mask=valid, ridge=ridge)
        return jaxtl.weighted_risk((model.predict(x) - y) ** 2, mask=valid)

    result = jaxtl.sweep(fn, {"ridge": [0.1]})(*with_junk_rows(X, Y))
    assert result.value[0] == pytest.approx(
        np.mean((Ridge(6).fit(X, Y).predict(X) - Y) ** 2), rel=1e-4
    )


@pytest.mark.parametrize("x", [X + 1e6, np.arange(60) + 2**40])
def test_data_that_narrowing_spoils_warns(x):
    with pytest.warns(UserWarning, match="argument 0 has an offset"):
        result = jaxtl.sweep(lambda x, *, a: a * x.mean(), {"a": [1.0]})(x)
    assert result.value[0] == pytest.approx(x.mean(), rel=1e-5)


def test_frames_whose_columns_differ_in_order_are_refused():
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="argument 1 has columns"):
        jaxtl.sweep(lambda s, t, *, a: a, {"a": [1.0]})(frame, frame[list("badc")])


def test_rbg_keys_do_not_depend_on_the_chunk():
    grid = {"key": jax.random.split(jax.random.key(0, impl="rbg"), 6)}
    draws = [
        jaxtl.sweep(lambda *, key: jax.random.normal(key), grid, chunk=chunk)().value
        for chunk in (None, {"key": 2})
    ]
    np.testing.assert_array_equal(*draws)
    assert len(set(draws[0].tolist())) == 6


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")],
)
def test_a_limit_on_an_enclosing_control_group_is_seen(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("12345\n")
    (tmp_path / "own").write_text(f"7:cpu:/x\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.capacity(jax.devices()[:1]) == 12345


def test_a_backend_that_reports_no_memory(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda self: None)
    assert jaxtl.sweep(lambda *, a: 3 * a, {"a": [1.0]})().value.tolist() == [3]
