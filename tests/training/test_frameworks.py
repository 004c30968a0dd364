"""What the manual says of Flax and Equinox modules, beyond its recipes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl

X = np.linspace(-1, 1, 30, dtype=np.float32)[:, None]


def test_equinox_functions_and_rates_pass_through():
    mlp = eqx.nn.MLP(1, 1, 8, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.1, inference=True), mlp])

    def objective(model, key):
        return jnp.mean((jax.vmap(model)(X) - 2 * X) ** 2) + 1e-6 * jaxtl.l2_penalty(model[1])

    settings = {"optimizer": optax.adam(0.03), "num_steps": 300}
    with pytest.raises(TypeError, match=r"\.p is the Python number 0.1"):
        jaxtl.train(objective, model, **settings)
    flags = jax.tree.map(eqx.is_inexact_array, model)
    trained = jaxtl.train(objective, model, trainable=flags, **settings).params
    assert trained[0].p == 0.1 and trained[1].activation is mlp.activation
    np.testing.assert_allclose(jax.vmap(trained)(X), 2 * X, atol=0.1)


def test_flax_dropout_draws_from_the_step_key_and_the_module_is_not_changed():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind JAX.
    model, dropout = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)
    before = np.array(model.kernel[...])

    def objective(model, key):
        return jnp.mean((dropout(model(X), rngs=nnx.Rngs(key)) - 2 * X) ** 2)

    result = jaxtl.train(objective, model, optimizer=optax.sgd(0.05), num_steps=300)
    # Half the outputs are doubled and half are zero, so the best slope is 1.
    assert result.params.kernel[...].item() == pytest.approx(1, abs=0.01)
    assert result.losses[-50:].std() > 0.05
    np.testing.assert_array_equal(model.kernel[...], before)
