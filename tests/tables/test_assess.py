import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import jaxtl
from benchmarks.tables import few_labels
from jaxtl._src.tables.assessing import intervals
from jaxtl._src.tables.assessing.metrics import Scored, metrics_for
from jaxtl._src.tables.reading.outcomes import Outcome
from jaxtl._src.tables.reading.predictions import class_order
from tests.tables.test_adapt import Y_TARGET, T, X, Y, clinic

N = 1000
SOURCE, LABELS, P, TARGET, TRUTH, Q = few_labels.covariate_shift(0, N, 3)


TWO = Outcome(classes=np.array([False, True]), positive=1)


def by_scikit_learn(y, p, weights=None, threshold=0.5):
    given = {"sample_weight": weights}
    return {
        "error_rate": 1 - reference.accuracy_score(y, p > threshold, **given),
        "log_loss": reference.log_loss(y, p, **given),
        "brier": reference.brier_score_loss(y, p, **given),
        "auc": reference.roc_auc_score(y, p, **given),
        "precision": reference.precision_score(y, p > threshold, **given),
        "recall": reference.recall_score(y, p > threshold, **given),
        "average_precision": reference.average_precision_score(y, p, **given),
    }


def scored(y, p, weights):
    return Scored(np.eye(2)[1 * y], np.column_stack([1 - p, p]), weights, TWO)


@pytest.fixture(scope="module")
def found():
    return jaxtl.assess(SOURCE, LABELS, P, TARGET, Q)


def test_the_terms_have_the_metric_as_their_mean_and_its_slope_in_each_weight():
    y, p = LABELS[:60], P[:60].round(1).clip(0.05, 0.95)  # With ties.
    weights = np.random.default_rng(0).uniform(0.5, 2, 60)
    before = by_scikit_learn(y, p, weights)
    after = by_scikit_learn(y, p, weights + 1e-5 * (np.arange(60) == 7))
    for name, metric in metrics_for(TWO).items():
        terms = metric.terms(scored(y, p, weights))
        assert np.average(terms, weights=weights) == pytest.approx(before[name]), name
        slope = (after[name] - before[name]) / 1e-5 * weights.sum()
        assert terms[7] - before[name] == pytest.approx(slope, abs=1e-4), name


def test_intervals_from_labels_hold():
    *_, y, p = few_labels.covariate_shift(1, 20_000, 3)
    truth, held = by_scikit_learn(y, p), []
    for rows in np.arange(20_000).reshape(-1, 100):
        few, source = scored(y[rows], p[rows], np.ones(100)), scored(LABELS, P, np.ones(N))
        ends = (intervals.from_labels(v, few, rows, source) for v in metrics_for(TWO).values())
        held.append([v.low <= t <= v.high for v, t in zip(ends, truth.values(), strict=True)])
    assert np.mean(held, axis=0).min() > 0.84 and np.mean(held) < 0.95


def test_metrics_under_a_covariate_shift(found):
    truth = by_scikit_learn(*few_labels.covariate_shift(1, 100_000, 3)[4:])
    assert found.reliable and found.metrics.keys() == truth.keys()
    for name, value in by_scikit_learn(LABELS, P).items():
        own = found.metrics[name]
        assert own.source_value == pytest.approx(value, rel=1e-5), name
        assert abs(own.value - truth[name]) < (own.high - own.low) * 0.75, name
    assert found.shift.columns == ("0", "1", "2")
    assert (np.asarray(found.shift.column_p_values) < 0.05).tolist() == [True, True, False]
    assert f"mean {SOURCE[1].mean():.3g} to {TARGET[1].mean():.3g}" in found.summary()


@pytest.mark.study
def test_the_auc_of_a_miscalibrated_model():
    ours, unadjusted = np.abs([few_labels.auc(seed) for seed in range(4)]).mean(axis=0)
    assert ours < 0.02 < unadjusted / 3


def test_correct_recalibrates_keeps_the_shape_and_survives_saving(found, tmp_path):
    fixed = found.correct(TARGET, Q)
    assert fixed.shape == (N,) and abs(fixed.mean() - TRUTH.mean()) < 0.04 < Q.mean() - TRUTH.mean()
    assert reference.log_loss(TRUTH, fixed) < 0.5 * reference.log_loss(TRUTH, Q)
    jaxtl.save(tmp_path / "found.npz", found)
    loaded, both = jaxtl.load(tmp_path / "found.npz"), np.column_stack([1 - Q, Q])
    np.testing.assert_allclose(loaded.correct(TARGET, both)[:, 1], fixed)
    np.testing.assert_allclose(loaded.correct(TARGET.iloc[0], both[0])[1], fixed[0], rtol=1e-5)
    np.testing.assert_allclose(loaded.correct(TARGET.iloc[0].to_dict(), Q[0]), fixed[0], rtol=1e-5)
    assert loaded.summary() == found.summary()


