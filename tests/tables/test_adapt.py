import io
import threading
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import threadpoolctl
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import benchmarks.cases
import jaxtl
from benchmarks.tables import accuracy, cases, peers
from jaxtl._src.base.warning_types import warn
from jaxtl._src.tables.fitting.importance import importance
from jaxtl._src.tables.host import on_the_host
from tests.helpers import needs_data


def clinic(seed, shift=0.0, n=250):
    """A raw table, its labels, and the labels without their noise."""
    rng = np.random.default_rng(seed)
    age, dose, smokes = rng.normal(shift, size=n), rng.normal(size=n), rng.random(n) < 0.4
    truth = 1e6 + age**2 + 2 * smokes + np.sin(2 * dose)
    table = {"age <b>": 50 + 10 * age, "dose": np.where(rng.random(n) < 0.05, np.nan, dose)}
    table["smokes"] = np.where(smokes, "yes", "no")
    return pd.DataFrame(table), truth + 0.3 * rng.normal(size=n), truth


(X, Y, _), (T, Y_TARGET, TRUTH) = clinic(0), clinic(1, shift=0.6)


def error(fit, target=T, truth=TRUTH):
    return np.mean((fit.predict(target) - truth) ** 2)


def grades(y):
    return np.array(["low", "mid", "high"])[np.digitize(y - 1e6, [1, 2.5])]


@pytest.fixture(scope="module")
def fit():
    return jaxtl.adapt(X, Y, T)


def test_a_good_model_that_knows_its_error(fit):
    assert error(fit) < 0.5 * min(np.mean((p - TRUTH) ** 2) for p in peers.predictions(X, Y, T))
    assert fit.reliable and fit.info.converged and fit.classes is None
    assert fit.risk.low < error(fit, truth=Y_TARGET) < fit.risk.high < 2 * fit.risk.value
    new, y, _ = clinic(2, 0.6, n=1000)
    low, high = fit.predict_interval(new)
    assert 0.86 < np.mean((low <= y) & (y <= high)) < 0.97
    assert np.median(high - low) < np.ptp(np.quantile(y, [0.05, 0.95])) / 2
    assert sum(record["share"] for record in fit.candidates) == pytest.approx(1)
    assert {"linear", "kernel on directions, weighted"} < {
        record["name"] for record in fit.candidates
    }


def test_the_summary(fit):
    text, page = fit.summary(), fit._repr_html_()
    for words in (
        f"'age <b>' (importance {fit.importance['age <b>']:.0%})",
        f"mean {X['age <b>'].mean():.3g} to ",
        "assumes that y given x is unchanged",
        f"{fit.risk.value:.4g}",
    ):
        assert words in " ".join(text.split())
    assert "age &lt;b&gt;" in page and "<b>" not in page and "'dose' (imp" not in text
    assert "Reliable" not in text and "The task is regression" in text
    assert "Levels: 'smokes' (2)" in text and "With gaps: 'dose' (" in text


def test_saving_other_libraries_and_the_users_tables(fit, tmp_path):
    jaxtl.save(tmp_path / "fit.npz", fit)
    loaded = jaxtl.load(tmp_path / "fit.npz")
    assert loaded.summary() == fit.summary()
    np.testing.assert_array_equal(loaded.predict_interval(T), fit.predict_interval(T))
    other = jaxtl.adapt(pl.from_pandas(X), pl.Series(Y), pl.from_pandas(T[T.columns[::-1]]))
    np.testing.assert_array_equal(other.predict(T), fit.predict(T))
    pd.testing.assert_frame_equal(X, clinic(0)[0])


def test_classes_in_their_own_terms_with_unlabelled_rows():
    labels = pd.Series(grades(Y)).where(np.arange(250) >= 10)
    fit = jaxtl.adapt(X, labels, T)
    new, y, _ = clinic(2, 0.6, n=1000)
    assert fit.classes.tolist() == ["high", "low", "mid"] and "(10 with no label" in fit.summary()
    wrong, sets = np.mean(fit.predict(new) != grades(y)), fit.predict_set(new, coverage=0.95)
    assert fit.risk.low < wrong < min(fit.risk.high, 0.2)
    assert np.mean(sets[fit.classes == grades(y)[:, None]]) > 0.92 and sets.sum(axis=1).mean() < 1.7
    np.testing.assert_allclose(fit.predict_proba(new).sum(axis=1), 1)


