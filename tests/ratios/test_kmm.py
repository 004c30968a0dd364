import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import jaxtl
from benchmarks.ratios.peers import kmm_terms, rbf, solve_kmm
from benchmarks.work import relative_error
from tests.helpers import assert_gradients, domains, with_junk_rows


def cvxopt_weights(x_source, x_target, bandwidth, ridge=1.0, max_weight=1000.0, slack=0.0):
    kernel = functools.partial(rbf, bandwidth=bandwidth)
    return solve_kmm(*kmm_terms(x_source, x_target, kernel, ridge), float(max_weight), float(slack))


def exact_weights(x_source, x_target, bandwidth, ridge, cap, slack):
    """Solves exactly on cvxopt's active set, since its own error would swamp a small difference."""
    matrix, kappa = kmm_terms(
        x_source, x_target, functools.partial(rbf, bandwidth=bandwidth), ridge
    )
    rough = solve_kmm(matrix, kappa, float(cap), float(slack))
    free = (rough > 1e-6) & (rough < cap - 1e-6)
    weights = np.where(rough < cap - 1e-6, 0, cap)
    sides = np.column_stack([kappa - matrix @ weights, np.ones(len(kappa))])[free]
    weights[free], lift = np.linalg.solve(matrix[np.ix_(free, free)], sides).T
    excess = weights.sum() - len(weights) * np.clip(weights.mean(), 1 - slack, 1 + slack)
    weights[free] -= excess * lift / lift.sum()
    np.testing.assert_allclose(weights, rough, atol=1e-6)
    return weights


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ridge": 0.05},
        {"max_weight": 1.5},
        {"slack": 0.01},
        {"slack": 0.6},
        {"max_weight": 0.9, "slack": 0.2},
        {"bandwidth": 0.2},
        {"bandwidth": [0.5, 2.0, 9.0]},
    ],
    ids=str,
)
def test_matches_cvxopt(options, seed):
    x_source, x_target = domains(seed=seed, shift=0.7)
    options = {"bandwidth": 1.5} | options
    weights = jaxtl.fit_kmm(x_source, x_target, **options).weights
    assert relative_error(weights, cvxopt_weights(x_source, x_target, **options)) < 1e-3
    assert weights.min() >= 0
    assert abs(weights.mean() - 1) <= options.get("slack", 0) + 1e-5
    if "max_weight" in options:
        assert weights.max() == np.float32(options["max_weight"])


@pytest.mark.parametrize("max_weight", [2.0, 1000.0])
def test_classic_problem_with_duplicate_rows_reaches_the_objective(max_weight):
    x_source, x_target = domains()
    x_source[1::3] = x_source[::3]
    matrix, kappa = kmm_terms(x_source, x_target, functools.partial(rbf, bandwidth=1.5), ridge=0)
    fit = jaxtl.fit_kmm(x_source, x_target, bandwidth=1.5, ridge=0, max_weight=max_weight)
    candidates = np.asarray(fit.weights, float), solve_kmm(matrix, kappa, max_weight), np.ones(120)
    ours, best, uniform = (b @ matrix @ b / 2 - kappa @ b for b in candidates)
    assert abs(ours - best) < 1e-5 * (uniform - best)


def test_many_rows_and_a_weak_ridge():
    # Rounding in the kernel means is magnified by n / ridge.
    x_source, x_target = domains(1500, 1500, d=1, shift=1.0)
    weights = jaxtl.fit_kmm(x_source, x_target, bandwidth=1.0, ridge=0.05).weights
    assert relative_error(weights, cvxopt_weights(x_source, x_target, 1.0, ridge=0.05)) < 5e-3


def test_default_bandwidth_in_mixed_units():
    x_source, x_target = (x * [1e-3, 1, 1e4] + [0, 1e6, 0] for x in domains())
    pooled = np.vstack([x_source, x_target])
    bandwidth = pooled.std(axis=0) * np.median(pdist(pooled / pooled.std(axis=0)))
    expected = cvxopt_weights(x_source, x_target, bandwidth)
    assert relative_error(jaxtl.fit_kmm(x_source, x_target).weights, expected) < 1e-3


