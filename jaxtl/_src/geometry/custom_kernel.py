"""A user's own kernel, which the cores take in place of a bandwidth."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.inputs import checks
from jaxtl._src.running import fingerprints
from jaxtl._src.running.cores import precise

Kernel = Callable[[jax.Array, jax.Array], jax.Array]

_PROBED_ROWS = 32


class CustomKernel(Result):
    """A function of raw rows, known by what it computes, so that no program of it is ever stale."""

    _fn: Kernel = static_field()
    _computation: Hashable = static_field()

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The kernel between two sets of rows."""
        closed, _ = fingerprints.trace(lambda a, b: jnp.asarray(self._fn(a, b), float), a, b)
        own = (
            v.copy() if isinstance(v, np.ndarray) else v for v in closed.consts
        )  # They are kept.
        return jax.core.eval_jaxpr(closed.jaxpr, [*own], a, b)[0]

    def _unsavable(self) -> str:
        return "is a kernel function, which cannot be saved; save the weights or features instead"


def read_kernel(kernel: Any, x: jax.Array, *, positive: bool = False) -> CustomKernel:
    """Checks a kernel on a few of the rows."""
    if not callable(kernel):
        raise TypeError(
            f"kernel is {shown(kernel)}; pass a function kernel(a, b), or None for the RBF."
        )
    a = b = jnp.asarray(x[:_PROBED_ROWS])
    matrix = checks.narrow(checks.numeric("kernel", precise(kernel)(a, b)))
    if matrix.shape != (len(a), len(b)):
        raise ValueError(
            f"kernel returned shape {matrix.shape} for {len(a)} and {len(b)} rows; "
            "return one value for each pair of rows."
        )
    checks.require("kernel", matrix, checks.is_finite, "return finite values")
    if positive:
        checks.require("kernel", matrix, lambda v: v >= 0, "this method needs no negative value")
    closed, _ = fingerprints.trace(precise(kernel), a, b)
    computation = fingerprints.of_closed(closed), fingerprints.of_derivative(closed)
    return CustomKernel(_fn=kernel, _computation=computation)
