"""Checks on settings and per-row arguments; tables of features are in ``tables``.

Each check returns its argument in the working float type. A bad concrete value raises. A bad
traced value is marked, by not being finite, and the boundary carries that mark to the result.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxtl._src.base import rows
from jaxtl._src.base.floats import default_tolerance
from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import over_batch
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import frames, sharded, sparse
from jaxtl._src.running.cores import core, is_direct
from jaxtl._src.running.devices import fetch, is_resident

# A caller passes any array or table, and a declared method gets what its reader made of that. For
# an ``OrDefault``, such as a key or a tolerance, the reader turns ``None`` into the default.
if TYPE_CHECKING:
    ArrayLike: TypeAlias = Any
    OrDefault: TypeAlias = Any
else:
    ArrayLike = npt.ArrayLike | jax.Array
    OrDefault = ArrayLike | None

_MAX_DENSIFIED_ENTRIES = 250_000_000
_NOT_NUMBERS = str, bytes, np.datetime64, np.timedelta64  # Though NumPy would convert them.
_REAL = "bool", "integral", "real floating"
_KEYS = "threefry2x32"
_TO_NUMBERS = "encode it as numbers, as with jaxtl.fit_table_encoder"
ENCODE = "convert labels with jaxtl.encode_labels"


def stays_on_device(value: Any) -> bool:
    """Whether a direct call leaves it where it is. Inside ``jit`` it is a constant to be read."""
    return is_resident(value) and is_direct()


def off_host(*trees: Any) -> bool:
    """Whether any leaf is traced or on an accelerator, so that a core must do what NumPy would."""
    return is_traced(trees) or any(map(stays_on_device, jax.tree.leaves(trees)))


def numeric(name: str, value: Any, fix: str = _TO_NUMBERS, *, stay: bool = False) -> Any:
    """Returns a tracer or a NumPy array of real numbers, not yet narrowed to the working type.

    With ``stay``, an array on an accelerator is left there, for checks that work there too.
    """
    sharded.refuse(name, value)
    if sparse.is_sparse(value):
        if math.prod(value.shape) > _MAX_DENSIFIED_ENTRIES:
            raise ValueError(
                f"{name} is sparse with shape {value.shape}, and this function takes only dense "
                f"rows, of up to {_MAX_DENSIFIED_ENTRIES:,} entries; reduce the columns first, or "
                "use a linear fit or a cosine knn_graph, which take sparse rows."
            )
        value = (value if isinstance(value, SparseRows) else sparse.as_scipy(name, value)).toarray()
    if is_traced(value):
        return jnp.asarray(value)
    if isinstance(value, jax.Array):
        if stay and stays_on_device(value) and jnp.isdtype(value.dtype, _REAL):
            return value
        value = fetch(value)
    if value is None:
        raise TypeError(f"{name} is None; pass numbers.")
    if (from_frame := frames.to_numbers(name, value, fix)) is not None:
        return from_frame
    try:
        if isinstance(value, list | tuple) and any(map(np.ma.is_masked, value)):
            value = np.ma.array(value)
        if np.ma.is_masked(value):
            value = value.astype(np.result_type(value.dtype, np.float32)).filled(np.nan)
        array = np.asarray(value)
        if array.dtype.kind == "O" and any(isinstance(v, _NOT_NUMBERS) for v in array.flat):
            raise ValueError("it holds text or times")
        if array.dtype.kind in "OV":
            if array.dtype.kind == "O":  # pandas' NA is neither equal to itself nor a float.
                array = np.where(np.vectorize(frames.is_missing, [bool])(array), np.nan, array)
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not numeric ({error!s:.120}); {fix}.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {array.dtype}, not real numbers; {fix}.")
    return array


def require(
    name: str,
    array: Any,
    ok: Callable[[Any], Any],
    fix: str,
    mask: jax.Array | None = None,
    columns: Sequence[str] | None = None,
) -> Any:
    """Requires ``ok(array)`` of every entry outside the masked rows, which become zero."""
    if is_traced(array, mask):
        return _marked(array, mask, ok)
    if stays_on_device(array):
        checked, sound = _checked(array, mask, ok=ok)
        if fetch(sound):
            return checked
        array = fetch(array)  # For the message.
    good = ok(array)
    if mask is not None:
        keep = np.asarray(mask).reshape(-1, *[1] * (array.ndim - 1))
        good = good | ~keep
        array = np.where(keep, array, 0)
    if not np.all(good):
        index = tuple(np.argwhere(~np.asarray(good))[0])
        place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
        place += f" ({columns[index[1]]!r})" if columns else ""
        found = f"has {array[index]:g} at {place}" if index else f"is {array:g}"
        raise ValueError(f"{name} {found}; {fix}.")
    return array


def _marked(array: jax.Array, mask: jax.Array | None, ok: Callable[[Any], Any]) -> jax.Array:
    array = rows.masked(jnp.asarray(array, float), mask)
    # A product, since selecting NaN would leave a gradient of zero. Infinity is its own mark.
    return array if ok is is_finite else array * jnp.where(ok(array), 1.0, jnp.nan)


@core
def _checked(
    array: jax.Array, mask: jax.Array | None, *, ok: Callable[[Any], Any]
) -> tuple[jax.Array, jax.Array]:
    marked = _marked(array, mask, ok)
    return marked, jnp.isfinite(marked).all()


@dataclasses.dataclass(frozen=True)
class _Range:
    """Tests for finite values from zero, which ``positive`` excludes, to ``high``."""

    high: float = math.inf
    positive: bool = False

    def __call__(self, v: Any) -> Any:
        below = v < math.inf if self.high == math.inf else v <= self.high
        return below & (v > 0 if self.positive else v >= 0)


def narrow(array: Any) -> Any:
    """Casts to the working float type, keeping a concrete array on the host to be checked."""
    with np.errstate(over="ignore"):  # The finiteness check that follows reports it.
        return array.astype(jnp.result_type(float), copy=False)


def is_finite(array: Any) -> Any:
    """``isfinite`` that stays concrete for a NumPy array, even inside ``jit``."""
    return jnp.isfinite(array) if is_traced(array) else np.isfinite(array)


def finite(
    name: str, array: Any, mask: jax.Array | None = None, columns: Sequence[str] | None = None
) -> jax.Array:
    """Requires finite entries outside the masked rows."""
    fix = "every value must be finite, so fill it or drop that row"
    return require(name, narrow(array), is_finite, fix, mask, columns)


def same_rows(name: str, array: Any, num_rows: int) -> None:
    """Requires one entry for each row of the data."""
    if array.shape[:1] != (num_rows,):
        raise ValueError(
            f"{name} has shape {array.shape} but the data has {num_rows} rows; "
            "pass one entry for each row."
        )


def vector(name: str, array: Any, num_rows: int | None = None) -> Any:
    """Requires shape ``(n,)`` or ``(n, 1)``, and returns ``(n,)``."""
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} has shape {array.shape}; pass one number a row, shape (n,).")
    if num_rows is not None:
        same_rows(name, array, num_rows)
    if array.size == 0:
        raise ValueError(f"{name} is empty; pass at least one value.")
    return array.reshape(-1)


def flags(name: str, value: ArrayLike, num_rows: int | None, meaning: str) -> jax.Array:
    """Checks a boolean for each row, one at least of which must be True."""
    array = vector(name, numeric(name, value), num_rows)
    if array.dtype != bool:
        raise TypeError(f"{name} has dtype {array.dtype}; pass booleans, True for rows {meaning}.")
    if not is_traced(array) and not array.any():
        raise ValueError(f"{name} is False for every row; pass at least one row {meaning}.")
    return array


def weights(
    name: str,
    value: ArrayLike,
    num_rows: int | None = None,
    mask: jax.Array | None = None,
    *,
    allow_all_zero: bool = False,
) -> jax.Array:
    """Checks non-negative row weights. Masked rows get zero."""
    array = narrow(vector(name, numeric(name, value, stay=True), num_rows))
    array = require(name, array, _Range(), "pass finite, non-negative values", mask)
    if allow_all_zero:
        return array
    if is_traced(array):
        return _marked(array, None, jnp.sum)
    if not fetch(array.any()):
        raise ValueError(f"{name} is zero for every row in use; give some row a positive value.")
    return array


def class_ids(name: str, array: Any, num_classes: int, mask: jax.Array | None) -> jax.Array:
    """Requires ids in ``0..num_classes-1``. They stay floats, so that NaN can mark a bad one."""
    fix = f"class ids must be whole numbers from 0 to {num_classes - 1}, so {ENCODE}"
    return require(name, narrow(array), partial(_is_index, size=num_classes), fix, mask)


def _is_index(ids: Any, size: int) -> Any:
    return (ids >= 0) & (ids < size) & (ids == ids.round())


def indices(name: str, array: Any, size: int, what: str, mask: jax.Array | None = None) -> Any:
    """Requires whole numbers from 0 to ``size - 1``, as integers. A bad traced one becomes -1."""
    if not is_traced(array, mask):
        fix = f"{what} must be whole numbers from 0 to {size - 1}"
        return require(name, array.astype(float), partial(_is_index, size=size), fix, mask).astype(
            np.int32
        )
    ids = jnp.asarray(array, float if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
    ids = rows.masked(ids, mask)
    return jnp.where(_is_index(ids, size), ids, -1).astype(jnp.int32)


def in_range(name: str, array: Any, high: float = math.inf, *, positive: bool = False) -> jax.Array:
    """Requires finite values from zero, which ``positive`` excludes, to ``high``."""
    bounds = f"in [0, {high:g}]" if high < math.inf else "above 0" if positive else "of 0 or more"
    return require(name, narrow(array), _Range(high, positive), f"pass a finite value {bounds}")


def setting(
    name: str, value: ArrayLike, high: float = math.inf, *, positive: bool = False
) -> jax.Array:
    """Checks one real-valued setting."""
    array = numeric(name, value)
    if array.ndim:
        raise ValueError(
            f"{name} has shape {array.shape}; pass one number, or try several with jaxtl.sweep."
        )
    return in_range(name, array, high, positive=positive)


def fraction(name: str, value: ArrayLike) -> jax.Array:
    """Checks a setting that lies strictly between 0 and 1."""
    array = numeric(name, value)
    if not array.ndim:
        array = require(name, narrow(array), lambda v: (v > 0) & (v < 1), "pass a value in (0, 1)")
    return setting(name, array)


def tolerance(name: str, value: ArrayLike | None, power: float = 1) -> jax.Array:
    """Checks a solver's tolerance. ``None`` is a power of the one that suits the float type."""
    return setting(name, default_tolerance() ** power if value is None else value, positive=True)


