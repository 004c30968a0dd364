import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl


def test_only_what_lies_before_the_reversal_is_reversed():
    def loss(trunk, head, scale):
        features = jaxtl.reverse_gradient({"h": trunk**2}, scale=scale)
        return jnp.sum(head * features["h"])

    trunk, head, scales = jnp.array([1.0, -3.0]), jnp.array([2.0, 5.0]), jnp.array([0.0, 0.25])
    run = jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (None, None, 0)))
    values, (to_trunk, to_head) = run(trunk, head, scales)
    assert values.tolist() == [47, 47]
    np.testing.assert_array_equal(to_trunk, [[0, 0], [-1, 7.5]])
    np.testing.assert_array_equal(to_head, [[1, 9], [1, 9]])


def test_it_keeps_the_type_and_works_in_forward_mode():
    x = jnp.ones(2, jnp.bfloat16)
    value, tangent = jax.jvp(jaxtl.reverse_gradient, (x,), (x,))
    assert value.dtype == tangent.dtype == jnp.bfloat16
    assert value.tolist() == [1, 1] and tangent.tolist() == [-1, -1]


def test_a_negative_scale_is_refused():
    with pytest.raises(ValueError, match="scale is -1"):
        jaxtl.reverse_gradient(1.0, scale=-1)
    assert np.isnan(jax.jit(lambda scale: jaxtl.reverse_gradient(1.0, scale=scale))(-1.0))
