"""The ratio at rows with a far cell, which a classifier cannot fit beside the others.

One such row would set a slope for all the rest. So each side of each column is a stratum of its
own, where the ratio is the target's share of rows over the source's. A subgroup thus gets its due,
and a source row with nothing like it in the target gets zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, far_cells, shards
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs.call import Call
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

_NAMED = 5  # Rows in one warning.


class FarRows(Result, tag="jaxtl/far-rows"):
    """The ratio in each stratum.

    Attributes:
        reach: Each column's outlier bound. Saved files fix the field's name.
        ratios: For the low side of each column and then the high; -1 where no row was.
    """

    reach: jax.Array
    ratios: jax.Array

    def ratio(self, x: jax.Array, otherwise: jax.Array) -> jax.Array:
        """The ratio of each row's stratum, if it has one."""
        own = jnp.append(self.ratios, -1)[_strata(x, self.reach)]
        return jnp.where(own < 0, otherwise, own)


class Stratified(NamedTuple):
    """Two domains, with their far rows set apart.

    Attributes:
        source: The source, with its far rows masked.
        target: The target, with its far rows masked.
        level: The log ratio of the shares of rows that are left.
        far: The ratio in each stratum; ``None`` for sparse rows, which have none.
        far_weights: The ratio at each source row that is not left, which is zero if it was masked.
    """

    source: Sample
    target: Sample
    level: jax.Array | float
    far: FarRows | None
    far_weights: jax.Array | float

    def weights(self, log_ratio: jax.Array) -> jax.Array:
        """The ratio at every source row, given its logarithm at those that are left."""
        return self.source.masked(finite_exp(log_ratio), self.far_weights)


@core
def stratify(source: Sample, target: Sample) -> Stratified:
    """Target rows in a stratum that the source lacks do not count, so the ratio has mean 1."""
    if isinstance(source.rows, SparseRows):
        return Stratified(source, target, 0.0, None, 0.0)
    bound = source.scales.outlier_bound
    own, other = _strata(source.rows, bound) + 1, _strata(target.rows, bound) + 1
    p = blocks.sum_by(source.counts, own, 2 * len(bound) + 1)
    q = blocks.sum_by(target.counts, other, len(p))
    # If most rows are far in some column or other, they are no exception.
    usual = (2 * p[0] <= p.sum()) | (2 * q[0] <= q.sum())
    # Where the source has no row, half of one stands for it.
    ratios = q / jnp.where(p > 0, p, 0.5) * divide_or_zero(p.sum(), q @ (p > 0).astype(float))
    ratios = jnp.where(usual | (p + q == 0), -1, ratios)
    return Stratified(
        source.only((own == 0) | usual),
        target.only((other == 0) | usual),
        jnp.log(jnp.abs(ratios[0])),
        FarRows(reach=bound, ratios=ratios[1:]),
        source.masked(shards.take(ratios, own)),
    )


@core
def supported(source: Sample, target: Sample) -> Sample:
    """Masks the target's far rows in the strata that the source lacks."""
    bound = source.scales.outlier_bound
    own = source.masked(_strata(source.rows, bound), -1)
    present = jnp.zeros(2 * len(bound) + 1, bool).at[own].set(True).at[-1].set(True)
    keep = present[_strata(target.rows, bound)]
    return target.only(keep | (target.shares @ keep.astype(float) < 0.5))


def _strata(x: Any, bound: jax.Array) -> jax.Array:
    """The stratum of each row's last far cell, or -1."""
    d = len(bound)
    if isinstance(x, Design):  # New sparse rows, for a ratio that was fitted on dense ones.
        values, places, owners = x.entries[0]
        cells = values - x.shift[places]
        ids = jnp.where(
            far_cells.is_far(cells, bound[places]) & (values != 0),
            places + d * (cells > 0).astype(jnp.int32),
            -1,
        )
        return jax.ops.segment_max(ids.max(axis=0), owners, len(x)).clip(-1)

    def block(x: jax.Array) -> jax.Array:
        ids = jnp.arange(d, dtype=float) + d * (x > 0).astype(float)
        return jnp.where(far_cells.is_far(x, bound), ids, -1).max(axis=1).astype(jnp.int32)

    return blocks.map_rows(block, blocks.size(8 * d), x)


def warn_of_unmatched(far: FarRows | None, call: Call) -> None:
    """Names the source rows that got weight zero."""
    if far is None or not (empty := np.flatnonzero(fetch(far.ratios) == 0)).size:
        return
    side, columns = np.divmod(empty, call.width)
    cells = fetch(call.samples[0].rows)[:, columns] * (2 * side - 1)
    found, where = np.nonzero(cells > fetch(far.reach)[columns])
    names = call.table.columns or range(call.width)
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
