import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest

import jaxtl
from tests.helpers import compilations

X = np.linspace(1, 2, 5)
GRID = {"f": [jnp.sin, jnp.cos], "a": [1.0, 2.0, 3.0], "k": [2, 4], "seed": np.arange(4.0)}
EXPECTED = np.array(
    [
        [[[f(a * X[:k] + s).sum() for s in range(4)] for k in (2, 4)] for a in (1, 2, 3)]
        for f in (np.sin, np.cos)
    ]
)


def cell(x, *, f, a, k, seed):
    return f(a * x[:k] + seed).sum()


@pytest.fixture(scope="module")
def result():
    return jaxtl.sweep(cell, GRID, static="k")(X)


def test_static_axes_keep_their_places_and_labels(result, tmp_path):
    np.testing.assert_allclose(result.value, EXPECTED, atol=1e-5)
    i, j, k, s = map(int, np.unravel_index(EXPECTED.argmin(), EXPECTED.shape))
    assert result.best()[0] == {"f": GRID["f"][i], "a": j + 1, "k": 2 + 2 * k, "seed": s}
    assert result.to_records()[-1] | {"value": 0} == {
        "f": "cos",
        "a": 3,
        "k": 4,
        "seed": 3,
        "value": 0,
    }
    jaxtl.save(tmp_path / "sweep.npz", result)
    for found in (result.sel(f=jnp.cos), jaxtl.load(tmp_path / "sweep.npz").sel(f="cos")):
        np.testing.assert_array_equal(found.sel(k=4).value, result.value[1, :, 1])
    assert result.to_xarray().sel(f="cos", k=2, a=2, seed=1) == result.value[1, 1, 0, 1]
    with pytest.raises(ValueError, match=r"no f='tan'; choose from \['sin', 'cos'\]"):
        result.sel(f="tan")


def test_each_static_value_compiles_once_and_it_works_under_jit(result):
    with compilations() as compiled:
        jaxtl.sweep(cell, GRID | {"a": [3.0, 1.0, 2.0]}, static=["k"])(X + 1)
    assert not compiled
    np.testing.assert_allclose(
        jax.jit(jaxtl.sweep(cell, GRID, static="k"))(X).value, EXPECTED, atol=1e-5
    )
    only = jaxtl.sweep(lambda *, name: len(name), {"name": ["a", "bcd"]})()
    assert only.value.tolist() == [1, 3] and only.best(maximize=True)[0] == {"name": "bcd"}


def test_spreads(result):
    np.testing.assert_allclose(result.std("seed").value, EXPECTED.std(3, ddof=1), atol=1e-5)
    np.testing.assert_allclose(
        result.sem(["seed", "f"]).value, EXPECTED.std((0, 3), ddof=1) / 8**0.5, atol=1e-5
    )
    with pytest.raises(ValueError, match="'a' has one value"):
        jaxtl.sweep(lambda *, a: a, {"a": [1.0]})().sem("a")


def test_select_skips_nan_and_unconverged_cells():
    rng = np.random.default_rng(0)
    losses, ok = rng.random((2, 3, 4, 5)), rng.random((3, 4, 5)) < 0.7
    losses[0, 0, :, 0], ok[:, 2] = np.nan, False

    def trial(losses, ok, *, i, seed, j):
        info = jaxtl.Info(converged=ok[i, seed, j], num_steps=jnp.int32(1), residual=jnp.zeros(()))
        return {"validation": losses[0, i, seed, j], "test": losses[1, i, seed, j], "info": info}

    with pytest.warns(jaxtl.ConvergenceWarning):
        result = jaxtl.sweep(trial, {"i": range(3), "seed": range(4), "j": range(5)})(losses, ok)
    tuned = result.select(["j", "i"], lambda v: v["validation"])
    assert list(tuned.grid) == ["seed"] and tuned.value["info"].converged.tolist() == [1, 1, 0, 1]
    for seed in (0, 1, 3):
        best = np.nanargmin(np.where(ok[:, seed], losses[0, :, seed], np.nan))
        assert tuned.value["test"][seed] == pytest.approx(losses[1, :, seed].flat[best])
    assert np.isnan(tuned.value["test"][2]) and tuned.to_xarray()["info.converged"].dims == (
        "seed",
    )


def test_curves_with_bands(result):
    ax = jaxtl.plot.sweep(result.sel(k=2), matplotlib.figure.Figure().subplots(), over="seed")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["sin", "cos"]
    cells = EXPECTED[1, :, 0]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), cells.mean(axis=1), atol=1e-5)
    top = ax.collections[1].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(
        np.max(cells.mean(axis=1) + cells.std(axis=1, ddof=1) / 2), abs=1e-5
    )
    assert (
        "f = "
        in jaxtl.plot.sweep(result.sel(k=2, a=1, seed=0), ax.figure.add_subplot()).get_title()
    )


def test_errors_come_before_any_run():
    with pytest.raises(ValueError, match="static names 'z', which is no axis"):
        jaxtl.sweep(cell, GRID, static=["z"])
    with pytest.raises(ValueError, match=r"shapes \[\(2,\)\] at k=2 but \[\(3,\)\] at k=3"):
        jaxtl.sweep(lambda x, *, k: x[:k], {"k": [2, 3]}, static="k")(X)


@pytest.mark.parametrize(
    "values",
    [
        [(8,), (8, 8)],
        [{"a": 1}, {"a": 2}],
        [None, 0.5],
        [None],
        [2**31, 2**31 + 1],
        np.array([2**40]),
    ],
)
def test_an_axis_that_is_no_array_of_numbers_names_static(values):
    def length(*, v):
        return jnp.float32(len(repr(v)))

    with pytest.raises(ValueError, match=r"pass static=\['v'\]"):
        jaxtl.sweep(length, {"v": values})
    found = jaxtl.sweep(length, {"v": values}, static="v")()
    assert found.value.tolist() == [len(repr(v)) for v in np.array(values, object).tolist()]


@pytest.mark.parametrize("static", [(), "v"])
def test_a_long_range_is_refused_before_it_is_read(static):
    with pytest.raises(ValueError, match=r"grid\['v'\] has 200,000,000,000 values"):
        jaxtl.sweep(lambda *, v: v, {"v": range(2 * 10**11)}, static=static)
