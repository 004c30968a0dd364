import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from benchmarks.work import relative_error
from tests.helpers import regression


def ridge(params, x, y, strength):
    errors = x @ params["w"] + params["b"] - y
    return jnp.mean(errors**2) + strength * params["w"] @ params["w"]


@pytest.mark.parametrize(("d", "units"), [(4, np.array([1e-3, 1, 1e3, 1])), (600, 1)])
def test_a_ridge_and_its_gradient(d, units):
    x, y, _ = regression(n=900, d=d)
    x, start = x * units, {"w": np.zeros(d), "b": 0.0}
    centered = x - x.mean(axis=0)
    inverse = np.linalg.inv(centered.T @ centered / 900 + 0.1 * np.eye(d))
    exact = inverse @ centered.T @ y / 900
    found = jaxtl.minimize(ridge, start, x, y, 0.1)
    assert found.info.converged and relative_error(found.params["w"], exact) < 1e-4
    closed_over = jax.grad(
        lambda s: jaxtl.minimize(lambda p: ridge(p, x, y, s), start).params["w"][1]
    )
    assert closed_over(0.1) == pytest.approx(-(inverse @ exact)[1], rel=1e-2)


def test_a_minimum_of_zero_and_a_barrier():
    assert jaxtl.minimize(lambda w: jnp.sum((w - 3) ** 2), np.zeros(2)).info.converged
    assert jaxtl.minimize(lambda w: w - jnp.log(w), 9.0).params == pytest.approx(1)


@pytest.mark.parametrize(
    "objective",
    [
        lambda w: w.sum(),
        lambda w: jnp.exp(w).sum(),
        lambda w: -jnp.log(w).sum(),
        lambda w: 1e4 * (w[0] - 1e3) ** 2 + w[1],
        lambda w: (w[0] - w[1]) ** 2 + w.sum(),
        lambda w: jax.nn.softplus(-w).sum() + 1,
        lambda w: -w @ w,
    ],
)
def test_no_minimum_is_no_convergence(objective):
    with pytest.warns(jaxtl.ConvergenceWarning, match="bounded below"):
        assert not jaxtl.minimize(objective, np.ones(2)).info.converged


class Mean(jaxtl.Result, tag="tests/convex-mean"):
    value: jax.Array
    info: jaxtl.Info


def test_a_method_of_ones_own(tmp_path):
    def fit(*, slope):  # It has a minimum only if the slope is positive.
        found = jaxtl.minimize(lambda w: jnp.exp(w) - slope * w, 0.0)
        return Mean(value=found.params, info=found.info)

    with pytest.warns(jaxtl.ConvergenceWarning):
        jaxtl.save(tmp_path / "own.npz", jaxtl.sweep(fit, {"slope": [-1.0, 2.0, 3.0]})())
    settings, best = jaxtl.load(tmp_path / "own.npz").best()
    assert settings == {"slope": 2} and best.value == pytest.approx(np.log(2))