def setting_grid(name: str, value: ArrayLike, high: float = math.inf) -> jax.Array:
    """Checks the candidates for a real-valued setting; one number is a grid of one."""
    array = numeric(name, value)
    return in_range(name, vector(name, array if array.ndim else array[None]), high)


def class_shares(name: str, value: ArrayLike, num_classes: int) -> jax.Array:
    """Checks one share for each class."""
    array = numeric(name, value)
    if array.shape != (num_classes,):
        raise ValueError(
            f"{name} has shape {array.shape}; pass a share for each of {num_classes} classes."
        )
    total = (shares := in_range(name, array)).sum(keepdims=True).reshape(())
    return shares / require(
        f"{name}'s sum", total, lambda v: abs(v - 1) <= 0.02, "pass shares that sum to 1"
    )


def static(name: str, value: Any) -> None:
    """Refuses a tracer for a setting that fixes the program's shape."""
    if is_traced(value):
        raise TypeError(
            f"{name} is static, so it cannot be traced or be a sweep axis; "
            "pass a Python value, and loop to try several."
        )


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Checks a static integer."""
    static(name, value)
    number = np.asarray(value).item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"{name} is {shown(value)}; pass an integer.")
    if int(number) < minimum:
        raise ValueError(f"{name} is {number}; pass at least {minimum}.")
    return int(number)


def flag(name: str, value: Any) -> bool:
    """Checks a static boolean."""
    static(name, value)
    if np.asarray(value).dtype != bool or np.ndim(value):
        raise TypeError(f"{name} is {shown(value)}; pass True or False.")
    return bool(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    """Checks a setting that is one of a few words."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {shown(value)}; pass one of {options}.")
    return value