def test_a_few_target_labels_find_a_change_in_y_given_x(fit):
    unchanged = error(fit)
    changed = 3 + T["age <b>"].to_numpy() / 10 - 5
    fit = jaxtl.adapt(X, Y, T, y_target=np.where(np.arange(250) < 30, Y_TARGET + changed, np.nan))
    assert error(fit, truth=TRUTH + changed) < 1.2 * unchanged
    unaware = np.mean(changed**2)
    assert fit.risk.low < error(fit, truth=Y_TARGET + changed) < fit.risk.high
    assert fit.risk.value < unaware / 10 and fit.risk.high < unaware / 4


@pytest.mark.parametrize("num_labels", [0, 30])
def test_a_source_that_misleads_gets_less_say(num_labels):
    site = np.array(["north", "south", "west"])[np.arange(250) % 3]
    y, known = (
        np.where(site == "west", 2e6 + 4 - Y, Y),
        np.where(np.arange(250) < num_labels, Y_TARGET, np.nan),
    )
    told, blind = (jaxtl.adapt(X, y, T, y_target=known, source_domains=v) for v in (site, None))
    assert error(told) < min(0.4, error(blind)) and "'west' mislead" in told.summary()


def test_the_users_estimators_join_and_are_not_saved(tmp_path):
    y = X["age <b>"].to_numpy() ** 3 * (X.smokes == "yes").to_numpy()
    cubic = make_pipeline(PolynomialFeatures(4), LinearRegression())
    fit = jaxtl.adapt(X, y, T, estimators=[cubic])
    assert sum(record["share"] for record in fit.candidates if "Pipeline" in record["name"]) > 0.9
    assert not hasattr(cubic[-1], "coef_")
    with pytest.raises(TypeError, match=r"holds scikit-learn estimators.*fit without estimators"):
        jaxtl.save(tmp_path / "fit.npz", fit)
    forest = jaxtl.adapt(X, grades(Y), T, estimators=[RandomForestClassifier(20, random_state=0)])
    assert np.mean(forest.predict(T) != grades(Y_TARGET)) < 0.2


@pytest.mark.slow
def test_groups_and_survey_weights():
    rows = np.arange(250) % 50
    x = X.iloc[rows].assign(dose=X.dose.to_numpy()[rows] + np.arange(250) * 1e-5)
    with warnings.catch_warnings(action="ignore"):
        grouped, plain = (jaxtl.adapt(x, Y[rows], T, groups=v) for v in (rows.astype(str), None))
        alone = jaxtl.adapt(X[:50], Y[:50], T).risk.source_value
    # The near copies are found without their ids too.
    assert min(grouped.risk.source_value, plain.risk.source_value) > 0.7 * alone
    assert "held out by groups" in grouped.summary()
    spoiled = np.where(np.arange(250) < 50, 1e9, Y)
    weighted = jaxtl.adapt(X, spoiled, T, source_weights=900.0 * (spoiled < 1e9))
    assert error(weighted) == pytest.approx(error(jaxtl.adapt(X[50:], Y[50:], T)), rel=0.1)


@pytest.mark.slow
def test_columns_that_give_the_domain_away(fit):
    x = X.assign(site="A", row=np.arange(250), lab=Y + np.sin(np.arange(250)))
    target = T.assign(site="B", row=np.arange(250, 500), lab=np.nan)
    target.loc[:5, "smokes"] = "pipe"
    found = jaxtl.adapt(x, Y, target)
    assert found.reliable and error(found, target[6:], TRUTH[6:]) < 1.25 * error(
        fit, T[6:], TRUTH[6:]
    )
    for words in ("'site' alone separates", "'row' alone", "'pipe'", "100% in the target"):
        assert words in found.summary()


