"""Cross-validation folds."""

import jax
import jax.numpy as jnp

from jaxtl._src.core import checks
from jaxtl._src.core.tracing import compiled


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
    return fold_masks(checks.key(key), num_samples=num_samples, num_folds=num_folds)


def check_num_folds(num_folds: int, num_rows: int) -> int:
    """Requires two folds or more, and a row for each."""
    num_folds = checks.count("num_folds", num_folds, 2)
    if num_folds > num_rows:
        raise ValueError(
            f"num_folds is {num_folds} but there are {num_rows} rows; use fewer folds."
        )
    return num_folds


def held_out_rows(key: jax.Array, num_samples: int, num_folds: int) -> jax.Array:
    """The rows that each fold holds out. An index of ``num_samples`` or more is padding."""
    num_runs = -(-num_samples // num_folds)
    dealt = jnp.argsort(jax.random.bits(key, (num_runs, num_folds), jnp.uint32), axis=1)
    return (dealt.T + num_folds * jnp.arange(num_runs)).astype(jnp.int32)


@compiled
def fold_masks(key: jax.Array, *, num_samples: int, num_folds: int) -> jax.Array:
    """:func:`kfold_masks` for checked input. With too few rows, some folds hold none out."""
    held_out = held_out_rows(key, num_samples, num_folds)
    return jax.vmap(lambda i: jnp.ones(num_samples, bool).at[i].set(False, mode="drop"))(held_out)
