"""Settings shared by the tests and the doctests."""

import jax
import jax.numpy as jnp
import pytest

import jaxtl

# jaxtl must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxtl=jaxtl)
