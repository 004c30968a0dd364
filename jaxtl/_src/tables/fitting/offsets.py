"""A fixed offset in the target's measurements, as another instrument adds.

Where columns are nearly collinear, as in a spectrum, a model may have large slopes along directions
in which the source barely varies. An offset along those would move every prediction far off. So the
source's rows are moved along it at random, and the models learn to ignore it.
"""

import numpy as np

from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.inputs.checks import host_rng
from jaxtl._src.tables.fitting.preparing import Prepared
from jaxtl._src.tables.fitting.problem import Problem

_ROWS, _FEWEST_ROWS = 1024, 20
_MINOR = 0.05  # The variance along a direction, beside one column's.
_MAJOR = 0.25  # The variance along a direction, beside the largest.
_IMPOSSIBLE = 10  # Deviations, by which no population moves.
_NOTE = (
    "The target is offset along a mixture of columns in which the source barely varies, as by "
    "another instrument, so the models ignore that mixture."
)


def ignoring_offset(problem: Problem, prepared: Prepared) -> tuple[Problem, list[str]]:
    """The problem to fit, and a note if it has changed. Target labels correct an offset better."""
    columns, x = prepared.measured, problem.rows.x
    if problem.labels.any() or len(columns) < 2 or len(prepared.source) < _FEWEST_ROWS:
        return problem, []
    few = (v[evenly_spaced(len(v), _ROWS)][:, columns] for v in (prepared.source, prepared.target))
    if (offset := _offset(*few)) is None:
        return problem, []
    x, amounts = x.copy(), host_rng(problem.rows.key).normal(size=problem.groups.max() + 1)
    x[:, columns] += np.outer(amounts[problem.groups], offset)
    rows = problem.rows._replace(x=x)
    return problem._replace(rows=rows, mixed=rows), [_NOTE]


def _offset(source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """The part of the gap between the means that is no plausible change in the population."""
    mean, scale = source.mean(axis=0), source.std(axis=0)
    z, gap = ((v - mean) / np.where(scale > 0, scale, np.inf) for v in (source, target))
    gap = gap.mean(axis=0)
    # One half finds the directions and the other their variances, which the first understates.
    principal = np.linalg.svd(z[::2], full_matrices=False)[2]
    directions = np.linalg.qr(np.column_stack([principal.T, gap]))[0]
    variances, along = np.mean((z[1::2] @ directions) ** 2, axis=0) + 1e-9, gap @ directions
    if not np.any((variances < _MINOR) & (along**2 > _IMPOSSIBLE**2 * variances)):
        return None
    # The offset is taken to be as large along any direction as it is off the major ones.
    size = np.sum(along**2, where=variances < _MAJOR * variances.max())
    return scale * (directions @ (along * size / (size + variances)))
