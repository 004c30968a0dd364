"""Plots of whether a model will hold on the target."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import ShiftTest
from jaxtl._src.inputs import checks
from jaxtl._src.plots import canvas
from jaxtl._src.plots.canvas import Axes
from jaxtl._src.ratios.label_shift import LabelShift
from jaxtl._src.tables.reports.changes import ALARM, UNTESTED, TableShift
from jaxtl._src.tables.reports.summary import TITLES, Assessed

_MOST_COLUMNS = 30
_BLIND = "No unlabelled method sees a change in y given x."


def shift(result: Any, ax: Axes | None = None) -> Axes:
    """Draws each column's shift in mean, and marks the columns that changed beyond chance.

    It shows up to 30 columns. Those that changed come first, by the model's use of them if that is
    known, and else by their gaps. A marked column with no gap changed in spread.

    Args:
        result: From ``shift_test``, ``assess``, ``adapt`` or its ``check``.
        ax: Where to draw.
    """
    test = canvas.expect(getattr(result, "shift", result), ShiftTest, "shift_test or adapt")
    gaps = np.asarray(canvas.single("result", test.column_gaps, 1))
    changed, raw = np.asarray(test.column_p_values) <= ALARM, isinstance(test, TableShift)
    order = test._ranked() if raw else np.lexsort((-np.abs(gaps), ~changed))
    shown = order[:_MOST_COLUMNS][::-1]
    ax = canvas.axes(ax, height=max(3, 1.8 + len(shown) / 5), width=9 if raw else 6)
    places, names = np.arange(len(shown)), [str(test.columns[i]) for i in shown]
    untested = np.array([raw and test.changes[i].endswith(UNTESTED) for i in shown])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.hlines(places, 0, gaps[shown], color="lightgrey", zorder=0)
    for label, color, chosen in (
        (f"changed in location or spread (p < {ALARM})", "tab:red", changed[shown]),
        ("no change found", "tab:grey", ~changed[shown] & ~untested),
        ("not tested", "gold", untested),
    ):
        if chosen.any():
            ax.scatter(gaps[shown][chosen], places[chosen], color=color, label=label, zorder=3)
    if raw and test._importance is not None:
        names = [f"{v} ({test._importance[i]:.0%})" for v, i in zip(names, shown, strict=True)]
        ax.set_ylabel("column (importance)")
    ax.set_yticks(places, names, parse_math=False)
    if raw:
        changes = [test.changes[i] for i in shown]
        ax.secondary_yaxis("right").set_yticks(places, changes, parse_math=False, size="small")
    ax.set_title(f"whole table: p = {test.p_value:.2g}, AUC = {test.auc:.2f}")
    ax.set_ylim(-1.8 - len(shown) / 15, len(shown) - 0.4)  # With room for the legend.
    ax.legend(fontsize="small", loc="lower right", framealpha=1)
    note = "No labels were used, so a change in y given x does not show."
    return _noted(ax, "target mean less source mean, in standard deviations", note)


def risk(result: Any, ax: Axes | None = None) -> Axes:
    """Draws the estimated target risk and its interval, beside the source's.

    Args:
        result: From ``estimate_risk``, ``assess`` or ``adapt``; or one of their ``metrics``.
        ax: Where to draw.
    """
    found = canvas.expect(getattr(result, "risk", result), RiskEstimate, "estimate_risk or adapt")
    canvas.single("result", found.value, 0)
    ax, values = canvas.axes(ax, height=2.4), [float(found.source_value), float(found.value)]
    ax.barh(["source", "target"], values, height=0.5, color=["tab:grey", "tab:blue"])
    ends, far = np.array([found.low, found.high], float), 1.5 * np.abs(values).max()
    shown = np.nan_to_num(ends, posinf=far, neginf=-far)
    ax.plot(shown, [1, 1], color="black")
    for end, place, arrow in zip(ends, shown, "<>", strict=True):
        ax.scatter(place, 1, 144, color="black", marker=arrow if np.isinf(end) else "|", zorder=3)
    ax.invert_yaxis()
    title = f"{found.value:.3g}, {found.level:.0%} interval {found.low:.3g} to {found.high:.3g}"
    ax.set_title(f"target: {title}" + " (not reliable)" * (not found.reliable))
    note = f"No target labels were used.\n{_BLIND}"
    if found._num_labels:
        note = f"From {found._num_labels:,} labelled target rows."
    return _noted(ax, TITLES.get(found._metric, "mean loss"), note)


def monitor(assessment: Any, metric: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws a metric and its interval in each part, beside its value on the source.

    Args:
        assessment: From ``assess`` or an adapted fit's ``check``, with ``by``.
        metric: One of its ``metrics``. ``None`` is the error rate or the squared error.
        ax: Where to draw.
    """
    found = canvas.expect(assessment, Assessed, "assess or check")
    metric = checks.choice("metric", metric or found.risk._metric, tuple(found.metrics))
    if not found.parts:
        raise ValueError("assessment has no parts; pass by= to assess or check.")
    records = [v for v in found.to_records() if v["metric"] == metric]
    own = {key: np.array([v[key] for v in records]) for key in records[0]}
    ax, places = canvas.axes(ax, width=max(6, len(records) / 3)), np.arange(len(records))
    ends = np.nan_to_num([own["low"], own["high"]], posinf=2 * np.nanmax(own["value"], initial=1))
    ax.axhline(own["source_value"][0], color="black", linestyle="--", linewidth=0.8, label="source")
    for label, color, chosen in (
        ("no worse than chance allows", "tab:blue", own["reliable"] & ~own["worse"]),
        ("not reliable", "tab:grey", ~own["reliable"] & ~own["worse"]),
        ("worse than the source", "tab:red", own["worse"]),
    ):
        if chosen.any():
            # Lines, which the legend avoids as it would not a collection.
            ax.plot([places[chosen]] * 2, ends[:, chosen], color)
            ax.scatter(places[chosen], own["value"][chosen], color=color, label=label)
    ax.set_xticks(places, [*map(str, found.parts)], rotation=45, ha="right", parse_math=False)
    ax.set_ylabel(f"{TITLES[metric]}, with 90% intervals")
    ax.legend(fontsize="small")
    return canvas.as_typed(ax)


