"""Readies encoded tables for adaptation: what identifies a domain, and gaps that only one has."""

from typing import Any, NamedTuple

import numpy as np

from jaxtl._src.base import messages
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.tables.codes import find_codes, is_code, without_codes
from jaxtl._src.tables.columns import Column, level_key
from jaxtl._src.tables.table_encoder import ColumnCode, TableEncoder

_APART = 0.97  # The share of the rows that one column alone must place in their own domain.
_MATTERS = 0.3  # A correlation with the labels, above which a column is worth extrapolating.
_FEWEST_ROWS = 20
_GAP_IN_GAPS = 0.1
_JUDGED_ROWS = 4096


class Prepared(NamedTuple):
    """Encoded rows.

    Attributes:
        source: The model's features, with as many gaps as the target has.
        target: Likewise.
        compared: Both again for the ratio, without what gives a domain away for no good reason.
        whole: Both as they came, for the shift test.
        shown: The features that the ratio sees.
        code_bounds: Beyond which a cell is taken for a gap; see :func:`find_codes`.
        ignored: The features that the model must not use. They are zero in ``source``.
        extrapolates: Whether it must use a column that separates the domains.
        notes: What was found, in plain words.
    """

    source: np.ndarray
    target: np.ndarray
    compared: tuple[np.ndarray, np.ndarray]
    whole: tuple[np.ndarray, np.ndarray]
    shown: np.ndarray
    code_bounds: np.ndarray
    ignored: np.ndarray
    extrapolates: bool
    notes: list[str]


def prepare(
    encoder: TableEncoder, source: list[Column], target: list[Column], y: np.ndarray, seed: Any
) -> Prepared:
    """Goes through the columns. ``y`` has a column for each output or class."""
    rng, notes, extrapolates = np.random.default_rng(seed), [], False
    blanked, target_blanked, ignored, hidden = [], [], list[bool](), list[bool]()
    for code, a, b in zip(encoder._codes, source, target, strict=True):
        a, b = (v.as_levels() if code.levels else v for v in (a, b))
        label, drop, apart = repr(code.name), False, _separates(a, b)
        if new := _new_levels(a, b):
            some = ", ".join(map(messages.shown, new[:5]))
            notes.append(f"{label} has levels that the source lacks: {some}.")
        if apart:
            drop = bool(code.levels) or _is_id(code, a) or _correlation(a.values, y) < _MATTERS
            use = "is not used" if drop else "the model must extrapolate along it"
            notes.append(f"{label} alone separates the domains, and {use}.")
            extrapolates |= not drop
        rates = [np.isnan(v.values).mean() for v in (a, b)]
        uneven = abs(rates[0] - rates[1]) > _GAP_IN_GAPS
        if uneven:
            notes.append(
                f"{label} is {rates[0]:.0%} missing in the source and {rates[1]:.0%} in the target."
            )
        # Equal gaps keep the model from leaning on a column that the target lacks.
        blanked.append(_blanked(a, rates[1], rng) if uneven else a)
        target_blanked.append(_blanked(b, rates[0], rng) if uneven else b)
        ignored += [drop] * len(code.names)
        hidden += [apart] * (len(code.names) - code.has_gaps) + [True] * code.has_gaps
    whole: Any = encoder._encode(source), encoder._encode(target)
    code_bounds, shown = find_codes(whole[0], whole[1], y), ~np.array(hidden)
    for i in np.flatnonzero(np.isfinite(code_bounds[1])):
        count = sum(int(is_code(v[:, i], code_bounds[:, i]).sum()) for v in whole)
        notes.append(
            f"{encoder.names[i]!r} has {count} values far from all its others, taken as missing."
        )

    def again(changed: list[Column], columns: list[Column], encoded: np.ndarray) -> np.ndarray:
        same = all(a.values is b.values for a, b in zip(changed, columns, strict=True))
        return encoded if same else encoder._encode(changed)

    x, other = again(blanked, source, whole[0]), again(target_blanked, target, whole[1])
    x, other, z = (without_codes(v, code_bounds) for v in (x, other, whole[1]))
    x = x * ~np.array(ignored) if any(ignored) else x
    compared = (x, other) if shown.all() else (x * shown, other * shown)
    return Prepared(
        x, z, compared, whole, shown, code_bounds, np.array(ignored), extrapolates, notes
    )


def _blanked(column: Column, rate: float, rng: np.random.Generator) -> Column:
    own = np.isnan(column.values).mean()
    if own >= rate:
        return column
    gone = rng.random(len(column.values)) < (rate - own) / (1 - own)
    return column._replace(values=np.where(gone, np.nan, column.values))


def _present(column: Column) -> np.ndarray:
    values = column.values[evenly_spaced(len(column.values), _JUDGED_ROWS)]
    return values[~np.isnan(values)]


def _shares(column: Column) -> dict[str, float]:
    codes = column.values[~np.isnan(column.values)].astype(int)
    shares = np.bincount(codes, minlength=len(column.levels)) / max(len(codes), 1)
    return {level_key(v): share for v, share in zip(column.levels, shares, strict=True) if share}


def _new_levels(a: Column, b: Column) -> list[str]:
    new = _shares(b).keys() - _shares(a).keys() if a.levels and b.levels else set()
    return [level for level in b.levels if level_key(level) in new]


def _separates(a: Column, b: Column) -> bool:
    first, second = np.sort(_present(a)), np.sort(_present(b))
    if min(len(first), len(second)) < _FEWEST_ROWS:
        return False
    if a.levels:
        p, q = _shares(a), _shares(b)
        return 1 - sum(min(p[level], q.get(level, 0)) for level in p) / 2 >= _APART
    # The best interval, so that a target on both sides of the source is found too.
    cuts = np.concatenate([first, second])
    gaps = np.searchsorted(first, cuts, "right") / len(first) - np.searchsorted(
        second, cuts, "right"
    ) / len(second)
    return bool((1 + np.ptp(gaps)) / 2 >= _APART)


def _is_id(code: ColumnCode, column: Column) -> bool:
    values = _present(column)
    whole = code.kind == "numbers" and np.all(values % 1 == 0)
    return bool(
        whole
        and len(np.unique(values)) == len(values)
        and np.ptp(values) < 100 * len(column.values)
    )


def _correlation(values: np.ndarray, y: np.ndarray) -> float:
    known = ~np.isnan(values)
    a, b = values[known] - values[known].mean(), y[known] - y[known].mean(axis=0)
    sizes = np.linalg.norm(a) * np.linalg.norm(b, axis=0)
    return float(np.max(np.abs(a @ b) / np.where(sizes > 0, sizes, 1)))
