"""Tells a table's data from what a spreadsheet adds to it: empty rows, and a row of totals."""

import re

import numpy as np

from jaxtl._src.tables.reading.columns import Column, level_key

_TOTAL = re.compile(r"(grand )?(totals?|sum):?")
_FEWEST_SUMMED = 10  # Rows. The last of fewer may be their sum by chance.


def data_rows(name: str, columns: list[Column]) -> np.ndarray:
    """Which rows are data. In a table of one column, an empty row is only a gap."""
    filled = np.any([~np.isnan(column.values) for column in columns], axis=0)
    if not filled.any() and len(columns) == 1:
        return ~filled
    if not filled.any():
        raise ValueError(f"{name} is missing in every cell; pass rows with values.")
    last = np.flatnonzero(filled)[-1]
    filled[last] = filled.sum() == 1 or not _is_total(columns, last)
    return filled if len(columns) > 1 else filled | (np.arange(len(filled)) != last)


def left_out(name: str, kept: np.ndarray) -> list[str]:
    """Says, for a summary, how many rows were left out."""
    count = np.sum(~kept)
    return [f"Rows of {name} left out as empty or a total: {count:,}."] if count else []


def _is_total(columns: list[Column], row: int) -> bool:
    """Whether the row alone says so, or each of its numbers is the sum of those above."""
    sums = []
    for column in (v for v in columns if not np.isnan(v.values[row])):
        cell, above = column.values[row], column.values[:row]
        if column.levels and cell not in above:
            if _TOTAL.fullmatch(level_key(column.levels[int(cell)])):
                return True
        elif column.kind == "numbers":
            many = np.count_nonzero(np.nan_to_num(above)) >= _FEWEST_SUMMED
            sums.append(many if np.isclose(cell, np.nansum(above), rtol=1e-4) else None)
    return None not in sums and any(sums)