@pytest.mark.parametrize("name", ["{}", "p_{}", "P({})"])
def test_columns_that_are_named_for_the_classes_may_have_any_order(found, name):
    y, names = np.where(LABELS, "will buy", "buy"), [name.format(v) for v in ("will buy", "buy")]
    p, q = (pd.DataFrame(np.c_[v, 1 - v], columns=names) for v in (P, Q))
    named = jaxtl.assess(SOURCE, y, p, TARGET, q[names[::-1]])
    assert named.metrics["auc"].source_value == pytest.approx(reference.roc_auc_score(LABELS, P))
    assert "Precision of 'will buy'" in named.summary() and "Recall of 'will" in named.summary()
    expected = found.correct(TARGET, Q)
    np.testing.assert_allclose(named.correct(TARGET, q)[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(named.correct(TARGET.iloc[0], q.iloc[0])[0], expected[0], atol=1e-4)


def test_a_tables_default_names_are_not_classes():
    classes = sorted(map(str, range(11)))
    assert class_order(pd.DataFrame(np.eye(11)), classes) == slice(None)
    assert class_order(pd.DataFrame(np.eye(11)).add_prefix("p_"), classes).tolist() == [
        *map(int, classes)
    ]
    table = pd.DataFrame(np.eye(3), columns=["p_1", "p_-1", "p_0"])
    assert class_order(table, ["-1", "0", "1"]).tolist() == [1, 2, 0]


def test_predictions_that_seem_to_be_something_else():
    with pytest.warns(UserWarning, match=r"class True less probability .* order \[False, True\]"):
        jaxtl.assess(SOURCE, LABELS, 1 - P, TARGET, 1 - Q)
    hard = jaxtl.assess(SOURCE, LABELS, P > 0.5, TARGET, Q > 0.5)
    assert hard.risk.source_value == pytest.approx(np.mean((P > 0.5) != LABELS))
    assert "Every prediction is 0 or 1" in hard.summary()


def test_labels_show_and_correct_a_change_in_y_given_x():
    changed = np.random.default_rng(0).random(N) < expit(3 * TARGET[1] - 2 + TARGET[0]).to_numpy()
    few = np.where(np.arange(N) < 100, changed, None)
    found = jaxtl.assess(SOURCE, LABELS, P, TARGET, Q, y_target=few)
    for name, value in by_scikit_learn(changed[:100], Q[:100]).items():
        assert found.metrics[name].value == pytest.approx(value, rel=1e-5), name
    assert np.mean((found.correct(TARGET, Q) > 0.5) != changed) < np.mean((Q > 0.5) != changed) / 2
    assert "100 labelled target rows" in found.summary()


def test_labels_of_one_group_bound_nothing():
    few, source = scored(TRUTH[:50], Q[:50], np.ones(50)), scored(LABELS, P, np.ones(N))
    found = intervals.from_labels(metrics_for(TWO)["log_loss"], few, np.zeros(50, int), source)
    assert (found.low, found.high, found.reliable) == (0, np.inf, False)


def test_too_few_labels_for_a_metric():
    few = np.full(N, None)
    few[np.flatnonzero(~TRUTH)[:20]] = False
    found = jaxtl.assess(SOURCE, LABELS, P, TARGET, Q, y_target=few)
    auc = found.metrics["auc"]
    assert np.isnan(auc.value) and (auc.low, auc.high, auc.reliable) == (0, 1, False)
    assert (
        "Too few rows for auc: there are 0 labelled target rows of the positive" in found.summary()
    )


@pytest.mark.slow
def test_a_change_of_shares_is_allowed_for_when_it_explains_the_shift():
    rng, tables = np.random.default_rng(0), []
    for prior in ([0.6, 0.3, 0.1], [0.1, 0.3, 0.6]):
        y = rng.choice(3, N, p=prior)
        x = rng.normal(size=(N, 3)) + 1.5 * np.eye(3)[y]
        tables += [x, y, softmax(1.5 * x + np.log([0.6, 0.3, 0.1]), axis=1)]
    x, y, p, target, truth, q = tables
    found = jaxtl.assess(x, y, p, target, q)
    assert list(found.metrics) == ["error_rate", "log_loss", "brier"]
    assert found.risk.low < np.mean(q.argmax(axis=1) != truth) < found.risk.high
    assert reference.log_loss(truth, found.correct(target, q)) < 0.8 * reference.log_loss(truth, q)
    assert "classes' shares alone" in found.summary()


def test_a_regression_on_raw_tables_with_a_gap_in_the_labels():
    p, q = (1e6 + 2 * (clinic(*v)[2] - 1e6) for v in ((0,), (1, 0.6)))
    found = jaxtl.assess(X, np.append(np.nan, Y[1:]), np.append(np.nan, p[1:]), T, q)
    assert found.metrics["absolute_error"].source_value == pytest.approx(np.abs(p - Y)[1:].mean())
    assert found.risk.low < np.mean((q - Y_TARGET) ** 2) < found.risk.high
    assert np.mean((found.correct(T, q) - Y_TARGET) ** 2) < 0.15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predicted_source": P[1:]}, "predicted_source has 999 rows but its table has 1000"),
        ({"predicted_target": np.full((N, 3), 1 / 3)}, "3 columns but the labels have 2 classes"),
        ({"predicted_target": 4 * Q - 2}, "predicted_target .* not probabilities; pass predict_p"),
        ({"predicted_source": np.c_[P, P]}, "at row 0, which are not probabilities"),
        ({"predicted_source": np.where(LABELS, "a", "b")}, "predicted_source .*predict_proba"),
        ({"predicted_target": np.append(Q[1:], np.nan)}, "nan at row 999"),
        (
            {"y_source": np.where(LABELS, "a", "b"), "y_target": ["c"] * N},
            "class 'c', which y_source and the predictions lack",
        ),
        ({"y_source": P, "classify": False, "predicted_source": np.c_[P, P]}, "one value a row"),
        ({"y_source": 1 * LABELS, "predicted_source": 4 * P - 2}, "just two numbers"),
        ({"predicted_target": pd.Series(Q).sort_values()}, "index of x_target in another order"),
        ({"x_target": TARGET[[0, 1]]}, r"no columns \['2'\]"),
    ],
)
def test_bad_input(changes, message):
    given = {"x_source": SOURCE, "y_source": LABELS, "predicted_source": P, "x_target": TARGET}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxtl.assess(**given | {"predicted_target": Q} | changes)


