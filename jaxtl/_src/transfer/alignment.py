"""Linear maps that make two domains' features alike, without labels."""

import jax
import jax.numpy as jnp

from jaxtl._src.core import checks, kernels, limits, rows, scaling, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import Info, Result, RowFunction, warn_if_unconverged
from jaxtl._src.core.tracing import all_finite, compiled, divide_or_zero, nan_unless, sqrt_or_zero
from jaxtl._src.models import kernel_features as nystrom
from jaxtl._src.solvers.spectral import principal_directions, square_roots


class _Map(RowFunction, tag="jaxtl/feature-map"):
    """``(features(x) - mean) @ matrix + level``, where the features may be ``x`` itself."""

    features: nystrom.KernelFeatures | None
    mean: jax.Array
    matrix: jax.Array
    level: jax.Array

    def _apply(self, x: jax.Array) -> jax.Array:
        features = x if self.features is None else self.features._features(x)
        return (features - self.mean) @ self.matrix + self.level


class Alignment(Result, tag="jaxtl/alignment"):
    """A map for each domain into a common space. Fit on the one, and predict on the other.

    Attributes:
        info: Whether the maps are finite. The residual is zero if so, since nothing is iterated.
    """

    info: Info
    _source: _Map
    _target: _Map

    def transform_source(self, x: ArrayLike) -> jax.Array:
        """Maps source rows, shape ``(n, d)``, to the common space."""
        return self._source._evaluate(_Map._apply, x)

    def transform_target(self, x: ArrayLike) -> jax.Array:
        """Maps target rows, shape ``(n, d)``, to the common space."""
        return self._target._evaluate(_Map._apply, x)

    def _checked(self, name: str, source: tables.Table, target: tables.Table) -> "Alignment":
        """Moves the maps to the data's own coordinates, and warns if they are not finite."""
        warn_if_unconverged(name, self.info, "rescale the features or enable float64")
        columns = source.columns or target.columns
        return self._replace(
            _source=self._source._placed(source._replace(columns=columns)),
            _target=self._target._placed(target._replace(columns=columns)),
        )


def fit_subspace_alignment(
    x_source: ArrayLike, x_target: ArrayLike, *, num_components: int
) -> Alignment:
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
    count = _check_components(
        num_components,
        {
            "features": len(source.origin),
            "rows in x_source": len(source.rows),
            "rows in x_target": len(target.rows),
        },
    )
    _limit_directions(max(len(source.rows), len(target.rows)), len(source.origin))
    result = _subspace_alignment(source.rows, target.rows, count=count)
    return result._checked("fit_subspace_alignment", source, target)


def fit_coral(
    x_source: ArrayLike, x_target: ArrayLike, *, ridge: ArrayLike | None = None
) -> Alignment:
    """Correlation alignment (CORAL): gives the source the target's mean and covariance.

    The source is centred, multiplied by ``(C_S + ridge I)^-½ (C_T + ridge I)^½``, and moved to the
    target's mean. The target stays as it is. Covariances divide by ``n - 1``.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        ridge: In the features' squared units. At zero the covariances agree exactly, but new rows
            are magnified along any direction in which the source did not vary. ``None`` is
            ``d / min(n_source, n_target)`` on standardised features, so units do not matter.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_coral([-1.0, 0.0, 1.0], [7.0, 10.0, 13.0], ridge=0.0)
        >>> round(fit.transform_source([2.0]).item(), 3)
        16.0
    """
    source, target = tables.read_apart(x_source, x_target)
    limits.features("x_source", len(source.origin))
    tables.warn_if_narrowing_loses(
        "x_target", checks.numeric("x_target", x_target), "subtract an offset first"
    )
    result = _coral(
        source.rows, target.rows, target.origin, checks.optional_setting("ridge", ridge)
    )
    unmoved = target._replace(origin=jnp.zeros_like(target.origin))
    return result._checked("fit_coral", source, unmoved)


