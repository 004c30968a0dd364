import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxtl

DAY = datetime.date(1970, 1, 1)
COLUMNS = {
    "age": [30.0, None, 50.0, 40.0],
    "sex": ["Male", " male", None, "Female"],
    "ill": [True, False, None, True],
    "seen": [DAY, None, DAY + datetime.timedelta(2), DAY + datetime.timedelta(4)],
    "wait": [datetime.timedelta(hours=h) for h in (0, 6, 12, 24)],
}
EXPECTED = {
    "age": [30, 40, 50, 40],
    "age is missing": [0, 1, 0, 0],
    "sex = Male": [1, 1, 0, 0],
    "sex = Female": [0, 0, 0, 1],
    "sex is missing": [0, 0, 1, 0],
    "ill": [1, 0, 1, 1],
    "ill is missing": [0, 0, 1, 0],
    "seen": [0, 2, 2, 4],
    "seen is missing": [0, 1, 0, 0],
    "wait": [0, 0.25, 0.5, 1],
}
LIBRARIES = pd.DataFrame, pl.DataFrame, pa.table, lambda d: pd.DataFrame(d).convert_dtypes()


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_kind_with_gaps_from_every_library(library, tmp_path):
    jaxtl.save(tmp_path / "encoder.npz", jaxtl.fit_table_encoder(library(COLUMNS)))
    encoder = jaxtl.load(tmp_path / "encoder.npz")
    assert encoder.names == tuple(EXPECTED)
    for other in LIBRARIES:
        reordered = other(dict(reversed(COLUMNS.items())) | {"extra": [{"a": 1}] * 4})
        np.testing.assert_array_equal(encoder.transform(reordered).T, list(EXPECTED.values()))


def test_categories_new_levels_and_a_column_that_one_table_lacks():
    first = pd.DataFrame({"code": pd.Categorical([7, 9, None]), "note": ["a", "b", "a"]})
    second = pd.DataFrame({"code": [9.0, 3.0], "note": np.nan})
    encoder = jaxtl.fit_table_encoder(first, second)
    assert encoder.names[:4] == ("code = 9", "code = 7", "code = 3", "code is missing")
    new = pd.DataFrame({"code": [7, 5], "note": ["B ", "z"]})
    assert encoder.transform(new).tolist() == [[0, 1, 0, 0, 0, 1, 0], [0] * 7]


def test_rare_levels_share_a_feature():
    table = pd.DataFrame({"town": [f"t{i}" for i in range(60) for _ in range(2 + (i < 48))]})
    encoder = jaxtl.fit_table_encoder(table)
    assert encoder.names[48:] == ("town is rare",)
    assert encoder.transform(table).sum(axis=0).tolist() == [3] * 48 + [24]


def test_times_get_their_cycles_in_local_time():
    times = pd.date_range("2020-01-01", periods=100, freq="6h", tz="Asia/Tokyo")
    encoder = jaxtl.fit_table_encoder(table := pd.DataFrame({"at": times}))
    assert encoder.names[1::2] == ("at: time of day, sine", "at: day of week, sine")
    np.testing.assert_allclose(encoder.transform(table)[:4, 1], [0, 1, 0, -1], atol=1e-9)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([{"a": [1], "b": [2]}, {"a": [1]}], r"table 1 has no columns \['b'\]"),
        ([{"a": [1]}, {"a": ["1"]}], "'a' holds numbers in table 0 but text in table 1"),
        ([{"a": [1, "two"]}], "'a' of table 0 holds numbers and text"),
        ([{"id": [f"p{i}" for i in range(30)]}], "'id' of table 0 has different text in nearly"),
        ([{"a": [1, np.inf]}], "'a' of table 0 has inf at row 1"),
        ([{"a": []}], "table 0 is empty"),
    ],
)
def test_bad_tables(tables, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxtl.fit_table_encoder(*map(pd.DataFrame, tables))
