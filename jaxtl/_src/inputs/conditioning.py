"""Finds columns that are nearly collinear, but not exactly.

A solver cannot tell a direction that rounding has hidden from one that the data leaves open, so it
would report a fit without that direction as converged. This looks for one in a few rows, and for
concrete input at the precision that the input came in.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, shards
from jaxtl._src.base.design import is_matrix_free
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import array_module, gradient_nan_unless, is_traced, off_host
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.sparse import filled_columns, is_sparse
from jaxtl._src.inputs.tables import Table
from jaxtl._src.running import flags, versions
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import beside, fetch

R = TypeVar("R", bound=Any)

_SOME_FEATURES = 512  # That are searched, of sparse rows and of more columns than rows.
_FILLED = 0.25  # The share of its rows that a sparse column needs, to be searched.
_ROWS_A_FEATURE = 4
_SPARE_ROWS = 64
_NEGLIGIBLE = 0.02  # The data's curvature along a direction, as a share of the penalty's.


class Spectrum(NamedTuple):
    """For each principal direction of the scaled columns, how far the rows extend along it.

    Attributes:
        relative: As a share of the first's; 1 where it is only the input's own rounding.
        squared: The mean square, for a coefficient vector of length one in the data's units.
        standard: The same on columns of unit deviation.
    """

    relative: Any
    squared: Any
    standard: Any

    def hides(self, ridge: Any, resolution: float, standardize: Any = None) -> Any:
        """Whether a solver of that resolution would miss a direction that the ridge leaves free."""
        xp, squared = array_module(self, ridge, standardize), self.squared
        if standardize is not None:
            squared = xp.where(standardize > 0, self.standard, squared)
        return ((self.relative < resolution) & (squared > _NEGLIGIBLE * xp.asarray(ridge))).any()


def check_conditioning(
    result: R,
    table: Table,
    mask: Any,
    ridge: Any,
    *,
    intercept: bool,
    by_qr: bool = False,
    standardize: Any = None,
) -> R:
    """Clears a fit's ``converged`` if rounding hid a direction that ``ridge`` leaves free."""
    by_qr &= not table.is_sparse
    # A QR factorisation sees all that is left in rounded rows. It is not tried on sound ones.
    is_sound = not is_matrix_free(table.rows) and _needed_no_qr(result.info)
    if by_qr and (off_host(table.given) or is_sound):
        return result
    found = _of_table(
        table.given, None if mask is None else fetch(mask)[: len(table.rows)], intercept
    )
    if found is None:
        return result
    # A Hessian squares the condition number, and a QR factorisation does not.
    found, ridge, standardize = fetch((found, ridge, standardize))
    hidden = found.hides(ridge, 64 * epsilon() if by_qr else epsilon() ** 0.5, standardize)
    if not (is_traced(hidden) or hidden):
        return result
    sound = flags.mark(~hidden) if is_traced(hidden) else beside(~hidden, result)
    return gradient_nan_unless(sound, result)._replace(info=result.info._and(sound))


def _needed_no_qr(info: Info) -> bool:
    return not is_traced(info) and int(fetch(info.num_steps)) == 1


def _of_table(x: Any, mask: Any, intercept: bool) -> Spectrum | None:
    """That of a matrix that has not been narrowed; ``None`` if it shows nothing."""
    if is_sparse(x):
        if is_traced(x):
            return None
        x = x[:, filled_columns(x, _FILLED)[:_SOME_FEATURES]].toarray()
    if off_host(x, mask):
        tall = 0 < x.shape[1] < len(x) - 1
        return _traced_spectrum(checks.narrow(x), mask, intercept=intercept) if tall else None
    eps = float(np.finfo(x.dtype if x.dtype == np.float32 else float).eps)
    x = x if mask is None else x[mask]
    if x.shape[1] >= len(x) - 1:  # Few rows make any columns collinear. The largest hide the most.
        x = x[:, np.argsort(-x.std(axis=0))[: min(len(x) // _ROWS_A_FEATURE, _SOME_FEATURES)]]
    return _spectrum(x, None, intercept, eps) if x.shape[1] else None


@core
def _traced_spectrum(x: jax.Array, mask: jax.Array | None, *, intercept: bool) -> Spectrum | None:
    keep = rows.row_mask(x, mask)
    x = jax.lax.stop_gradient(jnp.where(keep[:, None], x, 0))
    return _spectrum(x, keep, intercept, epsilon())


def _spectrum(x: Any, keep: Any, intercept: bool, eps: float) -> Spectrum | None:
    xp, (n, d) = array_module(x), x.shape
    spaced = rows.evenly_spaced(n, _ROWS_A_FEATURE * d + _SPARE_ROWS)
    if xp is np:
        few = x[[x.argmax() // d, x.argmin() // d, *spaced]].astype(float)  # And the extremes.
        real = np.ones((len(few), 1))
    else:
        own = jnp.arange(n, dtype=jnp.int32)
        extremes = [own.min(where=(x == v).any(axis=1), initial=n - 1) for v in (x.max(), x.min())]
        chosen = jnp.append(jnp.stack(extremes), spaced)
        few, real = shards.take(x, chosen), shards.take(keep.astype(float), chosen)[:, None]
    size = xp.abs(few).max(axis=0)
    if intercept:  # Differences from one row are exact where the columns are nearly constant.
        few = real * (few - few[2 + real[2:].argmax()])
        few = real * (few - few.sum(axis=0) / real.sum())  # That row may lie far from the rest.
    scale = xp.abs(few).max(axis=0)
    varies = scale > 4 * eps * size
    scale = xp.where(varies, scale, np.inf)
    if xp is np and _is_well_conditioned(few[:, varies] / scale[varies]):
        return None
    _, values, directions = (_host_svd if xp is np else _device_svd)(few / scale)
    noise = eps * xp.sqrt(real.sum()) * (xp.abs(directions) @ (size / scale)) / 2
    solid = values > noise + 4 * float(np.finfo(few.dtype).eps) * values[0]
    unit = xp.where(varies, scale, 0).max()
    with np.errstate(all="ignore"):
        lengths = xp.sum((directions * (unit / scale)) ** 2, axis=1)
        squared = (values * unit) ** 2 / real.sum() / lengths
        standard = values**2 / (directions**2 @ xp.sum((few / scale) ** 2, axis=0))
        return Spectrum(xp.where(solid, values / values[0], 1), squared, standard)


def _is_well_conditioned(x: np.ndarray) -> bool:
    """A quick test that spares most tables the decomposition."""
    gram = x.T @ x
    try:
        np.linalg.cholesky(gram - epsilon() * np.linalg.norm(gram) * np.eye(len(gram)))
    except np.linalg.LinAlgError:
        return False
    return True


def _host_svd(x: np.ndarray) -> Any:
    return np.linalg.svd(np.linalg.qr(x, mode="r"), full_matrices=False)


_device_svd = versions.uses_lapack(
    lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False))
)
