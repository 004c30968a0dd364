"""Saves results as one ``.npz`` of arrays with a JSON manifest, and reads them without pickle.

In format 1, the array ``manifest`` holds ``{"format": "jaxtl", "version": 1, "root": node}``. A
node is a JSON scalar, or an object whose ``kind`` is array, key, list, tuple, dict, namedtuple or
result. A result is stored under its class's name, with every field, so renaming either needs a new
version and a migration.
"""

import collections
import json
import os
import sys
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.core.results import TYPES, Result
from jaxtl._src.core.tracing import is_traced

_FORMAT, _VERSION = "jaxtl", 1


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Writes a result to one file, at exactly ``path``. If that fails, any old file stays whole.

    Args:
        path: By convention it ends in ``.npz``.
        result: Any jaxtl result, batched or not, or dicts, lists and tuples of results and arrays.
            A Flax or Equinox model inside it is refused: those have their own formats.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxtl.save(f"{folder}/line.npz", jaxtl.fit_iwls([0.0, 1.0], [1.0, 3.0]))
        ...     round(jaxtl.load(f"{folder}/line.npz").predict([2.0]).item(), 3)
        5.0
    """
    target = _check_path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is {str(path)!r}, but its folder does not exist; create it.")
    arrays: dict[str, Any] = {}
    manifest = {"format": _FORMAT, "version": _VERSION, "root": _encode(result, arrays, "result")}
    arrays["manifest"] = np.bytes_(json.dumps(manifest))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what :func:`save` wrote, in this or any earlier version of jaxtl.

    Args:
        path: The file. Reading it runs no code from it, and imports nothing.
    """
    with _check_path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            manifest = json.loads(arrays["manifest"].item())
            if manifest["format"] != _FORMAT:
                raise KeyError(_FORMAT)
            if manifest["version"] <= _VERSION:
                return _decode(manifest["root"], arrays)
        except OverflowError as error:
            raise ValueError(
                f"{path} holds {error} arrays, which would lose digits; first call "
                "jax.config.update('jax_enable_x64', True)."
            ) from None
        except (zipfile.BadZipFile, EOFError, LookupError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a jaxtl file ({error!r}); pass a whole file "
                "that jaxtl.save wrote."
            ) from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, which is newer than this jaxtl's "
        f"{_VERSION}; upgrade jaxtl."
    )


def _check_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; pass a file name, before any result.")
    return Path(path)


def _encode(node: Any, arrays: dict[str, Any], where: str) -> Any:
    def fields(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode(value, arrays, f"{where}.{name}") for name, value in items.items()}

    def items(values: Any) -> list[Any]:
        return [_encode(value, arrays, f"{where}[{i}]") for i, value in enumerate(values)]

    kind = type(node)
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _encode_array(node, arrays, where)
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if kind in (list, tuple):
        return {"kind": kind.__name__, "items": items(node)}
    if kind is dict:
        return {"kind": "dict", "keys": items(node), "items": items(node.values())}
    if isinstance(node, Result) and TYPES.get(kind.__name__) is kind:
        return {"kind": "result", "type": kind.__name__, "fields": fields(vars(node))}
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        names = {"module": kind.__module__, "type": kind.__name__}
        return {"kind": "namedtuple", **names, "fields": fields(node._asdict())}
    raise TypeError(
        f"{where} is a {kind.__name__}, which cannot be saved without pickle; put "
        "jax.tree.leaves of it in its place, or save it with its own library."
    )


def _encode_array(array: Any, arrays: dict[str, Any], where: str) -> dict[str, Any]:
    if is_traced(array):
        raise TypeError(f"{where} is traced; return it from jit, vmap or sweep, and save it then.")
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _encode_array(jax.random.key_data(array), arrays, where)
        return {"kind": "key", "impl": str(jax.random.key_impl(array)), "data": data}
    if array.dtype.hasobject:
        raise TypeError(f"{where} holds Python objects, which need pickle; convert it with astype.")
    arrays[name := str(len(arrays))] = np.asarray(array)
    # NumPy writes a type such as bfloat16 as plain bytes, so the manifest names it.
    dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
    return {"kind": "array", "name": name, "dtype": dtype, "jax": isinstance(array, jax.Array)}


def _decode(node: Any, arrays: Mapping[str, Any]) -> Any:
    if not isinstance(node, dict):
        return node
    items = [_decode(item, arrays) for item in node.get("items", ())]
    fields = {name: _decode(value, arrays) for name, value in dict(node.get("fields", ())).items()}
    match node["kind"]:
        case "array":
            array = arrays[node["name"]].view(node["dtype"])
            return _on_device(array) if node["jax"] else array
        case "key":
            return jax.random.wrap_key_data(_decode(node["data"], arrays), impl=node["impl"])
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(zip([_decode(key, arrays) for key in node["keys"]], items, strict=True))
        case "result":
            return TYPES[node["type"]](**fields)
        case "namedtuple":
            return _named_tuple(node["module"], node["type"], fields)
    raise KeyError(node["kind"])


def _on_device(array: np.ndarray) -> jax.Array:
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrowed.dtype != array.dtype and not np.array_equal(narrowed, array, equal_nan=True):
        raise OverflowError(array.dtype)
    return jnp.asarray(narrowed)


def _named_tuple(module: str, name: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    """The original class, such as an optax state, if it is imported; or else one like it."""
    kind: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(kind, type) or getattr(kind, "_fields", None) != tuple(fields):
        return collections.namedtuple(name, fields)(**fields)
    return tuple.__new__(kind, fields.values())
