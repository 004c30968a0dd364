import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import jaxtl
from benchmarks.evaluation.accuracy import lalonde
from tests.helpers import domains, needs_data

S, T = domains()


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_matches_scipy(ridge):
    gaps = (S - T.mean(axis=0)) / S.std(axis=0)
    theta = minimize(lambda t: logsumexp(gaps @ t) + ridge * t @ t, np.zeros(3), tol=1e-10).x
    for target in ({"x_target": T * 1e4 + 1e9}, {"means": T.mean(axis=0) * 1e4 + 1e9}):
        fit = jaxtl.fit_entropy_balancing(S * 1e4 + 1e9, **target, ridge=ridge)
        np.testing.assert_allclose(fit.weights, 120 * softmax(gaps @ theta), rtol=1e-3)
        np.testing.assert_allclose(fit.ratio(S * 1e4 + 1e9), fit.weights, rtol=1e-3)


def test_on_indicators_it_is_raking():
    rng = np.random.default_rng(0)
    cells, design = rng.integers([2, 3], size=(120, 2)), rng.lognormal(size=120)
    margins, raked = ([0.7, 0.3], [0.2, 0.3, 0.5]), design.copy()
    for _ in range(100):
        for ids, shares in zip(cells.T, margins, strict=True):
            raked *= (shares / np.bincount(ids, raked))[ids]
    table = pd.DataFrame(
        np.hstack([np.eye(2)[cells[:, 0]], np.eye(3)[cells[:, 1]]]), columns=list("mfabc")
    )
    means = dict(zip("abcmf", [*margins[1], *margins[0]], strict=True))
    fit = jaxtl.fit_entropy_balancing(table, means=means, source_weights=design)
    np.testing.assert_allclose(fit.weights * design / design.sum(), raked, rtol=1e-3)


def test_means_out_of_reach_name_their_columns():
    table = pd.DataFrame(S, columns=list("abc")).assign(b=lambda t: t.a + t.b / 9)
    for means, names in (([0, 0, 9], r"\['c'\]"), ([1, -1, 0], r"\['[ab]', '[ab]'\]")):
        with pytest.raises(ValueError, match=f"can reach the given means in columns {names}"):
            jaxtl.fit_entropy_balancing(table, means=means)
        assert jaxtl.fit_entropy_balancing(table, means=means, ridge=0.1).info.converged
    for arguments in ({}, {"x_target": T, "means": [0, 0, 0]}):
        with pytest.raises(ValueError, match="either x_target"):
            jaxtl.fit_entropy_balancing(S, **arguments)


@needs_data
def test_lalonde():
    assert lalonde() == pytest.approx(1406, abs=10)
