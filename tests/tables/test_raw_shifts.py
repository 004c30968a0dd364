"""``adapt`` on tables whose rows are not independent draws, or not typed as a program would."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import jaxtl
from benchmarks.tables import cases, shifts
from jaxtl._src.tables.fitting.estimators import Wrapped
from jaxtl._src.tables.reading.outcomes import read_outcome
from jaxtl.sklearn import AdaptedRegressor
from tests.helpers import needs_data

pytestmark = pytest.mark.filterwarnings("ignore:adapt's `reliable`")
slow, study = pytest.mark.slow, pytest.mark.study
N = 500


def table(rng, n, **columns):
    """With noise to make five columns, so that the tests share their programs."""
    noise = {f"x{i}": rng.normal(size=n) for i in range(5 - len(columns))}
    return pd.DataFrame(noise | columns)


def split(x, y, **options):
    """The fit of the first rows for the others, and its error there."""
    fit = jaxtl.adapt(x[:N], y[:N], x[N:], **options)
    return fit, cases.error(fit.predict(x[N:]), y[N:])


@study
def test_a_daily_cycle_outlives_its_date():
    rng, hours = np.random.default_rng(0), np.arange(700)
    x = table(rng, 700, at=pd.date_range("2024-01-01", periods=700, freq="h"))
    fit, error = split(x, 10 * np.sin(hours * np.pi / 12) + rng.normal(size=700))
    assert error < 1.3 and fit.risk.low < error < fit.risk.high
    assert "forward along 'at'" in fit.summary()


@study
def test_a_season_that_the_source_never_saw_does_not_spoil_the_ratio():
    rng = np.random.default_rng(0)
    x = table(rng, 700, at=pd.date_range("2024-01-01", periods=700, freq="15h"))
    fit, error = split(x, x.x0.to_numpy() + rng.normal(size=700))
    assert fit.reliable and error < 1.2


@slow
def test_a_named_time_is_followed_forward():
    rng, day = np.random.default_rng(0), np.arange(700)
    x = table(rng, 700, day=day)
    fit, error = split(x, day / 50 + x.x0.to_numpy() + rng.normal(size=700), time="day")
    assert error < 1.5 and fit.risk.low < error < fit.risk.high
    with pytest.raises(ValueError, match="time is 'date'; pass the name"):
        split(x, np.sin(day), time="date")


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_slow_series_and_subjects_do_not_flatter_the_risk(seed):
    rng = np.random.default_rng(seed)
    walks, subject = rng.normal(size=(3, 700)).cumsum(axis=1), np.arange(700) // 20
    age, level = rng.normal(size=(2, 35))[:, subject]
    for x, y in (
        (table(rng, 700, a=walks[0], b=walks[1]), walks[2]),
        (table(rng, 700, age=age), level + 0.1 * rng.normal(size=700)),
    ):
        fit, error = split(x, y)
        assert not fit.risk.reliable or error < 1.5 * fit.risk.high
    assert error < 3 * fit.risk.value and "by the values of 'age'" in fit.summary()


@study
def test_a_hundred_shops_keep_their_effects():
    rng, shop = np.random.default_rng(0), np.arange(1000) % 100
    x = table(rng, 1000, shop=[f"s{i}" for i in shop])
    y = 3 * rng.normal(size=100)[shop] + x.x0.to_numpy() + rng.normal(size=1000)
    fit, error = split(x, y)
    features = jaxtl.fit_table_encoder(x).transform(x)
    ridge = cases.error(RidgeCV().fit(features[:N], y[:N]).predict(features[N:]), y[N:])
    assert error < 1.1 * ridge and fit.risk.value < 2 * error


@slow
def test_a_row_number_that_restarts_is_not_used():
    rng = np.random.default_rng(0)
    x = table(rng, 1000, row=np.arange(1000) % N)
    y = 2 * x.x0.to_numpy() + rng.normal(size=1000)
    order = np.r_[y[:N].argsort(), N:1000]
    fit, error = split(x.iloc[order].assign(row=x.row.to_numpy()), y[order])
    assert error < 1.15 and fit.risk.low < error < fit.risk.high
    assert "'row' numbers the rows" in fit.summary()


@pytest.fixture(scope="module")
def prices():
    rng = np.random.default_rng(0)
    x = table(rng, 3000)
    y = np.exp(10 + 0.8 * x.x0.to_numpy() + 0.3 * rng.normal(size=3000))
    return jaxtl.adapt(x[:N], y[:N], x[N:1000]), x[N:], y[N:]


@slow
def test_intervals_follow_prices(prices):
    fit, x, y = prices
    (low, high), dear = fit.predict_interval(x), y > np.quantile(y, 0.8)
    inside, predicted = (low <= y) & (y <= high), fit.predict(x)
    assert low.min() > 0 and 0.87 < inside.mean() < 0.95
    assert inside[predicted > np.quantile(predicted, 0.8)].mean() > 0.8
    assert np.median((high - low)[dear]) > 2 * np.median((high - low)[~dear])


@slow
@pytest.mark.parametrize(
    "change", [lambda v: 100 * v + 900, lambda v: v / 100 + 3, lambda v: v * np.nan]
)
def test_a_column_in_other_units_warns_and_widens(prices, change):
    fit, x, _ = prices
    with pytest.warns(jaxtl.OverlapWarning, match="'x1' is"):
        odd = np.ptp(fit.predict_interval(x.assign(x1=change(x.x1))), axis=0)
    assert np.median(odd) > 2 * np.median(np.ptp(fit.predict_interval(x), axis=0))


@slow
def test_noise_that_follows_a_column():
    rng = np.random.default_rng(0)
    x = table(rng, 3000)
    noisy = x.x1.to_numpy() > 0
    y = x.x0.to_numpy() + np.where(noisy, 1, 0.2) * rng.normal(size=3000)
    low, high = jaxtl.adapt(x[:N], y[:N], x[N:1000]).predict_interval(x)
    assert np.median((high - low)[noisy]) > 2 * np.median((high - low)[~noisy])


@study
def test_sets_by_class_hold_a_rare_class():
    rng = np.random.default_rng(0)
    x = table(rng, 9000, ward=rng.choice(["a", "b"], 9000))
    ill = x.x0.to_numpy() + rng.normal(size=9000) > 2.2
    fit = jaxtl.adapt(x[:3000], np.where(ill, "ill", "well")[:3000], x[3000:4000])
    plain, own = (
        fit.predict_set(x[3000:], by_class=v)[ill[3000:], 0].mean() for v in (False, True)
    )
    assert plain < 0.5 and own > 0.85 and "sets hold class 'ill' in about" in fit.summary()
    with pytest.warns(jaxtl.OverlapWarning, match="'ward' has only levels that were not seen"):
        assert fit.predict_set(x[:9].assign(ward="c")).all()


@slow
def test_labels_that_are_not_at_random_are_found():
    rng = np.random.default_rng(0)
    x = table(rng, 1000)
    signal = (x.x0 + x.x1).to_numpy()
    y = signal + np.where(signal > 1, 0.1, 1) * rng.normal(size=1000)
    top, chance = signal[N:].argsort().argsort() >= 450, np.arange(N) < 50
    fit, error = split(x, y, y_target=np.where(top, y[N:], np.nan))
    assert not fit.risk.reliable and "not a random sample" in " ".join(fit.summary().split())
    assert fit.risk.value > error / 3 and fit.risk.high > 0.9 * error
    assert split(x, y, y_target=np.where(chance, y[N:], np.nan))[0].reliable


@slow
def test_another_instrument_is_aligned():
    rng = np.random.default_rng(0)
    x = table(rng, 1000)
    y = x.x0.to_numpy() ** 2 + x.x1.to_numpy()
    x[N:] = 3 * x[N:] + 2
    (fit, error), (_, plain) = (split(x, y, align=v) for v in (True, False))
    assert error < 0.3 < plain / 10 and not fit.risk.reliable and fit.shift.p_value < 0.01


def test_labels_are_tidied():
    labels = {
        "y_source": (["Yes", "yes", "Yes ", "no", "?"], np.ones(5, bool)),
        "y_target": (["NO", None, "no"], np.ones(3, bool)),
    }
    outcome, (y, other) = read_outcome(labels, None)
    assert outcome.classes.tolist() == ["Yes", "no"]
    np.testing.assert_array_equal(np.r_[y[:, 0], other[:, 0]], [1, 1, 1, 0, np.nan, 0, np.nan, 0])
    for cells in (["1", "?", "3", "8"], [1, "?", 3.0, 8]):
        outcome, (y,) = read_outcome({"y_source": (pd.Series(cells), np.ones(4, bool))}, None)
        np.testing.assert_allclose(outcome.values(y[:, 0]), [1, np.nan, 3, 8])
    digits = ["1", "2", "3"]
    assert read_outcome({"y": (digits, np.ones(3, bool))}, None)[0].classes.tolist() == digits


class Mean(RegressorMixin, BaseEstimator):
    def __init__(self, unused=0):
        self.unused = unused

    def fit(self, x, y, sample_weight=None):
        self.mean_ = np.average(y, weights=sample_weight)
        return self

    def predict(self, x):
        return np.full(len(x), self.mean_)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(Mean(), {"unused": [0, 1]}, cv=2),
        VotingRegressor([("a", Mean()), ("b", Mean())]),
        make_pipeline(StandardScaler(), Mean()),
        GridSearchCV(make_pipeline(StandardScaler(), Mean()), {"mean__unused": [0]}, cv=2),
    ],
)
def test_estimators_inside_others_get_the_weights(estimator, routing):
    x = np.arange(8.0)[:, None]
    with sklearn.config_context(enable_metadata_routing=routing):
        model = Wrapped.fit(estimator, x, x, 1 + x[:, 0], np.array([True]))
        np.testing.assert_allclose(model.predict(x), np.average(x[:, 0], weights=1 + x[:, 0]))


def test_scikit_learn_may_not_split_the_target_or_leave_it_unscaled():
    x = pd.DataFrame(np.random.default_rng(0).normal(9, 2, size=(40, 2)))
    with pytest.raises(ValueError, match=r"cross-validation had split it too; drop a few"):
        cross_validate(AdaptedRegressor(), x, x[0], params={"X_target": x}, error_score="raise")
    search = GridSearchCV(AdaptedRegressor(), {"random_state": [0]}, error_score="raise")
    for scaler, last in (StandardScaler(), AdaptedRegressor()), (MinMaxScaler(), search):
        with pytest.raises(ValueError, match=r"transformed X but not X_target.*transform_input"):
            Pipeline([("scale", scaler), ("last", last)]).fit(x, x[0], last__X_target=x[:9])


@slow
def test_scikit_learn_passes_a_target_as_long_as_a_fold_and_one_that_is_scaled_alike():
    x = np.random.default_rng(0).normal(9, 2, size=(180, 5))
    model, target = make_pipeline(StandardScaler(), AdaptedRegressor()), x[100:] + 1
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_params(transform_input=["X_target"])[-1].set_fit_request(X_target=True)
        found = cross_validate(model, x[:100], x[:100, 0], params={"X_target": target})
    assert found["test_score"].min() > 0.95


@slow
@pytest.mark.parametrize(
    ("width", "frequency"),
    [pytest.param(0.12, 25, marks=pytest.mark.study), (0.25, 40), (0.25, 20)],
)
def test_spectra_with_a_ripple_and_along_a_major_direction(width, frequency):
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 120)
    peaks = np.exp(-(((grid - np.linspace(0.1, 0.9, 8)[:, None]) / width) ** 2))
    amounts = rng.uniform(size=(2, 300, 8))
    x, target = amounts @ peaks + rng.normal(0, 0.003, (2, 300, 120))
    y, truth = amounts[..., 3]
    rippled = target + 0.15 * np.sin(frequency * grid)
    fit = jaxtl.adapt(x, y, rippled)
    assert cases.error(fit.predict(rippled), truth) < truth.var() and "offset" in fit.summary()

    y, truth = amounts.sum(axis=2)
    far = target + 3 * y.std() * peaks.mean(axis=0)
    assert cases.error(jaxtl.adapt(x, y, far).predict(far), truth + 3 * y.std()) < y.var() / 20


@slow
def test_the_kernel_model_scores_each_row_by_the_folds_that_it_is_given():
    x = table(np.random.default_rng(0), N).to_numpy()
    block = np.arange(N) // 100
    folds = block <= np.arange(4)[:, None], block == 1 + np.arange(4)[:, None]
    model = jaxtl.fit_kernel_model(x, x[:, 0], folds=folds, ridge=1e-9, num_centers=0)
    np.testing.assert_allclose(model.held_out[100:], x[100:, 0], atol=1e-3)
    model = jaxtl.fit_kernel_model(x, 1.0 * block, folds=folds, ridge=1e9, num_centers=0)
    np.testing.assert_allclose(model.held_out[100:], (block[100:] - 1) / 2, atol=1e-3)
    with pytest.raises(ValueError, match="must not score a row that it trains on"):
        jaxtl.fit_kernel_model(x, x[:, 0], folds=(folds[0], folds[0]))


@needs_data
@study
def test_new_patients_and_another_sensor():
    error, value, *_ = shifts.measure("parkinsons_sex", 0)
    assert value / 2 < error < 2 * value
    ours, logistic = shifts.aligned(0)
    assert ours < logistic
