import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxtl

GRID = {"z": [0.1, 0.2, 0.3], "a": [1e-9, 1.0]}


def table(values):
    """A sweep whose cells hold the given values."""

    def fn(values, *, z, a):
        return jax.tree.map(lambda v: v[(z * 10 - 0.5).astype(int), a.astype(int)], values)

    return jaxtl.sweep(fn, GRID)(values)


VALUES = np.array([[np.nan, 5.0], [2.0, 9.0], [3.0, 2.0]])


def test_selection_and_means():
    result = table(VALUES)
    assert result.sel(a=1).value.tolist() == [5, 9, 2]
    assert result.sel(a=1e-9, z=0.1 + 0.2).value == result.isel(z=-1, a=0).value == 3
    assert list(result.sel(z=0.2).grid) == ["a"]
    np.testing.assert_array_equal(result.mean("a").value, [np.nan, 5.5, 2.5])
    assert table(np.ones((3, 2))).mean(["a", "z"]).best() == ({}, 1)
    assert repr(result) == "SweepResult(axes={'z': 3, 'a': 2}, value=float32[3, 2])"


def test_best_skips_nan_and_takes_the_first_of_a_tie():
    assert table(VALUES).best() == (pytest.approx({"z": 0.2, "a": 1e-9}), 2)
    assert table(VALUES).best(maximize=True)[1] == 9
    assert table(VALUES + np.inf).best() == (pytest.approx({"z": 0.1, "a": 1}), np.inf)
    _, value = table({"u": VALUES, "v": -VALUES}).best(lambda value: value["v"])
    assert value == {"u": 9, "v": -9}


def test_best_with_no_usable_cell():
    result = table(VALUES * np.nan)
    with pytest.raises(ValueError, match="Every cell"):
        result.best()
    assert np.isnan(jax.jit(lambda r: r.best()[0]["z"])(result))


