"""What the estimators that extend to new rows return."""

import abc
from typing import Any

import jax

from jaxtl._src.base.results import row_field
from jaxtl._src.base.tracing import array_module
from jaxtl._src.inputs import frames, readers
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.far_rows import FarRows, warn_of_unmatched
from jaxtl._src.ratios.support import measure_overlap, warn_if_low
from jaxtl._src.running.devices import fetch

_SCREENED_ROWS, _CLEAR_OVERLAP = 256, 0.75  # So much overlap among so few rules out a warning.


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


class ClassifierRatio(RatioFunction):
    """A ratio from a classifier of the domains, and from counts at rows with a far cell."""

    _far: FarRows | None  # None if it was fitted on sparse rows.

    def _ratio(self, x: jax.Array) -> jax.Array:
        ratio = finite_exp(self._log_ratio(x))
        return ratio if self._far is None else self._far.ratio(x, ratio)

    @abc.abstractmethod
    def _log_ratio(self, x: jax.Array) -> jax.Array:
        """The classifier's own, at checked rows."""


def warn_of_ratio(call: Call, result: Any) -> None:
    """Warns of a low overlap, and of any source rows that got weight zero for being far."""
    both = [sample._replace(groups=None).sketched() for sample in call.samples]
    if fetch(measure_overlap(*both, size=_SCREENED_ROWS)) < _CLEAR_OVERLAP:
        warn_if_low(measure_overlap(*both))
    warn_of_unmatched(getattr(result, "_far", None), call)


def read_ratio(name: str, value: Any, call: Call) -> jax.Array:
    """Reads the ratio at the source rows, or an object that has ``ratio(x)`` or ``weights``."""
    if callable(getattr(value, "ratio", None)):
        x, (_, _, origin, mask, _, given) = call.given["x_source"], call.table
        if mask is not None and not call.table.is_sparse:  # The masked rows may hold NaN.
            x = frames.with_columns(
                array_module(given, mask).where(mask[:, None], given, origin[None]), [x]
            )
        value = value.ratio(x)
    elif not hasattr(value, "shape"):
        value = getattr(value, "weights", value)
    return readers.weights(name, value, call)
