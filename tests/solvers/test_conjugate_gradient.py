import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.work import relative_error
from jaxtl._src.solvers.conjugate_gradient import conjugate_gradient, solve_for_gradient

RNG = np.random.default_rng(0)
MATRIX, B = np.cov(RNG.normal(size=(30, 60))), RNG.normal(size=30)


def solve(b, max_steps=200):
    matrix, b = jnp.asarray(MATRIX), jnp.asarray(b)
    return conjugate_gradient(matrix.dot, b, lambda v: v, tol=1e-6, max_steps=max_steps)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_matches_a_dense_solve(scale):
    x, info = solve(scale * B)
    assert info.converged
    assert relative_error(x, np.linalg.solve(MATRIX, scale * B)) < 1e-4


def test_zero_needs_no_step():
    x, info = solve(0 * B)
    assert info.converged and info.num_steps == 0 and not x.any()


def test_failure_is_reported():
    assert not solve(B, max_steps=2)[1].converged
    singular = jnp.diag(jnp.array([1.0, 0.0]))
    assert np.isnan(solve_for_gradient(singular.dot, jnp.ones(2), lambda v: v)).all()
