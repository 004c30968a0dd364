"""Finds columns that are nearly collinear, but not exactly.

A solver cannot tell a direction that rounding has hidden from one that the data leaves open, so it
would report a fit without that direction as converged. This looks for one in a few rows, and for
concrete input at the precision that the input came in.
"""

from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, shards
from jaxtl._src.base.design import is_matrix_free
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import array_module, gradient_nan_unless, is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.sparse import filled_columns, is_sparse
from jaxtl._src.running import flags, versions
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch, placed_with

R = TypeVar("R", bound=Any)
_SOME_FEATURES = 512  # That are searched, of sparse rows and of more columns than rows.
_FILLED = 0.25  # The share of its rows that a sparse column needs, to be searched.
_ROWS_A_FEATURE = 4
_SPARE_ROWS = 64
_NEGLIGIBLE = 0.02  # The data's curvature along a direction, as a share of the penalty's.


class Conditioning(Result):
    """What a linear method returns beside its result, so that the boundary searches its columns.

    Attributes:
        ridge: The weakest penalty on the coefficients.
        standardize: Above zero if that penalty is on standardised columns.
        refined: Whether the solver resolves all that rounded rows hold, as least squares does on
            dense rows. Then only what narrowing has lost is sought, and only if its first pass
            failed.
    """

    ridge: jax.Array
    standardize: Any = None
    refined: bool = static_field(default=False)

    @classmethod
    def of(
        cls, model: Any, ridge: jax.Array | None, standardize: Any, refined: bool = False
    ) -> Self:
        """Takes the settings that a model chose, or else those that it was given."""
        used = model.settings or {"ridge": ridge, "standardize": standardize}
        return cls(ridge=used["ridge"], standardize=used["standardize"], refined=refined)

    def checked(self, result: R, call: Call) -> R:
        """Clears ``converged`` if rounding hid a direction that the ridge leaves free."""
        x, mask, refined = (
            call.table.given,
            call.table.mask,
            self.refined and not call.table.is_sparse,
        )
        if refined and (
            checks.off_host(x, mask)
            or (
                not is_traced(result)
                and fetch(result.info.num_steps) == 1
                and not is_matrix_free(x)
            )
        ):
            return result
        if is_sparse(x):
            if is_traced(x):
                return result
            x = x[:, filled_columns(x, _FILLED)[:_SOME_FEATURES]].toarray()
        # A Hessian squares the condition number.
        resolution = 64 * epsilon() if refined else epsilon() ** 0.5
        search = _on_device if checks.off_host(x, mask) else _on_host
        hidden = search(
            x,
            mask,
            fetch(self),
            intercept=call["fit_intercept"] is not False,
            resolution=resolution,
        )
        if not (is_traced(hidden) or fetch(hidden)):
            return result
        sound = flags.mark(~hidden) if is_traced(hidden) else placed_with(np.False_, result)
        return gradient_nan_unless(sound, result)._replace(info=result.info._and(sound))


def _on_host(
    x: np.ndarray, mask: Any, penalty: Conditioning, *, intercept: bool, resolution: float
) -> Any:
    eps = float(np.finfo(x.dtype if x.dtype == np.float32 else float).eps)
    x = x if mask is None else x[mask]
    if x.shape[1] >= len(x) - 1:  # Few rows make any columns collinear. The largest hide the most.
        x = x[:, np.argsort(-x.std(axis=0))[: min(len(x) // _ROWS_A_FEATURE, _SOME_FEATURES)]]
    if not (d := x.shape[1]):
        return False
    spaced = rows.evenly_spaced(len(x), _ROWS_A_FEATURE * d + _SPARE_ROWS)
    few = x[[*spaced, x.argmax() // d, x.argmin() // d]].astype(float)
    with np.errstate(all="ignore"):
        return _hides(few, penalty, intercept, resolution, eps)


@core
def _on_device(
    x: jax.Array,
    mask: jax.Array | None,
    penalty: Conditioning,
    *,
    intercept: bool,
    resolution: float,
) -> Any:
    if x.shape[1] >= len(x) - 1:
        return False
    sample = Sample(jax.lax.stop_gradient(checks.narrow(x)), mask)
    few = sample.at_most(_ROWS_A_FEATURE * x.shape[1] + _SPARE_ROWS)
    extreme = shards.first(sample.rows, sample.masked(jnp.abs(sample.rows).max(axis=1), -1))
    return _hides(
        jnp.vstack([few.masked(few.rows, extreme), extreme]),
        penalty,
        intercept,
        resolution,
        epsilon(),
    )


def _hides(few: Any, penalty: Conditioning, intercept: bool, resolution: float, eps: float) -> Any:
    """Whether rows that are rounded by ``eps`` have a direction too thin for the resolution."""
    xp, size = array_module(few), abs(few).max(axis=0)
    if intercept:  # Differences from one row are exact where the columns are nearly constant.
        few = few - few[0]
        few = few - few.mean(axis=0)  # That row may lie far from the rest.
    scale = abs(few).max(axis=0)
    scale = xp.where(scale > 4 * eps * size, scale, np.inf)
    few = few / scale
    if xp is np and _is_well_conditioned(few[:, scale < np.inf]):
        return False
    _, values, directions = (
        _device_svd(few) if xp is jnp else np.linalg.svd(np.linalg.qr(few, "r"), False)
    )
    noise = eps * len(few) ** 0.5 / 2 * (abs(directions) @ (size / scale))
    real = values > noise + 4 * float(np.finfo(few.dtype).eps) * values[0]
    # The mean square along each direction, for coefficients of length one in the penalty's units.
    units = len(few) / scale**2
    if penalty.standardize is not None:
        xp = array_module(few, penalty)
        units = xp.where(penalty.standardize, xp.sum(few**2, axis=0), units)
    free = values**2 > _NEGLIGIBLE * penalty.ridge * (directions**2 @ units.clip(max=1e30))
    return (free & real & (values < resolution * values[0])).any()


def _is_well_conditioned(x: np.ndarray) -> bool:
    """A quick test that spares most tables the decomposition."""
    gram = x.T @ x
    try:
        np.linalg.cholesky(gram - epsilon() * np.linalg.norm(gram) * np.eye(len(gram)))
    except np.linalg.LinAlgError:
        return False
    return True


_device_svd = versions.uses_lapack(
    lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False))
)
