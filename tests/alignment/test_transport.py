import jax
import numpy as np
import ot
import pytest

import jaxtl
from benchmarks.representations import accuracy
from benchmarks.work import relative_error
from jaxtl._src.solvers import sinkhorn
from tests.helpers import domains, needs_data

S, T = domains()
T = T @ np.array([[2, 1, 0], [0, 1, 0], [0, 0.5, 0.5]]) + 1


@np.errstate(over="ignore")  # POT also reports the exponential of its potentials.
def by_pot(new, epsilon):
    cost, a, b = ot.dist(S, T), ot.unif(len(S)), ot.unif(len(T))
    _, log = ot.sinkhorn(a, b, cost / cost.mean(), epsilon, "sinkhorn_log", 10**5, 1e-7, log=True)
    logits = log["log_v"] - ot.dist(new, T) / cost.mean() / epsilon
    plan = np.exp(logits - logits.max(axis=1, keepdims=True))
    return plan @ T / plan.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("epsilon", [1.0, 0.03, 0.003])
def test_old_and_new_rows_against_pot(epsilon):
    rows = np.vstack([S, S[:9] + 0.3])
    fit = jaxtl.fit_transport(S, T, epsilon=epsilon)
    assert relative_error(fit.transform_source(rows), by_pot(rows, epsilon)) < 1e-3
    np.testing.assert_allclose(fit.transform_target(T), T, rtol=1e-6)


def test_in_row_blocks(monkeypatch):
    monkeypatch.setattr(sinkhorn, "_STORED", 0)
    monkeypatch.setattr(sinkhorn.blocks, "_CPU_ENTRIES", 2000)
    moved = jax.jit(lambda s: jaxtl.fit_transport(s, T, epsilon=0.03, max_steps=999))(S)
    assert relative_error(moved.transform_source(S), by_pot(S, 0.03)) < 1e-3


@pytest.mark.filterwarnings("ignore::jaxtl.ConvergenceWarning")
@pytest.mark.parametrize("epsilon", [1e-4, 1e-6, 1e-12])
def test_a_small_epsilon_nears_the_exact_plan_or_says_so(epsilon):
    fit = jaxtl.fit_transport(S, T, epsilon=epsilon)
    exact = len(S) * ot.emd([], [], ot.dist(S, T)) @ T
    assert np.isfinite(fit.transform_source(S)).all() and (fit.info.converged or epsilon < 1e-4)
    assert not fit.info.converged or relative_error(fit.transform_source(S), exact) < 0.03


@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_linear_against_pot(ridge):
    matrix, level = ot.gaussian.empirical_bures_wasserstein_mapping(S, T, reg=ridge)
    fit = jaxtl.fit_linear_transport(S, T, ridge=ridge)
    assert relative_error(fit.transform_source(S), S @ matrix + level) < 1e-4


def test_too_many_pairs():
    with pytest.raises(ValueError, match="fit on a subsample"):
        jaxtl.fit_transport(*np.ones((2, 70_000, 1)))


@needs_data
@pytest.mark.study
def test_office_caltech():
    scores = [
        accuracy.ridge_accuracy(jaxtl.fit_transport, *pair) for pair in accuracy.reduced_pairs()
    ]
    assert np.mean(scores) >= 48.5
