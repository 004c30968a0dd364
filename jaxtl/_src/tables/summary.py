"""Puts an adapted fit into plain words, as text or HTML."""

import html
import textwrap
from typing import Any, TypeAlias

import numpy as np

from jaxtl._src.base.messages import shown

_ALARM = 0.05
_POOR_COVERAGE = 0.85
_NAMED = 6  # Columns.
_WIDTH = 96
Report: TypeAlias = dict[str, list[str]]


def report(fit: Any) -> Report:
    """Lines under each heading."""
    risk, classify = fit.risk, fit.classes is not None
    measure, form = ("Error rate", ".1%") if classify else ("Mean squared error", ".4g")
    value, low, high, source = (
        format(float(v), form) for v in (risk.value, risk.low, risk.high, risk.source_value)
    )
    error = [
        f"{measure} about {value} on the target (90% interval {low} to {high}); "
        f"{source} on the source."
    ]
    if risk.unsupported is not None and risk.unsupported >= 0.005:
        error.append(f"No source row is like {float(risk.unsupported):.0%} of the target.")
    if not risk.reliable:
        error.append("That interval cannot be relied on.")
    error += _coverage(fit)
    ranked = sorted(fit._records, key=lambda record: -record[2])
    return {
        "Data": [fit._counts, *fit._reading],
        "What shifted": [*_shift(fit), *fit._notes],
        "Candidates": [
            f"{share:4.0%}  {name} (validation loss {loss:.4g})" for name, loss, share in ranked
        ],
        "Expected error": error,
        "Trust": [*([f"Not reliable: {fit._doubt}"] if fit._doubt else []), *fit._checks],
    }


def doubt(causes: list[str], labelled: bool, aligned: bool) -> str:
    """Why a fit cannot be relied on and what to do, or nothing."""
    fix = "Label twenty or more target rows at random (y_target)"
    if not (aligned or labelled):
        fix += "; or if it is the same population through another instrument, pass align=True"
    return f"{', and '.join(causes)}. {fix}." if causes else ""


def _coverage(fit: Any) -> list[str]:
    """Of the class that plain sets leave out most often, if that is far more than one in ten."""
    if fit._score_classes is None:
        return []
    order, weights, ids = np.argsort(fit._scores), fit._score_weights, fit._score_classes
    reach = fit._scores[order][np.searchsorted(np.cumsum(weights[order]), 0.9 * weights.sum())]
    totals = np.bincount(ids, weights)
    held = np.bincount(ids, weights * (fit._scores <= max(reach, 1 / 2))) / np.maximum(
        totals, 1e-12
    )
    worst = np.where(totals > 0, held, 1).argmin()
    line = (
        f"90% sets hold class {shown(fit.classes.tolist()[worst])} in about {held[worst]:.0%} of "
        "its rows; predict_set(by_class=True) holds each class in 90%."
    )
    return [line] if totals[worst] and held[worst] < _POOR_COVERAGE else []


def as_text(lines: Report) -> str:
    """Wrapped and indented."""
    wrap = textwrap.TextWrapper(
        _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False
    ).fill
    return "\n".join("\n".join([heading, *map(wrap, part)]) for heading, part in lines.items())


def as_html(lines: Report) -> str:
    """A table of two columns."""
    cell = 'style="text-align: left; vertical-align: top"'
    rows = (
        f"<tr><th {cell}>{heading}</th><td {cell}>{'<br>'.join(map(html.escape, part))}</td></tr>"
        for heading, part in lines.items()
    )
    return f"<table>{''.join(rows)}</table>"


def _shift(fit: Any) -> list[str]:
    p, auc = float(fit.shift.p_value), float(fit.shift.auc)
    if p > _ALARM:
        return [f"No shift beyond chance (p = {p:.2g})."]
    lines = [f"The tables differ (p = {p:.2g}); a classifier tells them apart with AUC {auc:.2f}."]
    gaps, changed = (
        np.asarray(fit.shift.column_gaps),
        np.asarray(fit.shift.column_p_values) <= _ALARM,
    )
    codes = {name: code for code in fit._encoder._codes for name in code.names}
    owners = [codes[name] for name in fit.shift.columns]
    clearest: dict[str, str] = {}  # One feature for each column.
    for i in filter(changed.__getitem__, np.argsort(-np.abs(gaps))):
        name, gap = fit.shift.columns[i], float(gaps[i])
        if owners[i].levels or name.endswith(" is missing"):
            words = f"{name!r} is {'commoner' if gap > 0 else 'rarer'}"
        elif abs(gap) < 0.1:
            words = f"{name!r} changed in spread"
        else:
            size = f"{abs(gap):.1f} sd" if abs(gap) < 100 else "far"
            words = f"{name!r} is {size} {'higher' if gap > 0 else 'lower'}"
        clearest.setdefault(owners[i].name, words)
    if found := list(clearest.values()):
        more = f"; and {len(found) - _NAMED} more columns" if len(found) > _NAMED else ""
        lines.append(f"In the target, {'; '.join(found[:_NAMED])}{more}.")
    return lines
