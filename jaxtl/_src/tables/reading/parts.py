"""Cuts a table's rows into months or segments."""

import re
from typing import Any, cast

import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.inputs import frames, limits
from jaxtl._src.inputs.labels import encode, read_labels
from jaxtl._src.inputs.row_order import require_same_order

_MOST_PARTS = 200  # Each is assessed on its own.
_DATE = re.compile(r"(\d{4}-\d\d)-\d\d")


def read_parts(by: Any, name: str, table: Any, kept: np.ndarray) -> dict[Any, np.ndarray]:
    """Gives each part's label, in sorted order, with a mask of its rows among the ``kept`` ones."""
    if by is None:
        return {}
    if isinstance(by, str):
        if by not in (columns := frames.column_names(table) or ()):
            raise ValueError(
                f"by is {by!r}; pass a label for each row, or one of {name}'s columns, "
                f"{shown(list(columns))}."
            )
        by = cast(Any, frames.as_frame(name, table))[:, columns.index(by)].to_native()
    require_same_order({name: table, "by": by})
    values, missing = read_labels("by", by, len(kept))
    labels = np.where(missing, np.array(None), np.array([*map(_label, values)], object))
    ids, found = encode("by", labels, kept, "give every row a part")
    limits.at_most("by", len(found), "parts", _MOST_PARTS, "merge some, as by rounding or binning")
    return {label: ids[kept] == i for i, label in enumerate(found.tolist())}


def _label(value: Any) -> Any:
    """A date stands for its month. Other objects, such as intervals, stand as their text."""
    if date := _DATE.match(str(value)):
        return date[1]
    return value if isinstance(value, int | float | np.number | np.bool_) else str(value)