def class_shares(
    result: Any, ax: Axes | None = None, *, names: Sequence[Any] | None = None
) -> Axes:
    """Draws each class's share of the source, and its estimated share of the target.

    Args:
        result: From ``fit_label_shift``.
        ax: Where to draw.
        names: One for each class. By default, the ids.
    """
    fit = canvas.expect(result, LabelShift, "fit_label_shift")
    places = np.arange(len(canvas.single("result", fit.prior, 1)))
    if names is not None and len(names) != len(places):
        raise ValueError(
            f"names has {len(names)} entries; pass one for each of {len(places)} classes."
        )
    ax = canvas.axes(ax)
    ax.bar(places - 0.2, fit.source_prior, 0.4, color="tab:grey", label="source")
    ax.bar(places + 0.2, fit.prior, 0.4, color="tab:blue", label="target, estimated")
    ax.vlines(places + 0.2, fit.low, fit.high, color="black")
    ax.set_xticks(places, places if names is None else names, parse_math=False)
    ax.set(ylabel="share of the rows", title="" if fit.reliable else "not reliable")
    ax.legend()
    return _noted(ax, "class", f"This assumes that x given y is unchanged.\n{_BLIND}")


def _noted(ax: Axes, label: str, note: str) -> Axes:
    ax.set_xlabel(label)
    style = {"ha": "center", "va": "top", "fontsize": "small", "color": "dimgrey"}
    ax.annotate(
        note, (0.5, 0), (0, -4), xycoords=ax.xaxis.label, textcoords="offset points", **style
    )
    return canvas.as_typed(ax)
