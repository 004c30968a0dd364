"""A monthly review of a model: its class and threshold, its own outputs, and each part."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics as reference

import jaxtl
from jaxtl._src.tables.assessing.outputs import rank_test
from jaxtl._src.tables.reading.inputs import Side
from jaxtl._src.tables.reading.parts import read_parts
from tests.helpers import compilations

N = 1000


def payments(seed, n=N, shift=0.0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"size": rng.normal(shift, 1, n), "channel": rng.choice(["shop", "web"], n)})
    return x, pd.Series(np.where(rng.random(n) < model(x), "fraud", "legit"))


def model(x):
    """The chance of fraud. It knows each level in one spelling."""
    return expit(2 * x["size"] + 3 * (x.channel == "web") - 3).to_numpy()


(X, Y), (T, TRUTH) = payments(0), payments(1)
P, Q = model(X), model(T)


def assess(target=T, **options):
    return jaxtl.assess(X, Y, P, target, model(target), **{"positive": "fraud"} | options)


def words(found):
    return " ".join(found.summary().split())


def test_the_class_and_the_threshold_are_those_of_the_business():
    found, fraud = assess(y_target=TRUTH, threshold=0.2), TRUTH == "fraud"
    for name, expected in {
        "error_rate": np.mean((Q >= 0.2) != fraud),
        "precision": reference.precision_score(fraud, Q >= 0.2),
        "recall": reference.recall_score(fraud, Q >= 0.2),
        "average_precision": reference.average_precision_score(fraud, Q),
    }.items():
        assert found.metrics[name].value == pytest.approx(expected, rel=1e-5), name
    assert "class is 'fraud', which is predicted at a threshold of 0.2" in words(found)
    assert np.abs(found.correct(T, Q) - Q).mean() < 0.05


def test_a_lone_column_is_of_the_class_that_its_name_says():
    named = [pd.Series(v, name="p_fraud") for v in (P, Q)]
    found = jaxtl.assess(X, Y, named[0], T, named[1])
    assert found.metrics["recall"].value == assess().metrics["recall"].value
    with pytest.raises(
        ValueError, match="positive is 'legit' but predicted_source is named 'p_fraud'"
    ):
        jaxtl.assess(X, Y, named[0], T, named[1], positive="legit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "scam"}, r"positive is 'scam'; pass one of \['fraud', 'legit'\]"),
        ({"threshold": 1.0}, r"threshold is 1; pass a value in \(0, 1\)"),
        ({"by": "month"}, r"by is 'month'; .* \['size', 'channel'\]"),
        ({"by": ["a", "b"]}, "by has shape"),
        ({"by": T["size"]}, "by has 1,000 parts, and the limit is 200"),
        ({"by": T.channel.where(T.index != 7)}, "by has None at row 7; give every row a part"),
        ({"by": T.channel[::-1]}, "by has the index of x_target in another order"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        assess(**options)


def test_dates_of_any_kind_go_by_month():
    days, kept = (
        pd.Series(pd.to_datetime(["2025-02-01", "2024-12-31", "2025-02-28"])),
        np.ones(3, bool),
    )
    for by in (
        days,
        days.to_numpy(),
        days.dt.date,
        days.astype(str),
        days.dt.to_period("M"),
        days.dt.tz_localize("Asia/Tokyo"),
    ):
        parts = read_parts(by, "x", None, kept)
        assert {k: v.tolist() for k, v in parts.items()} == {
            "2024-12": [0, 1, 0],
            "2025-02": [1, 0, 1],
        }
    assert list(read_parts(pd.Categorical([10, 9, 10]), "x", None, kept)) == [9, 10]


def test_levels_that_the_model_does_not_know_are_not_reliable():
    shouted = T.assign(channel=T.channel.str.upper())
    with pytest.warns(jaxtl.OverlapWarning, match="the predictions moved in a way that"):
        found = assess(shouted)
    moved = found.prediction_shift
    assert not found.reliable and not found.risk.reliable and found.shift.p_value > 0.05
    assert (moved.source_mean, moved.target_mean) == pytest.approx(
        (P.mean(), model(shouted).mean())
    )
    assert moved.p_value < 1e-6 and "not reliable" in words(found)[:200]


@pytest.mark.parametrize("shift", [0.0, 0.6])
def test_a_clean_sample_and_a_shift_that_explains_the_outputs_raise_no_alarm(shift):
    for seed in range(2, 7):
        found = assess(payments(seed, shift=shift)[0])
        assert found.reliable and (found.prediction_shift.p_value < 1e-3) == bool(shift)


def test_the_rank_test_holds_its_level_and_sees_spread():
    a, b = np.random.default_rng(0).normal(size=(2, 400, 200, 2))
    alarms = [
        np.mean(
            [
                rank_test(Side(x, None, None), Side(scale * z, None, None)).min() < 0.05
                for x, z in zip(a, b, strict=True)
            ]
        )
        for scale in (1, 1.5)
    ]
    assert 0.01 < alarms[0] < 0.08 and alarms[1] > 0.95


def test_the_verdict_comes_first():
    opening = " ".join(assess().summary().split("\n\n")[0].split())
    assert opening.startswith("On the target, the error rate is") and opening.count(". ") == 2
    assert "assumes that y given x is unchanged, so label about" in opening


@pytest.fixture(scope="module")
def year():
    x, y = payments(9, 12 * N)
    rng, month = np.random.default_rng(0), np.arange(12 * N) // N
    x["day"] = pd.to_datetime(
        {"year": 2025, "month": month + 1, "day": 1 + rng.integers(28, size=len(x))}
    )
    y = y.mask(
        (month >= 9) & (rng.random(len(x)) < 1 / 3), y.map({"fraud": "legit", "legit": "fraud"})
    )
    return assess(x, y_target=y.where(np.arange(len(x)) % N < 150), by="day"), x, y


def test_the_months_whose_labels_flipped_are_marked(year):
    found, x, y = year
    records = pd.DataFrame(found.to_records())
    errors = records[records.metric == "error_rate"].set_index("part")
    assert len(records) == 12 * 7 and (records.num_labels == 150).all()
    assert errors.worse[-3:].all()
    assert records[records.worse & (records.part < "2025-10")].part.nunique() <= 1
    assert errors.value["2025-01"] == pytest.approx(
        np.mean((model(x) > 0.5)[:150] != (y == "fraud")[:150])
    )
    assert "2025-10, 2025-11, 2025-12, so see what shifted" in words(found)


def test_parts_are_saved_and_drawn(year, tmp_path):
    found = year[0]
    jaxtl.save(tmp_path / "year.npz", found)
    assert jaxtl.load(tmp_path / "year.npz").to_records() == found.to_records()
    ax = jaxtl.plot.monitor(found, "log_loss")
    drawn = {dots.get_label(): dots.get_offsets() for dots in ax.collections}
    expected = [(i, part.metrics["log_loss"].value) for i, part in enumerate(found.parts.values())]
    np.testing.assert_allclose(drawn["worse than the source"], expected[9:])
    with pytest.raises(ValueError, match="metric is 'f1'; pass one of"):
        jaxtl.plot.monitor(found, "f1")
    with pytest.raises(ValueError, match="has no parts; pass by="):
        jaxtl.plot.monitor(found.parts["2025-01"])
    plt.close("all")


def test_parts_compile_nothing_and_a_small_one_says_so():
    assess(by=np.arange(N) % 2)
    with compilations() as compiled:
        assess(by=np.arange(N) % 3)
    found = assess(by=np.where(np.arange(N) < 3, 9, 0))
    assert not compiled and found.parts[0].reliable and not found.parts[9].reliable
    assert "too few rows" in words(found.parts[9]) and "9: " in words(found)


def test_a_segment_is_assessed_on_the_source_rows_that_are_like_it():
    for channel, part in assess(by="channel").parts.items():
        chances, risk = Q[T.channel == channel], part.risk
        truth = np.minimum(chances, 1 - chances).mean()
        assert risk.reliable and risk.low < truth < risk.high
        assert abs(risk.value - truth) < abs(risk.source_value - truth) / 2


@pytest.mark.slow
def test_adapt_predicts_at_its_threshold_and_checks_by_part():
    fit = jaxtl.adapt(X, Y, T, positive="fraud", threshold=0.2)
    np.testing.assert_array_equal(fit.predict(T) == "fraud", fit.predict_proba(T)[:, 0] >= 0.2)
    assert fit.prediction_shift.target_mean == pytest.approx(fit.predict_proba(T)[:, 0].mean())
    web = T.channel == "web"
    recall = fit.check(T, TRUTH, by="channel").parts["web"].metrics["recall"].value
    assert recall == pytest.approx(
        reference.recall_score(TRUTH[web], fit.predict(T[web]), pos_label="fraud")
    )
