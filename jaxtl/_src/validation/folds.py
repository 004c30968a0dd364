"""Cross-validation folds."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, shards
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.groups import num_groups
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.devices import fetch

_CHUNKS_A_FOLD = 4  # Of uneven folds, whose last chunks then waste a quarter.

NUM_FOLDS = 5  # Wherever a fit tunes itself.


def count_units(call: Call, eligible: Any = None) -> tuple[Any, str]:
    """How many rows, or groups, can be dealt to folds, and which of those they are."""
    eligible, groups = call["labeled"] if eligible is None else eligible, call["groups"]
    eligible = (
        (call.samples[0].mask if call.samples else call["mask"]) if eligible is None else eligible
    )
    eligible = (
        eligible if eligible is None or is_traced(eligible) else fetch(eligible)[: call.num_rows]
    )
    if groups is not None and (count := num_groups(groups, eligible)) is not None:
        return count, "groups"
    return call.num_rows if eligible is None or is_traced(eligible) else np.count_nonzero(
        eligible
    ), "rows"


def check_num_folds(call: Call) -> None:
    """Requires a kept row or group for each fold; with no ``num_folds``, for two."""
    (count, unit), num_folds = count_units(call), call["num_folds"] or 2
    if num_folds > count:
        raise ValueError(f"num_folds is {num_folds} but there are {count} {unit}; use fewer folds.")


def _read_num_samples(name: str, value: int, call: Call) -> np.ndarray:
    """Reads the count as so many rows, which are then padded."""
    return np.zeros(Padding.of(call.counted(checks.count(name, value))).size, bool)


@reads("folds")
def _read_folds(name: str, folds: Any, call: Call) -> Any:
    """Reads masks to train on and to score. Gives 1 for the first, -1 for the second, else 0."""
    fix = f"pass (training, scored), two boolean arrays of shape (num_folds, {call.num_rows})"
    if not isinstance(folds, tuple | list) or len(folds) != 2:
        raise TypeError(f"folds is a {type(folds).__name__}; {fix}.")
    training, scored = (checks.numeric(name, v) for v in folds)
    for v in (training, scored):
        if v.dtype != bool or v.shape != (*training.shape[:1], call.num_rows) or len(v) < 2:
            raise ValueError(f"folds holds {v.dtype} of shape {v.shape}; {fix}, for two or more.")
    fix = "a fold must not score a row that it trains on, or that another fold scores"
    sound = ~(training & scored) & (scored.sum(axis=0, keepdims=True) <= 1)
    marks = checks.require(name, 1 - checks.narrow(sound), _is_zero, fix)
    return call.padding()(checks.narrow(training) - checks.narrow(scored) + marks, axis=1)


def _is_zero(v: Any) -> Any:
    return v == 0


@public(check=check_num_folds, returns=(None, "mask"), num_samples=_read_num_samples)
def kfold_masks(
    key: OrDefault,
    num_samples: Any,
    *,
    num_folds: int,
    groups: Any = None,
    stratify: Any = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Masks for k-fold cross-validation, ready to be a sweep axis. True is a training row.

    Each run of ``num_folds`` consecutive rows is eligible at random, one row to each fold. Fold
    sizes differ by at most one, and rows that are sorted by class or time spread evenly.

    Args:
        key: A random key. ``None`` is a fixed seed.
        num_samples: The number of rows.
        num_folds: From 2 to the number of rows, or groups, that are eligible.
        groups: An id of any type for each row. Whole groups are eligible, in place of rows.
        stratify: A class of any type for each row, to be spread evenly over the folds. A group has
            the class of its first row.
        mask: Booleans, such as ``labeled``. Only these rows are eligible; the others train in every
            fold, and their ``groups`` and ``stratify`` may be missing.

    Returns:
        Booleans of shape ``(num_folds, num_samples)``.

    Example:
        >>> jaxtl.kfold_masks(jax.random.key(0), 6, num_folds=3).sum(axis=1).tolist()
        [4, 4, 4]
    """
    return Folds.create(key, len(num_samples), mask, num_folds, groups, stratify).masks()


def best_elsewhere(losses: Any, slack: Any = None) -> Any:
    """From losses by fold and candidate, each fold's choice by the other folds alone.

    A fold that helped to choose would score its own choice too kindly. With a ``slack``, it takes
    the first candidate whose loss is within that share of the least.
    """
    others = losses.sum(axis=0) - losses
    if slack is not None:
        others = jnp.maximum(others, (1 + slack) * others.min(axis=1, keepdims=True))
    return others.argmin(axis=1)


class Folds(Result):
    """The fold that holds out each row, or -1 for a row that was not dealt."""

    ids: jax.Array
    num_folds: int = static_field()
    even: bool = static_field()  # Whether the folds' sizes differ by one at most.

    @classmethod
    def create(
        cls,
        key: jax.Array,
        num_rows: int,
        mask: jax.Array | None,
        num_folds: int,
        groups: jax.Array | None = None,
        classes: jax.Array | None = None,
    ) -> Self:
        """Deals the rows as if the masked ones were deleted. Too few leave some folds empty."""
        own = jnp.arange(num_rows, dtype=jnp.int32)
        keep, leader = rows.row_mask(own, mask), own
        if groups is not None:
            leader = jax.ops.segment_min(jnp.where(keep, own, num_rows), groups, num_rows)[groups]
        eligible = keep & (leader == own)
        ranks = jnp.cumsum(eligible, dtype=jnp.int32) - 1
        draws = jax.random.bits(key, (-(-num_rows // num_folds), num_folds), jnp.uint32)
        if classes is None:  # A tie, once in a billion runs, puts two rows in one fold.
            ids = shards.take(
                jnp.sum(draws[:, None] < draws[..., None], axis=2, dtype=jnp.int32).ravel(), ranks
            )
        else:
            order = jnp.lexsort((draws.ravel()[ranks], classes, ~eligible))
            ids = own.at[order].set(own % num_folds)
        ids = ids if groups is None else ids[leader]
        return cls(ids=jnp.where(keep, ids, -1), num_folds=num_folds, even=groups is None)

    def masks(self) -> jax.Array:
        """For each fold, which rows it trains on."""
        return self.ids != jnp.arange(self.num_folds, dtype=jnp.int32)[:, None]

    def shares(self, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row's share of each fold's training mean, and of the mean held-out loss."""
        training, held_out = (jnp.where(m, counts, 0) for m in (self.masks(), ~self.masks()))
        held_out /= self.num_folds * held_out.sum(axis=1, keepdims=True)
        return training / training.sum(axis=1, keepdims=True), held_out

    def chunks(self) -> tuple[jax.Array, jax.Array]:
        """Equal chunks of one fold each: the row in each place, or -1; and each chunk's fold."""
        n, each = len(self.ids), 1 if self.even else _CHUNKS_A_FOLD
        size, count = -(-n // (each * self.num_folds)), self.num_folds * (each + (not self.even))
        seen = jnp.cumsum(~self.masks(), axis=1, dtype=jnp.int32)
        ends = jnp.cumsum(-(-seen[:, -1] // size), dtype=jnp.int32)
        own = jnp.arange(n, dtype=jnp.int32)
        places = size * jnp.pad(ends, (1, 0))[self.ids] + seen[self.ids, own] - 1
        places = jnp.where(self.ids < 0, count * size, places)
        order = jnp.full(count * size, -1, jnp.int32).at[places].set(own, mode="drop")
        owners = jnp.sum(jnp.arange(count, dtype=jnp.int32)[:, None] >= ends[:-1], axis=1)
        return order.reshape(count, size), owners
