"""Wild cells, such as a 9999 that stands for "missing". One of them would set its column's scale.

A column's fence is found on a subsample. Going outward from the bulk, each value may be followed by
one four times as far from the median, or more if the tail is long. The fence is the first such
limit that no value meets, so a long tail lies inside it, and a lone value beyond.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import shards
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import array_module, is_traced
from jaxtl._src.running.cores import compiled

_SAMPLE_ROWS = 256  # Of each table.
_LEAST_VARYING = 10  # With fewer rows off its median, a column has no scale to judge by.
_NARROW_TABLE = 16  # Features. More give more false alarms, and make any one cell matter less.
_ROWS_AT_ONCE = 64


def find_fences(*samples: Sample) -> Any:
    """Each column's median, and how far from it a cell may lie: infinitely, if none lies beyond."""
    return _traced_fences(samples) if is_traced(samples) else _fences(jax.device_get(samples))


def is_wild(x: Any, fences: Any) -> Any:
    """Which cells lie beyond the fences."""
    return abs(x - fences[:1]) > fences[1:]


def tamed(x: Any, fences: Any) -> Any:
    """The rows, with the column's median in place of each wild cell."""
    xp = array_module(x, fences)
    if xp is np and np.isinf(fences[1]).all():
        return x
    return xp.where(is_wild(x, fences), fences[:1], x)


def without_outliers(*samples: Sample) -> tuple[Sample, ...]:
    """Samples to take a scale from."""
    fences = find_fences(*samples)
    return tuple(sample._replace(rows=tamed(sample.rows, fences)) for sample in samples)


def _fences(samples: tuple[Sample, ...]) -> Any:
    xp = array_module(samples)
    few = xp.sort(xp.concatenate([_subsample(xp, sample) for sample in samples]), axis=0)
    center = few[xp.sum(few[:, 0] < np.inf) // 2]
    gaps = xp.abs(few - center)
    gaps = xp.sort(xp.where(gaps > 0, gaps, np.inf), axis=0)
    varying = xp.sum(gaps < np.inf, axis=0)
    usual = xp.take_along_axis(gaps, (xp.maximum(varying - 1, 0) * 9 // 10)[None], axis=0)
    following = xp.concatenate([gaps[1:], xp.full_like(gaps[:1], np.inf)])
    # A sparse column that was scaled in each domain has two zeros, and their gap is not its scale.
    distinct = xp.cumsum(following > gaps, axis=0, dtype=np.int32)
    middle = xp.where(2 * distinct >= distinct[-1:], gaps, np.inf).min(axis=0, keepdims=True)
    usual = xp.maximum(usual, middle)
    with np.errstate(over="ignore", invalid="ignore"):
        limits = gaps * xp.maximum(4, 2 * gaps / usual) * max(1, len(center) / _NARROW_TABLE) ** 0.5
    reach = xp.where((gaps >= usual) & (following > limits), limits, np.inf).min(axis=0)
    farthest = xp.stack([_farthest(xp, sample, center) for sample in samples]).max(axis=0)
    needed = (varying >= _LEAST_VARYING) & (farthest > reach)
    return xp.stack([center, xp.where(needed, reach, np.inf)])


@compiled
def _traced_fences(samples: tuple[Sample, ...]) -> jax.Array:
    return _fences(jax.lax.stop_gradient(samples))


def _subsample(xp: Any, sample: Sample) -> Any:
    """Evenly spaced kept rows, and infinities if there are too few."""
    count = len(sample.rows) if sample.mask is None else xp.sum(sample.mask, dtype=np.int32)
    steps, runs = np.arange(min(_SAMPLE_ROWS, len(sample.rows)), dtype=np.int32), _SAMPLE_ROWS
    ranks = xp.where(count > runs, steps * (count // runs) + steps * (count % runs) // runs, steps)
    if xp is np:
        kept = np.arange(count) if sample.mask is None else np.flatnonzero(sample.mask)
        found = sample.rows[kept.take(ranks, mode="clip")]
    else:
        indices = ranks if sample.mask is None else shards.locate(sample.mask, ranks)
        found = shards.take(sample.rows, indices)
    return xp.where(xp.asarray(steps < count)[:, None], found, np.inf)


def _farthest(xp: Any, sample: Sample, center: Any) -> Any:
    x: Any = sample.rows
    if xp is jnp:
        return jnp.max(jnp.abs(x - center), axis=0, where=sample.keep[:, None], initial=0)
    if not x.flags.c_contiguous:
        return np.maximum(x.max(axis=0) - center, center - x.min(axis=0))
    d = len(center)
    wide = x.reshape(-1, math.gcd(len(x), _ROWS_AT_ONCE) * d)  # NumPy is slow over short rows.
    high, low = wide.max(axis=0).reshape(-1, d).max(axis=0), wide.min(axis=0).reshape(-1, d).min(0)
    return np.maximum(high - center, center - low)
