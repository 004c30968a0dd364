"""Plots of losses: over a sweep's grid, and over training steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxtl._src.plots import canvas
from jaxtl._src.plots.canvas import Axes
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.training.train import Training

_MOST_CURVES = 6
_MOST_TICKS = 9
_MOST_LEGEND = 10
_STAR = {"marker": "*", "s": 220, "color": "tab:red", "edgecolors": "white", "zorder": 3}


def sweep(
    result: Any,
    ax: Axes | None = None,
    *,
    score: Callable[[Any], Any] | None = None,
    maximize: bool = False,
    kind: str | None = None,
    label: str = "score",
    over: str | None = None,
) -> Axes:
    """Draws a sweep of one or two axes, with a star at its best cell.

    Cells that are NaN or did not converge are left blank.

    Args:
        result: A ``SweepResult``, or a result of ``fit_covariate_shift``. Reduce further axes
            first, with ``mean`` or ``sel``.
        ax: Where to draw.
        score: As for ``SweepResult.best``.
        maximize: Whether a higher score is better.
        kind: ``"curves"``, along the longer axis, or ``"heatmap"``. ``None`` is curves unless there
            would be more than six.
        label: What the score is.
        over: An axis, such as the seeds, to average over. Each curve gets a band of one standard
            error, and there is no star.
    """
    if hasattr(result, "cv"):
        result, label = result.cv, "validation loss" if label == "score" else label
    canvas.expect(result, SweepResult, "a sweep or fit_covariate_shift")
    errors = None
    if over is not None:
        cells = result._replace(value=jnp.where(result._converged(), result._scores(score), np.nan))
        result, errors, score, kind = (
            cells.mean(over),
            np.asarray(cells.sem(over).value),
            None,
            kind or "curves",
        )
    names = list(result.grid)
    if len(names) not in (1, 2):
        raise ValueError(f"result has axes {names}; reduce it to one or two, with mean or sel.")
    if kind not in (None, "curves", "heatmap") or (kind == "heatmap" and len(names) == 1):
        raise ValueError(f"kind is {kind!r}; pass 'curves', or 'heatmap' for two axes.")
    scores = np.where(result._converged(), result._scores(score), np.nan)
    canvas.single("result", scores, len(names))
    result.best(score, maximize=maximize)  # It raises if no cell is usable.
    best = np.unravel_index((np.nanargmax if maximize else np.nanargmin)(scores), scores.shape)
    ax, ticks = canvas.axes(ax), list(result._labels().values())
    worded = [values.dtype.kind == "U" for values in ticks]
    if kind == "heatmap" or (
        kind is None and scores.ndim == 2 and min(scores.shape) > _MOST_CURVES
    ):
        _heat_map(ax, scores, names, ticks, label, maximize)
        ax.scatter(*best[::-1], **_STAR)
    else:
        along = max(range(scores.ndim), key=lambda i: (not worded[i], scores.shape[i]))
        places = _curves(ax, scores, errors, names, ticks, along)
        ax.set_ylabel(label)
        if errors is not None:
            ax.set_title(f"mean and standard error over {over}")
            return canvas.as_typed(ax)
        ax.scatter(places[best[along]], scores[best], **_STAR)
    chosen = (f"{name} = {_tick(t[i])}" for name, t, i in zip(names, ticks, best, strict=True))
    ax.set_title(f"best: {scores[best]:.4g} at {', '.join(chosen)}")
    return canvas.as_typed(ax)


def _tick(value: Any) -> str:
    return f"{value:.3g}" if value.dtype.kind == "f" else str(value)


def _curves(
    ax: Axes, scores: Any, errors: Any, names: list[str], ticks: list[Any], along: int
) -> Any:
    """Returns where each value of the horizontal axis lies."""
    worded = ticks[along].dtype.kind in "Ub"
    places = np.arange(len(ticks[along])) if worded else ticks[along]
    x, order = np.sort(places), np.argsort(places)
    lines = ax.plot(x, np.moveaxis(scores, along, 0)[order], marker=".")
    if len(lines) > _MOST_LEGEND:  # The usual colours would repeat.
        for line, share in zip(lines, np.linspace(0, 1, len(lines)), strict=True):
            line.set_color(canvas.matplotlib("cm").viridis(share))
    if errors is not None:
        for line, error in zip(
            lines, np.moveaxis(errors, along, 0)[order].reshape(len(x), -1).T, strict=True
        ):
            y = line.get_ydata()
            ax.fill_between(x, y - error, y + error, color=line.get_color(), alpha=0.2, linewidth=0)
    if scores.ndim == 2:
        ax.legend(lines, list(map(_tick, ticks[1 - along])), title=names[1 - along])
    ax.set_xlabel(names[along])
    positive = x[x > 0]
    if worded:
        ax.set_xticks(places, ticks[along], parse_math=False)
    elif len(positive) > 2 and x[0] >= 0 and np.median(positive) < positive[-1] / 4:
        ax.set_xscale("log") if x[0] > 0 else ax.set_xscale("symlog", linthresh=positive[0])
    return places


def _heat_map(
    ax: Axes, scores: Any, names: list[str], ticks: list[Any], label: str, maximize: bool
) -> None:
    # The worst quarter share a colour, or a few dreadful cells would flatten the rest.
    low, high = np.quantile(scores[np.isfinite(scores)], [0.25, 1] if maximize else [0, 0.75])
    colors = {"vmin": low, "vmax": high, "cmap": "viridis" if maximize else "viridis_r"}
    image = ax.imshow(scores, origin="lower", aspect="auto", **colors)
    canvas.as_typed(
        ax.figure.colorbar(image, ax=ax, label=label, extend="min" if maximize else "max").ax
    )
    for axis, name, values in zip((ax.yaxis, ax.xaxis), names, ticks, strict=True):
        shown = np.arange(len(values))[:: -(-len(values) // _MOST_TICKS)]
        axis.set_ticks(shown, list(map(_tick, values[shown])), parse_math=False)
        axis.set_label_text(name)
    ax.tick_params("x", labelrotation=45)


def training(result: Any, ax: Axes | None = None) -> Axes:
    """Draws the loss at each step, on a log scale if it is positive and spans a factor of ten.

    With validation, a dot marks each run's best step.

    Args:
        result: From ``train``, batched or not, or a sweep whose function returns that.
        ax: Where to draw.
    """
    names = []
    if isinstance(result, SweepResult):
        grid = result._labels()
        cells = (zip(grid.items(), cell, strict=True) for cell in np.ndindex(result._shape))
        names = [", ".join(f"{name} = {_tick(t[i])}" for (name, t), i in cell) for cell in cells]
        result = result.value
    losses = np.asarray(canvas.expect(result, Training, "train").losses, float)
    best: Any = [] if result.best_step is None else np.ravel(result.best_step)
    ax = canvas.axes(ax)
    lines = ax.plot(losses.reshape(-1, losses.shape[-1]).T, linewidth=1)
    for line, step in zip(lines, best, strict=False):
        ax.scatter(step, line.get_ydata()[max(step - 1, 0)], color=line.get_color(), zorder=3)
    if len(lines) == len(names) <= _MOST_LEGEND:
        ax.legend(lines, names)
    finite = losses[np.isfinite(losses)]
    wide = 0 < 10 * finite.min(initial=np.inf) < finite.max(initial=0)
    ax.set(xlabel="step", ylabel="loss", yscale="log" if wide else "linear")
    return canvas.as_typed(ax)
