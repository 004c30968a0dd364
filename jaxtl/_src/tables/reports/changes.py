"""What shifted, by the user's own columns and in their own units."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import static_field
from jaxtl._src.evaluation.shift import FEWEST_ROWS, ShiftTest, shift_test
from jaxtl._src.geometry.centers import CROWD
from jaxtl._src.inputs import checks
from jaxtl._src.tables.fitting.evidence import sampled
from jaxtl._src.tables.fitting.preparing import Prepared
from jaxtl._src.tables.reading.encoder import Pair
from jaxtl._src.tables.reading.inputs import Inputs, Side

ALARM = 0.05
UNTESTED = " (not tested)"
_WIDER = 1.2  # A ratio of spreads that is worth a mention.
_MORE_GAPS = 0.05


class TableShift(ShiftTest, tag="jaxtl/table-shift"):
    """A :func:`shift_test` of two raw tables, with an entry for each of the user's columns.

    A column of levels has the gap of the level that moved most. A date that moves on is not tested.

    Attributes:
        changes: For each column, how it changed, in its own units.
    """

    changes: tuple[str, ...] = static_field()
    _importance: np.ndarray | None = None

    def _ranked(self) -> np.ndarray:
        """Those that changed come first; then by the model's use of them, or else by their gaps."""
        size = np.abs(self.column_gaps) if self._importance is None else self._importance
        return np.lexsort((-size, np.asarray(self.column_p_values) > ALARM))


def compare(inputs: Inputs, prepared: Prepared, key: jax.Array) -> TableShift:
    """Tests the input's tables, at the features that were chosen for that."""
    pairs, owners = inputs.pairs, inputs.encoder._owners[prepared.tested]
    tested = np.array([pair.code.name not in prepared.moving + prepared.ids for pair in pairs])
    source, target = inputs.sides(tuple(np.arange(len(y)) for y in inputs.y))
    p_value, auc, gaps, p_values = 1.0, 0.5, np.zeros(len(owners)), np.ones(len(owners))
    tested &= target is not source and min(source.size, target.size) >= FEWEST_ROWS
    if tested.any():
        drawn = sampled(source, target, key)
        for name, columns in ("x_source", inputs.columns(0)), ("x_target", inputs.columns(1)):
            few = [column._replace(values=column.values[drawn[name]]) for column in columns]
            drawn[name] = inputs.encoder._encode(few)[:, prepared.tested] * tested[owners]
        test = jax.device_get(shift_test(**drawn, key=key))
        p_value, auc, gaps, p_values = (
            test.p_value,
            test.auc,
            test.column_gaps,
            test.column_p_values,
        )
    order = np.lexsort((-np.abs(gaps), p_values > ALARM, owners))
    clearest = order[np.searchsorted(owners[order], np.arange(len(pairs)))]
    least = np.minimum.reduceat(p_values, np.searchsorted(owners, np.arange(len(pairs))))
    numbers = {"p_value": p_value, "auc": auc, "column_gaps": gaps[clearest]}
    numbers["column_p_values"] = least
    return TableShift(
        **jax.device_put({k: checks.narrow(np.asarray(v, float)) for k, v in numbers.items()}),
        changes=tuple(
            (
                "numbers the rows"
                if pair.code.name in prepared.ids
                else _change(pair, source, target)
            )
            + ("" if own else UNTESTED)
            for pair, own in zip(pairs, tested, strict=True)
        ),
        _columns=tuple(pair.code.name for pair in pairs),
    )


class _Present(NamedTuple):
    """A column's known values, their shares, and the share of gaps."""

    values: np.ndarray
    shares: np.ndarray
    gaps: float

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None) -> "_Present":
        weights, known = np.ones(len(values)) if weights is None else weights, ~np.isnan(values)
        total = weights @ known
        known &= weights > 0
        return cls(values[known], weights[known] / (total or 1), 1 - total / weights.sum())

    @property
    def mean(self) -> float:
        return float(self.shares @ self.values)

    @property
    def deviation(self) -> float:
        return float(self.shares @ (self.values - self.mean) ** 2) ** 0.5


def _change(pair: Pair, *sides: Side) -> str:
    code = pair.code
    a, b = (_Present.of(v, side.weights) for v, side in zip(pair.values, sides, strict=True))
    gaps = f"missing {a.gaps:.0%} to {b.gaps:.0%}"
    gaps_differ = abs(a.gaps - b.gaps) > _MORE_GAPS
    if min(len(a.values), len(b.values)) < CROWD:  # A mean of so few would give them away.
        return gaps if gaps_differ else "too few values"
    if levels := code.levels + code.rare:
        p, q = (np.bincount(v.values.astype(int), v.shares, len(levels)) for v in (a, b))
        i = int(np.argmax(np.abs(q - p) + 1e-9 * (q > p)))
        words = [f"{shown(levels[i])} {p[i]:.0%} to {q[i]:.0%}"]
    elif code.kind == "dates":
        words = ["mean {} to {}".format(*(np.datetime64(int(v.mean), "D") for v in (a, b)))]
    else:
        words = [f"mean {_from_to(a.mean, b.mean)}" + (" days" if code.kind == "durations" else "")]
        spreads = a.deviation, b.deviation
        if max(spreads) > _WIDER * min(spreads) and np.any((a.values != 0) & (a.values != 1)):
            words.append(f"sd {_from_to(*spreads)}")
    return ", ".join([*words, gaps] if gaps_differ else words)


def _from_to(a: float, b: float) -> str:
    """Writes two numbers with three digits, or as many as tell them apart."""
    size = max(abs(a), abs(b))
    digits = int(np.clip(np.log10(size / abs(a - b)) + 2, 3, 12)) if a != b else 3
    whole = 10**digits <= size < 1e12
    return " to ".join(f"{v:,.0f}" if whole else f"{v:,.{digits}g}" for v in (a, b))
