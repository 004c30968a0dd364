"""What the estimators that extend to new rows return, and how every estimator ends."""

import abc
from typing import Self, TypeVar, cast

import jax

from jaxtl._src.base.results import Result, row_field
from jaxtl._src.inputs import boundary
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import Domains
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.diagnostics import warn_if_disjoint
from jaxtl._src.ratios.far_rows import FarRows, warn_of_unmatched

R = TypeVar("R", bound=Result)


class RatioFunction(RowFunction):
    """A density ratio.

    Attributes:
        weights: The ratio at the source rows; zero at masked ones.
    """

    weights: jax.Array = row_field()

    @shardable
    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(type(self)._ratio, x)

    @abc.abstractmethod
    def _ratio(self, x: jax.Array) -> jax.Array:
        """The ratio at checked rows."""

    def _fitted_on(self, domains: Domains) -> Self:
        """Moves a core's result to the user's own rows."""
        return domains.padding.trim(self._placed(domains.table))


class ClassifierRatio(RatioFunction):
    """A ratio from a classifier of the domains, and from counts at rows with a far cell."""

    _far: FarRows

    def _ratio(self, x: jax.Array) -> jax.Array:
        return self._far.ratio(x, finite_exp(self._log_ratio(x)))

    @abc.abstractmethod
    def _log_ratio(self, x: jax.Array) -> jax.Array:
        """The classifier's own, at checked rows."""

    def _fitted_on(self, domains: Domains) -> Self:
        warn_of_unmatched(self._far, domains)
        return super()._fitted_on(domains)


def finish_ratio(name: str, result: R, domains: Domains, fix: str) -> R:
    """Warns of a low overlap or of no convergence."""
    warn_if_disjoint(domains)
    placed = result._fitted_on(domains) if isinstance(result, RatioFunction) else None
    return boundary.finish(name, cast(R, placed or domains.padding.trim(result)), None, fix)
