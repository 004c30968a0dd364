"""Plots of how rows, or tasks, are joined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtl._src.geometry.graph import Graph, check_graph, read_similarity
from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.multitask.models import TaskModels
from jaxtl._src.plots import canvas
from jaxtl._src.plots.canvas import Axes
from jaxtl._src.semisupervised.propagation import NodeLabels, NodeScores

_MOST_EDGES = 50_000
_BESIDE = {"loc": "upper left", "bbox_to_anchor": (1, 1)}


def graph(
    result: Any,
    graph: Graph,
    x: ArrayLike,
    ax: Axes | None = None,
    *,
    labeled: ArrayLike | None = None,
) -> Axes:
    """Draws a graph in the plane, with its nodes coloured by their propagated labels or scores.

    Nodes that no label reaches are grey crosses. At most the 50,000 heaviest edges are drawn.

    Args:
        result: From ``fit_label_propagation`` or ``fit_poisson_learning``.
        graph: The graph that it was fitted on.
        x: Where the nodes go, shape ``(n, 2)``: the features, or any embedding of them.
        ax: Where to draw.
        labeled: Booleans for the nodes to ring, as having been given a label.
    """
    canvas.expect(result, NodeScores, "fit_label_propagation or fit_poisson_learning")
    points, reached = checks.numeric("x", x), np.asarray(canvas.single("result", result.reached, 1))
    if points.shape != (len(reached), 2):
        raise ValueError(
            f"x has shape {points.shape}; pass two coordinates for each of the {len(reached)} "
            "nodes, such as two columns or principal components."
        )
    if not isinstance(result, NodeLabels) and result.scores.size > len(points):
        raise ValueError("result has several outputs; fit the one to draw, or pass num_classes.")
    matrix = check_graph(graph, "x", len(points)).to_scipy().tocoo()
    once = matrix.row < matrix.col
    ends, strengths = np.column_stack(matrix.coords)[once], matrix.data[once]
    heaviest = np.argsort(strengths)[-_MOST_EDGES:]
    ax, shade = canvas.axes(ax, 5), np.sqrt(strengths[heaviest] / strengths.max(initial=0))
    edges = canvas.matplotlib("collections").LineCollection
    ax.add_collection(edges(points[ends[heaviest]], colors="0.6", linewidths=shade, zorder=0))
    if isinstance(result, NodeLabels):
        labels = np.asarray(result.labels)
        for label in np.unique(labels[labels >= 0]):
            ax.scatter(*points[labels == label].T, s=14, label=f"class {label}")
    else:
        dots = ax.scatter(*points[reached].T, s=14, c=np.ravel(result.scores)[reached])
        ax.figure.colorbar(dots, ax=ax, label="score")
    if not reached.all():
        ax.scatter(*points[~reached].T, s=14, color="grey", marker="x", label="unreached")
    if labeled is not None:
        given = points[checks.flags("labeled", labeled, len(points), "with a label")]
        ax.scatter(*given.T, s=90, facecolors="none", edgecolors="black", label="labelled")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", **_BESIDE if isinstance(result, NodeLabels) else {})
    across, up = frames.column_names(x) or ("feature 0", "feature 1")
    ax.set(xlabel=across, ylabel=up)
    return canvas.as_typed(ax)


def similarity(result: Any, ax: Axes | None = None, *, names: Sequence[Any] | None = None) -> Axes:
    """Draws a matrix of how alike each pair of tasks is.

    Args:
        result: A similarity matrix or ``Graph``. Or a multi-task model, for which it draws the
            cosines between the tasks' departures from their mean coefficients.
        ax: Where to draw.
        names: One for each task. By default, a DataFrame's column names, or the ids.
    """
    if isinstance(result, TaskModels):
        canvas.single("result", result.origin, 1)
        coef = np.asarray(result.coef, float).reshape(len(result.coef), -1)
        coef = coef - coef.mean(axis=0)
        coef /= np.maximum(np.linalg.norm(coef, axis=1, keepdims=True), np.finfo(float).tiny)
        matrix, label = coef @ coef.T, "cosine between departures from the mean"
        colors = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
    else:
        matrix, label, colors = (
            np.asarray(read_similarity("similarity", result).to_dense()),
            "similarity",
            {},
        )
    names = frames.column_names(result) if names is None else names
    if names is not None and len(names) != len(matrix):
        raise ValueError(
            f"names has {len(names)} entries; pass one for each of {len(matrix)} tasks."
        )
    ax = canvas.axes(ax, 5)
    ax.figure.colorbar(ax.imshow(matrix, **colors), ax=ax, label=label)
    if names is None:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(canvas.matplotlib("ticker").MaxNLocator(integer=True))
    else:
        ax.set_xticks(range(len(matrix)), names, rotation=90, parse_math=False)
        ax.set_yticks(range(len(matrix)), names, parse_math=False)
    ax.set(xlabel="task", ylabel="task")
    return canvas.as_typed(ax)
