import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import pytz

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


def test_only_levels_of_one_row_or_past_the_limit_share_a_feature():
    table = pd.DataFrame({"town": [f"t{i}" for i in range(300) for _ in range(1 + 2 * (i < 280))]})
    encoder = jaxtl.fit_table_encoder(table)
    assert encoder.names[280:] == ("town is rare",)
    assert encoder.transform(table).sum(axis=0).tolist() == [3] * 280 + [20]
    assert len(jaxtl.fit_table_encoder(table, max_levels=9).names) == 10


NUMBERS = [f"{70 + i / 10}" for i in range(60)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_text_with_one_meaning_is_parsed(library):
    text = {
        "kg": ["?", "#DIV/0!", "refused", *NUMBERS[3:]],
        "at": ["n/a", *(f"1970-01-02T00:{i:02}" for i in range(1, 60))],
        "term": ["36 months", "60 months"] * 30,
        "doors": ["2", "3", "5more"] * 20,
    }
    encoder = jaxtl.fit_table_encoder(library(text))
    assert encoder.names[:5] == ("kg", "kg is missing", "at", "at is missing", "term = 36 months")
    assert "doors = 5more" in encoder.names
    x = encoder.transform(library(text))
    np.testing.assert_allclose(x[3:, 0], np.float64(NUMBERS[3:]))
    np.testing.assert_allclose(x[1:, 2], 1 + np.arange(1, 60) / 1440)
    assert x[:, 1].sum() == 3 and x[:, 3].sum() == 1
    assert encoder.transform(library(text | {"kg": [5.0] * 60}))[0, 0] == 5


def test_numbers_with_a_question_mark_in_one_table_or_among_objects():
    first, second = pd.DataFrame({"a": [1.0, 2.0]}), pd.DataFrame({"a": [3.5, "?"]})
    assert jaxtl.fit_table_encoder(first, second).transform(second).tolist() == [[3.5, 0], [2, 1]]
    assert jaxtl.fit_table_encoder(first).transform(pd.DataFrame({"a": ["?"]})).tolist() == [[1.5]]


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["75,3", "80", "81,25"] * 9, "'75,3'.*decimal="),
        (["950", "1,200"] * 9, "'1,200'.*thousands="),
        ([f"{i} kg" for i in range(12, 40)] * 3, "'12 kg'.*strip the unit"),
        ([f"${i}.50" for i in range(12, 40)] * 3, "'.12.50'.*strip the unit"),
        (["03/04/2024", "04/04/2024"] * 9, "'03/04/2024'.*to_datetime"),
        (["2024-02-30", "2024-02-03"], "'2024-02-30', which is no date"),
        ([*NUMBERS, "<0.5"], "numbers but also '<0.5'"),
    ],
)
def test_text_with_two_meanings_is_refused(library, cells, message):
    with pytest.raises(ValueError, match=f"Column 'v' of table 0.*{message}"):
        jaxtl.fit_table_encoder(library({"v": cells}))


def test_a_level_survives_a_round_trip_through_a_file():
    first = pd.DataFrame(
        {
            "ill": pd.Categorical([True, False]),
            "zip": ["02134", "10001"],
            "town": ["Zu\u0308rich", "Bern"],
        }
    )
    back = pd.DataFrame(
        {"ill": [True, False], "zip": [2134, 10001], "town": ["Z\u00fcrich", "bern"]}
    )
    encoder = jaxtl.fit_table_encoder(first)
    assert encoder.transform(back).tolist() == [[1, 0] * 3, [0, 1] * 3]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_the_same_instants_in_another_zone(library):
    times = pd.date_range("2020-03-01", periods=400, freq="5h", tz="America/New_York")
    own, other = (
        library(pd.DataFrame({"at": times.tz_convert(z)})) for z in (times.tz, "Asia/Kolkata")
    )
    encoder = jaxtl.fit_table_encoder(own, other)
    np.testing.assert_array_equal(encoder.transform(other), encoder.transform(own))
    np.testing.assert_allclose(
        encoder.transform(other)[:, 1], np.sin(times.hour * np.pi / 12), atol=1e-8
    )


def test_times_get_their_cycles_in_local_time():
    times = pd.date_range("2020-01-01", periods=100, freq="6h", tz="Asia/Tokyo")
    encoder = jaxtl.fit_table_encoder(table := pd.DataFrame({"at": times}))
    assert encoder.names[1::2] == ("at: time of day, sine", "at: day of week, sine")
    np.testing.assert_allclose(encoder.transform(table)[:4, 1], [0, 1, 0, -1], atol=1e-9)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([{"a": [1], "b": [2]}, {"a": [1]}], r"table 1 has no columns \['b'\]"),
        ([{"a": [1]}, {"a": ["one"]}], "'a' holds numbers in table 0 but text in table 1"),
        ([{"a": [1, "two"]}], "'a' of table 0 holds numbers and text"),
        ([{"id": [f"p{i}" for i in range(30)]}], "'id' of table 0 has different text in nearly"),
        ([{"a": [1, np.inf]}], "'a' of table 0 has inf at row 1"),
        ([{"a": []}], "table 0 is empty"),
    ],
)
def test_bad_tables(tables, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxtl.fit_table_encoder(*map(pd.DataFrame, tables))


def test_codes_of_which_a_few_have_letters_are_levels():
    codes = [*map(str, range(410, 440)), "250.8"] * 3 + ["V57", "E909"] * 2
    first, second = pd.DataFrame({"code": codes}), pd.DataFrame({"code": [410, 250.8]})
    encoder = jaxtl.fit_table_encoder(first, second)
    assert {"code = 410", "code = 250.8", "code = V57"} < set(encoder.names)
    np.testing.assert_array_equal(encoder.transform(second), encoder.transform(first)[[0, 30]])


@pytest.mark.parametrize(
    "zone", [None, "Europe/Paris", datetime.timezone(datetime.timedelta(hours=9))]
)
def test_a_time_with_an_offset_has_one_reading(zone):
    times = pd.date_range("2020-03-01", periods=99, freq="5h", tz=zone)
    encoder = jaxtl.fit_table_encoder(pd.DataFrame({"at": times}))
    as_text = jaxtl.fit_table_encoder(pd.DataFrame({"at": times.astype(str)}))
    cell = pd.Timestamp(text := "2020-03-05T06:00+09:00")
    clock = (cell if zone is None else cell.tz_convert(zone)).tz_localize(None)
    expected = encoder.transform({"at": clock})[0]
    assert expected[1] == pytest.approx(np.sin(clock.hour * np.pi / 12))
    other, fixed = "2020-03-05T06:00-04:00", cell.tz_convert(pytz.FixedOffset(540))
    for cells in (
        [text],
        [other, text],
        ["2020-03-05", text],
        [cell],
        [cell] * 2,
        [fixed],
        [fixed] * 2,
    ):
        for own in (encoder, as_text):
            np.testing.assert_allclose(
                own.transform(pd.DataFrame({"at": cells}))[-1], expected, atol=1e-8
            )


def test_one_row_of_a_cut_column():
    table = pd.DataFrame({"band": pd.cut([5, 25, 45, 7], [0, 18, 40, 65]), "n": 1})
    encoder = jaxtl.fit_table_encoder(table)
    for row in (table[1:2], table.iloc[1], table.iloc[1].to_dict()):
        np.testing.assert_array_equal(encoder.transform(row), encoder.transform(table)[1:2])
