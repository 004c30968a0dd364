"""Defaults that harm in other libraries, or in the obvious implementation."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.feature_extraction.text import TfidfTransformer

import jaxtl
from benchmarks import cases
from benchmarks.representations.accuracy import reduced_pairs, ridge_accuracy
from benchmarks.work import relative_error
from tests.helpers import domains, needs_data

pytestmark = pytest.mark.slow


def with_strangers(kind, d):
    """Two samples alike, but for 30% of the target."""
    source, target = domains(1000, 1000, d, shift=0)
    if kind == "one column":
        target[:300, 0] += 8
    elif kind == "all columns":
        target[:300] += 8 / d**0.5
    else:
        source[:, 0], target[:, 0] = 0, np.arange(1000) < 300
    return source, target


@pytest.mark.parametrize("kind", ["one column", "all columns", "a new category"])
@pytest.mark.parametrize("d", [3, 60])
def test_a_risk_allows_for_target_rows_that_no_source_row_is_like(kind, d):
    source, target = with_strangers(kind, d)
    with pytest.warns(jaxtl.OverlapWarning, match=r"no source row is like (29|30|31)%"):
        squared, errors = (
            jaxtl.estimate_risk(source, v, target) for v in (source[:, 1] ** 2, source[:, 1] > 1)
        )
    assert not squared.reliable and abs(squared.unsupported - 0.3) < 0.015
    assert squared.high == np.inf and errors.low < 0.7 * 0.159 < 0.3 + 0.7 * 0.159 < errors.high
    alike = jaxtl.estimate_risk(source, source[:, 1] ** 2, np.vstack([target[300:], source[:300]]))
    assert alike.reliable and alike.unsupported < 0.02 and alike.high < 1.3


def test_the_main_call_and_adapt_report_those_rows():
    source, target = with_strangers("one column", 3)
    y = source[:, 0] ** 2
    with pytest.warns(jaxtl.OverlapWarning, match="no source row is like 30%"):
        fit = jaxtl.fit_covariate_shift(source, y, target)
    assert not fit.reliable and fit.diagnostics.unsupported == pytest.approx(0.3, abs=0.01)
    source, target = (pd.DataFrame({"a": v[:, 1], "shop": "old"}) for v in (source, target))
    target.loc[:299, "shop"] = "new"
    with pytest.warns(jaxtl.OverlapWarning, match="no source row is like 30%"):
        fit = jaxtl.adapt(source, y, target)
    assert not fit.reliable and not fit.risk.reliable and "like 30%" in fit.summary()


def test_rare_words_are_no_sign_of_an_unsupported_target():
    words = np.random.default_rng(0).random((2, 300, 2000)) < 2 / np.arange(3, 2003)
    assert np.mean(words[1][:, ~words[0].any(axis=0)].any(axis=1)) > 0.5
    assert jaxtl.shift_diagnostics(*words, np.ones(300)).unsupported < 0.05


def test_a_risk_with_no_overlap_is_positive_and_unbounded():
    source, target = domains(1000, 1000, shift=20)
    for losses in (np.exp(-2 * source[:, 0]), np.maximum(-source[:, 0], 0)):
        with pytest.warns(jaxtl.OverlapWarning):
            risk = jaxtl.estimate_risk(source, losses, target)
        assert risk.value > 0 and (risk.low, risk.high) == (0, np.inf)


@pytest.mark.parametrize(("d", "num_classes"), [(3, 2), (30, 4)])
def test_a_few_labels_leave_a_right_source_and_correct_a_wrong_one(d, num_classes):
    rng, changes = np.random.default_rng(1), []
    for _ in range(40):
        x = rng.normal(size=(500, d))
        truth = log_softmax(x @ rng.normal(size=(d, num_classes)) * 1.5 / d**0.5, axis=1)
        y = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
        for source in (truth, truth + 3 * np.eye(num_classes)[0]):
            logits = jaxtl.fit_posterior_ratio(x[:30], y[:30], source[:30]).logits(x, source)
            after, before = (np.exp(truth) * log_softmax(v, axis=1) for v in (logits, source))
            changes.append(after.sum() / before.sum())
    assert np.mean(changes[::2]) < 1.01 and np.mean(changes[1::2]) < 0.75


def test_a_logistic_ratio_on_bags_of_words_keeps_its_scale():
    rng = np.random.default_rng(0)
    rates = 20 / np.arange(20, 1520)
    source, target = (rng.poisson(rates * v, (300, 1500)) for v in (1, rng.lognormal(0, 0.3, 1500)))
    fit = jaxtl.fit_logistic_ratio(source, target)
    assert fit.weights.mean() == pytest.approx(1, abs=1e-3)
    assert 0.7 < fit.ratio(rng.poisson(rates, (300, 1500))).mean() < 1.4


def test_propagation_in_many_dimensions_does_not_collapse():
    rng, y = np.random.default_rng(0), np.arange(1000) % 2
    x, labeled = rng.normal(size=(1000, 200)), np.arange(1000) < 40
    x[:, 0] += 3 * y
    x[0] /= 3  # A labelled row near the middle is everyone's neighbour.
    with pytest.warns(UserWarning, match="Row 0 of x is a neighbour"):
        graph = jaxtl.knn_graph(x)
    fit = jaxtl.fit_label_propagation(graph, y, labeled, lam=0, num_classes=2)
    assert np.mean(fit.scores.argmax(axis=1) == 0) > 0.9
    assert 0.25 < np.mean(fit.labels) < 0.75
    assert np.mean(fit.labels == y) > np.mean(fit.scores.argmax(axis=1) == y) + 0.1


def test_propagation_leaves_a_class_that_is_truly_common():
    y = (np.arange(500) < 30).astype(int)
    x = np.random.default_rng(0).normal(size=(500, 2)) + 5 * y[:, None]
    labeled = abs(np.arange(500) - 29.5) < 5
    fit = jaxtl.fit_label_propagation(jaxtl.knn_graph(x), y, labeled, lam=0, num_classes=2)
    assert not fit.offsets.any() and np.mean(fit.labels == y) > 0.99


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_copies_of_a_row_share_their_labels_in_any_order(run):
    order = np.random.default_rng(0).permutation(280)
    x, labeled = np.float64(order >= 140), order % 2 == 0
    y = np.where(order // 2 % 5 < 4, x, 1 - x)

    def scores(x):
        fit = jaxtl.fit_label_propagation(jaxtl.knn_graph(x), y, labeled, lam=0, num_classes=2)
        return fit.scores, jaxtl.predict_from_neighbors(x, fit.scores, [0.1])

    found, new = map(np.asarray, run(scores)(x))
    np.testing.assert_allclose(found[np.arange(280), x.astype(int)][~labeled], 0.8, atol=1e-4)
    np.testing.assert_allclose(new, [[0.8, 0.2]], atol=1e-4)


def test_a_graph_of_copies_acts_as_its_matrix():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 2))[rng.integers(12, size=60) ** 2 // 12]
    y, labeled, graph = rng.normal(size=60), np.arange(60) % 2 == 0, jaxtl.knn_graph(x, k=9)
    matrix, order = np.asarray(graph.to_dense()), rng.permutation(60)
    moved = jaxtl.knn_graph(x[order], k=9).to_dense()
    np.testing.assert_allclose(moved, matrix[order][:, order], atol=1e-6)
    laplacian = np.diag(matrix.sum(axis=1)) - matrix
    exact = np.linalg.solve(np.diag(labeled * 1.0) + 2 * 0.1 * laplacian, labeled * y)
    assert (
        relative_error(jaxtl.fit_label_propagation(graph, y, labeled, lam=0.1).scores, exact) < 1e-3
    )
    assert jaxtl.laplacian_penalty(y, graph) == pytest.approx(2 * y @ laplacian @ y, rel=1e-5)


@needs_data
@pytest.mark.study
def test_a_self_tuned_laplacian_ridge_uses_the_citations():
    data = cases.load("citation_graphs")
    x, y, test = data["cora_X"], data["cora_y"], data["cora_test"].astype(int)
    x = x @ np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[2][:100].T
    edges, labeled = data["cora_edges"], np.isin(np.arange(len(x)), data["cora_train"])
    graph = jaxtl.Graph.from_edges(*edges.T, np.full(len(edges), 2.0), num_nodes=len(x))
    tuned = jaxtl.fit_laplacian_ridge(x, y, labeled, graph, num_classes=7)
    plain = jaxtl.fit_logistic(x, y, mask=labeled, num_classes=7)
    first, second = (np.mean((np.asarray(v.predict(x)) == y)[test]) for v in (tuned, plain))
    assert first > second + 0.03


@pytest.mark.parametrize("prior", [[0.6, 0.4, 0], [1, 0]])
def test_label_shift_where_the_target_lacks_a_class(prior):
    rng, count, found = np.random.default_rng(0), len(prior), []
    for _ in range(20):
        ids = rng.integers(count, size=1000), rng.choice(count, 1000, p=prior)
        scores = [2 * (2 * np.eye(count)[v] + rng.normal(size=(1000, count))) for v in ids]
        fit = jaxtl.fit_label_shift(scores[0], ids[0], scores[1])
        found.append([fit.low[-1] == 0, fit.reliable])
    assert np.mean(found, axis=0).min() >= 0.9


def test_label_shift_holds_no_array_of_rows_by_classes_by_classes():
    scores, ids = np.zeros((10_000, 365), np.float32), np.arange(10_000) % 365
    program = jax.jit(jaxtl.fit_label_shift).lower(scores, ids, scores).compile()
    assert program.memory_analysis().temp_size_in_bytes < 40 * scores.nbytes


S, T = domains(500, 400)
TWINS = np.array([[1, 1, 0], [0, 1e-3, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    "method",
    [
        lambda: jaxtl.fit_entropy_balancing(S @ TWINS, T @ TWINS),
        lambda: jaxtl.fit_kmm(S, T, ridge=0.02),
        lambda: jaxtl.fit_covariate_shift(S, 1e-21 * S[:, 0] ** 2, T),
        lambda: jaxtl.fit_linear_transport(S * [1, 1e3, 1], T @ (TWINS + np.eye(3)) * [1, 1e3, 1]),
    ],
)
def test_float32_comes_within_a_hundredth_of_float64(method):
    def numbers(fit):
        assert fit.info.converged
        found = fit.transform_source(S) if hasattr(fit, "transform_source") else fit.weights
        return np.asarray(found, float) / np.std(np.asarray(found), axis=0)

    found = numbers(method())
    with jax.enable_x64():
        assert relative_error(found, numbers(method())) < 0.01


@pytest.mark.parametrize(
    "method",
    [
        lambda: jaxtl.fit_kmm(S, T, ridge=1e-3),
        lambda: jaxtl.fit_entropy_balancing(S @ TWINS**2, T @ TWINS**2),
    ],
)
def test_what_float32_cannot_resolve_says_so(method):
    with pytest.warns(jaxtl.ConvergenceWarning, match="float64"):
        assert not method().info.converged


@pytest.mark.parametrize("length", [15, 40])
def test_tf_idf_rows_with_no_shift_are_supported(length):
    odds = 1 / np.arange(1, 2001)
    counts = np.random.default_rng(0).multinomial(length, odds / odds.sum(), 600)
    rows = TfidfTransformer().fit_transform(counts).toarray()
    assert jaxtl.shift_diagnostics(rows[:300], rows[300:], np.ones(300)).unsupported < 0.05


@needs_data
@pytest.mark.slow
def test_default_coral_does_no_harm_on_principal_components():
    for name in ("office_caltech_surf", "office_googlenet"):
        pairs = list(reduced_pairs(name))
        plain, aligned = (
            [ridge_accuracy(fit, *v) for v in pairs] for fit in (None, jaxtl.fit_coral)
        )
        assert np.mean(aligned) > np.mean(plain) - 0.25  # Of a point: one row in dslr is 0.6.


@needs_data
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
def test_a_handful_of_rows_do_not_choose_a_harmful_ridge():
    adapted, plain = cases.adaptation_errors(cases.wine)
    assert adapted < plain
