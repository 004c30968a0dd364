"""The information penalty and soft labels, against SciPy."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

import jaxtl

LOGITS, OTHERS = 3 * np.random.default_rng(0).normal(size=(2, 30, 4))
P, SOFT, MASK = softmax(LOGITS, axis=1), softmax(OTHERS, axis=1), np.arange(30) % 3 > 0


def test_the_penalty_with_and_without_a_prior():
    p, prior = P[MASK], [0.1, 0.2, 0.3, 0.4]
    logits, each = np.where(MASK[:, None], LOGITS, np.nan), entropy(p, axis=1).mean()
    assert jaxtl.information_penalty(logits, mask=MASK) == pytest.approx(
        each - entropy(p.mean(0)), rel=1e-5
    )
    found = jaxtl.information_penalty(logits, prior=prior, mask=MASK)
    assert found == pytest.approx(each + entropy(p.mean(0), prior), rel=1e-5)


def test_certain_rows_and_an_absent_class_leave_a_finite_gradient():
    logits = np.array([[300.0, 0, -300], [0, 300, -300]])
    value, gradient = jax.value_and_grad(jaxtl.information_penalty)(logits, prior=[0.5, 0.5, 0])
    assert value == pytest.approx(0, abs=1e-6) and np.isfinite(gradient).all()


def test_soft_labels_give_the_cross_entropy_and_its_gradient():
    def loss(logits, y):
        return jaxtl.weighted_nll(logits, y, likelihood="categorical", mask=MASK)

    expected = -np.sum(SOFT * log_softmax(LOGITS, axis=1), axis=1)[MASK].mean()
    assert loss(LOGITS, np.where(MASK[:, None], SOFT, np.nan)) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(
        jax.grad(loss)(LOGITS, SOFT), (P - SOFT) * MASK[:, None] / 20, atol=1e-6
    )
    ids = OTHERS.argmax(axis=1)
    np.testing.assert_allclose(loss(LOGITS, np.eye(4)[ids]), loss(LOGITS, ids), rtol=1e-5)
    assert np.isnan(jax.jit(loss)(LOGITS, OTHERS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxtl.information_penalty(LOGITS[:, 0]), "logits has one column"),
        (
            lambda: jaxtl.information_penalty(LOGITS, prior=[0.5, 0.5]),
            "a share for each of 4 classes",
        ),
        (lambda: jaxtl.information_penalty(LOGITS, prior=np.ones(4)), "shares that sum to 1"),
        (
            lambda: jaxtl.weighted_nll(LOGITS, OTHERS, likelihood="categorical"),
            "y has .* pass probabilities",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
