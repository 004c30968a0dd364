import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxtl
from benchmarks import cases
from benchmarks.peers import logistic_regression
from jaxtl._src.ratios.logistic import domain_problem
from jaxtl._src.ratios.tuned import _leave_one_out
from tests.helpers import domains


@pytest.mark.parametrize("num_features", [1, 5, 20])
@pytest.mark.parametrize("shift", [{"shift": 0.8}, {"shift": 0.0, "scale": 0.7}], ids=str)
@pytest.mark.slow
def test_beats_uniform_weights_on_gaussians(num_features, shift):
    assert cases.relative_ratio_error(num_features, **shift) <= 0.6


def test_follows_a_ratio_that_no_quadratic_can():
    rng = np.random.default_rng(0)
    modes = np.array([-1.3, 1.3])
    x_source, x_target = rng.normal(size=1000), rng.normal(rng.choice(modes, 700), 0.3)
    ratio = norm.pdf(x_source[:, None], modes, 0.3).mean(axis=1) / norm.pdf(x_source)
    weights = np.asarray(jaxtl.fit_ratio(x_source, x_target).weights)
    assert weights.mean() == pytest.approx(1, abs=1e-5)
    assert np.std(weights - ratio) < 0.3 * np.std(ratio)


def test_no_shift_usually_gives_exactly_uniform_weights():
    fits = [jaxtl.fit_ratio(*domains(1000, 700, 5, seed, shift=0)) for seed in range(10)]
    spreads = np.array([fit.weights.std() for fit in fits])
    assert np.median(spreads) < 1e-6
    assert spreads.max() < 0.2


def test_leave_one_out_loss_matches_refitting():
    x = np.vstack(domains(40, 40))
    y, loss = np.arange(80) >= 40, 0
    for i in range(80):
        model = logistic_regression(np.delete(x, i, 0), np.delete(y, i), ridge=1 / 79)
        loss -= model.predict_log_proba(x[i : i + 1])[0, int(y[i])]
    with jax.numpy_rank_promotion("allow"):
        problem = domain_problem(jnp.asarray(x), 40, None)
        estimate = jax.jit(lambda p: _leave_one_out(p, p.solve()[0]))(problem)
    assert estimate == pytest.approx(
        loss - 80 * np.log(2), abs=0.1
    )  # The training loss is four nats lower.
