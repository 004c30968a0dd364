"""Cross-validation folds."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled
from jaxtl._src.inputs import checks


def kfold_masks(key: jax.Array | None, num_samples: int, *, num_folds: int) -> jax.Array:
    """Masks for k-fold cross-validation, ready to be a sweep axis. True is a training row.

    Each run of ``num_folds`` consecutive rows is dealt at random, one row to each fold. Fold sizes
    differ by at most one, and rows that are sorted by class or time spread evenly.

    Args:
        key: A random key. ``None`` is a fixed seed.
        num_samples: The number of rows.
        num_folds: From 2 to ``num_samples``.

    Returns:
        Booleans of shape ``(num_folds, num_samples)``.

    Example:
        >>> jaxtl.kfold_masks(jax.random.key(0), 6, num_folds=3).sum(axis=1).tolist()
        [4, 4, 4]
    """
    num_samples = checks.count("num_samples", num_samples)
    num_folds = check_num_folds(num_folds, num_samples)
    return _masks(checks.key(key), num_samples=num_samples, num_folds=num_folds)


def check_num_folds(num_folds: int, num_rows: int) -> int:
    """Requires two folds or more, and a row for each."""
    num_folds = checks.count("num_folds", num_folds, 2)
    if num_folds > num_rows:
        raise ValueError(
            f"num_folds is {num_folds} but there are {num_rows} rows; use fewer folds."
        )
    return num_folds


class Folds(NamedTuple):
    """The rows that each fold holds out, shape ``(folds, rows)``, and which of them are real."""

    indices: jax.Array
    real: jax.Array

    @classmethod
    def create(cls, key: jax.Array, num_rows: int, mask: jax.Array | None, num_folds: int) -> Self:
        """Deals the rows as if the masked ones were deleted. Too few leave some folds empty."""
        num_runs = -(-num_rows // num_folds)
        dealt = jnp.argsort(jax.random.bits(key, (num_runs, num_folds), jnp.uint32), axis=1)
        ranks = (dealt.T + num_folds * jnp.arange(num_runs)).astype(jnp.int32)
        if mask is None:
            return cls(ranks.clip(max=num_rows - 1), (ranks < num_rows).astype(float))
        return cls(rows.kept_rows(mask, ranks), (ranks < mask.sum()).astype(float))

    def masks(self, num_rows: int) -> jax.Array:
        """For each fold, which rows it trains on."""
        held_out = jnp.where(self.real > 0, self.indices, num_rows)
        return jax.vmap(lambda i: jnp.ones(num_rows, bool).at[i].set(False, mode="drop"))(held_out)

    def validation_weights(self, ratio: jax.Array) -> jax.Array:
        """Weights whose sum against the held-out losses is the mean over folds of their risk."""
        return ratio[self.indices] * self.real / self.real.sum(1, keepdims=True) / len(self.real)

    def training_shares(self) -> jax.Array:
        """Entry ``(f, g)`` is one over fold ``f``'s training count, if it trains on block ``g``."""
        others = 1 - jnp.eye(len(self.real))
        return others / (others @ self.real.sum(1))[:, None]


@compiled
def _masks(key: jax.Array, *, num_samples: int, num_folds: int) -> jax.Array:
    return Folds.create(key, num_samples, None, num_folds).masks(num_samples)
