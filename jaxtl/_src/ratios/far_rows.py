"""The ratio at rows with a far cell, which a classifier cannot fit beside the others.

One such row would set a slope for all the rest. So each side of each column is a stratum of its
own, where the ratio is the target's share of rows over the source's. A subgroup thus gets its due,
and a source row with nothing like it in the target gets zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, far_cells, reductions, rows
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs.domains import Domains
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

_NAMED = 5  # Rows in one warning.


class FarRows(Result, tag="jaxtl/far-rows"):
    """``ratios`` is for the low side of each column and then the high; -1 where no row was."""

    reach: jax.Array
    ratios: jax.Array

    def ratio(self, x: jax.Array, otherwise: jax.Array) -> jax.Array:
        """The ratio of each row's stratum, if it has one."""
        own = jnp.append(self.ratios, -1)[_strata(x, self.reach)]
        return jnp.where(own < 0, otherwise, own)


class Stratified(NamedTuple):
    """Both samples with their far rows masked, and the log ratio of the shares that are left."""

    source: Sample
    target: Sample
    level: jax.Array
    far: FarRows


@core
def stratify(source: Sample, target: Sample, reach: jax.Array) -> Stratified:
    """Target rows in a stratum that the source lacks do not count, so the ratio has mean 1."""
    if isinstance(source.rows, SparseRows):
        none = FarRows(reach=reach, ratios=jnp.full(2 * len(reach), -1.0, float))
        return Stratified(source, target, jnp.zeros(()), none)
    strata = [_strata(sample.rows, reach) for sample in (source, target)]
    count = 2 * len(reach) + 1
    p, q = (
        blocks.sum_by(rows.row_counts(ids, sample.counts), ids % count, count)
        for ids, sample in zip(strata, (source, target), strict=True)
    )
    # If most rows are far in some column or other, they are no exception.
    apart = (2 * p[-1] > p.sum()) & (2 * q[-1] > q.sum())
    # Where the source has no row, half of one stands for it.
    ratios = q / jnp.where(p > 0, p, 0.5) * divide_or_zero(p.sum(), jnp.where(p > 0, q, 0).sum())
    return Stratified(
        source.only((strata[0] < 0) | ~apart),
        target.only((strata[1] < 0) | ~apart),
        jnp.log(jnp.where(apart, ratios[-1], 1)),
        FarRows(reach=reach, ratios=jnp.where(apart & (p + q > 0), ratios, -1)[:-1]),
    )


@core
def supported(source: Sample, target: Sample, reach: jax.Array) -> Sample:
    """The target, less its far rows in the strata that the source lacks."""
    own = jnp.where(source.keep, _strata(source.rows, reach), -1)
    present = jnp.zeros(2 * len(reach) + 1, bool).at[own].set(True).at[-1].set(True)
    keep = present[_strata(target.rows, reach)]
    return target.only(keep | (target.shares @ keep.astype(float) < 0.5))


def _strata(x: Any, reach: jax.Array) -> jax.Array:
    """That of each row's last far cell, or -1."""
    if isinstance(x, SparseRows):
        return jnp.full(len(x), -1, jnp.int32)
    if isinstance(
        x, Design
    ):  # New sparse rows, for a ratio that may have been fitted on dense ones.
        values, places, owners = x.entries[0]
        cells = values - x.shift[places]
        ids = places + len(reach) * (cells > 0).astype(jnp.int32)
        ids = jnp.where(far_cells.is_far(cells, reach[places]) & (values != 0), ids, -1)
        return jax.ops.segment_max(ids.max(axis=0), owners, len(x)).clip(-1)

    def search() -> jax.Array:
        ids = jnp.arange(len(reach), dtype=jnp.int32) + len(reach) * (x > 0).astype(jnp.int32)
        return reductions.reduce(jax.lax.max, jnp.where(far_cells.is_far(x, reach), ids, -1), -1, 1)

    if x.size <= reductions.SMALL:
        return search()
    ends = jnp.stack([reductions.least(x, 0), reductions.largest(x, 0)])  # These copy no rows.
    any_far = reductions.some(far_cells.is_far(ends, reach))
    return jax.lax.cond(any_in_batch(any_far), search, lambda: jnp.full(len(x), -1, jnp.int32))


def warn_of_unmatched(far: FarRows, domains: Domains) -> None:
    """Names the source rows that got weight zero, unless the fit is traced."""
    if is_traced(far) or not (empty := np.flatnonzero(fetch(far.ratios) == 0)).size:
        return
    side, columns = np.divmod(empty, len(far.reach))
    far = fetch(far)
    cells = fetch(domains.source.rows)[:, columns] * (2 * side - 1)
    found, where = np.nonzero(cells > np.asarray(far.reach)[columns])
    names = domains.table.columns or range(len(far.reach))
    listed = ", ".join(
        f"row {i} (column {names[columns[j]]!r})"
        for i, j in zip(found[:_NAMED], where, strict=False)
    )
    more = f" and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    warn(
        f"x_source has values far from all the others, with none like them in x_target, at {listed}"
        f"{more}. Those rows get weight zero; correct them, or leave them out with mask.",
        OverlapWarning,
    )
