"""Subspace alignment."""

from __future__ import annotations

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import (
    FeatureAlignment,
    FeatureMap,
    check_components,
    limit_directions,
)
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import boundary, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.spectral import principal_directions


def fit_subspace_alignment(
    x_source: ArrayLike, x_target: ArrayLike, *, num_components: int
) -> FeatureAlignment:
    """Subspace alignment: turns the source's principal subspace to face the target's.

    With each domain centred on its own mean, and ``P`` its top principal directions, the source
    maps to ``X P_S P_S' P_T`` and the target to ``X P_T``. Principal directions depend on the
    features' units, so standardise mixed units first.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        num_components: The width of the common space; at most ``d``, and either domain's rows.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> source, target = [[-1.0, 0.0], [1.0, 0.0]], [[0.0, 0.0], [3.0, 4.0]]
        >>> fit = jaxtl.fit_subspace_alignment(source, target, num_components=1)
        >>> round(fit.transform_source([[5.0, 9.0]]).item(), 4)
        3.0
    """
    source, target = tables.read_apart(x_source, x_target)
    count = check_components(
        num_components,
        {
            "features": len(source.origin),
            "rows in x_source": len(source.rows),
            "rows in x_target": len(target.rows),
        },
    )
    limit_directions(max(len(source.rows), len(target.rows)), len(source.origin))
    result = boundary.run(_subspace_alignment, *maps.samples(source, target), count=count)
    return boundary.finish("fit_subspace_alignment", result, (source, target), maps.FIX)


@core
def _subspace_alignment(source: Sample, target: Sample, *, count: int) -> FeatureAlignment:
    (source_mean, source), (target_mean, target) = maps.centered(source), maps.centered(target)
    own, common = (
        principal_directions(sample.rows, count, sample.total) for sample in (source, target)
    )
    return FeatureAlignment._from_maps(
        FeatureMap.create(source_mean, own @ (own.T @ common)),
        FeatureMap.create(target_mean, common),
    )
