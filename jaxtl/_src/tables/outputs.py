"""A candidate's outputs at encoded rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import size_class
from jaxtl._src.models.kernel_model import KernelModel
from jaxtl._src.running.cores import precise


def outputs(model: Any, x: np.ndarray) -> np.ndarray:
    """For a few rows, a kernel model's own ``predict`` would spend most of its time on overhead."""
    if len(x) <= size_class(1) and isinstance(model, KernelModel):
        centred = checks.finite("x", x - np.asarray(model.origin))
        # Not through Padding, whose pytree walk adds a tenth to a one-row prediction by a stack.
        rows = np.zeros((size_class(1), x.shape[1]), centred.dtype)
        rows[: len(x)] = centred
        return np.asarray(_one_at_a_time(model, rows, len(x)), float)[: len(x)]
    return np.asarray(model.predict(x), float)


@jax.jit
@precise
def _one_at_a_time(model: KernelModel, rows: jax.Array, count: int) -> jax.Array:
    """The padding then costs nothing, and a row is rounded alike alone and among a few others."""

    def add(i: jax.Array, found: jax.Array) -> jax.Array:
        return found.at[i].set(model._outputs(rows[i][None])[0])

    return jax.lax.fori_loop(0, count, add, jnp.zeros_like(jax.eval_shape(model._outputs, rows)))