def key(value: Any) -> jax.Array:
    """Checks one random key. ``None`` is a fixed seed."""
    if value is None:
        value = np.zeros(2, np.uint32)  # The data of jax.random.key(0), which would compile.
    if isinstance(value, jax.Array | np.ndarray):
        if value.dtype == np.uint32 and value.shape in ((2,), (4,)):
            value = jax.random.wrap_key_data(
                jax.device_put(value), impl=_KEYS if len(value) == 2 else "rbg"
            )
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and value.shape == ():
            return batchable(value)
    raise TypeError(f"key is {shown(value)}; pass one key, such as jax.random.key(0).")


def host_rng(key: jax.Array) -> np.random.Generator:
    """A NumPy generator that a checked key seeds."""
    return np.random.default_rng(fetch(jax.random.key_data(key)))


def batchable(keys: Any) -> jax.Array:
    """Converts ``rbg`` keys, whose draws would depend on the batch and on the padded size."""
    if "rbg" not in str(keys.dtype):
        return keys

    def convert(words: jax.Array) -> jax.Array:
        first = jax.random.wrap_key_data(words[:2], impl=_KEYS)
        return jax.random.fold_in(jax.random.fold_in(first, words[2]), words[3])

    return over_batch(convert, keys.ndim)(jax.random.key_data(keys))
