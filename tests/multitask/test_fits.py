"""Both models against dense float64 solutions on the expanded design."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxtl
from benchmarks.several_tasks import accuracy as several_tasks
from benchmarks.several_tasks import peers
from benchmarks.work import relative_error
from jaxtl import fit_multitask_graph, fit_multitask_shared
from tests.helpers import assert_gradients, needs_data, random_adjacency, tasks, with_junk_rows

M = 6
X, Y, TASK, W = tasks()
WIDE = tasks(d=150)
SIMILARITY = random_adjacency(M, density=0.3)  # It is not symmetric.
NEW_TASK = np.arange(120) % M
both = pytest.mark.parametrize("kind", ["graph", "shared"])


def fit(kind, x, y, task, similarity=SIMILARITY, **settings):
    if kind == "graph":
        return fit_multitask_graph(x, y, task, similarity, **settings)
    return fit_multitask_shared(x, y, task, num_tasks=M, **settings)


def new_rows(x):
    return x.mean(axis=0) + x.std(axis=0) * np.random.default_rng(9).normal(size=x.shape)


def dense(kind, x, y, task, similarity=SIMILARITY, *, weights=None, num_classes=None, **settings):
    """The exact model, as a function from rows and tasks to predictions or probabilities."""
    if kind == "graph":
        features, penalty = peers.graph_model(x, task, similarity, **settings)
    else:
        features, penalty = peers.shared_model(x, task, M, **settings)
    design, shares = features(x, task), peers.task_weights(task, weights)
    if num_classes:
        w = peers.penalized_logistic(design, y, num_classes, shares, penalty)
        return lambda *new: softmax(features(*new) @ w, axis=1)
    w = peers.penalized_least_squares(design, y, shares, penalty)
    return lambda *new: features(*new) @ w


def assert_matches_dense(kind, x, y, task, **settings):
    model, new = fit(kind, x, y, task, **settings), (new_rows(x), NEW_TASK)
    ours = getattr(model, "predict_proba", model.predict)(*new)
    assert relative_error(ours, dense(kind, x, y, task, **settings)(*new)) < 1e-3, settings
    return model


@both
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("d", [5, 150])
def test_regression_matches_a_dense_solve(kind, seed, d):
    x, y, task, weights = tasks(d=d, seed=seed)
    extra = {"ridge": 0.01} if kind == "graph" else {"shared_lam": 0.3}
    for lam in (1e-5, 1e-2, 1, 1e3, 1e6):
        assert_matches_dense(kind, x, y, task, weights=weights, lam=lam, **extra)


@both
def test_mixed_units_and_large_offsets(kind):
    for lam in (0.01, 1, 100):
        assert_matches_dense(kind, X * np.logspace(-3, 4, 5) + 1e6, Y, TASK, lam=lam)


@pytest.mark.slow
@both
def test_several_outputs_without_an_intercept(kind):
    y = np.column_stack([Y, X[:, 0] ** 2])
    model = assert_matches_dense(kind, X, y, TASK, lam=0.2, fit_intercept=False)
    assert model.coef.shape == (M, 5, 2) and not model.intercept.any()


@pytest.mark.parametrize(
    ("kind", "num_classes", "d"),
    [("graph", 2, 5), ("graph", 3, 5), ("shared", 3, 5), ("shared", 2, 150)],
)
def test_classification_matches_dense_newton(kind, num_classes, d):
    x, y, task, weights = tasks(d=d, num_classes=num_classes)
    extra = {"ridge": 0.01} if kind == "graph" else {}
    for lam in (1e-3, 0.1, 100):
        model = assert_matches_dense(
            kind, x, y, task, lam=lam, weights=weights, num_classes=num_classes, **extra
        )
    assert model.coef.shape == (M, d, num_classes)
    assert model.coef[..., 0].any() == (num_classes > 2)
    np.testing.assert_array_equal(model.predict(x, task), model.logits(x, task).argmax(axis=1))


def test_a_class_with_no_row_gets_no_probability():
    x, y, task, _ = tasks(num_classes=2)
    chances = fit("shared", x, 2 * y, task, lam=0.1, num_classes=3).predict_proba(x, task)
    assert chances[:, 1].max() < 1e-6
    # Two logits share what one would carry, which halves the penalty.
    exact = dense("shared", x, y, task, lam=0.05, num_classes=2)(x, task)
    assert relative_error(chances[:, ::2], exact) < 1e-3


def test_no_coupling_gives_separate_fits():
    model = fit("graph", X, Y, TASK, lam=0, ridge=0.1)
    free = fit("shared", X, Y, TASK, lam=0)
    for m in (0, 1, 2, 4, 5):
        alone = jaxtl.fit_iwls(X, Y, mask=m == TASK, ridge=0.1)
        assert relative_error(model.predict(X, m), alone.predict(X)) < 1e-3
        exact = jaxtl.fit_iwls(X, Y, mask=m == TASK).predict(X)
        np.testing.assert_allclose(free.predict(X, m)[m == TASK], exact[m == TASK], atol=1e-3)
    np.testing.assert_allclose(model.predict(X, 3), Y.mean(), rtol=1e-5)


@pytest.mark.parametrize("lam", [1e6, 1e12])
def test_strong_coupling_gives_each_component_one_model(lam):
    groups = np.array([0, 1, 0, 1, 0, 1])
    model = fit(
        "graph", X, Y, TASK, SIMILARITY * (groups == groups[:, None]) + np.eye(M, k=2), lam=lam
    )
    for m, group in enumerate(groups):
        one = jaxtl.fit_iwls(X, Y, weights=peers.task_weights(TASK), mask=groups[TASK] == group)
        assert relative_error(model.predict(X, m), one.predict(X)) < 1e-3


def test_the_shared_part_is_the_sum_of_the_others_and_serves_an_empty_task():
    model = fit("shared", X, Y, TASK, lam=0.3)
    assert relative_error((model.coef - model.shared[None]).sum(axis=0), model.shared) < 1e-4
    assert relative_error(model.coef[3], model.shared) < 1e-4
    by_hand = np.asarray(model.intercept)[TASK] + (X * np.asarray(model.coef)[TASK]).sum(axis=1)
    assert relative_error(model.predict(X, TASK), by_hand) < 1e-5


@pytest.mark.parametrize(("kind", "extra"), [("graph", {}), ("shared", {"shared_lam": 0.0})])
def test_collinear_and_constant_columns_with_no_ridge(kind, extra):
    x = np.column_stack([X[:, :2], X[:, 2] > 0, X[:, 2] <= 0, np.full(len(X), 7.0)])
    for lam in (1e-3, 1, 1e3):
        halved = x[:, :3] * [1, 1, 2**0.5]  # Two columns share the third one's penalty.
        exact = dense(kind, halved, Y, TASK, lam=lam, **extra)(halved, NEW_TASK)
        assert (
            relative_error(fit(kind, x, Y, TASK, lam=lam, **extra).predict(x, NEW_TASK), exact)
            < 1e-3
        )


def test_more_features_than_rows_and_no_ridge_gives_the_least_norm():
    x, y, task, _ = WIDE
    exact = np.linalg.pinv(x - x.mean(axis=0), 1e-12) @ y
    assert relative_error(fit("graph", x, y, task, lam=1.0).coef, np.tile(exact, (M, 1))) < 1e-3


@both
def test_a_penalty_lost_in_rounding_is_reported(kind):
    with pytest.warns(jaxtl.ConvergenceWarning, match="standardize=True"):
        assert not fit(kind, 1e4 * X, Y, TASK, lam=1e-6).info.converged


def test_masked_rows_are_deleted_rows():
    x, y, task, weights, mask = with_junk_rows(X, Y, TASK, W)
    masked = fit("shared", x, y, task, lam=0.1, weights=weights, mask=mask)
    exact = dense("shared", X, Y, TASK, lam=0.1, weights=W)
    assert relative_error(masked.predict(X, NEW_TASK), exact(X, NEW_TASK)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("d", "num_classes"), [(5, None), (150, None), (5, 2)])
def test_gradients_match_differences_of_a_dense_solve(d, num_classes):
    x, y, task, weights = tasks(d=d, num_classes=num_classes)
    new = new_rows(x), NEW_TASK

    def through(solve):
        def scalar(x, weights, similarity, lam, ridge):
            settings = {"lam": lam, "ridge": ridge, "weights": weights, "num_classes": num_classes}
            return (solve("graph", x, y, task, similarity, **settings)(*new) ** 2).mean()

        return scalar

    def ours(*args, **settings):
        model = fit(*args, **settings)
        return getattr(model, "predict_proba", model.predict)

    assert_gradients(through(ours), through(dense), [x, weights, SIMILARITY, 0.1, 0.05], rtol=2e-3)


@pytest.mark.slow
def test_a_sweep_over_folds_predicts_and_averages():
    def trial(*, lam, fold):
        return fit("shared", X, Y, TASK, lam=lam, mask=fold)

    folds, lams = np.asarray(jaxtl.kfold_masks(jax.random.key(0), 120, num_folds=3)), [0.01, 1.0]
    result = jaxtl.sweep(trial, {"lam": lams, "fold": folds})()
    exact = [
        [dense("shared", X[f], Y[f], TASK[f], lam=lam)(X, TASK) for f in folds] for lam in lams
    ]
    assert relative_error(result.value.predict(X, TASK), exact) < 1e-4
    assert relative_error(result.mean("fold").value.predict(X, TASK), np.mean(exact, axis=1)) < 1e-4


@pytest.mark.slow
def test_memory_is_linear_in_the_tasks():
    def scratch(num_tasks):
        shapes = (
            ((50 * num_tasks, 30), "f4"),
            ((50 * num_tasks,), "f4"),
            ((50 * num_tasks,), "i4"),
        )
        run = jax.jit(lambda *data: fit_multitask_shared(*data, num_tasks=num_tasks, lam=0.1))
        program = run.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(10_000) < 12 * 4 * 30 * 500_000  # Twelve copies of x; (n, d, d) would be thirty.


@needs_data
@pytest.mark.study
def test_school():
    shared, pooled = several_tasks.school_variance()
    assert shared >= 38.0 and pooled == pytest.approx(34.2, abs=0.1)
