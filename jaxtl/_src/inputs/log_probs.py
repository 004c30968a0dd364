"""Reads a classifier's log probabilities, or logits."""

from typing import Any

import jax
import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.tables import Table
from jaxtl._src.inputs.targets import Targets, read_targets
from jaxtl._src.running.devices import placed_with

_LOG_OF_ZERO = -1e30  # It is finite, since infinity marks bad input.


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
    array = checks.require(name, array, _has_a_probability, fix, mask)
    return array.clip(min=_LOG_OF_ZERO)


def _are_probabilities(array: np.ndarray) -> bool:
    return array.size > 0 and array.min() >= 0 and np.allclose(array.sum(axis=1), 1)


def _has_a_probability(logs: Any) -> Any:
    return (logs < np.inf) & (logs > -np.inf).any(axis=1, keepdims=True)


@reads("source_log_probs", "target_log_probs", "log_probs_source", "log_probs_target")
def _read(name: str, value: ArrayLike, call: Call) -> Any:
    """Reads them as a table, unless they are of the rows of ``x``."""
    if "x" in call.given:
        return read_log_probs(name, value, call.num_rows, call["mask"])
    call.counted(sum(checks.numeric(name, value).shape[:1]))
    mask, width = (None, call.width) if call.tables else (call["mask"], None)
    logs = read_log_probs(name, value, None, mask, width)
    logs = placed_with(logs, value) if checks.stays_on_device(value) else logs
    return Table(name, logs, checks.narrow(np.zeros(logs.shape[1])), mask)


def read_class_ids(name: str, value: ArrayLike, call: Call) -> Targets:
    """Reads labels, where the log probabilities say how many classes there are."""
    count = call["source_log_probs"].shape[1] if "x" in call.given else call.width
    return read_targets(name, value, call.num_rows, call["mask"], count)
