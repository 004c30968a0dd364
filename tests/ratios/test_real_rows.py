"""Outliers, copies, groups and survey weights, for every estimator that they can reach."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxtl
from benchmarks import cases
from benchmarks.work import relative_error
from tests.helpers import needs_data

pytestmark = pytest.mark.slow
UNMATCHED = "x_source has values far from all the others"
may_name_a_row = pytest.mark.filterwarnings(f"ignore:{UNMATCHED}")

ESTIMATORS = {
    "default": jaxtl.fit_ratio,
    "logistic": jaxtl.fit_logistic_ratio,
    "kmm": jaxtl.fit_kmm,
    "low-rank kmm": functools.partial(jaxtl.fit_kmm, rank=128),
    "rulsif": jaxtl.fit_rulsif,
    "kliep": jaxtl.fit_kliep,
    "kde": jaxtl.fit_kde_ratio,
    "main call": lambda s, t, **k: jaxtl.fit_covariate_shift(s, s[:, 0] ** 2, t, **k),
}
KLIEP = pytest.param("kliep", marks=pytest.mark.study)  # It is slow without optimisation.
VALIDATING = "default", "rulsif", KLIEP
every_estimator = pytest.mark.parametrize("name", ESTIMATORS)


def draw(seed=0, shift=0.8, n=300):
    s, t = np.random.default_rng(seed).normal(size=(2, n, 3))
    t[:, 0] += shift
    return s, t, np.exp(shift * s[:, 0] - shift**2 / 2)


def spoiled(x, value, row=17, column=0):
    x = x.copy()
    x[row, column] = value
    return x


def median_error(name, change):
    draws = [(*change(s, t), r) for s, t, r in map(draw, range(5))]
    return cases.ratio_error(lambda s, t: ESTIMATORS[name](s, t).weights, draws)


def effective_share(weights):
    return float(jaxtl.effective_sample_size(weights)) / len(weights)


@pytest.mark.parametrize("name", [KLIEP if v == "kliep" else v for v in list(ESTIMATORS)[:-1]])
@may_name_a_row
def test_one_far_cell(name):
    clean = median_error(name, lambda s, t: (s, t))
    limit = min(0.45, 1.25 * clean) if name == "default" else 1.25 * clean
    for value in (999, -9999, 1e6):
        assert median_error(name, lambda s, t, v=value: (spoiled(s, v), t)) <= limit
        assert median_error(name, lambda s, t, v=value: (s, spoiled(t, v))) <= limit


def test_a_long_tail():
    def stretch(x):
        return np.column_stack([np.exp(2 * x[:, 0]), x[:, 1:]])

    assert median_error("default", lambda s, t: (stretch(s), stretch(t))) <= 0.5
    s, t, _ = draw()
    fit = jaxtl.fit_ratio(stretch(s), stretch(t))
    assert fit.kind == "linear in ranks"
    np.testing.assert_allclose(fit.ratio(stretch(s)), fit.weights, rtol=1e-4)


@may_name_a_row
def test_a_far_cell_leaves_the_main_call_and_the_diagnostics():
    s, t, _ = draw()
    y = s[:, 0] ** 2 + s[:, 1]

    def summary(fit):
        error = np.mean((np.asarray(fit.predict(t)) - t[:, 0] ** 2 - t[:, 1]) ** 2)
        return [error, fit.diagnostics.imbalance_before[0]]

    clean = summary(jaxtl.fit_covariate_shift(s, y, t))
    for pair in ((spoiled(s, 9999), t), (s, spoiled(t, -1e6))):
        fit = jaxtl.fit_covariate_shift(pair[0], y, pair[1])
        np.testing.assert_allclose(summary(fit), clean, rtol=0.1)
        np.testing.assert_allclose(fit.ratio(pair[0]), fit.source_ratio, rtol=1e-4)


def test_a_far_cell_sets_no_bandwidth_when_traced_either():
    s, t, _ = draw()
    for fn in (lambda s: jaxtl.kde_log_density(t, s), lambda s: jaxtl.squared_mmd(s, t)):
        for run in (fn, jax.jit(fn)):
            assert relative_error(run(spoiled(s, 1e6)), fn(s)) < 0.05


def test_rare_counts_scaled_in_each_domain_are_not_far_but_a_code_among_flags_is():
    rng = np.random.default_rng(0)
    counts = rng.uniform(1, 3, size=(2, 256, 30)) * (rng.random((2, 256, 30)) < 0.03)
    x = np.vstack([(v - v.mean(axis=0)) / v.std(axis=0) for v in counts])
    widths = np.asarray(jaxtl.fit_kernel_features(x, num_features=5).bandwidth)
    np.testing.assert_allclose(widths, widths.max(), rtol=1e-3)  # Every column's deviation is 1.
    flags = np.float64(rng.random((256, 2)) < 0.4)
    clean, coded = (
        jaxtl.fit_kernel_features(v, num_features=5).bandwidth for v in (flags, spoiled(flags, 999))
    )
    np.testing.assert_allclose(coded, clean, rtol=0.05)


@pytest.mark.parametrize("name", ["default", "logistic", "main call"])
def test_rows_with_nothing_like_them_in_the_target_get_no_weight_and_are_named(name):
    s, t, _ = draw()
    coded = spoiled(s, -9999, slice(15), 1)
    with pytest.warns(jaxtl.OverlapWarning, match=r"at row 0 \(column 1\), row 1 .* and 10 more"):
        weights = ESTIMATORS[name](coded, t).weights
    assert not weights[:15].any()
    if name != "main call":
        assert relative_error(weights[15:], ESTIMATORS[name](s[15:], t).weights * 300 / 285) < 0.02
        with pytest.warns(jaxtl.OverlapWarning, match="column 'b'"):
            ESTIMATORS[name](pd.DataFrame(coded, columns=list("abc")), t)


def with_subgroup(x, count):
    return x + 30 * np.outer(np.arange(len(x)) < count, [1, 0, 0])


@pytest.mark.parametrize("name", ["default", "logistic"])
@pytest.mark.parametrize("shift", [0, 0.8])
def test_a_far_subgroup_gets_its_due(name, shift):
    s, t, _ = draw(shift=shift, n=1000)
    others = ESTIMATORS[name](s[10:], t[150:]).weights * 0.85 / 0.99
    s, t = with_subgroup(s, 10), with_subgroup(t, 150)
    for fit in (ESTIMATORS[name](s, t), jax.jit(ESTIMATORS[name])(s, t)):
        np.testing.assert_allclose(fit.weights[:10], 15, rtol=0.1)
        assert relative_error(fit.weights[10:], others) < 0.02
        np.testing.assert_allclose(fit.ratio(s), fit.weights, rtol=1e-3)


def test_a_code_in_both_domains_leaves_the_other_rows_alone():
    s, t, _ = draw()
    fit = jaxtl.fit_ratio(spoiled(s, 9999, slice(6)), spoiled(t, 9999, slice(6)))
    np.testing.assert_allclose(fit.weights[:6], 1, rtol=1e-5)
    assert relative_error(fit.weights[6:], jaxtl.fit_ratio(s[6:], t[6:]).weights) < 0.02


def test_the_overlap_sees_far_target_rows():
    s, t, _ = draw(shift=0, n=1000)
    clean, apart = (
        jaxtl.shift_diagnostics(s, v, np.ones(1000)).overlap for v in (t, with_subgroup(t, 150))
    )
    assert float(apart) == pytest.approx(0.85 * float(clean), abs=0.01)
    with pytest.warns(jaxtl.OverlapWarning):
        fit = jaxtl.fit_covariate_shift(s, s[:, 1], with_subgroup(t[:20], 20))
    assert not fit.reliable and fit.diagnostics.overlap == 0


@pytest.mark.parametrize("mean", [22, 45])
def test_balancing_meets_the_mean_of_the_real_column(mean):
    staff = np.append(np.random.default_rng(0).poisson(20, 495), [900, 1200, 1800, 2400, 3000])
    weights = jaxtl.fit_entropy_balancing(staff, means=[mean]).weights
    assert np.average(staff, weights=weights) == pytest.approx(mean, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("rulsif", ["bandwidth", "ridge"]), ("kliep", ["bandwidth"]), ("kde", ["bandwidth"])],
)
def test_a_reported_default_gives_the_same_fit(name, fields):
    s, t, _ = draw()
    s, t = spoiled(s, 999), spoiled(t, -9999, column=2)
    fit = ESTIMATORS[name](s, t)
    again = ESTIMATORS[name](s, t, **{field: getattr(fit, field) for field in fields})
    assert relative_error(again.weights, fit.weights) < 2e-3
    assert relative_error(fit.ratio(s), fit.weights) < 1e-3


@pytest.mark.parametrize("fit", [jaxtl.fit_coral, jaxtl.fit_linear_transport, jaxtl.fit_transport])
def test_one_far_cell_shapes_no_alignment(fit):
    s, t, _ = draw()
    found = fit(spoiled(s, 9999), t).transform_source(s)
    assert relative_error(found, fit(np.delete(s, 17, 0), t).transform_source(s)) < 1e-3


def test_a_column_that_varies_only_by_rounding_is_constant():
    (s, t, _), rng = draw(), np.random.default_rng(1)
    shares = rng.dirichlet(np.ones(7), size=(2, 300))
    wide = np.c_[s, shares[0].sum(axis=1)], np.c_[t, shares[1].astype(np.float32).sum(axis=1)]
    assert wide[0][:, 3].std() > 0 and wide[1][:, 3].std() > 1e-8
    assert jaxtl.fit_iwls(wide[0], s[:, 0] ** 2).coef[3] == 0
    assert jaxtl.fit_covariate_shift(wide[0], s[:, 0] ** 2, wide[1]).model.coef[3] == 0
    assert relative_error(jaxtl.fit_kmm(*wide).weights, jaxtl.fit_kmm(s, t).weights) < 1e-3


@pytest.mark.parametrize("value", [1e20, 9.97e36])
def test_a_row_of_weight_zero_is_absent(value):
    s, t, w = draw()
    y, w, task = s[:, 0] ** 2, spoiled(w[:, None], 0)[:, 0], np.arange(300) % 2
    for fit in (
        lambda x, y, w, _: jaxtl.fit_iwls(x, y, weights=w).predict(t),
        jax.jit(lambda x, y, w, _: jaxtl.fit_iwls(x, y, weights=w).predict(t)),
        lambda x, y, w, _: jaxtl.fit_logistic(x, y > 1, num_classes=2, weights=w).logits(t),
        lambda *a: jaxtl.fit_multitask_shared(*a[:2], a[3], num_tasks=2, lam=1, weights=a[2]).coef,
        lambda x, y, w, _: jaxtl.fit_covariate_shift(x, y, t, source_weights=w).predict(t),
        lambda x, y, w, _: jaxtl.weighted_nll(x[:, 0], y, likelihood="gaussian", weights=w),
    ):
        expected = fit(*(v[w > 0] for v in (s, y, w, task)))
        for x, labels in ((spoiled(s, value), y), (s, spoiled(y[:, None], value)[:, 0])):
            assert relative_error(fit(x, labels, w, task), expected) < 5e-3


@pytest.mark.parametrize("name", VALIDATING)
def test_copies_validate_together(name):
    shares = []
    for seed in range(5):
        s, t, _ = draw(seed, shift=0, n=200)
        fourfold, resample = (
            np.arange(800) % 200,
            np.random.default_rng(seed).integers(200, size=800),
        )
        found = [ESTIMATORS[name](s[rows], t[rows]).weights for rows in (fourfold, resample)]
        assert relative_error(found[0], ESTIMATORS[name](s, t).weights[fourfold]) < 2e-3
        shares.append(list(map(effective_share, found)))
    assert np.median(shares, axis=0).min() >= 0.85


def test_the_levels_of_a_discrete_column_are_not_copies():
    rng = np.random.default_rng(0)
    s, t = rng.binomial(1, [0.3] * 6, (900, 6)), rng.binomial(1, [0.6] + [0.3] * 5, (900, 6))
    truth = np.where(s[:, 0], 2, 4 / 7)
    assert relative_error(jaxtl.fit_ratio(s, t).weights, truth) < 0.2


@pytest.mark.parametrize("name", VALIDATING)
def test_groups_of_near_copies(name):
    shares, ids = [], np.repeat(np.arange(60), 10)
    groups = {"groups": [f"patient {i}" for i in ids], "target_groups": 7 * ids}
    for seed in range(5):
        noise = 0.01 * np.random.default_rng(seed).normal(size=(600, 3))
        s, t = (v[ids] + noise for v in draw(seed, shift=0, n=60)[:2])
        with pytest.warns(jaxtl.OverlapWarning):  # No target row is as near as a row's own copies.
            shares.append(
                [effective_share(ESTIMATORS[name](s, t, **k).weights) for k in (groups, {})]
            )
    grouped, plain = np.median(shares, axis=0)
    assert plain < 0.85 <= grouped


@needs_data
def test_bike_hours_grouped_by_day():
    table = cases.table("bike_hourly").query("yr == 1 and season == 2")
    x, day = table[["hr", "temp", "hum", "windspeed", "weekday"]], table.dteday
    shares = []
    for seed in range(5):
        first = day.isin(np.random.default_rng(seed).permutation(day.unique())[::2])
        fit = jaxtl.fit_ratio(x[first], x[~first], groups=day[first], target_groups=day[~first])
        shares.append(effective_share(fit.weights))
    assert np.median(shares) >= 0.85


def test_validation_by_subject_estimates_the_loss_on_new_subjects():
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    x, y = rng.normal(size=(30, 40))[ids] + 0.01 * rng.normal(size=(300, 40)), rng.normal(size=30)
    fit = functools.partial(jaxtl.fit_covariate_shift, x, y[ids], x, ratio=np.ones(300))
    assert fit().cv.value.min() < 0.05 and 0.6 < fit(groups=ids).cv.value.min() / y.var() < 1.3


@every_estimator
def test_a_whole_weight_is_that_many_copies(name):
    (s, t, _), rng = draw(n=120), np.random.default_rng(1)
    a, b = rng.integers(0, 4, (2, 120))
    weighted = ESTIMATORS[name](s, t, source_weights=a, target_weights=b)
    copied = ESTIMATORS[name](s.repeat(a, axis=0), t.repeat(b, axis=0))
    tol = 0.02 if name == "low-rank kmm" else 3e-3  # Its centres are drawn among the copies.
    assert relative_error(np.repeat(weighted.weights, a), copied.weights) < tol
    if name == "main call":
        assert relative_error(weighted.cv.value, copied.cv.value) < tol
        for field in ("effective_sample_size", "imbalance_after"):
            pair = (getattr(fit.diagnostics, field) for fit in (weighted, copied))
            assert relative_error(*pair) < 0.01


@every_estimator
def test_design_weights_that_explain_the_shift_leave_a_ratio_near_one(name):
    s, t, ratio = draw(shift=0.6, n=1000)
    # These rows count for 10,000 in three dimensions, where float32's 128 features are 1.5% off.
    with jax.enable_x64(name == "low-rank kmm"):
        fit = ESTIMATORS[name](s, t, source_weights=4000 * ratio)
    spread = np.sqrt(np.average((np.asarray(fit.weights) - 1) ** 2, weights=ratio))
    assert spread < {"kmm": 0.4, "low-rank kmm": 0.4, "kde": 0.3}.get(name, 0.2)  # 1 without.


def test_traced_weights_and_groups():
    s, t, w = draw(n=120)
    s[60:] = s[:60]

    def fit(w, groups):
        return jaxtl.fit_ratio(s, t, source_weights=w, groups=groups).weights

    ids = np.arange(120) % 30 * 1000
    assert relative_error(jax.jit(fit)(w, ids), fit(w, ids)) < 1e-3


def test_an_ordinary_shift_is_reliable():
    assert all(ESTIMATORS["main call"](*draw(seed)[:2]).reliable for seed in range(5))


@pytest.mark.study
@needs_data
@may_name_a_row
@pytest.mark.parametrize("case", [cases.wine, cases.california])
def test_domains_that_are_all_but_separable(case):
    data = case(0)
    with pytest.warns(jaxtl.OverlapWarning, match="`reliable` is False: .*label some target"):
        fit = jaxtl.fit_covariate_shift(*data[:3])
        plain = jaxtl.fit_covariate_shift(*data[:3], ratio=fit.source_ratio > 0)  # The same rows.
    assert not fit.reliable
    assert cases.target_error(fit, data) <= cases.target_error(plain, data)
