"""A NumPy array that a user's function closes over is read anew at every call."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from tests.helpers import domains

X, Z = domains(20, 20, 3, shift=0.5)


def swept(scale):
    return jaxtl.sweep(lambda *, s: (s * scale).sum(), {"s": [1.0, 2.0]})().value


def trained(scale):
    def loss(params, key):
        return jnp.mean((params - scale) ** 2)

    return jaxtl.train(loss, jnp.zeros(()), optimizer=optax.sgd(0.5), num_steps=2).params


def matched(scale):
    def kernel(a, b):
        return jnp.exp(-((a[:, None] - b[None]) ** 2) @ scale)

    return jaxtl.fit_kde_ratio(X, Z, kernel=kernel).weights


@pytest.mark.parametrize("run", [swept, trained, matched])
def test_an_edit_in_place_and_float64_both_reach_it(run):
    scale = np.array([0.5, 0.6, 0.7])
    for _ in range(3):
        scale += 0.3
        np.testing.assert_allclose(run(scale), run(scale.copy()), rtol=1e-6)
    with jax.enable_x64():
        assert jax.jit(lambda s: s * scale)(1.0).dtype == np.float64
