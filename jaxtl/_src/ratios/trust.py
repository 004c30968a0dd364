"""Whether a weighted sample can stand in for the target, and if not, why."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base.rows import Sample, effective_size
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.ratios.support import ADVICE, LOW_OVERLAP, MOST_UNSUPPORTED, Support
from jaxtl._src.running.devices import fetch

HANDFUL = 8  # Effective rows.
_SEPARABLE = 0.75  # The share of the domains' entropy that a classifier explains.


class Trust(NamedTuple):
    """The evidence on a ratio. Its numbers may be JAX's or NumPy's.

    Attributes:
        effective_size: How many independent source rows the untempered ratio is worth.
        num_rows: How many independent source rows there are.
        needed: The least effective size that is enough.
        explained: The share of the domains' entropy that the ratio explains; 0 if it was given.
        support: How much of the target has source rows like it.
    """

    effective_size: Any
    num_rows: Any
    needed: Any
    explained: Any
    support: Support

    @classmethod
    def create(
        cls, source: Sample, ratio: jax.Array, explained: jax.Array, support: Support
    ) -> Self:
        """Weighs the evidence. A handful of rows, or a quarter of fewer, are enough."""
        size, num_rows = (effective_size(source.by_group(v * source.shares)) for v in (ratio, 1))
        return cls(
            size,
            num_rows,
            jnp.minimum(HANDFUL, num_rows / 4),
            jax.lax.stop_gradient(explained),
            support,
        )

    @property
    def separated(self) -> Any:
        """Whether the domains have next to nothing in common."""
        return (self.explained >= _SEPARABLE) | (self.support.overlap < LOW_OVERLAP)

    @property
    def validates(self) -> Any:
        """Whether weighted validation can choose a model for the supported rows."""
        return (self.effective_size >= self.needed) & ~self.separated

    @property
    def reliable(self) -> Any:
        """Whether it validates, and those rows are nearly all of the target."""
        return self.validates & (self.support.unsupported <= MOST_UNSUPPORTED)

    def causes(self, target: str = "x_target") -> list[str]:
        """Says in words why it is not reliable."""
        size, num_rows, needed, explained, (overlap, unsupported) = fetch(self)
        causes = {
            f"no source row is like {unsupported:.0%} of {target}": unsupported > MOST_UNSUPPORTED,
            f"only {overlap:.0%} of {target} lies near a row of x_source": overlap < LOW_OVERLAP,
            "a classifier tells the domains apart almost perfectly": explained >= _SEPARABLE,
            f"the ratio leaves about {size:.0f} effective source rows of {num_rows:.0f}": size
            < needed,
        }
        return [cause for cause, holds in causes.items() if holds]

    def warn(self, consequence: str) -> None:
        """Warns unless it is reliable."""
        if causes := self.causes():
            warn(
                f"{consequence}, and `reliable` is False: {' and '.join(causes)}; {ADVICE}.",
                OverlapWarning,
            )
