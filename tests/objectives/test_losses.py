import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxtl
from tests.helpers import assert_gradients, with_junk_rows

RNG = np.random.default_rng(0)
OUTPUTS, WEIGHTS = 3 * RNG.normal(size=(30, 4)), RNG.lognormal(size=30)
LIKELIHOODS = {
    "gaussian": (RNG.normal(size=(30, 4)), lambda f, y: stats.norm.logpdf(y, f).sum(1)),
    "bernoulli": (
        RNG.random((30, 4)) < 0.5,
        lambda f, y: stats.bernoulli.logpmf(y, special.expit(f)).sum(1),
    ),
    "categorical": (RNG.integers(4, size=30), lambda f, y: special.log_softmax(f, 1)[range(30), y]),
}


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_nll_matches_scipy(likelihood):
    y, log_likelihood = LIKELIHOODS[likelihood]

    def ours(f, w, y=y, mask=None):
        return jaxtl.weighted_nll(f, y, likelihood=likelihood, weights=w, mask=mask)

    def reference(f, w):
        return -np.mean(w * log_likelihood(f, y))

    padded = with_junk_rows(OUTPUTS, WEIGHTS, y)
    for value in (ours(OUTPUTS, WEIGHTS), ours(*padded), jax.jit(ours)(*padded)):
        assert value == pytest.approx(reference(OUTPUTS, WEIGHTS), rel=1e-5)
    assert_gradients(ours, reference, (OUTPUTS, WEIGHTS), rtol=1e-4)
    assert all(np.isfinite(g).all() for g in jax.jit(jax.grad(ours, (0, 1)))(*padded))


def test_extreme_logits():
    assert jaxtl.weighted_nll([1e4, 1e4], [0, 1], likelihood="bernoulli") == 5e3
    assert jaxtl.weighted_nll([[1e4, 0], [1e4, 0]], [0, 1], likelihood="categorical") == 5e3


@pytest.mark.parametrize("shapes", [((30,), (30, 1)), ((30, 1), (30,))])
def test_a_column_is_never_broadcast(shapes):
    f, y = OUTPUTS[:, 0], OUTPUTS[:, 1]
    loss = jaxtl.weighted_nll(f.reshape(shapes[0]), y.reshape(shapes[1]), likelihood="gaussian")
    assert loss == pytest.approx(-stats.norm.logpdf(y, f).mean(), rel=1e-5)


def test_risk_divides_by_the_rows_kept():
    *padded, mask = with_junk_rows(OUTPUTS[:, :1], WEIGHTS)
    risk = jaxtl.weighted_risk(padded[0], weights=padded[1], mask=mask)
    assert risk == pytest.approx(np.mean(WEIGHTS * OUTPUTS[:, 0]), rel=1e-5)


def test_l2_penalty_over_a_pytree():
    params, anchor = {"w": OUTPUTS, "b": (WEIGHTS, 2)}, {"w": OUTPUTS + 1, "b": (WEIGHTS, 5)}
    assert jaxtl.l2_penalty(params) == pytest.approx((OUTPUTS**2).sum() + WEIGHTS @ WEIGHTS + 4)
    assert jaxtl.l2_penalty(params, anchor=anchor) == pytest.approx(120 + 9)


@pytest.mark.parametrize("y", [["b", "a", "b"], [1, -1, 1], [7.0, 2.0, 7.0], [True, False, True]])
def test_encode_labels(y):
    ids, classes = jaxtl.encode_labels(y)
    assert ids.tolist() == [1, 0, 1]
    assert classes[ids].tolist() == y
