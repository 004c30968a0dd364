"""Settings shared by the tests and the doctests."""

from pathlib import Path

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


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Linux allows a process 65,530 memory mappings, and one compiled program takes hundreds."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
