"""Plots of jaxtl's results. Each draws on ``ax``, or on new axes, and returns them.

They need matplotlib, which comes with the ``plot`` extra.
"""

from jaxtl._src.plots.evaluation import class_shares, monitor, risk, shift
from jaxtl._src.plots.grids import sweep, training
from jaxtl._src.plots.shift import balance, weights
from jaxtl._src.plots.structure import graph, similarity

__all__ = [
    "balance",
    "class_shares",
    "graph",
    "monitor",
    "risk",
    "shift",
    "similarity",
    "sweep",
    "training",
    "weights",
]
