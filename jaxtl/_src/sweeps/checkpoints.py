"""Keeps a sweep's finished parts in a folder, one file each.

A file's name holds hashes of the data, the grid and the function, and then the part's place: its
static combination, and its span of the axis that is cut. So no index could be damaged,
another sweep's files are known without being opened, and a run may resume with other parts.
"""

import collections
import os
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.archives import DRAFT, SIGNS_OF_DAMAGE, read_archive, write_archive
from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import is_result
from jaxtl._src.running import fingerprints
from jaxtl._src.running.fingerprints import Fingerprint

_NAME = re.compile(r"(\w{32})-(\w{32})-(\w{32})-(\d+)-(\d+)-(\d+)\.npz")


class Store(NamedTuple):
    """The parts of one static combination."""

    prefix: Path
    spans: list[range]  # Those that the folder held at the start.

    def read(self, span: range, like: Any, axis: int | None) -> Any:
        """A span of ``axis``, padded to the shapes of ``like``; ``None`` if any is lacking."""
        shapes, structure = jax.tree.flatten(like)
        cells: dict[int, tuple[np.ndarray, ...]] = {}
        for kept in self.spans:
            if kept.start < span.stop and span.start < kept.stop:
                cells |= zip(kept, self._cells(kept, len(shapes)), strict=False)
        if not cells.keys() >= set(span):
            return None
        columns = zip(*(cells[i] for i in span), strict=True)
        leaves = [_from_bytes(np.stack(v), s, axis) for v, s in zip(columns, shapes, strict=True)]
        return jax.tree.unflatten(structure, leaves)

    def write(self, span: range, value: Any, axis: int | None) -> None:
        """Writes a part less its padding, whole or not at all."""
        leaves = jax.tree.leaves(value)
        arrays = {str(i): _as_bytes(leaf, axis)[: len(span)] for i, leaf in enumerate(leaves)}
        write_archive(self._path(span), arrays | {"name": np.array(self._path(span).name)})

    def _cells(self, span: range, count: int) -> list[tuple[np.ndarray, ...]]:
        """Each place's bytes of every leaf; none if the file is damaged."""
        try:
            with (path := self._path(span)).open("rb") as file:
                arrays = read_archive(file)
            if arrays["name"].item() == path.name:
                return list(zip(*(arrays[str(i)] for i in range(count)), strict=True))
        except SIGNS_OF_DAMAGE:
            pass
        return []

    def _path(self, span: range) -> Path:
        return Path(f"{self.prefix}-{span.start}-{span.stop}.npz")


def read_folder(checkpoint: Any, devices: tuple[Any, ...] | None) -> Path | None:
    """Makes the folder, and checks that it can be written."""
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint is {shown(checkpoint)}; pass the path of a folder.")
    if any(device.process_index != jax.process_index() for device in devices or ()):
        raise ValueError("checkpoint does not work across processes; give each its own sweep.")
    folder = Path(checkpoint).resolve()
    try:
        folder.mkdir(exist_ok=True)
        write_archive(trial := folder / f".{uuid.uuid4().hex}{DRAFT}", {})
        trial.unlink()
    except OSError as error:
        raise type(error)(
            f"checkpoint is {str(checkpoint)!r}, which cannot be written ({error.strerror}); use a "
            "folder, or a new name inside one."
        ) from None
    return folder


def open_stores(folder: Path, data: Any, grid: Any, functions: list[Fingerprint]) -> list[Store]:
    """One for each static combination. The folder must hold nothing of any other sweep."""
    # What only prints cannot change a result.
    if hidden := sorted({k for f in functions for k, _ in f.hidden if not k.startswith("debug")}):
        raise ValueError(
            f"checkpoint cannot vouch for fn, whose {hidden[0]} runs Python code that could change "
            "between runs unseen; pass its results in as data, or leave out checkpoint."
        )
    grid = jax.tree.map(lambda v: v._for_saving() if is_result(v) else v, grid, is_leaf=is_result)
    own = {
        "data": _of_tree(data),
        "grid or chunk": _of_tree(grid),
        "function": fingerprints.digest([f.text for f in functions]),
    }
    spans = collections.defaultdict[int, list[range]](list)
    for file in folder.iterdir():
        if file.name.startswith("."):
            continue
        if not (match := _NAME.fullmatch(file.name)):
            raise ValueError(
                f"checkpoint {str(folder)!r} holds {file.name!r}; pass a folder of its own."
            )
        if other := [k for k, v in zip(own, match.groups(), strict=False) if own[k] != v]:
            raise ValueError(
                f"checkpoint {str(folder)!r} is from a sweep with different {other[0]}; pass "
                "another folder, or delete this one."
            )
        combination, start, stop = map(int, match.groups()[len(own) :])
        spans[combination].append(range(start, stop))
    prefix = "-".join(own.values())
    return [Store(folder / f"{prefix}-{i}", spans[i]) for i in range(len(functions))]


def _of_tree(tree: Any) -> str:
    leaves, structure = jax.tree.flatten(tree)
    described = re.sub(r" at 0x[0-9a-f]+", "", repr(structure))
    return fingerprints.digest(described, *map(fingerprints.of_array, leaves))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_bytes(leaf: jax.Array, axis: int | None) -> np.ndarray:
    """A row for each place along the axis, or with none a single row."""
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    array = array[None] if axis is None else np.moveaxis(array, axis, 0)
    return np.frombuffer(array.tobytes(), np.uint8).reshape(len(array), array[0].nbytes)


def _from_bytes(raw: np.ndarray, like: Any, axis: int | None) -> jax.Array:
    plain = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
    rest = [size for i, size in enumerate(plain.shape) if i != axis]
    array = raw.view(plain.dtype).reshape(len(raw), *rest)
    if axis is None:
        array = array[0]
    else:
        array = np.moveaxis(array.take(range(like.shape[axis]), 0, mode="clip"), 0, axis)
    found = jax.device_put(array)
    return jax.random.wrap_key_data(found, dtype=like.dtype) if _is_key(like) else found
