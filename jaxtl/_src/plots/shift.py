"""Plots of importance weights and of what they do."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.inputs import checks
from jaxtl._src.objectives.weights import effective_sample_size
from jaxtl._src.plots import canvas
from jaxtl._src.plots.canvas import Axes
from jaxtl._src.ratios.diagnostics import ShiftDiagnostics

_BINS = 40
_MOST_FEATURES = 30


def weights(result: Any, ax: Axes | None = None) -> Axes:
    """Draws a histogram of weights, titled with their effective sample size.

    Counts are on a log scale, since the few largest weights matter most.

    Args:
        result: Any result that has ``weights``, or an array of them.
        ax: Where to draw.
    """
    fitted = isinstance(result, Result) and hasattr(result, "weights")
    values = checks.numeric("weights", result.weights if fitted else result)
    if fitted:
        canvas.single("result", values, 1)
    size, ax = effective_sample_size(values), canvas.axes(ax)
    ax.hist(values.ravel().astype(float), _BINS, range=(0, float(values.max())), log=True)
    title = f"effective sample size {size:,.0f} of {len(values):,} rows"
    ax.set(xlabel="weight", ylabel="source rows", title=title)
    return canvas.as_typed(ax)


def balance(result: Any, ax: Axes | None = None) -> Axes:
    """Draws each feature's gap between the domains' means, before and after weighting.

    It shows up to 30 features with the widest gaps, by their column names if they had any.

    Args:
        result: From ``shift_diagnostics`` or ``fit_covariate_shift``.
        ax: Where to draw.
    """
    result = getattr(result, "diagnostics", result)
    canvas.expect(result, ShiftDiagnostics, "shift_diagnostics or fit_covariate_shift")
    before = np.asarray(canvas.single("result", result.imbalance_before, 1))
    after = np.asarray(result.imbalance_after)
    shown = np.argsort(np.maximum(before, after))[-_MOST_FEATURES:]
    ax, places = canvas.axes(ax, height=max(3, 1.5 + len(shown) / 5)), np.arange(len(shown))
    ax.hlines(places, before[shown], after[shown], color="lightgrey", zorder=0)
    ax.scatter(before[shown], places, label="before weighting", marker="x")
    ax.scatter(after[shown], places, label="after weighting")
    ax.set_yticks(
        places, [result._columns[i] if result._columns else i for i in shown], parse_math=False
    )
    ax.set_xlim(left=0)
    ax.set_xlabel("gap between the means, in standard deviations")
    ax.set_ylabel("feature" + f" ({len(shown)} of {len(before)})" * (len(shown) < len(before)))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return canvas.as_typed(ax)