@pytest.mark.parametrize("degree", [1, 2])
def test_a_custom_kernel_sees_raw_rows(degree):
    def kernel(a, b):
        return (1 + a @ b.T / 3) ** degree

    x_source, x_target = (x + 1 for x in domains())
    expected = solve_kmm(*kmm_terms(x_source, x_target, kernel))
    assert relative_error(jaxtl.fit_kmm(x_source, x_target, kernel=kernel).weights, expected) < 1e-3


def test_a_linear_kernel_matches_means():
    x_source, x_target = domains()
    weights = jaxtl.fit_kmm(x_source, x_target, kernel=lambda a, b: a @ b.T, ridge=0).weights
    np.testing.assert_allclose(np.asarray(weights) @ x_source / 120, x_target.mean(0), atol=1e-4)


def test_masked_rows_are_hidden_from_a_custom_kernel():
    def cosine(a, b):
        a, b = (v / ((v**2).sum(axis=1, keepdims=True)) ** 0.5 for v in (a, b))
        return a @ b.T

    x_source, x_target = domains()
    padded, mask = with_junk_rows(x_source)
    weights = jaxtl.fit_kmm(padded, x_target, kernel=cosine, mask=mask).weights
    assert relative_error(weights[mask], solve_kmm(*kmm_terms(x_source, x_target, cosine))) < 1e-3


def test_a_target_of_many_blocks():
    x_source, x_target = domains(m=80_000)
    expected = cvxopt_weights(x_source, x_target, 1.5)
    assert relative_error(jaxtl.fit_kmm(x_source, x_target, bandwidth=1.5).weights, expected) < 1e-3


@pytest.mark.parametrize("options", [{"max_steps": 3}, {"kernel": lambda a, b: 1e8 * a @ b.T}])
def test_unfinished_or_undetermined_weights_are_reported(options):
    with pytest.warns(jaxtl.ConvergenceWarning, match="fit_kmm"):
        fit = jaxtl.fit_kmm(*domains(), **options)
    assert not fit.info.converged
    assert fit.weights.mean() == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "rtol"), [(False, 5e-3), (True, 1e-4)])
@pytest.mark.parametrize("slack", [0.002, 0.5], ids=["mean at its bound", "mean inside"])
def test_gradients_match_differences_of_cvxopt(x64, rtol, slack):
    x_source, x_target = domains(n=50, m=40, shift=0.8)
    probe = np.random.default_rng(1).normal(size=50)
    settings = np.array([1.0, 1.5, 2.0]), 0.5, 2.5
    weights = cvxopt_weights(x_source, x_target, *settings, slack)
    assert weights.min() < 1e-6 and weights.max() > 2.5 - 1e-6

    def ours(x_source, x_target, bandwidth, ridge, cap, slack=slack):
        options = {"bandwidth": bandwidth, "ridge": ridge, "max_weight": cap, "slack": slack}
        return jnp.asarray(probe) @ jaxtl.fit_kmm(x_source, x_target, **options).weights

    def reference(x_source, x_target, bandwidth, ridge, cap, slack=slack):
        return probe @ exact_weights(x_source, x_target, bandwidth, ridge, cap, slack)

    args = (
        (x_source, x_target, *settings, slack) if slack < 0.1 else (x_source, x_target, *settings)
    )
    with jax.enable_x64(x64):
        assert_gradients(ours, reference, args, rtol, step=1e-4)


@pytest.mark.slow
def test_gradient_in_a_parameter_of_a_custom_kernel():
    x_source, x_target = domains(n=50, m=40)

    def kernel(level):
        return lambda a, b: (level + a @ b.T / 3) ** 2

    assert_gradients(
        lambda c: jnp.sum(jaxtl.fit_kmm(x_source, x_target, kernel=kernel(c)).weights ** 2),
        lambda c: np.sum(solve_kmm(*kmm_terms(x_source, x_target, kernel(c))) ** 2),
        (0.5,),
        rtol=5e-3,
        step=1e-4,
    )
