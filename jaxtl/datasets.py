"""Covariate-shift problems whose true density ratio is known.

The generators are pure functions of a key, so ``vmap`` and ``sweep`` can run them over many trials.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import results, tracing
from jaxtl._src.inputs import checks, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.running.cores import core

__all__ = ["ShiftData", "impose_selection_bias", "make_cubic", "make_gaussian_shift", "make_sinc"]


class ShiftData(results.Result, tag="jaxtl/shift-data"):
    """Rows from two domains that share ``y`` given ``x``.

    Attributes:
        x_source: Shape ``(n_source, d)``.
        y_source: The labels to learn from.
        x_target: Shape ``(n_target, d)``.
        y_target: The labels to evaluate on.
        ratio: The true target density over source density at the source rows.
    """

    x_source: jax.Array | np.ndarray
    y_source: jax.Array | np.ndarray
    x_target: jax.Array | np.ndarray
    y_target: jax.Array | np.ndarray
    ratio: jax.Array | np.ndarray


def make_cubic(
    key: jax.Array | None = None, *, num_source: int = 100, num_target: int = 1000
) -> ShiftData:
    """The cubic problem of Shimodaira (2000): ``y = x³ - x + N(0, 0.3²)``.

    The source is N(0.5, 0.5²) and the target N(0, 0.3²).

    Example:
        >>> jaxtl.datasets.make_cubic(jax.random.key(0)).x_source.shape
        (100, 1)
    """
    sizes = _sizes(num_source, num_target, 1)
    return _draw(checks.key(key), (0.5, 0.5), (0.0, 0.3), 0.3, truth=_cubic, sizes=sizes)


def make_sinc(
    key: jax.Array | None = None, *, num_source: int = 150, num_target: int = 1000
) -> ShiftData:
    """The sinc problem of Sugiyama et al. (2007): ``y = sin(πx) / (πx) + N(0, 0.25²)``.

    The source is N(1, 0.5²) and the target N(2, 0.25²).

    Example:
        >>> trials = jax.vmap(jaxtl.datasets.make_sinc)(jax.random.split(jax.random.key(0), 3))
        >>> trials.ratio.shape
        (3, 150)
    """
    sizes = _sizes(num_source, num_target, 1)
    return _draw(checks.key(key), (1.0, 0.5), (2.0, 0.25), 0.25, truth=jnp.sinc, sizes=sizes)


def make_gaussian_shift(
    key: jax.Array | None = None,
    *,
    num_source: int = 1000,
    num_target: int = 1000,
    num_features: int = 1,
    shift: ArrayLike = 1.0,
    scale: ArrayLike = 1.0,
) -> ShiftData:
    """A standard normal source and a target that is moved, rescaled or both.

    With ``u = sum(x) / sqrt(d)``, the labels are ``y = u + u² / 2 + N(0, 0.3²)``.

    Args:
        key: A random key. ``None`` is a fixed seed.
        num_source: The number of source rows.
        num_target: The number of target rows.
        num_features: The number of features, ``d``.
        shift: The distance between the means, shared equally among the features.
        scale: The target's standard deviation in every feature.

    Example:
        >>> jaxtl.datasets.make_gaussian_shift(num_features=5, scale=0.8).x_target.shape
        (1000, 5)
    """
    sizes = _sizes(num_source, num_target, num_features)
    mean = checks.setting("shift", shift) / sizes[2] ** 0.5
    target = mean, checks.setting("scale", scale, positive=True)
    return _draw(checks.key(key), (0.0, 1.0), target, 0.3, truth=_parabola, sizes=sizes)


def impose_selection_bias(
    key: jax.Array | None,
    x: ArrayLike,
    y: ArrayLike,
    *,
    strength: float = 2.0,
    score: ArrayLike | None = None,
) -> ShiftData:
    """Splits a real table into a source and a target that differ only in ``x``.

    A row joins the source with probability ``sigmoid(strength * z)``, where ``z`` is its
    standardised score, and the target otherwise. The sizes are random, so this runs on the host and
    returns NumPy arrays.

    Args:
        key: A random key. ``None`` is a fixed seed.
        x: Shape ``(n, d)``.
        y: Labels of any kind, one for each row.
        strength: Zero splits at random, and a negative value swaps the domains' roles.
        score: One number for each row, a function of ``x`` alone. By default, the first principal
            component of ``x`` as given, signed so that its largest loading is positive.

    Example:
        >>> x = jnp.linspace(-1, 1, 200)
        >>> data = jaxtl.datasets.impose_selection_bias(jax.random.key(0), x, x**2)
        >>> bool(data.x_source.mean() > 0 > data.x_target.mean())
        True
    """
    if tracing.is_traced(key, x, y, strength, score):
        raise TypeError("impose_selection_bias has random sizes; call it outside jit and vmap.")
    centered = tables.read("x", tables.matrix("x", x)).rows
    features, labels = checks.numeric("x", x).reshape(centered.shape), np.asarray(y)
    checks.same_rows("y", labels, len(features))
    checks.setting("abs(strength)", abs(checks.numeric("strength", strength)))
    if score is None:
        score = _first_component(np.asarray(centered, np.float64))
    values = checks.vector("score", checks.numeric("score", score), len(features))
    z = np.asarray(tables.read("score", values[:, None]).rows, np.float64)[:, 0]
    if z.std() == 0:
        raise ValueError("score is the same for every row; pass a score, or an x, that varies.")
    logits = strength * (z - z.mean()) / z.std()
    chance = np.exp(-np.logaddexp(0, -logits))
    source = np.asarray(jax.random.uniform(checks.key(key), z.shape, jnp.float32)) < chance
    if source.all() or not source.any():
        raise ValueError(f"All {len(z)} rows of x fell in one domain; pass more rows.")
    return ShiftData(
        x_source=features[source],
        y_source=labels[source],
        x_target=features[~source],
        y_target=labels[~source],
        ratio=np.exp(-logits[source]) * chance.mean() / (1 - chance.mean()),
    )


def _first_component(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(axis=0)
    direction = np.linalg.svd(x, full_matrices=False).Vh[0]
    return x @ direction * np.sign(direction[np.abs(direction).argmax()])


def _sizes(num_source: int, num_target: int, num_features: int) -> tuple[int, int, int]:
    return (
        checks.count("num_source", num_source),
        checks.count("num_target", num_target),
        checks.count("num_features", num_features),
    )


def _cubic(u: jax.Array) -> jax.Array:
    return u**3 - u


def _parabola(u: jax.Array) -> jax.Array:
    return u + u**2 / 2


@core
def _draw(
    key: jax.Array,
    source: tuple[float, float],
    target: tuple[jax.Array | float, jax.Array | float],
    noise: float,
    *,
    truth: Callable[[jax.Array], jax.Array],
    sizes: tuple[int, int, int],
) -> ShiftData:
    """Draws from two normals, each given as a mean and a standard deviation."""
    n, m, d = sizes
    normal = jax.random.normal(key, (n + m, d + 1))
    x_source = source[0] + source[1] * normal[:n, :d]
    x_target = target[0] + target[1] * normal[n:, :d]
    y = truth(jnp.concatenate([x_source, x_target]).sum(axis=1) / d**0.5) + noise * normal[:, d]
    log_density = jax.scipy.stats.norm.logpdf
    log_ratio = jnp.sum(log_density(x_source, *target) - log_density(x_source, *source), axis=1)
    return ShiftData(
        x_source=x_source,
        y_source=y[:n],
        x_target=x_target,
        y_target=y[n:],
        ratio=jnp.exp(log_ratio),
    )
