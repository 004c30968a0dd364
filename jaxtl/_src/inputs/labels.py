"""From labels of any kind to class ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, frames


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
    # As objects, because NumPy would turn a NaN among strings into the class "nan".
    labels = checks.vector("y", frames.to_objects("y", y))
    known = np.arange(len(labels))
    known = known if labeled is None else known[checks.labeled(labeled, len(labels))]
    for row, label in zip(known, labels[known], strict=True):
        if label is None or str(label == label) != "True" or label in (np.inf, -np.inf):
            raise ValueError(f"y has {label} at row {row}; drop such rows, or pass labeled.")
    ids = np.full(len(labels), -1, np.int32)
    # A column with gaps turns whole numbers into floats, so its known labels are converted alone.
    gaps = frames.as_frame("y", y) is not None and len(known) < len(labels)
    present = labels[known] if gaps else np.asarray(y).reshape(-1)[known]
    try:
        classes, ids[known] = np.unique(present, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"y mixes kinds of label ({error}); convert them to one kind.") from None
    return ids, np.array(classes.tolist()) if gaps else classes
