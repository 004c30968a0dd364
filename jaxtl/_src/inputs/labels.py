"""From labels of any kind to class ids."""

from __future__ import annotations

from typing import Any, cast

import jax
import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.row_order import same_row_order


@same_row_order
def encode_labels(
    y: Any, *, labeled: checks.ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Converts strings, ±1 or numbers with gaps to ids ``0..C-1``. It runs on the host.

    Encode all labels in one call, so that each class has the same id everywhere.

    Args:
        y: One label for each row.
        labeled: Booleans. Where it is False, ``y`` may be missing and the id is -1, which a fit
            ignores if it is given the same flags, and otherwise refuses.

    Returns:
        The ids, and the sorted classes, so that ``classes[ids]`` is ``y``.

    Example:
        >>> ids, classes = jaxtl.encode_labels(["dog", "cat", "dog"])
        >>> ids.tolist(), classes.tolist()
        ([1, 0, 1], ['cat', 'dog'])
        >>> jaxtl.encode_labels(["dog", None, "cat"], labeled=[True, False, True])[0].tolist()
        [1, -1, 0]
    """
    if is_traced(y):
        raise TypeError("y is traced; call encode_labels once, outside jit, vmap and sweep.")
    return encode("y", y, labeled, "drop such rows, or pass labeled")


def encode(
    name: str, y: Any, labeled: Any, fix: str, num_rows: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and sorted classes. ``fix`` is the advice for a missing value."""
    values, missing = read_labels(name, y, num_rows)
    known = (
        np.ones(len(missing), bool)
        if labeled is None
        else checks.flags("labeled", labeled, len(missing), "with a label")
    )
    for row in np.flatnonzero(known & missing)[:1]:
        raise ValueError(f"{name} has {values[row]} at row {row}; {fix}.")
    ids, present = np.full(len(missing), -1, np.int32), values[known]
    try:
        classes, ids[known] = np.unique(present, return_inverse=True)
    except TypeError as error:
        raise TypeError(
            f"{name} mixes kinds of label ({error}); convert them to one kind."
        ) from None
    return ids, np.array(classes.tolist()) if classes.dtype == object else classes


def read_labels(name: str, y: Any, num_rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """One value of any kind for each row, and which are missing."""
    if isinstance(y, np.ndarray | jax.Array) and y.dtype.kind in "biufUmM":
        values = checks.vector(name, np.asarray(y), num_rows)
        absent = np.isnan(values) | np.isinf(values) if values.dtype.kind in "fmM" else False
        hidden = np.ma.getmaskarray(cast(Any, y)).reshape(-1)
        return (
            np.where(hidden, np.array(None), values) if hidden.any() else values
        ), hidden | absent
    # As objects, because NumPy would turn a NaN among strings into the class "nan".
    values = checks.vector(name, frames.to_objects(name, y), num_rows)
    missing = [frames.is_missing(v) or v in (np.inf, -np.inf) for v in values]
    return values, np.array(missing)
