"""Whether weighted validation can be trusted, and if not, why."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxtl._src.base.results import Result, flag_field
from jaxtl._src.base.rows import Sample, effective_size
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.ratios.diagnostics import LOW_OVERLAP

_HANDFUL = 8  # Effective rows.
_SEPARABLE = 0.75  # The share of the domains' entropy that a held-out classifier explains.


class Trust(Result):
    """The evidence on a ratio.

    Attributes:
        effective_size: How many independent source rows the untempered ratio is worth.
        num_rows: How many there are.
        explained: The share of the domains' entropy that the ratio explains; 0 if it was given.
        overlap: As in :func:`shift_diagnostics`.
    """

    effective_size: jax.Array
    num_rows: jax.Array
    explained: jax.Array
    overlap: jax.Array
    enough: jax.Array  # Whether the effective size is.
    reliable: jax.Array = flag_field()

    @classmethod
    def create(
        cls,
        source: Sample,
        ratio: jax.Array,
        explained: jax.Array,
        overlap: jax.Array,
        least: tuple[float, float] = (_HANDFUL, 1 / 4),
    ) -> Self:
        """Weighs the evidence. ``least`` is a count of rows, and a share, that is enough."""
        weights, shares = source.shares * ratio, source.shares
        size, num_rows = (effective_size(source.by_group(v)) for v in (weights, shares))
        enough = size >= jnp.minimum(least[0], least[1] * num_rows)
        return cls(
            effective_size=size,
            num_rows=num_rows,
            explained=jax.lax.stop_gradient(jnp.asarray(explained, float)),
            overlap=overlap,
            enough=enough,
            reliable=enough & (explained < _SEPARABLE) & (overlap >= LOW_OVERLAP),
        )

    def cause(self) -> str:
        """In words, why it is not reliable and what to do."""
        size, num_rows, explained, overlap = map(
            float, (self.effective_size, self.num_rows, self.explained, self.overlap)
        )
        causes = {
            f"only {overlap:.0%} of x_target lies near a row of x_source": overlap < LOW_OVERLAP,
            "a classifier tells the domains apart almost perfectly": explained >= _SEPARABLE,
            f"the ratio leaves about {size:.0f} effective source rows of {num_rows:.0f}": (
                not self.enough
            ),
        }
        return (
            " and ".join(cause for cause, holds in causes.items() if holds)
            + "; drop features that identify the domain, or label some target rows"
        )

    def warn(self, consequence: str) -> None:
        """Warns unless it is reliable, or traced."""
        if not is_traced(self) and not self.reliable:
            warn(f"{consequence}, and `reliable` is False: {self.cause()}.", OverlapWarning)
