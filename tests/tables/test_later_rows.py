"""A fit with a few target labels, what drives it, and rows that come after it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxtl
from benchmarks.tables import few_labels
from jaxtl._src.tables.reading.columns import Column
from jaxtl._src.tables.reading.ranges import Ranges
from tests.helpers import needs_data


def month(number, n=250, dearer=0.0):
    rng = np.random.default_rng(number)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(30 * number + rng.random(n) * 30, "D")
    x = pd.DataFrame({"day": days, "price": rng.normal(100 + dearer, 10, n)})
    x["room"], x["noise"] = rng.choice(["single", "suite"], n), rng.normal(size=n)
    y = 2 * x.price + 20 * (x.room == "suite") + 30 * (number > 0) + rng.normal(0, 4, n)
    return x, y


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    (x, y), (target, truth) = month(0), month(1)
    path = tmp_path_factory.mktemp("fit") / "fit.npz"
    jaxtl.save(
        path, jaxtl.adapt(x, y, target, y_target=truth.where(truth.index < 100)), keep_rows=True
    )
    return jaxtl.load(path)


def test_importance_is_each_columns_share_of_the_variance(fit):
    assert list(fit.importance)[:2] == ["price", "room"]
    assert sum(fit.importance.values()) == pytest.approx(1)
    assert (
        fit.importance["price"] == pytest.approx(0.8, abs=0.07) and fit.importance["noise"] < 0.01
    )


def test_a_date_that_moves_on_is_no_alarm(fit):
    x, y = month(2)
    found = fit.check(x)
    assert found.reliable and found.shift.p_value > 0.05 and "'day' moves on" in found.summary()
    error = np.mean((fit.predict(x) - y) ** 2)
    assert found.risk.low < error < found.risk.high < 40
    assert fit.check(x, y).risk.value == pytest.approx(error, rel=1e-4)


def test_check_names_what_changed(fit):
    x, y = month(3, dearer=8)
    x.loc[:24, "room"] = "loft"
    found = fit.check(x, y + 50)
    assert found.risk.low > 2000 and "'room' has new levels in 10.0%" in found.summary()
    assert f"to {x.price.mean():.3g}" in found.shift.changes[1]
    assert np.mean((found.correct(x, fit.predict(x)) - y - 50)[25:] ** 2) < 60
    with pytest.warns(jaxtl.OverlapWarning, match="'price' is about .*check its units"):
        assert not fit.check(x.assign(price=100 * x.price)).reliable
    with pytest.raises(ValueError, match=r"y has shape .* the data has 250 rows"):
        fit.check(x, y[:9])


def test_check_says_what_too_few_rows_cannot_show(fit):
    with pytest.warns(jaxtl.OverlapWarning, match="too few rows to compare"):
        found = fit.check(month(2, dearer=25)[0].nlargest(1, "price"))
    assert "Not tested: that takes 4 rows" in found.summary()
    assert fit.shift.changes[0].endswith("(not tested)") and "not" not in fit.shift.changes[1]


def test_a_row_is_predicted_alike_alone_and_among_others(fit):
    x = month(2)[0][:20]
    alone = np.concatenate([fit.predict(x[i : i + 1]) for i in range(20)])
    np.testing.assert_allclose(alone, fit.predict(x), rtol=1e-9)


def test_one_row_in_any_form(fit):
    x = month(2)[0]
    x.loc[0, "noise"] = np.nan
    row, expected = x.iloc[0], np.array(fit.predict_interval(x))[:, :1]
    for form in (x[:1], row, row.to_dict(), row[::-1], pl.from_pandas(x[:1])):
        np.testing.assert_allclose(fit.predict_interval(form), expected, rtol=1e-4)
    with pytest.raises(ValueError, match=r"no columns \['room'\]"):
        fit.predict(row.drop("room"))
    with pytest.raises(ValueError, match=r"'day' of x holds several values"):
        fit.predict(x.to_dict("list"))
    with pytest.warns(jaxtl.OverlapWarning, match="'price' is about"):
        fit.predict({**row, "price": 10_000})


@pytest.mark.slow
def test_later_labels_of_a_classifier():
    (x, y), (target, _), (new, truth) = month(0), month(1), month(2)
    fit = jaxtl.adapt(x, np.where(y > 210, "Dear", "Cheap"), target)
    labels = np.where(truth > 210, "dear ", "cheap")
    wrong = np.mean((fit.predict(new) == "Dear") != (truth > 210))
    assert fit.check(new, labels).risk.value == pytest.approx(wrong)
    with pytest.raises(ValueError, match="class 'free' at row 0, which the fit does not know"):
        fit.check(new, ["free", *labels[1:]])


@pytest.mark.slow
def test_labels_bear_out_another_instrument():
    x, target = np.random.default_rng(0).normal(size=(2, 1000, 3))
    y, truth = (np.sin(3 * v[:, 0]) + v[:, 1] * v[:, 2] for v in (x, target))
    read = target * [2, 0.5, 1] + [1, 0.5, -1]
    fit = jaxtl.adapt(
        x, y, read, y_target=np.where(np.arange(1000) < 40, truth, np.nan), align=True
    )
    assert fit.reliable
    assert np.mean((fit.predict(read) - truth) ** 2) < truth.var() / 5


@needs_data
@pytest.mark.study
@pytest.mark.parametrize("name", ["hotel_rate_later", "king_county_seattle", "gas_drift_batches"])
def test_a_hundred_labels_beat_their_plain_uses(name):
    pytest.importorskip("lightgbm")
    ratios, _, covered, _ = np.mean([few_labels.measure(name, seed) for seed in (1, 2)], axis=0)
    assert ratios < 1 and covered > 0.85


@pytest.mark.parametrize("count", [3, 19])
def test_a_few_labels_refute_the_risk(fit, count):
    x, y = month(2)
    few = y.where(y.index < count)
    assert fit.check(x, few).reliable
    with pytest.warns(jaxtl.OverlapWarning, match=f"errors on the {count} labelled target rows"):
        found = fit.check(x, few + 24)
    assert not found.reliable and not found.risk.reliable
    assert found.risk.value == pytest.approx(np.mean((fit.predict(x) - few - 24) ** 2), rel=1e-4)


def test_five_of_the_fits_own_rows_are_too_few(fit):
    with pytest.warns(jaxtl.OverlapWarning, match="False: the target has too few rows"):
        assert "classifier" not in fit.check(month(1)[0][:5]).summary()


def test_check_leaves_out_empty_rows_and_a_total(fit):
    x, y = month(2)
    total = pd.DataFrame({"room": ["Total"], "price": x.price.sum()})
    sheet = pd.concat([x, total]).reset_index(drop=True).reindex(range(300))
    found = fit.check(sheet, y.reindex(sheet.index).fillna(y.sum()))
    assert found.risk.value == fit.check(x, y).risk.value
    assert "left out as empty or a total: 50" in found.summary()


@pytest.mark.parametrize("zeros", [0, 0.5, 0.97])
@pytest.mark.parametrize("draw", ["normal", "lognormal", "standard_cauchy", "poisson"])
def test_other_units_are_seen_whatever_the_zeros_and_tails(draw, zeros):
    rng = np.random.default_rng(0)
    values = getattr(rng, draw)(size=(22, 300)) * (rng.random((22, 300)) >= zeros)
    codes = jaxtl.fit_table_encoder(values[0])._codes
    ranges = Ranges.of(codes, [tuple(values[:2])], np.array([True]), np.array([False]))
    for new in values[2:]:
        same, *others = (
            ranges.check(codes, [Column("numbers", new * v)])[1] for v in (1, 1e-3, 1e3)
        )
        assert not same and all(others)