def fit_tca(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_components: int,
    ridge: ArrayLike | None = None,
    kernel_features: int | None = None,
    bandwidth: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> Alignment:
    """Transfer component analysis: directions of high variance along which the means agree.

    With ``m`` the gap between the domains' means and ``C`` the covariance of all rows, they are the
    top solutions of ``C w = e (m m' + ridge I) w``, scaled to ``w' (m m' + ridge I) w = ridge``
    so that the features keep their units. Both domains get the same map, about the pooled mean.
    Without ``kernel_features``, standardise mixed units first.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        num_components: The width of the common space; at most the features, and the rows in all.
        ridge: Zero removes the gap, and a large value gives plain principal components. ``None``
            is the squared gap that sampling alone would give, ``trace(C) (1/n_S + 1/n_T)``.
        kernel_features: A number of Nyström features to use in place of ``x``, drawn from both
            domains as in :func:`fit_kernel_features`.
        bandwidth: Of those features.
        key: Draws their centres. ``None`` is a fixed seed.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> source, target = [[0.0, -1.0], [0.0, 1.0]], [[9.0, -1.0], [9.0, 1.0]]
        >>> fit = jaxtl.fit_tca(source, target, num_components=1, ridge=0.0)
        >>> fit.transform_target(target).round(4).tolist()
        [[-1.0], [1.0]]
    """
    source, target = tables.read_domains(x_source, x_target)
    n, d = len(source.rows) + len(target), len(source.origin)
    sizes, features = {"features": d, "rows in all": n}, None
    if kernel_features is not None:
        size = checks.count("kernel_features", kernel_features)
        limits.centers("kernel_features", min(size, n), n)
        sizes = {"kernel_features": size, "rows in all": n}
        features = nystrom.kernel_features(
            jnp.concatenate([source.rows, target]),
            None,
            kernels.choose_bandwidth(bandwidth, source, target),
            checks.key(key),
            num_features=size,
        )
    elif bandwidth is not None:
        raise ValueError("bandwidth needs kernel_features; pass both, or neither.")
    else:
        _limit_directions(n, d)
    count = _check_components(num_components, sizes)
    result = _tca(
        source.rows, target, features, checks.optional_setting("ridge", ridge), count=count
    )
    return result._checked("fit_tca", source, source)


def _check_components(value: int, sizes: dict[str, int]) -> int:
    count, tightest = checks.count("num_components", value), min(sizes, key=sizes.__getitem__)
    if count > sizes[tightest]:
        raise ValueError(
            f"num_components is {count} but there are only {sizes[tightest]} {tightest}; "
            f"pass at most {sizes[tightest]}."
        )
    return count


def _limit_directions(num_rows: int, width: int) -> None:
    """Principal directions come from a matrix of the rows or of the features, whichever is less."""
    limits.features("x_source", min(num_rows, width))


@compiled
def _subspace_alignment(source: jax.Array, target: jax.Array, *, count: int) -> Alignment:
    source_mean, target_mean = (scaling.mean_and_scale(x, None)[0] for x in (source, target))
    own = principal_directions(source - source_mean, count)
    common = principal_directions(target - target_mean, count)
    return _alignment(_map(source_mean, own @ (own.T @ common)), _map(target_mean, common))


@compiled
def _coral(
    source: jax.Array, target: jax.Array, origin: jax.Array, ridge: jax.Array | None
) -> Alignment:
    d = source.shape[1]
    source_mean, target_mean = (scaling.mean_and_scale(x, None)[0] for x in (source, target))
    source, target = source - source_mean, target - target_mean
    scale = jnp.ones(d)
    if ridge is None:
        _, scale = scaling.mean_and_scale(jnp.concatenate([source, target]), None)
        ridge = jnp.array(d / min(len(source), len(target)))

    def roots(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        covariance = rows.gram(x / scale, jnp.full(len(x), 1 / max(len(x) - 1, 1), float))
        return square_roots(covariance + ridge * jnp.eye(d))

    matrix = roots(source)[1] @ roots(target)[0] * scale / scale[:, None]
    moved = _map(source_mean, matrix)._replace(level=origin + target_mean)
    return _alignment(moved, _map(jnp.zeros(d), jnp.eye(d)))


@compiled
def _tca(
    source: jax.Array,
    target: jax.Array,
    features: nystrom.KernelFeatures | None,
    ridge: jax.Array | None,
    *,
    count: int,
) -> Alignment:
    x = jnp.concatenate([source, target])
    x = x if features is None else features._features(x)
    mean, _ = scaling.mean_and_scale(x, None)
    x = x - mean
    gap = x[: len(source)].mean(axis=0) - x[len(source) :].mean(axis=0)
    ridge = jnp.vdot(x, x) / (len(source) * len(target)) if ridge is None else ridge
    # The inverse root of I + m m' / ridge, which is I - shrink m m', makes the problem symmetric.
    total = ridge + gap @ gap
    shrink = divide_or_zero(1.0, total + sqrt_or_zero(ridge) * sqrt_or_zero(total))
    directions = principal_directions(x - jnp.outer(shrink * x @ gap, gap), count)
    both = _map(mean, directions - jnp.outer(shrink * gap, gap @ directions))
    both = both._replace(features=features, origin=jnp.zeros(source.shape[1]))
    return _alignment(both, both)


def _map(mean: jax.Array, matrix: jax.Array) -> _Map:
    level, origin = jnp.zeros(matrix.shape[1]), jnp.zeros_like(mean)
    return _Map(features=None, mean=mean, matrix=matrix, level=level, origin=origin, _columns=None)


def _alignment(source: _Map, target: _Map) -> Alignment:
    ok = all_finite(source, target)
    info = Info(converged=ok, num_steps=jnp.int32(1), residual=nan_unless(ok, jnp.zeros(())))
    source, target = (side._replace(level=nan_unless(ok, side.level)) for side in (source, target))
    return Alignment(info=info, _source=source, _target=target)
