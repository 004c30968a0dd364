"""What each column held when a model was fitted, so that new rows far from it are noticed."""

from typing import Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.reading.columns import Column
from jaxtl._src.tables.reading.encoder import ColumnCode

_LEVELS = 0, 0.01, 0.25, 0.75, 0.99, 1
_FEW_ROWS, _BATCH = 5, 20  # Fewer say nothing of a column's gaps, and of its spread.
_OTHER_UNITS = 30  # A factor on the size of the values that no ordinary batch comes near.
_CHANCE = 4  # Standard errors.


class Ranges(Result, tag="jaxtl/ranges"):
    """What the columns held. Each field has an entry for each column.

    Attributes:
        quantiles: Rounded, and NaN unless it holds numbers that are expected to stay in range.
        log_sizes: The mean and the deviation of the log of its sizes, without its zeros. It is
            ``None`` in a fit that was saved before format 7.
        gaps: Its share of them.
        used: Whether a model takes it.
    """

    quantiles: np.ndarray
    log_sizes: np.ndarray | None
    gaps: np.ndarray
    used: np.ndarray

    @classmethod
    def of(
        cls,
        codes: tuple[ColumnCode, ...],
        values: list[tuple],
        plain: np.ndarray,
        trends: np.ndarray,
    ) -> Self:
        """From each column's values in both domains. A date may move on, so it has no range."""
        quantiles, log_sizes = (np.full((len(codes), v), np.nan) for v in (len(_LEVELS), 2))
        for i in np.flatnonzero(plain | trends).tolist():
            if codes[i].kind in ("numbers", "durations"):
                both = np.concatenate(values[i])
                quantiles[i] = rounded(np.nanquantile(both, _LEVELS)) if plain[i] else np.nan
                if len(logs := _log_sizes(both)):
                    log_sizes[i] = np.round([logs.mean(), logs.std()], 2)
        gaps = np.array([max(np.isnan(v).mean() for v in both) for both in values])
        return cls(quantiles=quantiles, log_sizes=log_sizes, gaps=gaps, used=plain | trends)

    def check(
        self, codes: tuple[ColumnCode, ...], columns: list[Column]
    ) -> tuple[np.ndarray, list[str]]:
        """Which rows are unlike any that were seen, and what is wrong with whole columns."""
        odd, faults = np.zeros(len(columns[0].values), bool), []
        for i in np.flatnonzero(self.used).tolist():
            values, (low, *_, high) = columns[i].values, self.quantiles[i]
            far = np.abs(values - (low + high) / 2) > 1.5 * (high - low)
            far &= high > low  # No model uses a constant.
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
        batch = len(present) >= _FEW_ROWS and spread > 0
        if batch and self.log_sizes is not None and len(logs := _log_sizes(present)):
            usual, deviation = self.log_sizes[i]
            chance = _CHANCE * deviation / len(np.unique(logs)) ** 0.5
            if abs(logs.mean() - usual) > max(np.log(_OTHER_UNITS), chance):
                sizes = np.exp([logs.mean(), usual])
                return "is about {:.3g} in size, but was about {:.3g}; check its units".format(
                    *sizes
                )
        return ""


def rounded(ordered: np.ndarray) -> np.ndarray:
    """Ascending values to three digits of their span, and outward, so that no end is a row's."""
    span = ordered[-1] - ordered[0]
    step = 10.0 ** np.floor(np.log10(np.where(span > 0, span, 1)) - 2)
    found = np.round(ordered / step)
    found[0], found[-1] = np.floor(ordered[0] / step), np.ceil(ordered[-1] / step)
    return np.where(span > 0, found * step, ordered)


def _log_sizes(values: np.ndarray) -> np.ndarray:
    return np.log(np.abs(values[np.abs(values) > 0]))