def test_with_no_overlap_it_follows_a_trend_and_says_so():
    far = T.assign(dose=T.dose + 8)
    with pytest.warns(jaxtl.OverlapWarning, match="separates the domains.*y_target.*align=True"):
        fit = jaxtl.adapt(X.dropna(), (2 * X.dose + Y % 0.1)[X.dose.notna()], far.dropna())
    assert not fit.reliable and not fit.risk.reliable and "'dose' alone" in fit.summary()
    assert error(fit, far.dropna(), 2 * far.dose.dropna() + 0.05) < 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_target": T.drop(columns="dose")}, r"x_target has no columns \['dose'\]"),
        (
            {"x_source": X.assign(y=Y), "x_target": T.assign(y=Y_TARGET)},
            "'y' of x_source is y_source",
        ),
        (
            {"x_source": X.assign(y=Y), "y_source": pd.Series(Y, name="y")},
            "'y' of x_source is y_source",
        ),
        ({"y_source": ["ill"] * 250}, "only one class, 'ill'"),
        ({"y_source": np.arange(250) % 2}, "just two numbers.*classify=True"),
        ({"y_source": grades(Y), "classify": False}, "y_source .*classify=True"),
        ({"y_source": Y[1:]}, r"y_source has shape \(249,\) but the data has 250"),
        ({"y_target": Y[:9]}, r"y_target has shape \(9,\)"),
        ({"y_source": np.full(250, np.nan)}, "y_source is missing in every row"),
        ({"x_target": T.rename(columns=str.upper)}, "if its 'AGE <B>' is 'age <b>', rename it"),
        ({"x_target": pd.read_csv(io.StringIO(T.to_csv(sep=";", index=False)))}, "sep=';'"),
        ({"x_source": pd.read_csv(io.StringIO(X.to_csv(sep="\t", decimal=",")))}, "sep='.t'"),
        ({"x_source": pd.read_csv(io.StringIO("Clinic,,\n" + X.to_csv(index=False)))}, "header="),
        ({"x_target": pd.read_csv(io.StringIO("Clinic\n" + T.to_csv(index=False)))}, "header="),
        ({"y_source": pd.Series(Y).sort_values()}, "y_source has the index of x_source in another"),
        ({"y_target": pd.Series(Y)[::9]}, r"250 rows; pass y_target.reindex\(x_target.index"),
        ({"x_target": T[:0]}, "x_target is empty"),
        ({"estimators": [LogisticRegression()]}, "pass a scikit-learn regressor"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxtl.adapt(**{"x_source": X, "y_source": Y, "x_target": T} | changes)


@needs_data
@pytest.mark.study
@pytest.mark.parametrize(
    ("name", "limit"),
    [("airfoil", 0.7), ("abalone, adults to infants", 0.88), ("wine, white to red", 1.15)],
)
def test_against_the_peers(name, limit):
    with warnings.catch_warnings(action="ignore"):
        ours, *others, _ = np.mean(
            [accuracy.errors(cases.NINE[name], seed) for seed in range(3)], axis=0
        )
    assert ours <= limit * min(others)


def test_copies_of_a_row_do_not_flatter_an_estimator():
    x, y = pd.concat([X[:125]] * 2), np.tile(np.random.default_rng(9).normal(size=125), 2)
    fit = jaxtl.adapt(x, y, T, estimators=[KNeighborsRegressor(1)])
    assert min(record["validation_loss"] for record in fit.candidates) > y.var() / 2


@pytest.mark.study
def test_boosted_trees_join_on_a_long_table(tmp_path):
    rng = np.random.default_rng(0)
    x, target = rng.normal(size=(2, 4000, 5)) + np.array([0, 0.3])[:, None, None]
    y, truth = (np.sign(np.sin(3 * v[:, :3])).sum(axis=1) for v in (x, target))
    x, target, y = pd.DataFrame(x), pd.DataFrame(target), y + 0.3 * rng.normal(size=4000)
    fit = jaxtl.adapt(x, y, target)
    assert max(fit.candidates, key=lambda record: record["share"])["name"] == "boosted trees"
    assert error(fit, target, truth) < 1.1 * np.mean(
        (peers.predictions(x, y, target)[1] - truth) ** 2
    )
    jaxtl.save(tmp_path / "fit.npz", fit)
    np.testing.assert_array_equal(
        jaxtl.load(tmp_path / "fit.npz").predict(target), fit.predict(target)
    )


@pytest.mark.slow
def test_far_cells_are_real_if_their_labels_follow_them():
    rng = np.random.default_rng(0)
    x, target = rng.normal([100, 0], [5, 1], (2, 1000, 2))
    y = 3 * x[:, 0] + rng.normal(size=1000)
    x[:3, 0] = target[:10, 0] = 1000
    few = jaxtl.adapt(x, y, target)
    rising = few.predict(np.c_[[100, 110, 120, 300, 1000, 1e6], np.zeros(6)])
    assert np.all(np.diff(rising) >= 0) and rising[1] < rising[-1] < 360
    assert error(few, target[10:], 3 * target[10:, 0]) < 0.1
    assert "13 values far from all its others" in few.summary()
    x[:10, 0] = 1000  # Enough to learn their own level from.
    found = jaxtl.adapt(x, y, target).predict(target[:10])
    np.testing.assert_allclose(found, y[:10].mean(), rtol=0.02)
    y[:10] = 3000
    np.testing.assert_allclose(jaxtl.adapt(x, y, target).predict(target[:10]), 3000, rtol=0.02)


@needs_data
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
def test_the_largest_capital_gain_is_not_taken_for_a_code():
    table = benchmarks.cases.table("adult").drop(columns=["fnlwgt", "split"])
    source, target = (
        table[table.workclass == name].drop(columns="workclass").sample(n, random_state=7)
        for name, n in (("Private", 1000), ("Self-emp-inc", 500))
    )
    fit = jaxtl.adapt(source, source.pop("income"), target.drop(columns="income"))
    rich, richer = (
        fit.predict_proba(target.assign(capital_gain=v))[:, 1] for v in (30_000, 99_999)
    )
    assert richer.mean() >= rich.mean() > 0.7


def test_empty_rows_and_a_total_are_left_out(fit):
    sheet = pd.concat([T, T.sum(numeric_only=True).to_frame().T.assign(smokes="Total")])
    sheet = sheet.reset_index(drop=True).reindex([*range(-80, 251)])
    found = jaxtl.adapt(X, Y, sheet)
    np.testing.assert_array_equal(found.predict(T), fit.predict(T))
    assert "Rows of x_target left out as empty or a total: 81" in found.summary()


def test_three_labels_refute_the_risk(fit):
    few = np.where(np.arange(250) < 3, Y_TARGET, np.nan)
    assert jaxtl.adapt(X, Y, T, y_target=few).reliable
    with pytest.warns(jaxtl.OverlapWarning, match="errors on the 3 labelled target rows"):
        found = jaxtl.adapt(X, Y, T, y_target=few + 3)
    assert not found.reliable and found.risk.low < 9 < found.risk.high


def test_calls_that_overlap_leave_the_process_as_it_was(fit):
    before = list(warnings.filters), threadpoolctl.threadpool_info()
    with on_the_host(), pytest.warns(jaxtl.OverlapWarning, match="another thread"):
        other = threading.Thread(target=warn, args=("another thread", jaxtl.OverlapWarning))
        other.start(), other.join()
    calls = [threading.Thread(target=jaxtl.adapt, args=(X, Y, T)) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, calls))
    assert (list(warnings.filters), threadpoolctl.threadpool_info()) == before


def test_a_rare_flag_that_drives_the_model_is_the_most_important():
    x = np.random.default_rng(0).normal(size=(2000, 100))
    x[:, 7] = np.arange(2000) % 100 == 0
    coef = np.eye(100)[7] * 20 + np.eye(100)[3]
    for seed in range(10):
        rng = np.random.default_rng(seed)
        found = importance(lambda x: x @ coef[:, None], x[:1000], x[1000:], np.arange(100), rng)
        assert found[7] == pytest.approx(3.96 / 4.96, abs=0.06)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
def test_a_wide_table_keeps_every_column_for_the_model_and_the_shift_test():
    x, target = np.random.default_rng(0).normal(size=(2, 300, 280))
    target[:, 275] += 1
    fit = jaxtl.adapt(x, 3 * (x[:, 270] > 0), target, classify=False)
    assert np.mean((fit.predict(target) - 3 * (target[:, 270] > 0)) ** 2) < 0.5  # Of 2.25.
    assert np.flatnonzero(fit.shift.column_p_values < 0.01).tolist() == [275]
    assert fit.shift.auc > 0.65  # At best 0.76.
