import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from benchmarks.ratios import peers
from benchmarks.ratios.peers import rbf
from benchmarks.work import relative_error
from jaxtl._src.ratios.rulsif import _Fit, _leave_one_out
from tests.helpers import assert_gradients, domains

SOURCE, TARGET = domains(shift=0.6)
CENTERS = TARGET[:20]


def solve(source, target, centers, alpha, bandwidth, ridge):
    """The ratio function from the closed form, in float64."""
    s, t = rbf(source, centers, bandwidth), rbf(target, centers, bandwidth)
    matrix = alpha * s.T @ s / len(s) + (1 - alpha) * t.T @ t / len(t)
    coef = np.linalg.solve(matrix + ridge * np.eye(len(centers)), t.mean(axis=0))
    return lambda x: np.maximum(rbf(x, centers, bandwidth) @ coef, 0)


@pytest.mark.parametrize("alpha", [1.0, 0.3])
@pytest.mark.parametrize(("bandwidth", "ridge"), [(1.0, 0.1), (0.3, 1e-3), (4.0, 1e-5)])
def test_ratio_and_divergence_match_the_closed_form(alpha, bandwidth, ridge):
    settings = {"centers": CENTERS, "alpha": alpha, "bandwidth": bandwidth, "ridge": ridge}
    fit, g = jaxtl.fit_rulsif(SOURCE, TARGET, **settings), solve(SOURCE, TARGET, **settings)
    assert relative_error(fit.weights, g(SOURCE)) < 1e-3
    assert relative_error(fit.ratio(TARGET), g(TARGET)) < 1e-3
    squares = alpha * np.mean(g(SOURCE) ** 2) + (1 - alpha) * np.mean(g(TARGET) ** 2)
    assert fit.divergence == pytest.approx(g(TARGET).mean() - squares / 2 - 0.5, abs=1e-3)


def test_matches_densratio_whose_alpha_runs_the_other_way():
    settings = {"method": "RuLSIF", "alpha": 0.25, "sigma": [1.0], "lambda_": [5.0]}
    expected = peers.densratio(SOURCE, TARGET, **settings)(SOURCE)  # Every row is a centre.
    fit = jaxtl.fit_rulsif(SOURCE, TARGET, alpha=0.75, bandwidth=1.0, ridge=5.0, centers=1000)
    assert relative_error(fit.weights, expected) < 1e-4


def test_alpha_zero_gives_ones():
    fit = jaxtl.fit_rulsif(SOURCE, TARGET, centers=CENTERS, alpha=0.0, bandwidth=1.0, ridge=0.1)
    assert (fit.weights == 1).all() and (fit.ratio(TARGET + 99) == 1).all()
    assert fit.divergence == 0


def test_leave_one_out_matches_refitting_without_the_row_or_its_centre():
    bumps, ridges = rbf(np.vstack([SOURCE, TARGET]), CENTERS, 1.0), np.array([0.1, 1e-3])
    in_target = (np.arange(210) >= 120) / 90
    mixture = 0.7 * (in_target == 0) / 120 + 0.3 * in_target
    own = np.full(210, 20)
    own[120:140] = range(20)
    with jax.numpy_rank_promotion("allow"):
        run = jax.jit(lambda *data: _leave_one_out(_Fit.create(*data), jnp.asarray(own))[1])
        held_out = np.asarray(run(bumps, mixture, in_target, ridges))
    expected = np.zeros((210, 2))
    for i, j in np.ndindex(210, 2):
        rest, b = np.arange(210) != i, bumps[:, np.arange(20) != own[i]]
        matrix = b.T * (mixture * rest) @ b + ridges[j] * np.eye(b.shape[1])
        expected[i, j] = max(b[i] @ np.linalg.solve(matrix, in_target * rest @ b), 0)
    assert relative_error(held_out, expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"ridge": 0.02}, {"bandwidth": 1.3}], ids=str)
def test_reports_the_settings_that_it_chose(given):
    fit = jaxtl.fit_rulsif(SOURCE, TARGET, centers=CENTERS, **given)
    g = solve(SOURCE, TARGET, CENTERS, 1, fit.bandwidth, float(fit.ridge))
    assert relative_error(fit.weights, g(SOURCE)) < 1e-3
    assert all(getattr(fit, name) == np.float32(value) for name, value in given.items())


@pytest.mark.study
def test_the_divergence_is_near_the_true_one():
    fit = jaxtl.fit_rulsif(*domains(5000, 3000, d=1, shift=0.5))
    assert fit.divergence == pytest.approx(np.expm1(0.5**2) / 2, rel=0.25)


@pytest.mark.slow
def test_gradients_match_differences_of_the_closed_form():
    def ours(source, target, centers, alpha, bandwidth, ridge):
        settings = {"centers": centers, "alpha": alpha, "bandwidth": bandwidth, "ridge": ridge}
        return jnp.sum(jaxtl.fit_rulsif(source, target, **settings).weights ** 2)

    args = SOURCE, TARGET, CENTERS, 0.7, [1.0, 1.5, 2.0], 0.05
    assert_gradients(ours, lambda *args: np.sum(solve(*args)(args[0]) ** 2), args, rtol=5e-3)
