"""Reads a classifier's log probabilities, or logits."""

import jax
import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike


def read_log_probs(
    name: str,
    value: ArrayLike,
    num_rows: int | None,
    mask: jax.Array | None,
    num_classes: int | None = None,
) -> jax.Array:
    """Checks a column for each class. Minus infinity stands for a probability of zero."""
    array = checks.narrow(checks.numeric(name, value))
    if array.ndim != 2 or array.shape[1] < 2 or num_classes not in (None, array.shape[1]):
        raise ValueError(
            f"{name} has shape {array.shape}; pass a column for each of the "
            f"{num_classes or 'two or more'} classes."
        )
    checks.vector(name, array[:, 0], num_rows)
    if not is_traced(array) and _are_probabilities(array[np.isfinite(array).all(axis=1)]):
        raise ValueError(f"{name} holds probabilities; pass their logarithms.")
    fix = "each row needs a finite value, and none that is NaN or +inf"
    return checks.require(
        name, array, lambda v: (v < np.inf) & (v > -np.inf).any(axis=1, keepdims=True), fix, mask
    )


def _are_probabilities(array: np.ndarray) -> bool:
    return array.size > 0 and array.min() >= 0 and np.allclose(array.sum(axis=1), 1)
