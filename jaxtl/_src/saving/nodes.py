"""Turns a result into a tree of JSON nodes beside a dict of arrays, and back.

A node is a JSON scalar, or an object whose ``kind`` is array, key, list, tuple, dict, OrderedDict,
namedtuple, module or result. A result is stored under its tag, so its class may move or be renamed.
Its fields are stored without any leading underscore; to add, drop or rename one needs a new version
and a migration.
"""

import collections
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import OWN_TAGS, TYPES, Result
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.saving import modules
from jaxtl._src.saving.modules import Templates, UnknownResultError


def encode(node: Any, arrays: dict[str, Any], where: str, keep_rows: bool) -> Any:
    """The node for a value, whose arrays are added to ``arrays``. Errors call it ``where``."""

    def fields(items: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: encode(value, arrays, f"{where}.{name}", keep_rows)
            for name, value in items.items()
        }

    def items(values: Any) -> list[Any]:
        return [encode(value, arrays, f"{where}[{i}]", keep_rows) for i, value in enumerate(values)]

    kind = type(node)
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _encode_array(node, arrays, where)
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if kind in (list, tuple):
        return {"kind": kind.__name__, "items": items(node)}
    if kind in (dict, collections.OrderedDict):
        return {"kind": kind.__name__, "keys": items(node), "items": items(node.values())}
    if isinstance(node, Result) and (reason := node._unsavable()):
        raise TypeError(f"{where} {reason}.")
    if isinstance(node, Result) and node._tag:
        node = (node if keep_rows else node._without_rows())._for_saving()
        stored = {key: getattr(node, name) for key, name in _field_names(kind).items()}
        return {"kind": "result", "tag": node._tag, "fields": fields(stored)}
    if modules.is_module(node):
        leaves = modules.by_path(node)
        return {"kind": "module", "type": kind.__name__, "fields": fields(leaves)}
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        names = tuple_names(kind.__module__, kind.__name__)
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
    if np.ma.is_masked(array):
        raise TypeError(f"{where} is a masked array; save its data and its mask apart.")
    if array.dtype.names:
        raise TypeError(f"{where} is a structured array; save its fields apart.")
    if array.dtype.hasobject:
        raise TypeError(f"{where} holds Python objects, which need pickle; convert it with astype.")
    arrays[name := str(len(arrays))] = np.asarray(array)
    # NumPy writes a type such as bfloat16 as plain bytes, so the manifest names it.
    dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
    return {"kind": "array", "name": name, "dtype": dtype, "jax": isinstance(array, jax.Array)}


def decode(node: Any, arrays: Mapping[str, Any], like: Templates) -> Any:
    """The value that a node of the current version stands for."""
    if not isinstance(node, dict):
        return node
    items = [decode(item, arrays, like) for item in node.get("items", ())]
    fields = {
        name: decode(value, arrays, like) for name, value in dict(node.get("fields", ())).items()
    }
    match node["kind"]:
        case "array":
            array = arrays[node["name"]].view(node["dtype"])
            return _on_device(array) if node["jax"] else array
        case "key":
            return jax.random.wrap_key_data(decode(node["data"], arrays, like), impl=node["impl"])
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "dict" | "OrderedDict":
            pairs = zip([decode(key, arrays, like) for key in node["keys"]], items, strict=True)
            return dict(pairs) if node["kind"] == "dict" else collections.OrderedDict(pairs)
        case "result":
            return _result(node["tag"], fields)
        case "module":
            return like.filled(node["type"], fields)
        case "namedtuple":
            return _named_tuple(node["package"], node["type"], fields)
    raise KeyError(node["kind"])


def _on_device(array: np.ndarray) -> jax.Array:
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrowed.dtype != array.dtype and not np.array_equal(narrowed, array, equal_nan=True):
        raise OverflowError(array.dtype)
    return jax.device_put(narrowed)


def _field_names(kind: Any) -> dict[str, str]:
    """Each field's name, under the key that it has in a file."""
    names = [field.name for field in dataclasses.fields(kind)]
    return {name if name.removeprefix("_") in names else name[1:]: name for name in names}


def _result(tag: str, fields: dict[str, Any]) -> Result:
    kinds = [k for k in TYPES.get(tag, {}).values() if _field_names(k).keys() == fields.keys()]
    if len(kinds) == 1:
        return kinds[0](**{name: fields[key] for key, name in _field_names(kinds[0]).items()})
    if tag.startswith(OWN_TAGS):
        raise KeyError(tag)
    fix = "give each its own tag" if kinds else "define or import that class before loading"
    raise UnknownResultError(
        f"a result tagged {tag!r} with fields {list(fields)}, and {len(kinds)} subclasses of "
        f"jaxtl.Result match it; {fix}"
    )


def tuple_names(module: str, name: str) -> dict[str, str]:
    """What a file calls a named tuple's class: only the public part of its path, which lasts."""
    return {"package": module.partition("._")[0], "type": name.lstrip("_")}


def _named_tuple(package: str, name: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    """The original class, such as an optax state, if it is imported; or else one like it."""
    for module in sorted(m for m in list(sys.modules) if f"{m}.".startswith(f"{package}.")):
        for spelling in (name, f"_{name}"):
            kind: Any = getattr(sys.modules[module], "__dict__", {}).get(spelling)
            if isinstance(kind, type) and getattr(kind, "_fields", None) == tuple(fields):
                return tuple.__new__(kind, fields.values())
    return collections.namedtuple(name, fields)(**fields)
