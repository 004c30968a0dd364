import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxtl
from benchmarks import cases
from benchmarks.covariate_shift.peers import logistic_regression
from benchmarks.work import relative_error
from jaxtl._src.base.rows import Sample
from jaxtl._src.ratios import tuned
from jaxtl._src.ratios.classifiers import DomainClassifier, Part
from tests.helpers import domains, with_junk_rows


@pytest.mark.parametrize("num_features", [1, 5, 20])
@pytest.mark.parametrize("shift", [{"shift": 0.8}, {"shift": 0.0, "scale": 0.7}], ids=str)
@pytest.mark.study
def test_beats_uniform_weights_on_gaussians(num_features, shift):
    assert (
        cases.relative_ratio_error(num_features, **shift)
        <= {1: 0.3, 5: 0.4, 20: 0.55}[num_features]
    )


def test_follows_a_ratio_that_no_quadratic_can():
    rng = np.random.default_rng(0)
    modes = np.array([-1.3, 1.3])
    x_source, x_target = rng.normal(size=1000), rng.normal(rng.choice(modes, 700), 0.3)
    ratio = norm.pdf(x_source[:, None], modes, 0.3).mean(axis=1) / norm.pdf(x_source)
    fit = jaxtl.fit_ratio(x_source, x_target)
    weights = np.asarray(fit.weights)
    assert fit.kind in ("kernel", "shifted columns")
    assert weights.mean() == pytest.approx(1, abs=1e-5)
    assert np.std(weights - ratio) < 0.3 * np.std(ratio)


def test_no_shift_usually_gives_exactly_uniform_weights():
    fits = [jaxtl.fit_ratio(*domains(1000, 700, 5, seed, shift=0)) for seed in range(10)]
    spreads = np.array([fit.weights.std() for fit in fits])
    assert np.median(spreads) < 1e-6
    assert spreads.max() < 0.2
    assert [fit.kind == "uniform" for fit in fits] == list(spreads < 1e-6)


def test_leave_one_out_loss_matches_refitting():
    x = np.vstack(domains(40, 40))
    y, loss = np.arange(80) >= 40, 0
    for i in range(80):
        model = logistic_regression(np.delete(x, i, 0), np.delete(y, i), ridge=1 / 79)
        loss -= model.predict_log_proba(x[i : i + 1])[0, int(y[i])]
    with jax.numpy_rank_promotion("allow"):
        parts = Part.pair(*map(Sample, jnp.split(jnp.asarray(x), 2)))
        problem = DomainClassifier.create(parts, None, 1.0, jnp.zeros(()))
        end, _ = problem.descend(problem.start, 1e-4, 20)
        estimate = problem.held_out_loss(end.point, end.step)
    # The training loss is four nats lower.
    assert estimate == pytest.approx(loss - 80 * np.log(2), abs=0.1)


@pytest.mark.slow
def test_many_rows_are_all_used_and_masked_ones_are_not():
    n = 10 * tuned._TUNING_ROWS
    source, target = domains(n, n // 5, d=2, shift=0.5)
    target *= 0.7
    padded, mask = with_junk_rows(source)
    fit = jaxtl.fit_ratio(padded, target, mask=mask)
    # At this size the penalty is negligible, and the subsample's own fit is 1% off.
    features = np.hstack([x := np.vstack([source, target]), x**2])
    model = logistic_regression(features, np.arange(len(x)) >= n, ridge=1e-9)
    expected = np.exp(model.decision_function(features[:n]))
    assert relative_error(fit.weights[mask], expected / expected.mean()) < 3e-3
    assert relative_error(fit.ratio(source), fit.weights[mask]) < 1e-5


@pytest.mark.study
def test_many_rows_choose_kernel_features_and_have_gradients():
    source, target, ratio = cases.shifted("two modes", 3 * tuned._TUNING_ROWS, 1, seed=0)

    def tilt(shift):
        weights = jaxtl.fit_ratio(source, jnp.asarray(target) + shift).weights
        return weights @ jnp.asarray(source[:, 0]) / len(source), weights

    slope, weights = jax.jit(jax.grad(tilt, has_aux=True))(0.0)
    assert np.std(np.asarray(weights) - ratio) < 0.1 * np.std(ratio)
    assert slope == pytest.approx(1, abs=0.05)  # The weighted mean follows the target's.


def test_a_float64_trace_leaves_no_wide_constant_for_a_float32_one():
    traces = []  # JAX remembers a NumPy array's type while a trace holds it.
    for x64, expected in ((True, np.float64), (False, np.float32)):
        with jax.enable_x64(x64):
            x = np.zeros((13, 2), expected)
            traces.append(jax.make_jaxpr(lambda x: jaxtl.fit_ratio(x, x).weights)(x))
            assert traces[-1].out_avals[0].dtype == expected
    assert not re.search(r"\b[if]64\[", str(traces[-1]))
