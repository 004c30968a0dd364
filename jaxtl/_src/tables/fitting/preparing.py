"""Decides what each column is good for, and encodes both tables accordingly."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.evaluation.shift import MOST_COMPARED
from jaxtl._src.inputs.checks import host_rng
from jaxtl._src.tables.fitting.folds import Axis
from jaxtl._src.tables.fitting.ranks import rank_test
from jaxtl._src.tables.reading.columns import Column
from jaxtl._src.tables.reading.encoder import ColumnCode, Pair, TableEncoder
from jaxtl._src.tables.reading.far_values import bounded, find_bounds, is_beyond
from jaxtl._src.tables.reading.inputs import Inputs
from jaxtl._src.tables.reading.ranges import Ranges

_SEPARATING = 0.97  # The share of the rows that one column alone must place in their own domain.
_MATTERS = 0.3  # A correlation with the labels, above which a column is worth extrapolating.
_FEWEST_ROWS = 20
_GAP_IN_GAPS = 0.1
_LEAST_ORDINARY = 0.9  # The share of the rows that must be left to fit, among many columns.
_JUDGED_ROWS = 4096
_INDICATORS = 24  # That the ratio and the shift test see, beside each column's commonest level.

# What a column is good for.
PLAIN = "plain"
TREND = "trend"  # The target lies beyond the source on it, and the label moves with it.
UNUSED = "unused"  # It only tells the domains apart, until there are target labels.
ID = "id"  # It numbers the rows.
Note = tuple[str, str]


class Prepared(NamedTuple):
    """Encoded rows. After the encoder's features come the numbers of some columns' levels.

    Attributes:
        source: The models' features, with as many gaps as the target has.
        target: The target's features, as they came.
        plain: The features that every model takes.
        trends: Those that only some do.
        usable: Those that a model of both domains takes.
        measured: The places of those that hold measurements.
        numbered: The columns with more levels than features.
        moving: The names of the columns of times that move on.
        ids: Those of the columns that number the rows.
        bounds: On the pull of far cells; see :func:`find_bounds`.
        ordinary: Which source rows have no such cell; all of them, if those would be too few.
        tested: The places of the features that the shift test sees.
        names: The names of the tested features.
        weighed: The places of those that the ratio sees, which on a wide table are fewer.
        compared: For each feature, whether the ratio may use it: it gives no domain away.
        for_ratio: Both tables at those places, with equal gaps.
        axis: Along which to validate, if there is one.
        extrapolates: Whether a column other than time separates the domains, and matters.
        beyond: Any other column, and no id, on which the target lies far past the source's end.
        ranges: What the columns held.
        notes: In plain words, each finding, and what a model fitted on the source does about it.
    """

    source: np.ndarray
    target: np.ndarray
    plain: np.ndarray
    trends: np.ndarray
    usable: np.ndarray
    measured: np.ndarray
    numbered: tuple[int, ...]
    moving: tuple[str, ...]
    ids: tuple[str, ...]
    bounds: np.ndarray
    ordinary: np.ndarray
    tested: np.ndarray
    names: tuple[str, ...]
    weighed: np.ndarray
    compared: np.ndarray
    for_ratio: tuple[np.ndarray, ...]
    axis: Axis | None
    extrapolates: bool
    beyond: str | None
    ranges: Ranges
    notes: list[Note]


def prepare(inputs: Inputs, pairs: list[Pair], time: str | None, key: jax.Array) -> Prepared:
    """``pairs`` are the input's columns, or those aligned; ``time`` is a checked column's name."""
    encoder, y = inputs.encoder, inputs.y[0]
    later = [p.code.name for p in pairs if p.code.kind == "dates" and _is_later(p)]
    time = next(iter(later), None) if time is None else time
    times = [*later, *([] if time is None else [time])]
    found = (
        (ID, []) if pair.code.name in inputs.ids else _role(pair, y, times, len(pairs) > 1)
        for pair in pairs
    )
    roles, told = zip(*found, strict=True)
    notes = [note for pair, own in zip(pairs, told, strict=True) for note in (*own, *_gaps(pair))]
    trending = {p.code.name: p for p, role in zip(pairs, roles, strict=True) if role == TREND}
    along = next((p for p in pairs if p.code.name == time), next(iter(trending.values()), None))

    whole = [*map(encoder._encode, zip(*(pair[1:] for pair in pairs), strict=True))]
    kinds = np.array([v for p, r in zip(pairs, roles, strict=True) for v in _by_feature(p.code, r)])
    bounds = find_bounds(whole[0], whole[1], y)
    for i in np.flatnonzero(np.isfinite(bounds[1])):
        count = sum(is_beyond(v[:, i], bounds[:, i]).sum() for v in whole)
        finding = f"{encoder.names[i]!r} has {count} values far from all its others"
        notes.append((finding, ", whose rows are not fitted, and whose pull is bounded"))
    ordinary = ~is_beyond(whole[0], bounds).any(axis=1)
    # Equal gaps keep the model from leaning on a column that the target lacks.
    rng, evened = host_rng(key), whole
    if any(map(_gaps_differ, pairs)):
        evened = [*map(encoder._encode, zip(*(_evened(pair, rng) for pair in pairs), strict=True))]
    x, other, z = (bounded(v, bounds) for v in (*evened, whole[1]))

    # Gaps give a domain away for no good reason, and part of a cycle does as the date itself would.
    waves = {name for pair in pairs for name in pair.unfinished_cycles}
    marks = np.array([name.endswith(" is missing") or name in waves for name in encoder.names])
    tested = _worth_comparing(encoder, whole)
    compared, weighed = (kinds == PLAIN) & ~marks, tested
    if len(tested) > MOST_COMPARED:
        sides = inputs.sides((x, other))
        few = (v.sample(_JUDGED_ROWS, rng) for v in sides)
        # Chance must not choose the columns, or the ratio would find a shift in them.
        chances = rank_test(*(v._replace(x=v.x[:, tested] * compared[tested]) for v in few))
        order = np.argsort(np.where(chances < 0.05, chances, 1 + rng.random(len(tested))))
        weighed = tested[order[:MOST_COMPARED]]
    numbered = tuple(i for i, p in enumerate(pairs) if p.code.rare and roles[i] == PLAIN)
    kinds = np.append(kinds, [ID] * len(numbered))
    firsts = np.searchsorted(encoder._owners, np.arange(len(pairs)))
    return Prepared(
        source=with_numbers(x, encoder, [pair.source for pair in pairs], numbered),
        target=with_numbers(z, encoder, [pair.target for pair in pairs], numbered),
        plain=kinds == PLAIN,
        trends=kinds == TREND,
        usable=kinds != ID,
        measured=firsts[
            [r == PLAIN and is_measurement(p) for p, r in zip(pairs, roles, strict=True)]
        ],
        numbered=numbered,
        moving=tuple(dict.fromkeys(times)),
        ids=tuple(p.code.name for p, role in zip(pairs, roles, strict=True) if role == ID),
        bounds=bounds,
        ordinary=ordinary | (ordinary.mean() < _LEAST_ORDINARY),
        tested=tested,
        names=tuple(np.array(encoder.names, object)[tested]),
        weighed=weighed,
        compared=compared,
        for_ratio=tuple(v[:, weighed] * compared[weighed] for v in (x, other)),
        axis=None if along is None else _axis(along),
        extrapolates=bool(trending.keys() - times),
        beyond=next(
            (p.code.name for p in pairs if p.code.name not in times and _far_beyond(p)), None
        ),
        ranges=Ranges.of(
            encoder._codes,
            [p.values for p in pairs],
            np.array(roles) == PLAIN,
            np.array(roles) == TREND,
        ),
        notes=notes,
    )


def with_numbers(
    x: np.ndarray, encoder: TableEncoder, columns: list[Column], numbered: tuple[int, ...]
) -> np.ndarray:
    """Appends, for some columns, the number of each row's level, or zero."""
    numbers = [encoder._codes[i].places(columns[i]) + 1 for i in numbered]
    return np.column_stack([x, *numbers]) if numbers else x


