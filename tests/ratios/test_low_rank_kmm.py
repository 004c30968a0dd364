import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from benchmarks.ratios.peers import kmm_terms, rbf, solve_kmm
from benchmarks.work import relative_error
from tests.helpers import domains

RBF = functools.partial(rbf, bandwidth=1.5)


def quadratic(a, b):
    """On three features this has rank 10, so a few more centres reproduce it."""
    return (1 + a @ b.T / 3) ** 2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ridge": 0.05},
        {"max_weight": 1.5},
        {"slack": 0.01},
        {"slack": 0.6},
        {"max_weight": 0.9, "slack": 0.2},
    ],
    ids=str,
)
def test_with_every_row_a_centre_it_matches_cvxopt(options, seed):
    source, target = domains(60, 40, seed=seed, shift=0.7)
    weights = jaxtl.fit_kmm(source, target, bandwidth=1.5, rank=1000, **options).weights
    limits = {name: value for name, value in options.items() if name != "ridge"}
    expected = solve_kmm(*kmm_terms(source, target, RBF, options.get("ridge", 1)), **limits)
    assert relative_error(weights, expected) < 2e-3
    assert 0 <= weights.min() <= weights.max() <= options.get("max_weight", 1000)
    assert abs(weights.mean() - 1) <= options.get("slack", 0) + 1e-5


def test_the_classic_problem_reaches_the_objective():
    source, target = domains(60, 40)
    matrix, kappa = kmm_terms(source, target, RBF, ridge=0)
    weights = jaxtl.fit_kmm(source, target, bandwidth=1.5, ridge=0, rank=1000).weights
    candidates = np.asarray(weights, float), solve_kmm(matrix, kappa), np.ones(60)
    ours, best, uniform = (b @ matrix @ b / 2 - kappa @ b for b in candidates)
    assert ours - best < 1e-3 * (uniform - best)


@pytest.mark.slow
def test_a_custom_kernel_of_low_rank_over_a_target_of_many_blocks():
    source, target = domains(m=80_000)
    weights = jaxtl.fit_kmm(source, target, kernel=quadratic, rank=30).weights
    assert relative_error(weights, solve_kmm(*kmm_terms(source, target, quadratic))) < 1e-3


@pytest.mark.study
def test_more_rows_than_the_dense_method_takes():
    source, target = domains(100_000, 50_000, d=10, shift=10**-0.5)
    ratio = np.exp(source.sum(axis=1) / 10**0.5 - 0.5)
    weights = np.asarray(jaxtl.fit_kmm(source, target, rank=128).weights)
    assert np.linalg.norm(weights - ratio) < 0.5 * np.linalg.norm(1 - ratio)


@pytest.mark.slow
@pytest.mark.parametrize("slack", [0.002, 0.5], ids=["mean at its bound", "mean inside"])
def test_gradients_match_the_dense_methods(slack):
    probe = np.random.default_rng(1).normal(size=50)

    def score(source, target, settings, rank):
        return jnp.asarray(probe) @ jaxtl.fit_kmm(source, target, rank=rank, **settings).weights

    settings = {"bandwidth": np.array([1, 1.5, 2]), "ridge": 0.5, "max_weight": 2.5, "slack": slack}
    gradient = jax.jit(jax.grad(score, (0, 1, 2)), static_argnums=3)
    with jax.enable_x64():
        both = [gradient(*domains(50, 40, shift=0.8), settings, rank) for rank in (90, None)]
    for ours, dense in zip(*map(jax.tree.leaves, both), strict=True):
        np.testing.assert_allclose(ours, dense, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxtl.ConvergenceWarning")
@pytest.mark.parametrize("d", [2, 3, 10])
def test_it_converges_only_near_float64(d):
    source, target = domains(1000, 1000, d)
    for ridge in (1e-3, 0.01, 0.1, 1):
        fit = jaxtl.fit_kmm(source, target, rank=64, ridge=ridge)
        with jax.enable_x64():
            exact = jaxtl.fit_kmm(source, target, rank=64, ridge=ridge)
            assert exact.info.converged
        assert fit.info.converged or (ridge < 1 and d < 10)
        assert relative_error(fit.weights, exact.weights) < 0.02 or not fit.info.converged
