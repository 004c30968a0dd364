"""Plots of whether a model will hold on the target."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import ShiftTest
from jaxtl._src.plots import canvas
from jaxtl._src.plots.canvas import Axes
from jaxtl._src.ratios.label_shift import LabelShift

_MOST_COLUMNS = 30
_ALARM = 0.05
_BLIND = "No unlabelled method sees a change in y given x."


def shift(result: Any, ax: Axes | None = None) -> Axes:
    """Draws each column's shift in mean, and marks the columns that changed beyond chance.

    It shows up to 30 columns, the clearest first. A marked column with no gap changed in spread.

    Args:
        result: From ``shift_test`` or ``adapt``.
        ax: Where to draw.
    """
    test = canvas.expect(getattr(result, "shift", result), ShiftTest, "shift_test or adapt")
    gaps, p = (
        np.asarray(canvas.single("result", test.column_gaps, 1)),
        np.asarray(test.column_p_values),
    )
    shown = np.lexsort((np.abs(gaps), p < _ALARM))[-_MOST_COLUMNS:]
    ax, places = canvas.axes(ax, height=max(3, 1.8 + len(shown) / 5)), np.arange(len(shown))
    ax.axvline(0, color="black", linewidth=0.8)
    ax.hlines(places, 0, gaps[shown], color="lightgrey", zorder=0)
    for label, color, chosen in (
        (f"changed in location or spread (p < {_ALARM})", "tab:red", p[shown] < _ALARM),
        ("within chance", "tab:grey", p[shown] >= _ALARM),
    ):
        ax.scatter(gaps[shown][chosen], places[chosen], color=color, label=label, zorder=3)
    ax.set_yticks(places, [test.columns[i] for i in shown], parse_math=False)
    ax.set_title(f"whole table: p = {test.p_value:.2g}, AUC = {test.auc:.2f}")
    ax.legend(fontsize="small", loc="best")
    return _noted(ax, "target mean less source mean, in standard deviations", _BLIND)


def risk(result: Any, ax: Axes | None = None) -> Axes:
    """Draws the estimated target risk and its interval, beside the source's.

    Args:
        result: From ``estimate_risk`` or ``adapt``.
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
    return _noted(ax, "mean loss", _BLIND)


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
