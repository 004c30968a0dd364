"""Shifts each class's scores: to match a known prior, or to undo a collapse onto one class."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.solvers.fixed_point import iterate

_MATCHED_ROWS = 16_384
_MAX_STEPS = 200
_SLACK = 0.01  # In the share of a class.
_FLAT = 0.1  # The scores' variance, as a share of that of one-hot labels.
_CROWDED = 1.4  # The rows that a class takes, as a multiple of its share of the labels.


@reads("class_prior")
def _read_prior(name: str, value: ArrayLike, call: Call) -> Any:
    """Checks one share for each class."""
    if (num_classes := call["num_classes"]) is None:
        raise ValueError("class_prior is for classes; pass num_classes too, or leave it out.")
    return checks.class_shares(name, value, num_classes)


def against_collapse(
    scores: jax.Array, y: Targets, labeled: jax.Array, reached: jax.Array
) -> jax.Array:
    """Offsets that centre each class's scores, if they are flat and a class crowds out others.

    A class that is truly common in the unlabelled rows leaves the scores far from flat.
    """
    scores, free = jax.lax.stop_gradient(scores), (reached & ~labeled).astype(float)
    shares, num_classes = free / jnp.maximum(free.sum(), 1), scores.shape[1]
    wanted = rows.row_shares(labeled, labeled) @ y.columns
    taken = shares @ jax.nn.one_hot(scores.argmax(axis=1), num_classes)
    mean = shares @ scores
    flat = jnp.sum(shares @ (scores - mean) ** 2) < _FLAT * mean @ (1 - mean)
    collapsed = flat & jnp.any(taken > _CROWDED * wanted)
    return jnp.where(collapsed, mean.mean() - mean, 0)


def shifted(scores: jax.Array, reached: jax.Array, prior: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new scores, and whether they match. Tied scores can keep them from it.

    Each step moves every class half way to where it would have its share if the others stayed. That
    takes only ranks, so it copes with scores that are nearly constant.
    """
    sample = Sample(jax.lax.stop_gradient(scores), reached).at_most(_MATCHED_ROWS)
    few, real = sample.rows, sample.keep
    wanted = jax.lax.stop_gradient(prior) * real.sum(dtype=float)
    places = jnp.round(wanted).astype(jnp.int32)[:, None] + jnp.array([-1, 0], jnp.int32)
    classes = jnp.arange(len(prior), dtype=jnp.int32)[:, None]

    def step(offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = few.T + offsets[:, None]
        first = classes == moved.argmax(axis=0).astype(jnp.int32)
        rival = jnp.where(first, moved.max(0, where=~first, initial=-jnp.inf), moved.max(axis=0))
        deficits = jnp.sort(jnp.where(real, rival - moved, jnp.inf), axis=1)
        cut = jnp.take_along_axis(deficits, places.clip(0, real.sum(dtype=jnp.int32) - 1), axis=1)
        gap = jnp.abs(jnp.sum(first & real, axis=1, dtype=float) - wanted).max()
        return jnp.where(gap <= 1, offsets, offsets + cut.mean(axis=1) / 2), gap

    offsets, info = iterate(step, jnp.zeros_like(wanted), 1, _MAX_STEPS)
    offsets = jnp.where(
        prior == 0, -2 * jnp.ptp(scores) - jnp.ptp(offsets), offsets - offsets.mean()
    )
    matched = info.residual <= jnp.maximum(_SLACK * wanted.sum(), 2)
    moved = jnp.where(reached[:, None], scores + jax.lax.stop_gradient(offsets), scores)
    return nan_unless(~jnp.isnan(prior).any(), moved), matched