def test_records_go_into_a_frame():
    frame = pd.DataFrame(table({"loss": VALUES, "z": VALUES}).to_records())
    assert list(frame) == ["z", "a", "loss", "value.z"]
    assert frame.z.tolist() == [0.1, 0.1, 0.2, 0.2, 0.3, 0.3]
    np.testing.assert_array_equal(frame.loss, VALUES.ravel())
    folds = jaxtl.sweep(lambda *, fold: fold.sum(), {"fold": jnp.tri(2, dtype=bool)})()
    assert folds.to_records() == [{"fold": 0, "value": 1}, {"fold": 1, "value": 2}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.sel(z=0.25), "no z=0.25"),
        (lambda r: r.sel(a=1e-6), "no a=1e-06"),
        (lambda r: r.sel(tau=0.1), "no axis 'tau'"),
        (lambda r: r.mean(0), "no axis 0"),
        (lambda r: r.isel(z=3), "index for z is 3"),
        (lambda r: r.isel(z=-4), "index for z is -4"),
        (lambda r: r.best(), "2 arrays; pass score"),
        (lambda r: r.best(lambda value: value[0].T), "score has shape"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call(table((VALUES, VALUES)))


def test_a_ratio_cannot_be_averaged_by_its_parameters():
    result = jaxtl.sweep(jaxtl.fit_logistic_ratio, {"ridge": [0.1, 1.0]})([0.0, 1.0], [1.0, 2.0])
    with pytest.raises(TypeError, match="cannot be averaged"):
        result.mean("ridge")


def test_a_notebook_shows_a_short_escaped_table():
    result = jaxtl.sweep(lambda *, a: {"<b>": a / 2, "row": jnp.ones(3)}, {"a": np.arange(500.0)})()
    header, *rows = re.findall("<tr>(.*?)</tr>", result._repr_html_())
    assert header == "<th>a</th><th>&lt;b&gt;</th><th>row</th>" and len(rows) == 21
    assert rows[-1] == "<td>499</td><td>249.5</td><td>float32[3]</td>"
    assert (
        repr(result.isel(a=0)).startswith("SweepResult(axes={}") and result.isel(a=0)._repr_html_()
    )


def test_a_loss_beside_its_info_gets_readable_columns():
    def fit(*, ridge):
        return ridge, jaxtl.fit_iwls([0, 1], [0, 1], ridge=ridge).info

    (record,) = jaxtl.sweep(fit, {"ridge": [1.0]})().to_records()
    assert list(record) == ["ridge", "value", "info.converged", "info.num_steps", "info.residual"]


def test_class_ids_are_not_averaged():
    x, y, labeled = [-2.0, -1.9, 2.1, 2.0], [0, 0, 0, 1], np.array([True, False, False, True])

    def fit(*, ridge):
        return jaxtl.fit_self_training(x, y, labeled, num_classes=2, ridge=ridge)

    with pytest.raises(TypeError, match="class ids, which have no mean"):
        jaxtl.sweep(fit, {"ridge": [0.1, 1.0]})().mean("ridge")


def test_tables_are_searched_by_the_values_that_were_given():
    grid = {"a": [None, 0.5, 2], "b": np.logspace(-3, 0, 7)}
    result = jaxtl.sweep(lambda *, a, b: b * (a or 9), grid, static="a")()
    pairs = [(a, b) for a in grid["a"] for b in grid["b"]]
    assert [(row["a"], row["b"]) for row in result.to_records()] == pairs
    for a, b in pairs:
        assert result.to_xarray().sel(a=a, b=b).item() == pytest.approx(b * (a or 9))


def test_an_empty_fold_has_no_risk():
    def risks(*, fold):
        losses, task = np.ones(3), np.zeros(3, int)
        tasks = jaxtl.multitask_risk(losses, task, num_tasks=2, mask=fold)
        return jnp.stack([jaxtl.weighted_risk(losses, mask=fold), tasks])

    found = jaxtl.sweep(risks, {"fold": np.array([[1, 1, 0], [0, 0, 0]], bool)})().value
    np.testing.assert_array_equal(found, [[1, 1], [np.nan, np.nan]])


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: lambda r: jax.lax.map(f, jnp.stack([r, r])).mean()]
)
def test_a_fit_that_did_not_converge_is_not_chosen_though_it_is_not_returned(wrap):
    x = np.linspace(-1, 1, 20)

    def slope(ridge):
        return jaxtl.fit_logistic(x, x > 0, num_classes=2, ridge=ridge, max_steps=5).coef.sum()

    grid = {"ridge": [1e-9, 0.3, 1.0], "copy": [0, 1]}
    with pytest.warns(jaxtl.ConvergenceWarning, match="2 of the sweep's 6 cells"):
        result = jaxtl.sweep(lambda *, ridge, copy: wrap(slope)(ridge), grid)()
    assert result.value.argmax() == 0
    for part in (result, result.mean("copy"), result.isel(copy=1)):
        assert part.best(maximize=True)[0]["ridge"] == np.float32(0.3)
    np.testing.assert_array_equal(result.select("ridge", maximize=True).value, result.value[1])


def test_the_median_and_the_settings_that_select_chose():
    def loss(*, form, a, b):
        return jnp.where(b == 3, jnp.nan, (a - b) ** 2 + float(form == "low") * (1 - b))

    grid = {"form": ["high", "low"], "a": [0.1, 0.9, 2.2], "b": [0.0, 2.0, 3.0]}
    result = jaxtl.sweep(loss, grid)()
    np.testing.assert_allclose(result.median(["form", "a"]).value, np.median(result.value, (0, 1)))
    chosen = result.argbest(["a", "form"])
    np.testing.assert_array_equal(chosen.value["a"], [0.1, 2.2, np.nan])
    assert chosen.value["form"][:2].tolist() == ["high", "low"] and list(chosen.grid) == ["b"]
    assert result.sel(b=0).argbest("a", maximize=True).to_records()[0] == {"form": "high", "a": 2.2}
