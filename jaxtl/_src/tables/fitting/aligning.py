"""For a target that is the same population through another instrument."""

import numpy as np

from jaxtl._src.alignment.coral import fit_coral
from jaxtl._src.tables.fitting.preparing import is_measurement
from jaxtl._src.tables.reading.encoder import Pair


def aligned(pairs: list[Pair]) -> list[Pair]:
    """The columns, with the source's measurements mapped onto the target's. A gap stays one."""
    chosen = [i for i, pair in enumerate(pairs) if is_measurement(pair)]
    if not chosen:
        raise ValueError("align is True, but no column holds measurements; leave it out.")
    source, target = (
        np.column_stack(v) for v in zip(*(pairs[i].values for i in chosen), strict=True)
    )
    own, other = (
        np.nan_to_num((v - np.nanmean(v, axis=0)) / np.nanstd(v, axis=0)) for v in (source, target)
    )
    moved = np.asarray(fit_coral(own, other, ridge=1.0).transform_source(own), float)
    moved = np.nanmean(target, axis=0) + np.nanstd(target, axis=0) * moved + 0 * source
    found = list(pairs)
    for i, values in zip(chosen, moved.T, strict=True):
        found[i] = pairs[i]._replace(source=pairs[i].source._replace(values=values))
    return found
