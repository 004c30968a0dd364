"""Agreement with JAX's custom rules, and with optax's less usual optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl


def noisy(w, key):
    return jnp.sum((w - jax.random.normal(key, (3,))) ** 2)


@pytest.mark.parametrize("wrap", [float, lambda v: np.full(1, v, np.float32)])
def test_a_value_that_only_a_backward_rule_reads_is_never_stale(wrap):
    scale, sgd = [wrap(1)], optax.sgd(1.0)
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (scale[0] * g,))

    def objective(w, key):
        return identity(w).sum()

    for value in (1, 3, 1):
        scale[0] = wrap(value)
        assert jaxtl.train(objective, jnp.zeros(1), optimizer=sgd, num_steps=1).params == -value


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1),
        optax.MultiSteps(optax.adam(0.1), 3),
        optax.chain(optax.adam(0.1), optax.apply_every(4)),
        optax.contrib.schedule_free_adamw(0.1),
        optax.contrib.schedule_free_sgd(0.1),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(optimizer):
    def run(params, steps, **state):
        return jaxtl.train(noisy, params, optimizer=optimizer, num_steps=steps, **state)

    first = run(jnp.ones(3), 7)
    resumed = run(first.params, 7, opt_state=first.opt_state)
    np.testing.assert_allclose(resumed.losses, run(jnp.ones(3), 14).losses[7:], rtol=1e-5)


def test_lbfgs_on_complex_parameters():
    a = (np.random.default_rng(0).normal(size=(8, 4, 2)) @ [1, 1j]).astype(np.complex64)
    truth = np.array([1 + 2j, -1j, 3, 1 - 1j], np.complex64)

    def objective(w, key):
        return jnp.sum(jnp.abs(a @ w - a @ truth) ** 2)

    fit = jaxtl.train(objective, 0 * truth, optimizer=optax.lbfgs(), num_steps=25)
    np.testing.assert_allclose(fit.params, truth, atol=1e-3)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.MultiSteps(optax.lbfgs(), 1)])
@pytest.mark.parametrize("x64", [False, True])
def test_lbfgs_on_float32_parameters(optimizer, x64):
    def objective(w, key):
        return jnp.sum(jnp.float32([1, 10, 100]) * (w - 2) ** 2)

    with jax.enable_x64(x64):
        fit = jaxtl.train(objective, jnp.zeros(3, jnp.float32), optimizer=optimizer, num_steps=20)
    assert fit.params.dtype == np.float32
    np.testing.assert_allclose(fit.params, 2, atol=1e-3)
