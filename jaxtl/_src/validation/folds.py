"""Cross-validation folds."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.groups import num_groups, read_groups
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

_CHUNKS_A_FOLD = 4  # Of uneven folds, whose last chunks then waste a quarter.


@same_row_order
def kfold_masks(
    key: jax.Array | None,
    num_samples: int,
    *,
    num_folds: int,
    groups: Any = None,
    stratify: Any = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Masks for k-fold cross-validation, ready to be a sweep axis. True is a training row.

    Each run of ``num_folds`` consecutive rows is dealt at random, one row to each fold. Fold sizes
    differ by at most one, and rows that are sorted by class or time spread evenly.

    Args:
        key: A random key. ``None`` is a fixed seed.
        num_samples: The number of rows.
        num_folds: From 2 to the number of rows, or groups, that are dealt.
        groups: An id of any type for each row. Whole groups are dealt, in place of rows.
        stratify: A class of any type for each row, to be spread evenly over the folds. A group has
            the class of its first row.
        mask: Booleans, such as ``labeled``. Only these rows are dealt; the others train in every
            fold, and their ``groups`` and ``stratify`` may be missing.

    Returns:
        Booleans of shape ``(num_folds, num_samples)``.

    Example:
        >>> jaxtl.kfold_masks(jax.random.key(0), 6, num_folds=3).sum(axis=1).tolist()
        [4, 4, 4]
    """
    num_samples = checks.count("num_samples", num_samples)
    keep = checks.mask(mask, num_samples)
    groups = read_groups("groups", groups, num_samples, keep)
    classes = read_groups("stratify", stratify, num_samples, keep)
    num_folds = check_num_folds(num_folds, num_samples, keep, groups)
    padding = Padding.of(num_samples)
    data = padding.mask(keep), *padding((groups, classes))
    masks = _masks(checks.key(key), *data, num_rows=padding.size, num_folds=num_folds)
    return padding.trim(masks, axis=1)


def check_num_folds(num_folds: int, num_rows: int, mask: Any = None, groups: Any = None) -> int:
    """Requires two folds or more, and a kept row or group for each."""
    num_folds = checks.count("num_folds", num_folds, 2)
    count, unit = (
        num_rows if mask is None or is_traced(mask) else np.count_nonzero(fetch(mask)),
        "rows",
    )
    if groups is not None and (found := num_groups(groups, mask)) is not None:
        count, unit = found, "groups"
    if num_folds > count:
        raise ValueError(f"num_folds is {num_folds} but there are {count} {unit}; use fewer folds.")
    return num_folds


def read_folds(folds: Any, num_rows: int) -> Any:
    """Checks masks to train on and to score. Gives 1 for the first, -1 for the second, else 0."""
    fix = f"pass (training, scored), two boolean arrays of shape (num_folds, {num_rows})"
    if not isinstance(folds, tuple | list) or len(folds) != 2:
        raise TypeError(f"folds is a {type(folds).__name__}; {fix}.")
    training, scored = (checks.numeric("folds", v) for v in folds)
    for v in (training, scored):
        if v.dtype != bool or v.shape != (*training.shape[:1], num_rows) or len(v) < 2:
            raise ValueError(f"folds holds {v.dtype} of shape {v.shape}; {fix}, for two or more.")
    roles = checks.narrow(training) - checks.narrow(scored)
    fix = "a fold must not score a row that it trains on, or that another fold scores"
    sound = ~(training & scored) & (scored.sum(axis=0, keepdims=True) <= 1)
    return roles + checks.require("folds", 1 - checks.narrow(sound), _is_zero, fix)


def _is_zero(v: Any) -> Any:
    return v == 0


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
        dealt = keep & (leader == own)
        ranks = jnp.cumsum(dealt, dtype=jnp.int32) - 1
        draws = jax.random.bits(key, (-(-num_rows // num_folds), num_folds), jnp.uint32)
        if classes is None:  # A tie, once in a billion runs, puts two rows in one fold.
            ids = jnp.sum(draws[:, None] < draws[..., None], axis=2, dtype=jnp.int32).ravel()[ranks]
        else:
            order = jnp.lexsort((draws.ravel()[ranks], classes, ~dealt))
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


@core
def _masks(
    key: jax.Array,
    mask: jax.Array | None,
    groups: jax.Array | None,
    classes: jax.Array | None,
    *,
    num_rows: int,
    num_folds: int,
) -> jax.Array:
    return Folds.create(key, num_rows, mask, num_folds, groups, classes).masks()
