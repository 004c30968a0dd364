"""Settings shared by the tests and the doctests. Subprocesses inherit those in the environment."""

import gc
import os

# Most of a run is compilation, which the workers and later runs can share.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.dirname(__file__) + "/.pytest_cache/jax")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# The tests' programs are tiny, so optimising them is wasted. See the fixture as_users_compile.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import jax
import jax.numpy as jnp
import pytest
import sklearn.utils  # noqa: F401  It loads OpenMP.
import threadpoolctl

import jaxtl
from jaxtl._src.running import programs

# jaxtl must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Each worker has one core, and scikit-learn's spinning threads would starve the other's.
threadpoolctl.threadpool_limits(1, "openmp")

gc.set_threshold(100_000, 50, 100)  # Tracing makes many objects, which live long.


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxtl=jaxtl)


@pytest.fixture
def as_users_compile(monkeypatch):
    """Compiles with XLA's usual optimisations, and uses no program that was made without them."""
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True)
def _quick_collection(request):
    """A failed sweep or run collects garbage, which need not go through earlier tests' objects."""
    if request.path.parent.name in ("sweeps", "training", "running"):
        gc.freeze()
    yield
    gc.unfreeze()
