"""Whether weighted validation can be trusted, and if not, why."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxtl._src.base.results import Result, flag_field
from jaxtl._src.base.rows import Sample, effective_size
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.ratios.support import ADVICE, LOW_OVERLAP, MOST_UNSUPPORTED, Support
from jaxtl._src.running.devices import fetch

_HANDFUL = 8  # Effective rows.
_SEPARABLE = 0.75  # The share of the domains' entropy that a held-out classifier explains.


class Trust(Result):
    """The evidence on a ratio.

    Attributes:
        effective_size: How many independent source rows the untempered ratio is worth.
        num_rows: How many there are.
        explained: The share of the domains' entropy that the ratio explains; 0 if it was given.
        support: How much of the target has source rows like it.
        enough: Whether that effective size is enough.
        separated: Whether the domains have next to nothing in common.
        validates: Whether weighted validation can choose a model for the supported rows.
        reliable: Whether those are nearly all of the target, too.
    """

    effective_size: jax.Array
    num_rows: jax.Array
    explained: jax.Array
    support: Support
    enough: jax.Array
    separated: jax.Array
    validates: jax.Array
    reliable: jax.Array = flag_field()

    @classmethod
    def create(
        cls,
        source: Sample,
        ratio: jax.Array,
        explained: jax.Array,
        support: Support,
        least: tuple[float, float] = (_HANDFUL, 1 / 4),
    ) -> Self:
        """Weighs the evidence. ``least`` is a count of rows, and a share, that is enough."""
        weights, shares = source.shares * ratio, source.shares
        size, num_rows = (effective_size(source.by_group(v)) for v in (weights, shares))
        enough = size >= jnp.minimum(least[0], least[1] * num_rows)
        separated = (explained >= _SEPARABLE) | (support.overlap < LOW_OVERLAP)
        return cls(
            effective_size=size,
            num_rows=num_rows,
            explained=jax.lax.stop_gradient(jnp.asarray(explained, float)),
            support=support,
            enough=enough,
            separated=separated,
            validates=enough & ~separated,
            reliable=enough & ~separated & (support.unsupported <= MOST_UNSUPPORTED),
        )

    def cause(self) -> str:
        """In words, why it is not reliable and what to do."""
        size, num_rows, explained, overlap, unsupported = map(
            float, (self.effective_size, self.num_rows, self.explained, *self.support)
        )
        causes = {
            f"no source row is like {unsupported:.0%} of x_target": unsupported > MOST_UNSUPPORTED,
            f"only {overlap:.0%} of x_target lies near a row of x_source": overlap < LOW_OVERLAP,
            "a classifier tells the domains apart almost perfectly": explained >= _SEPARABLE,
            f"the ratio leaves about {size:.0f} effective source rows of {num_rows:.0f}": (
                not self.enough
            ),
        }
        return f"{' and '.join(cause for cause, holds in causes.items() if holds)}; {ADVICE}"

    def warn(self, consequence: str) -> None:
        """Warns unless it is reliable."""
        if not (trust := fetch(self)).reliable:
            warn(f"{consequence}, and `reliable` is False: {trust.cause()}.", OverlapWarning)
