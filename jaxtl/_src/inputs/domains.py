"""Reads a source and a target, with their masks, survey weights and groups, ready for a core."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import zeroed
from jaxtl._src.base.tracing import array_module, off_host
from jaxtl._src.inputs import checks, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.groups import read_groups
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.cores import core

_WIDE = 256
_MOST_COPIES = 10  # On average, that one row of a weighted sample may stand for.


class Domains(NamedTuple):
    """Both samples, padded, about the source's origin.

    Attributes:
        source: The source.
        target: The target.
        table: The source as it was read.
        padding: The source's.
        num_target: The target's rows, before padding.
    """

    source: Sample
    target: Sample
    table: tables.Table
    padding: Padding
    num_target: int

    @property
    def num_source(self) -> int:
        """The source's rows, before padding."""
        return self.padding.num_rows

    @property
    def num_rows(self) -> int:
        """Of both, before padding."""
        return self.num_source + self.num_target

    @property
    def kept(self) -> jax.Array | None:
        """The source's mask, before padding."""
        return None if self.source.mask is None else self.source.mask[: self.num_source]


def read_domains(
    x_source: ArrayLike,
    x_target: ArrayLike,
    mask: ArrayLike | None = None,
    weights: tuple[Any, Any] = (None, None),
    groups: tuple[Any, Any] = (None, None),
    *,
    fine: bool = False,
    raw: bool = False,
    sparse: bool = False,
) -> Domains:
    """Checks both domains. A row of weight zero is masked.

    ``raw`` rows are for a user's kernel: they are not centred. With ``sparse``, a wide sparse
    source stays so, and the target becomes so.
    """
    table, other = tables.read_pair(x_source, x_target, mask, center=not raw, sparse=sparse)
    n, m = len(table.rows), len(other)
    fine |= len(table.origin) > max(min(n, m), _WIDE)  # Fits then factor a matrix of the rows.
    padding = Padding.of(n, m, fine=fine)
    names = "source_weights", "groups"
    source = read_sample(table.rows, table.mask, weights[0], groups[0], names, padding)
    names = "target_weights", "target_groups"
    target = read_sample(other, None, weights[1], groups[1], names, Padding.of(m, n, fine=fine))
    if raw:
        source, target = filled(source), filled(target)
    return Domains(source, target, table, padding, m)


def read_sample(
    x: Any, mask: Any, weights: Any, groups: Any, names: tuple[str, str], padding: Padding
) -> Sample:
    """Checks the weights and groups of checked rows, and pads them all."""
    if weights is not None:
        weights = checks.weights(names[0], weights, len(x), mask)
        x, weights, mask = (_on_device if off_host(weights, x) else _as_copies)(x, weights)
    groups = read_groups(names[1], groups, len(x), mask)
    return Sample(padding(x), padding.mask(mask), padding(weights), padding(groups))


def _as_copies(x: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Whole weights are copies. Weights on any other scale must not claim far more rows."""
    xp, mask = array_module(weights, x), weights != 0
    mean = xp.sum(weights / len(x)) * (len(x) / xp.sum(mask, dtype=weights.dtype))
    return zeroed(x, mask), weights * (xp.clip(mean, 1, _MOST_COPIES) / mean), mask


_on_device = core(_as_copies)


@core
def filled(sample: Sample) -> Sample:
    """A kernel such as the cosine is undefined at the zeros of a masked row."""
    x, keep = sample.rows, sample.keep
    return sample._replace(rows=jnp.where(keep[:, None], x, x[keep.argmax()]))
