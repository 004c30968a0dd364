"""The fits that choose their own penalty."""

import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.several_tasks import accuracy
from benchmarks.work import relative_error
from jaxtl._src.running.cores import core
from jaxtl._src.validation import tuning
from tests.helpers import classification, needs_data, tasks

X, Y, TASK, _ = tasks()
IDS, LABELED = (np.median(Y) < Y).astype(int), np.arange(len(X)) % 4 == 0
LOG_PROBS = np.outer(X[:, 0], [0, 1.0])
FITS = {
    "shared": lambda x, **k: jaxtl.fit_multitask_shared(x, Y, TASK, num_tasks=6, **k),
    "graph": lambda x, **k: jaxtl.fit_multitask_graph(
        x, IDS, TASK, 1 - np.eye(6), num_classes=2, **k
    ),
    "sparse": lambda x, **k: jaxtl.fit_multitask_sparse(x, Y, TASK, num_tasks=6, **k),
    "easy": lambda x, **k: jaxtl.fit_easy_adapt(x[3:], Y[3:], x[:3], Y[:3], **k),
    "laplacian": lambda x, **k: jaxtl.fit_laplacian_ridge(x, Y, LABELED, jaxtl.knn_graph(X), **k),
    "posterior": lambda x, **k: jaxtl.fit_posterior_ratio(x, IDS, LOG_PROBS, **k),
}


def spread(x):
    return x.var(axis=0) / np.abs(x - x.mean(axis=0)).mean(axis=0)


@pytest.mark.parametrize("name", FITS)
def test_units_do_not_matter(name):
    units = np.logspace(-5, 5, 5)
    by_feature = units[:, None] if name in ("graph", "posterior") else units
    plain, other = FITS[name](X), FITS[name]((X + 1e3) * units)
    assert relative_error(np.asarray(other.coef) * by_feature, plain.coef) < 2e-3
    ((axis, best),) = plain.cv.best()[0].items()
    assert np.isfinite(plain.cv.value).all()
    assert plain.settings[axis] == best or (name == "posterior" and plain.settings[axis] > best)


def test_the_shared_fit_and_its_curve_against_a_loop():
    fit, z = FITS["shared"](X), X / spread(X)

    def by_hand(lam, train):
        weights = train * np.bincount(TASK)[TASK] / len(X)
        given = {"lam": lam, "shared_lam": fit.settings["shared_lam"], "weights": weights}
        return np.asarray(FITS["shared"](z, **given).predict(z, TASK))

    assert relative_error(fit.predict(X, TASK), by_hand(fit.settings["lam"], 1)) < 1e-3
    masks = np.asarray(jaxtl.kfold_masks(None, len(X), num_folds=5, stratify=TASK))
    curve = [
        sum(~train @ (by_hand(lam, train) - Y) ** 2 for train in masks) / len(X)
        for lam in fit.cv.grid["lam"]
    ]
    assert relative_error(fit.cv.value, curve) < 5e-3
    assert FITS["shared"](X, lam=1.0).settings is None


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("given", [{}, {"standardize": False}])
def test_settings_passed_back_give_the_same_model(name, given):
    x = X * [0.1, 1, 1, 3, 10]
    fit = FITS[name](x, **given)
    again = FITS[name](x, **fit.settings)
    assert again.settings is None and given.items() <= jax.device_get(fit.settings).items()
    np.testing.assert_allclose(again.coef, fit.coef, atol=1e-3 * np.abs(fit.coef).max())
    np.testing.assert_allclose(again.intercept, fit.intercept, atol=1e-3)


@pytest.mark.slow
def test_settings_pass_back_under_jit_and_to_the_main_call():
    fit = FITS["graph"](X)
    again = jax.jit(lambda settings: FITS["graph"](X, **settings))(fit.settings)
    assert relative_error(again.coef, fit.coef) < 1e-3
    for grid in ({}, {"alphas": [0.2, 0.9]}):
        fit = jaxtl.fit_covariate_shift(X, Y, X + 0.3, **grid)
        again = jaxtl.fit_covariate_shift(X, Y, X + 0.3, **fit.settings)
        assert relative_error(again.predict(X), fit.predict(X)) < 1e-5


def test_a_setting_that_is_given_is_obeyed():
    fit = jaxtl.fit_multitask_graph(X, Y, TASK, 1 - np.eye(6), ridge=0.0, equal_tasks=True)
    assert fit.settings["ridge"] == 0 and fit.settings["equal_tasks"]
    plain = jaxtl.fit_multitask_graph(
        X / spread(X), Y, TASK, 1 - np.eye(6), lam=fit.settings["lam"]
    )
    assert relative_error(fit.predict(X, TASK), plain.predict(X / spread(X), TASK)) < 1e-3


def test_a_classifier_is_not_judged_by_the_scale_of_its_logits():
    x, y, _ = classification(2)
    split = tuning.Split(np.zeros(300, "f"), np.full(300, 1 / 300, "f"))
    logits = jaxtl.fit_logistic(x, y, num_classes=2).logits(x).T

    def score(logits):
        return (
            core(lambda v: tuning.held_out_loss(v, y.astype("f"), split, {}))(logits).min().item()
        )

    assert score(logits / 70) == pytest.approx(score(logits), rel=2e-3)


def test_copies_in_one_group_do_not_validate_each_other():
    rng = np.random.default_rng(0)
    x, y = np.repeat(rng.normal(size=(30, 5)), 4, axis=0), np.repeat(rng.normal(size=30), 4)
    groups = np.arange(120) // 4
    leaky, sound = (
        jaxtl.fit_multitask_shared(x, y, groups % 6, num_tasks=6, groups=g) for g in (None, groups)
    )
    assert leaky.cv.value.min() < 0.5 * y.var() < sound.cv.value.min()


def test_a_source_that_is_right_is_kept_and_a_wrong_one_corrected():
    x, y, _ = classification(3, n=3000, d=20)
    logits = np.asarray(jaxtl.fit_logistic(x, y, num_classes=3).logits(x))

    def loss(source, **settings):
        fit = jaxtl.fit_posterior_ratio(x[:60], y[:60], source[:60], **settings)
        return jaxtl.weighted_nll(fit.logits(x, source), y, likelihood="categorical").item()

    kept = jaxtl.weighted_nll(logits, y, likelihood="categorical").item()
    assert loss(logits) < 1.05 * kept < loss(logits, ridge=1 / 120)
    assert loss(0 * logits) < 0.8 * np.log(3)


def test_few_labels_and_a_class_with_one_row():
    graph, labeled = jaxtl.knn_graph(X), np.arange(len(X)) < 3
    fit = jaxtl.fit_laplacian_ridge(X, np.arange(len(X)) % 3, labeled, graph, num_classes=3)
    assert fit.info.converged and np.isfinite(fit.cv.value).all()
    with pytest.raises(ValueError, match="only one labelled row to validate on; pass lam"):
        jaxtl.fit_easy_adapt(X, Y, X[:1], Y[:1])
    with pytest.raises(ValueError, match="leave it out to have it chosen"):
        jaxtl.fit_posterior_ratio(X, IDS, LOG_PROBS, ridge="cv")


@needs_data
@pytest.mark.study
def test_one_row_does_not_hurt_a_new_school():
    none, one = accuracy.new_school()
    assert one >= none - 0.5