@pytest.mark.slow
def test_a_class_that_the_source_lacks_and_the_model_knows():
    y = pd.Series(np.where(TRUTH, "b", "a")).where(np.arange(N) % 10 > 0, "c")
    p, q = (np.column_stack([1 - v, v, 0 * v]) for v in (P, Q))
    found = jaxtl.assess(SOURCE, np.where(LABELS, "b", "a"), p, TARGET, q, y_target=y)
    assert found.risk.value == pytest.approx(np.mean(found.classes[q.argmax(axis=1)] != y))
    assert found.correct(TARGET, q)[:, 2].mean() == pytest.approx(0.1, abs=0.04)


def test_correct_keeps_amounts_from_going_negative():
    p, q = (np.abs(v["age <b>"].to_numpy() - 50) for v in (X, T))
    fixed = jaxtl.assess(X, np.maximum(2 * p - 10, 0), p, T, q).correct(T, q)
    assert fixed.min() == 0 and fixed.max() > 1.3 * q.max()


@pytest.mark.parametrize("num_trees", [3, 10])
def test_a_small_forest_is_corrected_as_well_as_by_platt(num_trees):
    train, y, *_ = few_labels.covariate_shift(1, N, 3)
    new, truth, *_ = few_labels.covariate_shift(2, 20 * N, 3)
    forest = RandomForestClassifier(num_trees, random_state=0).fit(train, y)
    p, q = forest.predict_proba(SOURCE), forest.predict_proba(new)
    fixed = jaxtl.assess(SOURCE, LABELS, p, new[:N], q[:N]).correct(new, q)
    platt = LogisticRegression(C=np.inf).fit(p[:, 1:], LABELS).predict_proba(q[:, 1:])
    assert reference.log_loss(truth, fixed) < 1.01 * reference.log_loss(truth, platt)


def test_predictions_on_the_training_rows_are_found_and_not_recalibrated():
    new, *_ = few_labels.covariate_shift(2, N, 3)
    forest = RandomForestClassifier(30, random_state=0).fit(SOURCE, LABELS)
    p, q = forest.predict_proba(SOURCE), forest.predict_proba(new)
    with pytest.warns(jaxtl.OverlapWarning, match="own training rows"):
        found = jaxtl.assess(SOURCE, LABELS, p, new, q)
    assert not found.reliable
    np.testing.assert_allclose(found.correct(new, q), q)
    sharp = [expit(50 * v[0].to_numpy()) for v in (SOURCE, new)]  # It is truly that good.
    assert jaxtl.assess(SOURCE, SOURCE[0] > 0, sharp[0], new, sharp[1]).reliable
