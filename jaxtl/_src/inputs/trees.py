"""Reads pytrees of data, whose leaves go to the user's own code with their types unchanged."""

from typing import Any

import jax
import numpy as np

from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.inputs import checks, tables
from jaxtl._src.inputs.sparse import as_rows, as_scipy, filled_columns, is_sparse, stays_sparse

_FIX = "subtract an offset first"


def as_arrays(name: str, tree: Any, *, sparse: bool = False) -> Any:
    """Makes each table or list of numbers an array, and warns if narrowing will spoil it.

    With ``sparse``, a wide sparse matrix becomes :func:`sparse_rows`.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        if sparse and (stays_sparse(leaf) or isinstance(leaf, SparseRows)):
            if not isinstance(leaf, SparseRows):
                full = filled_columns(csr := as_scipy(name, leaf))
                tables.warn_if_narrowing_loses(name, csr[:, full].toarray(), _FIX, places=full)
            return as_rows(name, leaf)
        array = checks.numeric(name, leaf)
        if array.dtype.kind in "iu" and array.size:
            narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
            if array.min() < np.iinfo(narrowed).min or array.max() > np.iinfo(narrowed).max:
                array = array.astype(np.float64)  # As 32-bit integers they would wrap around.
        if array.ndim:
            tables.warn_if_narrowing_loses(name, array, _FIX)
        return array

    return jax.tree.map(convert, tree, is_leaf=lambda node: _is_numbers(node) or is_sparse(node))


def leading_length(name: str, tree: Any, advice: str = "") -> int:
    """The length that all the leaves must share, and that must not be zero."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"{name} has shapes {shapes}; pass one or more values along a leading axis of one "
            f"length{advice}."
        )
    return shapes[0][0]


def _is_numbers(node: Any) -> bool:
    """Whether a node is a plain sequence of numbers, to be one array rather than a pytree."""
    return type(node) in (list, tuple, range) and all(
        np.isscalar(item) or _is_numbers(item) for item in node
    )
