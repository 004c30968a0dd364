"""Text that is really numbers or dates. What has one meaning is parsed; the rest is refused."""

import datetime
import re

import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.tables.reading.columns import Column, from_dates, level_key

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_CODE = re.compile(r"0\d+")  # Such as a postcode.
_LETTERED = re.compile(r"[A-Z]{1,3}-?\d[\d.]*[A-Z]?")  # Such as the diagnosis "V57".
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
_GAP = re.compile(r"[?.*_\-–—]+|#.*[!?]|#?n[/.]?a\.?|nan|nat|null|none|missing|unknown|<na>")  # noqa: RUF001
_SEPARATED = re.compile(r"[+-]?\d+(,\d+|([,. '\u00a0\u202f]\d{3})+([.,]\d+)?)")
_OTHER_DATE = re.compile(
    r"(\d{1,4}([/.-])\d{1,2}\2\d{1,4}|\d\d?[ -][a-z]{3,9}[ -]\d{2,4}|[a-z]{3,9} \d\d?,? \d{4})\b.*",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(r"-?([$€£¥]) ?-?\d[\d.,]*|[+-]?\d[\d.,]* ?([^\d\s.,+-][^\d]*)")
_FEW_LEVELS = 12  # So few, such as "36 months" and "60 months", lose nothing as categories.
_STRAY = 0.05  # The share of the cells that may be other words.
_AS_LEVELS = "or make it categorical if these are levels"


def parsed(name: str, column: Column, kind: str | None = None) -> Column:
    """Text as numbers or dates, if it is one of those. ``kind`` is what it is expected to be."""
    if column.kind != "text":
        return column
    levels, counts = np.array(column.levels, object), column.counts
    gaps = _matching(_GAP, [*map(level_key, levels)])
    numbers, dates = _matching(_NUMBER, levels), _matching(_ISO_DATE, levels)
    if gaps.all() and kind:
        return Column(None, np.full(len(column.values), np.nan))
    if kind != "numbers" and _matching(_CODE, levels).any():
        return column
    lettered = _matching(_LETTERED, levels)
    if not kind and numbers.any() and counts @ lettered > 1 and (numbers | lettered | gaps).all():
        return column._replace(kind="categories")  # Another table may hold them as numbers.
    _refuse_ambiguous(name, levels[~gaps], counts[~gaps], (numbers | dates)[~gaps])

    good = numbers if counts @ numbers >= counts @ dates else dates
    rest = ~good & ~gaps
    stray = rest & ~_matching(re.compile(r".*\d.*"), levels)
    if not good.any() or (rest != stray).any() or counts @ stray > _STRAY * counts.sum():
        if good.sum() > _FEW_LEVELS and counts @ good > counts @ rest:
            what = "numbers" if good is numbers else "dates"
            raise ValueError(
                f"{name} holds {what} but also {shown(levels[rest][0])}; correct such cells or "
                f"leave them empty, {_AS_LEVELS}."
            )
        return column
    if good is numbers:
        found = Column("numbers", np.where(good, levels, "nan").astype(float))
    else:
        found = from_dates(
            [_date(name, v) if ok else None for v, ok in zip(levels, good, strict=True)]
        )
    offsets = None if found.offsets is None else column.spread(found.offsets, np.nan)
    values = column.spread(found.values, np.nan)
    return found._replace(values=values, offsets=offsets, unread=int(counts @ ~good))


def is_gap(text: str) -> bool:
    """Whether it is a way of writing that a value is unknown. "None" may be a class."""
    return level_key(text) in ("", "?", "n/a", "#n/a", "nan", "<na>")


def _matching(pattern: re.Pattern[str], levels: "np.ndarray | list[str]") -> np.ndarray:
    return np.array([bool(pattern.fullmatch(level)) for level in levels], bool)


def _date(name: str, text: str) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{name} has {shown(text)}, which is no date; correct it.") from None


def _refuse_ambiguous(name: str, levels: np.ndarray, counts: np.ndarray, plain: np.ndarray) -> None:
    def refuse(odd: np.ndarray, fix: str) -> None:
        if odd.any() and counts @ (odd | plain) >= (1 - _STRAY) * counts.sum():
            raise ValueError(
                f"{name} has text such as {shown(levels[odd][0])}; {fix}, {_AS_LEVELS}."
            )

    refuse(
        _matching(_SEPARATED, levels) & ~plain,
        "parse it as numbers, as with pandas.read_csv's decimal= or thousands=",
    )
    refuse(
        _matching(_OTHER_DATE, levels) & ~plain,
        "parse it as dates, as with pandas.to_datetime and a format",
    )
    matches = [None if ok else _WITH_UNIT.fullmatch(v) for v, ok in zip(levels, plain, strict=True)]
    units = {level_key(match[1] or match[2]) for match in matches if match}
    if len(units) <= 2 and len(levels) > min(_FEW_LEVELS, counts.sum() / 2):
        refuse(np.array([*map(bool, matches)], bool), "strip the unit and parse it as numbers")
