"""Subspace alignment."""

from __future__ import annotations

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.solvers.spectral import principal_directions


def _check(call: Call) -> None:
    lengths = {f"rows in {name}": call.length(name) for name in call.tables}
    maps.check_components(call, {"features": call.width} | lengths)
    # Principal directions come from a matrix of the rows or of the features, whichever is less.
    limits.features("x_source", min(max(lengths.values()), call.width))


@public(Rows(separate=True), check=_check, fix=maps.FIX)
def fit_subspace_alignment(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_components: int,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> FeatureAlignment:
    """Subspace alignment: turns the source's principal subspace to face the target's.

    With each domain centred on its own mean, and ``P`` its top principal directions, the source
    maps to ``X P_S P_S' P_T`` and the target to ``X P_T``. Principal directions depend on the
    features' units, so standardise mixed units first.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        num_components: The width of the common space; at most ``d``, and either domain's rows.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: What each source row counts for. A weight of 2 is two copies of the row.
        target_weights: What each target row counts for.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> source, target = [[-1.0, 0.0], [1.0, 0.0]], [[0.0, 0.0], [3.0, 4.0]]
        >>> fit = jaxtl.fit_subspace_alignment(source, target, num_components=1)
        >>> round(fit.transform_source([[5.0, 9.0]]).item(), 4)
        3.0
    """
    (source_mean, source), (target_mean, target) = maps.centered(x_source), maps.centered(x_target)
    own, common = (principal_directions(v, num_components) for v in (source, target))
    return FeatureAlignment._from_maps(
        FeatureMap.create(source.origin, source_mean, own @ (own.T @ common)),
        FeatureMap.create(target.origin, target_mean, common),
    )
