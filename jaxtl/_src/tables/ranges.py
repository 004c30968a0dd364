"""What each column held when a model was fitted, so that new rows far from it are noticed."""

from typing import Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.columns import Column
from jaxtl._src.tables.table_encoder import ColumnCode

_LEVELS = 0, 0.01, 0.25, 0.75, 0.99, 1
_FEW_ROWS, _BATCH = 5, 20  # Fewer say nothing of a column's gaps, and of its spread.


class Ranges(Result, tag="jaxtl/ranges"):
    """For each column: quantiles, NaN unless it holds numbers; its share of gaps; and its use."""

    quantiles: np.ndarray
    gaps: np.ndarray
    used: np.ndarray

    @classmethod
    def of(cls, codes: tuple[ColumnCode, ...], values: list[tuple], used: np.ndarray) -> Self:
        """From each column's values in both domains. A date may move on, so it has no range."""
        quantiles = [
            np.nanquantile(np.concatenate(both), _LEVELS)
            if code.kind in ("numbers", "durations")
            else np.full(len(_LEVELS), np.nan)
            for code, both in zip(codes, values, strict=True)
        ]
        gaps = [max(np.isnan(v).mean() for v in both) for both in values]
        return cls(quantiles=np.array(quantiles), gaps=np.array(gaps), used=used)

    def check(
        self, codes: tuple[ColumnCode, ...], columns: list[Column]
    ) -> tuple[np.ndarray, list[str]]:
        """Which rows are unlike any that were seen, and what is wrong with whole columns."""
        odd, faults = np.zeros(len(columns[0].values), bool), []
        for i in np.flatnonzero(self.used).tolist():
            values, (low, *_, high) = columns[i].values, self.quantiles[i]
            far = np.abs(values - (low + high) / 2) > 1.5 * (high - low)
            far &= high > low  # No model uses a constant.
            if len(far) < _FEW_ROWS and not far.any():
                continue
            if fault := self._fault(i, codes[i], columns[i], far):
                faults.append(f"{codes[i].name!r} {fault}")
            odd |= far | bool(fault)
        return odd, faults

    def _fault(self, i: int, code: ColumnCode, column: Column, far: np.ndarray) -> str:
        present = column.values[~np.isnan(column.values)]
        low, least, lower, upper, most, high = self.quantiles[i]
        if not len(present):
            many = len(far) >= _FEW_ROWS and self.gaps[i] ** len(far) < 1e-3
            return "is missing in every row" if many else ""
        if code.levels:
            new = len(present) >= _FEW_ROWS and (code.places(column) < 0).all()
            return "has only levels that were not seen" if new else ""
        middle, spread = np.median(present), np.ptp(present)
        shrunk = len(present) >= _BATCH and 0 < spread < (upper - lower) / 5
        if far.sum() > len(present) / 2 or (shrunk and not least <= middle <= most):
            return f"is about {middle:.4g}, but was from {low:.4g} to {high:.4g}; check its units"
        return ""
