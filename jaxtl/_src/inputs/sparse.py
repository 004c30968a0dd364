"""Reads SciPy and BCOO matrices."""

from __future__ import annotations

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs.padding import size_class

# A matrix within both is quicker, and more accurate, when dense.
_FEW_COLUMNS, _FEW_CELLS = 256, 2**24


def sparse_rows(matrix: Any) -> SparseRows:
    """A sparse matrix as a pytree, to pass through ``jit`` and ``grad``. It runs on the host.

    Direct calls and :func:`sweep` take SciPy and BCOO matrices as they are. Repeated entries are
    summed.

    Args:
        matrix: A SciPy or BCOO matrix.

    Returns:
        Rows with ``shape``, ``T``, ``toarray()``, and ``@`` with a dense vector or matrix.

    Example:
        >>> import scipy.sparse
        >>> x = jaxtl.sparse_rows(scipy.sparse.csr_array([[0, 2, 0], [1, 0, 3]]))
        >>> jax.jit(lambda x, w: x.T @ (x @ w))(x, jnp.ones(3)).tolist()
        [4.0, 4.0, 12.0]
    """
    if not is_sparse(matrix):
        raise TypeError(f"matrix is a {type(matrix).__name__}; pass a SciPy or BCOO matrix.")
    found = as_rows("matrix", matrix)
    return found if is_traced(found) else jax.tree.map(_on_device, found)


def _on_device(array: Any) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jax.device_put(array)


def is_sparse(value: Any) -> bool:
    """Whether it is a sparse matrix of any kind."""
    return isinstance(value, SparseRows) or is_scipy(value) or _is_jax_sparse(value)


def is_scipy(value: Any) -> bool:
    """Whether it is a SciPy sparse matrix. There is none unless the user has imported that."""
    module = sys.modules.get("scipy.sparse")
    return bool(module and module.issparse(value))


def _is_jax_sparse(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ()))


def stays_sparse(value: Any) -> bool:
    """Whether it is one that is worth keeping so."""
    if not is_sparse(value) or len(value.shape) != 2:
        return False
    return bool(value.shape[1] > _FEW_COLUMNS or math.prod(value.shape) > _FEW_CELLS)


def as_rows(name: str, matrix: Any) -> SparseRows:
    """From any sparse matrix, or a concrete dense one. The values are not checked."""
    if isinstance(matrix, SparseRows):
        return matrix
    csr = as_scipy(name, matrix)
    if csr.ndim != 2 or not math.prod(csr.shape):
        raise ValueError(f"{name} has shape {csr.shape}; pass at least one row and one column.")
    if csr.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {csr.dtype}, not real numbers; convert it.")
    if max(*csr.shape, csr.nnz) >= 2**30:
        raise ValueError(f"{name} has 2**30 rows, columns or entries, or more; pass fewer.")
    (n, d), count = csr.shape, csr.nnz
    places = type(csr)((np.arange(count), csr.indices, csr.indptr), (n, d))
    by_column, extra = places.tocsc(), (0, size_class(count + 1, fine=True) - count)
    rows = np.repeat(np.arange(n, dtype=np.int32), np.diff(places.indptr))
    filled = (
        size_class(len(np.flatnonzero(np.diff(v.indptr))) + 1, True) for v in (places, by_column)
    )
    with np.errstate(over="ignore"):  # A fit's check reports it.
        data = csr.data.astype(jnp.result_type(float))
    entries: Any = {
        "data": np.pad(data, extra),
        "_rows": np.pad(rows, extra, constant_values=n - 1),
        "_columns": np.pad(places.indices.astype(np.int32), extra, constant_values=d - 1),
        "_by_column": np.append(by_column.data, count + np.arange(extra[1])).astype(np.int32),
    }
    return SparseRows(shape=(n, d), **entries, _filled=(next(filled), min(next(filled), d)))


def as_scipy(name: str, matrix: Any) -> Any:
    """A CSR array with no repeated entry. The matrix itself is left as it is."""
    import scipy.sparse

    if is_traced(matrix):
        raise TypeError(
            f"{name} is traced; convert it with jaxtl.sparse_rows outside jit and grad."
        )
    if isinstance(matrix, SparseRows):
        entries = jax.device_get((matrix.data, (matrix._rows, matrix._columns)))
        matrix = scipy.sparse.coo_array(entries, matrix.shape)
    elif _is_jax_sparse(matrix):
        matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        matrix = matrix.update_layout(n_batch=0, n_dense=0) if matrix.data.ndim > 1 else matrix
        data, places = jax.device_get((matrix.data, matrix.indices))
        real = (places < np.array([matrix.shape])).all(axis=1)  # The others are padding.
        data = data if data.dtype.kind == "c" else data.astype(float)
        matrix = scipy.sparse.coo_array((data[real], (*places[real].T,)), matrix.shape)
    if matrix.dtype.kind in "iu" or matrix.dtype == np.float16:  # Sums of repeats might overflow.
        entries = (
            matrix.tocoo() if is_sparse(matrix) else scipy.sparse.coo_array(np.float64(matrix))
        )
        matrix = scipy.sparse.coo_array((entries.data.astype(float), entries.coords), matrix.shape)
    csr = scipy.sparse.csr_array(matrix)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def filled_columns(csr: Any, share: float = 1.0) -> np.ndarray:
    """The places of the columns that are not zero in that share of the rows, or more."""
    counts = np.bincount(csr.indices, csr.data != 0, csr.shape[1])
    return np.flatnonzero(counts >= share * csr.shape[0])


def less(csr: Any, origin: Any) -> Any:
    """Less a row that is mostly zero, at the matrix's own precision."""
    ones = type(csr)(np.ones((csr.shape[0], 1)))
    return csr - ones @ type(csr)(np.asarray(origin, float)[None])


def like(rows: Any, given: Any) -> Any:
    """A result in the kind of matrix that was given."""
    if isinstance(given, SparseRows) or is_traced(rows):
        return sparse_rows(rows)
    csr = as_scipy("", rows)
    csr.eliminate_zeros()
    return type(given).from_scipy_sparse(csr) if _is_jax_sparse(given) else csr
