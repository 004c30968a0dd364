"""Minibatches for a training objective."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.inputs import checks, trees
from jaxtl._src.inputs.row_order import require_same_order


def sample_batch(key: jax.Array | None, data: Any, *, batch_size: int) -> Any:
    """Draws the same random rows from every array in ``data``.

    Rows are drawn with replacement, so the cost does not grow with the data, and a batch's
    :func:`weighted_risk` is an unbiased estimate of the whole table's.

    Args:
        key: The key that :func:`train` gave the objective. Split it to draw from two tables.
        data: An array, or a pytree of arrays with the same number of rows, such as
            ``(x, y, weights)``. Integers stay integers.
        batch_size: The number of rows to draw.

    Returns:
        The same pytree, with ``batch_size`` rows.

    Example:
        >>> rows = jnp.arange(100)
        >>> x, y = jaxtl.sample_batch(jax.random.key(0), (rows, 2 * rows), batch_size=8)
        >>> x.shape, bool((y == 2 * x).all())
        ((8,), True)
    """
    key, size = checks.key(key), checks.count("batch_size", batch_size)
    named = jax.tree.leaves_with_path(data)
    require_same_order({f"data{jax.tree_util.keystr(path)}": leaf for path, leaf in named})
    arrays = trees.as_arrays("data", data)
    rows = jax.random.randint(key, (size,), 0, trees.leading_length("data", arrays))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], arrays)