def _is_later(pair: Pair) -> bool:
    """Whether nearly all the target lies after the source."""
    first, second = map(_present, pair.values)
    known = len(first) and len(second)
    return bool(known and np.quantile(second, 0.1) >= np.quantile(first, _SEPARATING) > first.min())


def _axis(pair: Pair) -> Axis:
    source, target = pair.values
    sign = 1 if np.nanmedian(target) >= np.nanmedian(source) else -1
    return Axis(pair.code.name, sign * source, sign * target)


def _role(pair: Pair, y: np.ndarray, times: list[str], among: bool) -> tuple[str, list[Note]]:
    code, label, (a, b) = pair.code, repr(pair.code.name), pair.values
    notes, is_time = list[Note](), code.name in times
    if code.levels and len(new := np.setdiff1d(b[~np.isnan(b)], a).astype(int)):
        some = ", ".join(shown((code.levels + code.rare)[i]) for i in new[:5])
        notes.append((f"{label} has levels that the source lacks: {some}", ""))
    if not is_time and among and _numbers_rows(code, a) and _numbers_rows(code, b):
        return ID, [(f"{label} numbers the rows", ", and is not used")]
    if not (_is_later(pair) if is_time else _separates(code, a, b)):
        return PLAIN, notes
    if not is_time and _is_id(code, a):
        role, use = ID, ", and is not used"
    elif code.levels or _correlation(a, y) < _MATTERS:
        part = "only its cycles" if code.cycles else "none of it"
        role, use = UNUSED, f", so the source's models use {part}"
    else:
        role, use = TREND, ", and its trend is followed only as far as validation bears it out"
    finding = "moves on" if is_time else "alone separates the domains"
    return role, [*notes, (f"{label} {finding}", use)]


