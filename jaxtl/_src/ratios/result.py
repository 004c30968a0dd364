"""What the estimators that extend to new rows return, and how every estimator ends."""

import abc
from typing import Self, TypeVar, cast

import jax

from jaxtl._src.base.results import Result, given_field, row_field
from jaxtl._src.inputs import boundary
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains
from jaxtl._src.inputs.outliers import tamed
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.ratios.diagnostics import warn_if_disjoint

R = TypeVar("R", bound=Result)


class RatioFunction(RowFunction):
    """A density ratio.

    Attributes:
        weights: The ratio at the source rows; zero at masked ones.
    """

    weights: jax.Array = row_field()
    _fences: jax.Array | None = given_field(default=None)

    @shardable
    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(type(self)._ratio, x)

    @abc.abstractmethod
    def _ratio(self, x: jax.Array) -> jax.Array:
        """The ratio at checked rows."""

    def _at_origin(self, offset: jax.Array, rows: jax.Array) -> tuple[Self, jax.Array]:
        return self, rows + offset if self._fences is None else tamed(rows + offset, self._fences)

    def _fitted_on(self, domains: Domains) -> Self:
        """Moves a core's result to the user's own rows."""
        placed = self._placed(domains.table)._replace(_fences=jax.device_put(domains.fences))
        return domains.padding.trim(placed)


def finish_ratio(name: str, result: R, domains: Domains, fix: str) -> R:
    """Warns of a low overlap or of no convergence."""
    warn_if_disjoint(domains)
    placed = result._fitted_on(domains) if isinstance(result, RatioFunction) else None
    return boundary.finish(name, cast(R, placed or domains.padding.trim(result)), None, fix)
