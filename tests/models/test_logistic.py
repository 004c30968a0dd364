import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

import jaxtl
from benchmarks.covariate_shift.peers import logistic_regression
from benchmarks.work import relative_error
from tests.helpers import assert_gradients, classification, with_junk_rows


@pytest.mark.parametrize("num_classes", [2, 5])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("ridge", [1e-5, 0.1])
@pytest.mark.parametrize("units", [1.0, [1e-3, 1.0, 1e4, 30.0]])
def test_matches_scikit_learn(num_classes, fit_intercept, ridge, units):
    x, y, w = classification(num_classes)
    x = (x + 1) * units
    options = {"weights": w, "ridge": ridge, "fit_intercept": fit_intercept}
    model = jaxtl.fit_logistic(x, y, num_classes=num_classes, **options)
    peer = logistic_regression(x, y, **options)
    np.testing.assert_allclose(model.predict_proba(x), peer.predict_proba(x), atol=5e-5)
    assert relative_error(model.coef[:, -len(peer.coef_) :], peer.coef_.T) < 1e-3
    np.testing.assert_array_equal(model.predict(x), peer.predict(x))


def test_two_classes_fix_the_first_column_at_zero():
    x, y, _ = classification(2)
    model = jaxtl.fit_logistic(x, y, num_classes=2)
    assert model.coef.shape == (4, 2)
    assert not model.coef[:, 0].any()
    assert not model.logits(x)[:, 0].any()
    peer = logistic_regression(x, y, ridge=0.5 / len(x))
    assert model.intercept.tolist() == pytest.approx([0, peer.intercept_[0]], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_unscaled_real_tables_with_the_default_ridge(load):
    x, y = load(return_X_y=True)
    model = jaxtl.fit_logistic(x, y, num_classes=y.max() + 1)
    peer = logistic_regression(x, y, ridge=0.5 / len(x))
    np.testing.assert_allclose(model.predict_proba(x), peer.predict_proba(x), atol=2e-4)


@pytest.mark.slow
def test_sixty_classes():
    x, y, _ = classification(60, n=3000, d=10)
    model = jaxtl.fit_logistic(x, y, num_classes=60, ridge=1e-4)
    peer = logistic_regression(x, y, ridge=1e-4)
    np.testing.assert_allclose(model.predict_proba(x), peer.predict_proba(x), atol=2e-4)


@pytest.mark.parametrize("num_classes", [2, 3])
def test_singular_design_with_offset_and_no_ridge(num_classes):
    x, y, w = classification(num_classes)
    groups = np.eye(3)[np.arange(len(x)) % 3]
    full = np.column_stack([x + 1e6, groups, x[:, 0], np.ones(len(x))])
    reduced = np.column_stack([x, groups[:, 1:]])
    model = jaxtl.fit_logistic(full, y, num_classes=num_classes, weights=w, ridge=0.0)
    peer = logistic_regression(reduced, y, weights=w, ridge=1e-12)
    np.testing.assert_allclose(model.predict_proba(full), peer.predict_proba(reduced), atol=1e-4)


@pytest.mark.parametrize("present", [[0, 2], [0, 1, 3]])
def test_a_class_with_no_rows_gets_no_probability(present):
    x, y, w = classification(len(present))
    model = jaxtl.fit_logistic(x, np.array(present)[y], num_classes=4, weights=w, ridge=0.01)
    # Two opposite columns w / 2 and -w / 2 carry half the penalty of a single logit w.
    peer = logistic_regression(x, y, weights=w, ridge=0.005 if len(present) == 2 else 0.01)
    probabilities = np.asarray(model.predict_proba(x))
    np.testing.assert_allclose(probabilities[:, present], peer.predict_proba(x), atol=5e-5)


@pytest.mark.parametrize(("num_classes", "only"), [(2, 0), (2, 1), (3, 1)])
def test_a_single_class(num_classes, only):
    x, *_ = classification(2)
    model = jaxtl.fit_logistic(x, np.full(len(x), only), num_classes=num_classes)
    assert model.predict_proba(x)[:, only].min() > 0.9999


def test_masked_rows_are_deleted_rows():
    x, y, w = classification(3)
    *padded, weights, mask = with_junk_rows(x, y, w)
    model = jaxtl.fit_logistic(*padded, num_classes=3, weights=weights, mask=mask)
    peer = logistic_regression(x, y, weights=w, ridge=0.5 / len(x))
    assert relative_error(model.coef, peer.coef_.T) < 1e-4


@pytest.mark.parametrize("max_steps", [60, 500])
@pytest.mark.parametrize("y", [[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 2, 2]])
def test_separable_rows_without_a_ridge_do_not_converge(y, max_steps):
    with pytest.warns(jaxtl.ConvergenceWarning, match="separates"):
        model = jaxtl.fit_logistic(range(6), y, num_classes=y[-1] + 1, ridge=0, max_steps=max_steps)
    assert not model.info.converged
    assert model.predict(range(6)).tolist() == y


def test_a_warning_points_at_the_caller():
    x, y, _ = classification(2)
    with pytest.warns(jaxtl.ConvergenceWarning) as caught:
        jaxtl.fit_logistic(x, y, num_classes=2, max_steps=1)
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_a_large_batch_matches_single_fits():
    # Large enough for XLA's library fusions, one of which is wrong in jaxlib 0.10.2.
    x, y = load_digits(return_X_y=True)
    masks = jaxtl.kfold_masks(None, len(x), num_folds=5)
    models = jax.vmap(lambda w: jaxtl.fit_logistic(x, y, num_classes=10, weights=w, ridge=0.1))(
        masks
    )
    for coef, mask in zip(models.coef, masks, strict=True):
        single = jaxtl.fit_logistic(x, y, num_classes=10, weights=mask, ridge=0.1)
        assert relative_error(coef, single.coef) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_classes", "x64", "rtol"), [(2, False, 1e-3), (3, False, 1e-3), (3, True, 1e-6)]
)
def test_gradients_match_differences_of_scikit_learn(num_classes, x64, rtol):
    x, y, w = classification(num_classes)
    new = x[:5] + 1

    def reference(x, w, ridge):
        return np.sum(logistic_regression(x, y, weights=w, ridge=ridge).predict_proba(new) ** 2)

    def ours(x, w, ridge):
        model = jaxtl.fit_logistic(x, y, num_classes=num_classes, weights=w, ridge=ridge)
        return jnp.sum(model.predict_proba(new) ** 2)

    with jax.enable_x64(x64):
        assert_gradients(ours, reference, (x, w, 0.01), rtol, step=1e-4)
