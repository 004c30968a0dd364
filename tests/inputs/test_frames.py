"""Each library's tables and columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxtl
from jaxtl._src.tables.reading.inputs import read_inputs
from tests.helpers import regression

X, Y, _ = regression(n=20, d=2)
every_library = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])


@every_library
def test_stacking_and_sweeping_keep_the_names(table):
    rows, swapped = table({"a": X[:, 0], "b": X[:, 1]}), table({"b": X[:, 1], "a": X[:, 0]})
    model = jaxtl.fit_iwls(*jaxtl.stack_tasks([(rows, Y), (rows, Y)])[:2])
    np.testing.assert_allclose(model.predict(rows), jaxtl.fit_iwls(X, Y).predict(X), atol=1e-5)
    run = jaxtl.sweep(lambda a, b, *, s: s * (a - b).sum(), {"s": [1.0]})
    for call in (lambda: model.predict(swapped), lambda: run(rows, swapped)):
        with pytest.raises(ValueError, match=r"has columns \['b', 'a'\]"):
            call()


@every_library
def test_labels_with_a_gap(table):
    column = table({"y": ["dog", None, "cat"]})["y"]
    ids, classes = jaxtl.encode_labels(column, labeled=[True, False, True])
    assert ids.tolist() == [1, -1, 0] and classes.tolist() == ["cat", "dog"]
    with pytest.raises(ValueError, match="at row 1"):
        jaxtl.encode_labels(column)


def test_a_lazy_table_is_refused():
    with pytest.raises(TypeError, match="x is a lazy table"):
        jaxtl.fit_iwls(pl.LazyFrame({"a": Y}), Y)


@pytest.mark.parametrize(
    "column",
    [
        np.ma.masked_array([1, 2, 3], [0, 1, 0]),
        pd.Series(pd.Categorical([1, None, 3])),
        pd.Series(pd.Categorical([True, None, False])),
        pd.Categorical([1, None, 3]),
        pl.Series([1, None, 3]),
        pa.array([1, None, 3]),
    ],
)
def test_a_missing_value_is_never_a_fill_value(column):
    with pytest.raises(ValueError, match="x has nan at row 1"):
        jaxtl.fit_iwls(column, [1.0, 2, 3])
    with pytest.raises(ValueError, match=r"y has .* at row 1"):
        jaxtl.encode_labels(column)


@every_library
def test_text_that_looks_like_numbers_is_named(table):
    for column in (["02139", "10001"], np.array([0, 1], "M8[ms]"), np.array([0, 1], "m8[ms]")):
        with pytest.raises(ValueError, match=r"columns \['zip'\].*fit_table_encoder"):
            jaxtl.fit_iwls(table({"a": [1.0, 2.0], "zip": column}), [1.0, 2.0])
    with pytest.raises(ValueError, match="holds text"):
        jaxtl.fit_iwls(np.array(["02139", 1.0], object), [1.0, 2.0])


def test_huge_labels_beside_a_gap_stay_distinct():
    labels = [2**53, None, 2**53 + 1]
    for y in (labels, pd.Series(labels, dtype="Int64"), pd.array(labels), pl.Series(labels)):
        assert jaxtl.encode_labels(y, labeled=[True, False, True])[0].tolist() == [0, -1, 1]


def test_unusual_leaves():
    risk = jax.jit(lambda task: jaxtl.multitask_risk([1.0], task, num_tasks=2))
    assert np.isnan(risk(jnp.array([0.5], jnp.bfloat16)))
    assert jaxtl.l2_penalty({"w": np.array([3 + 4j]), "key": jax.random.key(1)}) == 25


def test_a_record_batch_and_a_swept_model_know_their_columns():
    batch = pa.record_batch({"a": X[:, 0], "b": X[:, 1]})
    swept = jaxtl.sweep(
        lambda x, *, ridge: jaxtl.fit_iwls(x[1:], Y[1:], ridge=ridge), {"ridge": [0]}
    )
    for model in (jaxtl.fit_iwls(batch, Y), swept(batch).value):
        np.testing.assert_array_equal(model.predict(batch), model.predict(X))
        with pytest.raises(ValueError, match=r"has columns \['b', 'a'\]"):
            model.predict(batch.select(["b", "a"]))


def test_awkward_columns_read_as_plain_ones():
    plain = np.r_[np.full(100, np.nan), 2.0**60 + 2.0**20 * np.arange(4)]
    values = [None] * 100 + [int(v) for v in plain[100:]]
    known, y = ~np.isnan(plain), np.arange(104.0)
    for column in (
        pa.table({"x0": values}),
        pd.DataFrame({"x0": pd.Series(values, dtype=object)}),
        np.array([pd.NA] * 100 + values[100:]),
        [np.ma.array([v or 0], mask=v is None) for v in values],
    ):
        assert jaxtl.fit_iwls(column, y, mask=known).coef == pytest.approx(2.0**-20)
        with pytest.raises(ValueError, match="x has nan at row 0"):
            jaxtl.fit_iwls(column, y)
        if not isinstance(column, list):
            encoded = (jaxtl.fit_table_encoder(v).transform(v) for v in (column, plain))
            np.testing.assert_array_equal(*encoded)


def test_dates_among_objects_are_refused_and_a_long_cell_is_not_quoted():
    with pytest.raises(ValueError, match=r"text or times.*fit_table_encoder"):
        jaxtl.fit_iwls(np.array([np.datetime64("2020-01-01")] * 20, object), Y)
    with pytest.raises(ValueError, match="different text") as refusal:
        jaxtl.fit_table_encoder([["long " * 10_000 + str(i)] for i in range(100)])
    assert len(str(refusal.value)) < 300


def test_an_index_in_another_order_is_refused_and_a_default_one_is_by_position():
    x = pd.DataFrame({"a": [0.0, 1.0, 2.0, 4.0]}, index=[3, 1, 0, 2])
    y = 2 * x.a
    for same in (y, y.reset_index(drop=True), y.set_axis(list("wxyz"))):
        assert jaxtl.fit_iwls(x, same).coef[0] == pytest.approx(2)
    for call in (
        lambda v: jaxtl.fit_iwls(x, v),
        lambda v: jaxtl.fit_ratio(x.to_numpy(), x, target_weights=v),
        lambda v: jaxtl.weighted_risk(y, weights=v),
        lambda v: jaxtl.stack_tasks([(x, v)]),
        lambda v: jaxtl.sample_batch(None, (x, v), batch_size=2),
        lambda v: jaxtl.sweep(jaxtl.fit_iwls, {"ridge": [0.0]})(x, v),
    ):
        with pytest.raises(ValueError, match=r"has the index of .* in another order"):
            call(y[::-1])


@pytest.mark.parametrize("name", ["nse", "tocoo", "categories", "padded", "weights", "name"])
def test_a_column_may_have_the_name_of_an_attribute(name):
    x = pd.DataFrame({name: [0.0, 1.0, 3.0], "b": [1.0, 0.0, 0.0]})
    np.testing.assert_allclose(jaxtl.fit_iwls(x, x[[name]]).predict(x), x[[name]], atol=1e-5)
    np.testing.assert_array_equal(jaxtl.fit_table_encoder(x).transform(x), x)
    inputs = read_inputs({"x_source": x}, (2 * x[[name]], None), None)
    assert inputs.outcome.classes is None
