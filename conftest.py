"""Settings shared by the tests and the doctests."""

import os

import jax
import jax.numpy as jnp
import pytest

import jaxtl

# Most of a run is compilation, which the workers and later runs can share.
CACHE = (
    os.environ.get("JAX_COMPILATION_CACHE_DIR") or os.path.dirname(__file__) + "/.pytest_cache/jax"
)
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)

# jaxtl must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxtl=jaxtl)