def _by_feature(code: ColumnCode, role: str) -> list[str]:
    """A date's cycles recur, whatever its trend does."""
    count = len(code.names)
    return [role, *[PLAIN] * (count - 1)] if code.cycles else [role] * count


def _worth_comparing(encoder: TableEncoder, tables: list[np.ndarray]) -> np.ndarray:
    """The places of the numbers, and of the indicators that are on in most rows."""
    few = np.vstack([v[evenly_spaced(len(v), _JUDGED_ROWS)] for v in tables])
    kept = np.array(
        [
            i == 0 or not (code.levels or name.endswith(" is missing"))
            for code in encoder._codes
            for i, name in enumerate(code.names)
        ]
    )
    spread = np.where(kept, -1, few.std(axis=0))
    kept[np.argsort(-spread, kind="stable")[:_INDICATORS]] = True
    return np.flatnonzero(kept)


def _gap_rates(pair: Pair) -> list[float]:
    return [np.isnan(column.values).mean() for column in (pair.source, pair.target)]


def _gaps_differ(pair: Pair) -> bool:
    return bool(np.ptp(_gap_rates(pair)) > _GAP_IN_GAPS)


def _gaps(pair: Pair) -> list[Note]:
    own, other = _gap_rates(pair)
    note = f"{pair.code.name!r} is {own:.0%} missing in the source and {other:.0%} in the target"
    return [(note, "")] if _gaps_differ(pair) else []


def _evened(pair: Pair, rng: np.random.Generator) -> list[Column]:
    """Both columns, the fuller one blanked at random until its gaps match the other's."""
    rates, found = _gap_rates(pair), [pair.source, pair.target]
    if _gaps_differ(pair):
        values = found[fuller := int(np.argmin(rates))].values
        gone = rng.random(len(values)) < np.ptp(rates) / (1 - min(rates))
        found[fuller] = found[fuller]._replace(values=np.where(gone, np.nan, values))
    return found


def _present(values: np.ndarray) -> np.ndarray:
    values = values[evenly_spaced(len(values), _JUDGED_ROWS)]
    return values[~np.isnan(values)]


def _separates(code: ColumnCode, a: np.ndarray, b: np.ndarray) -> bool:
    first, second = np.sort(_present(a)), np.sort(_present(b))
    if min(len(first), len(second)) < _FEWEST_ROWS:
        return False
    if code.levels:
        size = len(code.levels + code.rare)
        p, q = (np.bincount(v.astype(int), minlength=size) / len(v) for v in (first, second))
        # One segment among many is no other domain, if the source has enough rows of it.
        shared = np.minimum(p, q).sum()
        return bool(shared <= 2 * (1 - _SEPARATING) and shared * len(first) < _FEWEST_ROWS)
    # The best interval, so that a target on both sides of the source is found too.
    cuts = np.concatenate([first, second])
    below = [np.searchsorted(v, cuts, "right") / len(v) for v in (first, second)]
    return bool((1 + np.ptp(below[0] - below[1])) / 2 >= _SEPARATING)


def _far_beyond(pair: Pair) -> bool:
    """Whether the target's middle lies past the source by over half of the source's own span."""
    a, b = map(_present, pair.values)
    if pair.code.levels or not _separates(pair.code, a, b) or _is_id(pair.code, pair.values[0]):
        return False
    return len(np.unique(a)) > 2 and bool(abs(np.median(b) - (a.min() + a.max()) / 2) > np.ptp(a))


def is_measurement(pair: Pair) -> bool:
    """Whether it holds numbers of many values in both domains, and no ids."""
    if pair.code.kind != "numbers":
        return False
    return all(len(np.unique(_present(v))) > 2 and not _is_id(pair.code, v, 2) for v in pair.values)


def _is_id(code: ColumnCode, values: np.ndarray, sparsity: int = 100) -> bool:
    some = _present(values)
    whole = code.kind == "numbers" and len(some) >= _FEWEST_ROWS and np.all(some % 1 == 0)
    distinct = whole and len(np.unique(some)) == len(some)
    return bool(distinct and np.ptp(some) < sparsity * len(values))


def _numbers_rows(code: ColumnCode, values: np.ndarray) -> bool:
    """Distinct whole numbers that start near zero, and are dense or in the rows' order."""
    if not _is_id(code, values, 10) or not 0 <= np.nanmin(values) <= 1 + np.nanmax(values) / 10:
        return False
    return bool(np.nanmax(values) < 1.5 * len(values) or np.all(np.diff(values) > 0))


def _correlation(values: np.ndarray, y: np.ndarray) -> float:
    known = ~np.isnan(values)
    a, b = values[known] - values[known].mean(), y[known] - y[known].mean(axis=0)
    sizes = np.linalg.norm(a) * np.linalg.norm(b, axis=0)
    return float(np.max(np.abs(a @ b) / np.where(sizes > 0, sizes, 1)))
