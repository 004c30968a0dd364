"""Signs that a table was read from its file with the wrong options."""

import re
from typing import Any

import narwhals.stable.v2 as nw

from jaxtl._src.base.messages import shown
from jaxtl._src.inputs import frames

_SEPARATORS = ";\t|,"
_UNNAMED = re.compile(r"Unnamed: \d+|_duplicated_\d+|")  # As pandas, polars and Arrow have it.


def refuse_misread(name: str, table: Any) -> None:
    """Refuses a table whose columns ran together, or whose title was taken for its header."""
    names, frame = frames.column_names(table), frames.as_frame(name, table)
    if not names or frame is None or not len(frame):
        return
    index = nw.maybe_get_index(frame)
    # pandas makes an index of the cells that have no name above them.
    spilled = index is not None and index.nlevels > 1 and not any(index.names)
    for mark in _SEPARATORS if len(names) == 1 else ():
        if mark in names[0] and (mark in str(frame.item(0, 0)) or (spilled and mark != ",")):
            raise ValueError(
                f"{name} has just one column, {shown(names[0])}; read its file with sep={mark!r}."
            )
    if all(map(_UNNAMED.fullmatch, names[1:])) and (names[1:] or spilled):
        raise ValueError(
            f"{name} has no column name but {shown(names[0])}, which may be a title; read its file "
            "with header= set to the line that has the names."
        )
