import numpy as np
import pytest
from scipy.optimize import minimize

import jaxtl
from benchmarks.ratios.peers import rbf
from benchmarks.work import relative_error
from tests.helpers import domains

SOURCE, TARGET = domains(shift=0.6)
CENTERS = TARGET[:20]


@pytest.mark.parametrize("bandwidth", [0.2, 1.0, 3.0, 30.0])
def test_meets_the_optimality_conditions(bandwidth):
    fit = jaxtl.fit_kliep(SOURCE, TARGET, bandwidth=bandwidth, centers=CENTERS)
    at_source, at_target = (rbf(x, CENTERS, bandwidth) for x in (SOURCE, TARGET))
    # At the smallest width, the ratio at a row far from every centre underflows float32.
    ratio = at_target @ np.exp(np.asarray(fit._log_coef, float))
    assert relative_error(fit.ratio(TARGET), ratio) < 1e-4
    assert np.max(np.mean(at_target.T / ratio, axis=1) / at_source.mean(axis=0)) < 1 + 1e-4
    assert fit.weights.mean() == pytest.approx(1, abs=1e-5)


def test_matches_a_general_constrained_solver():
    at_source, at_target = (rbf(x, CENTERS, 1.0) for x in (SOURCE, TARGET))
    best = minimize(
        lambda coef: -np.log(at_target @ coef).mean(),
        np.ones(20),
        method="SLSQP",
        bounds=[(0, None)] * 20,
        constraints={"type": "eq", "fun": lambda coef: at_source.mean(axis=0) @ coef - 1},
        tol=1e-14,
        options={"maxiter": 1000},
    )
    fit = jaxtl.fit_kliep(SOURCE, TARGET, bandwidth=1.0, centers=CENTERS)
    assert relative_error(fit.weights, at_source @ best.x) < 1e-3


@pytest.mark.slow
def test_reports_the_bandwidth_that_it_chose_and_uses_every_row_as_a_centre():
    fit = jaxtl.fit_kliep(SOURCE, TARGET, centers=1000)
    again = jaxtl.fit_kliep(SOURCE, TARGET, bandwidth=fit.bandwidth, centers=TARGET)
    assert relative_error(fit.weights, again.weights) < 1e-3


@pytest.mark.slow
def test_stopping_short_is_reported():
    with pytest.warns(jaxtl.ConvergenceWarning, match="fit_kliep"):
        fit = jaxtl.fit_kliep(SOURCE, TARGET, bandwidth=1.0, centers=CENTERS, max_steps=2)
    assert not fit.info.converged
