"""For a target that is the same population through another instrument."""

import numpy as np

from jaxtl._src.alignment.coral import fit_coral
from jaxtl._src.tables.preparing import is_measurement
from jaxtl._src.tables.table_encoder import Pair


def aligned(pairs: list[Pair]) -> list[Pair]:
    """The columns, with the source's measurements mapped onto the target's by :func:`fit_coral`."""
    chosen = [i for i, pair in enumerate(pairs) if is_measurement(pair)]
    if not chosen:
        raise ValueError("align is True, but no column holds measurements; leave it out.")
    source, target = (
        np.column_stack(v) for v in zip(*(pairs[i].values for i in chosen), strict=True)
    )
    (_, _, first), (mean, scale, second) = map(_standardized, (source, target))
    moved = np.asarray(fit_coral(first, second, ridge=1.0).transform_source(first), float)
    moved = np.where(np.isnan(source), np.nan, mean + scale * moved)
    found = list(pairs)
    for i, values in zip(chosen, moved.T, strict=True):
        found[i] = pairs[i]._replace(source=pairs[i].source._replace(values=values))
    return found


def _standardized(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mean, scale = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
    return mean, scale, np.nan_to_num((x - mean) / scale)
