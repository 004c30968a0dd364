"""A candidate's outputs at encoded rows."""

from typing import Any

import jax
import numpy as np

from jaxtl._src.inputs import checks
from jaxtl._src.models.kernel_model import KernelModel
from jaxtl._src.running.cores import precise

_at_one_row = jax.jit(precise(KernelModel._outputs))


def outputs(model: Any, x: np.ndarray) -> np.ndarray:
    """For a single row, a kernel model's checks and padding would take most of the time."""
    if len(x) == 1 and isinstance(model, KernelModel):
        return np.asarray(_at_one_row(model, checks.narrow(x - np.asarray(model.origin))), float)
    return np.asarray(model.predict(x), float)
