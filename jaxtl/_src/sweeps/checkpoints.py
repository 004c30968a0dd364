"""Keeps a sweep's finished parts in a folder, one file each.

A file's name holds hashes of the data, the grid and the function, and then the part's place. So
there is no index that could be damaged, and another sweep's files are known without being opened.
"""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.archives import DRAFT, SIGNS_OF_DAMAGE, read_archive, write_archive
from jaxtl._src.base.results import is_result
from jaxtl._src.running import fingerprints
from jaxtl._src.running.fingerprints import Fingerprint

_NAME = re.compile(r"(\w{32})-(\w{32})-(\w{32})-\d+-\d+\.npz")
_FIRST_FORM = re.compile(r"(\w{12}-){3}\d+-\d+\.npz")


class Store(NamedTuple):
    """The parts of one static combination."""

    prefix: Path

    def read(self, index: int, like: Any) -> Any:
        """A part with the shapes of ``like``; ``None`` if it is absent or damaged."""
        shapes, structure = jax.tree.flatten(like)
        try:
            with (path := self._path(index)).open("rb") as file:
                arrays = read_archive(file)
            if arrays["name"].item() != path.name:
                return None
            leaves = [_from_bytes(arrays[str(i)], shape) for i, shape in enumerate(shapes)]
        except SIGNS_OF_DAMAGE:
            return None
        return jax.tree.unflatten(structure, leaves)

    def write(self, index: int, value: Any) -> None:
        """Writes a part, whole or not at all."""
        arrays = {str(i): _as_bytes(leaf) for i, leaf in enumerate(jax.tree.leaves(value))}
        write_archive(self._path(index), arrays | {"name": np.array(self._path(index).name)})

    def _path(self, index: int) -> Path:
        return Path(f"{self.prefix}-{index}.npz")


def read_folder(checkpoint: Any, devices: tuple[Any, ...] | None) -> Path | None:
    """Makes the folder, and checks that it can be written."""
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint is {checkpoint!r}; pass the path of a folder.")
    if any(device.process_index != jax.process_index() for device in devices or ()):
        raise ValueError("checkpoint does not work across processes; give each its own sweep.")
    folder = Path(checkpoint).resolve()
    try:
        folder.mkdir(exist_ok=True)
        write_archive(trial := folder / f".{os.getpid()}{DRAFT}", {})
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
    for file in folder.iterdir():
        if file.name.startswith("."):
            continue
        if _FIRST_FORM.fullmatch(file.name):
            raise ValueError(
                f"checkpoint {str(folder)!r} was written by an earlier jaxtl, which could store a "
                "function's old results under its edited form; pass another folder, or delete it."
            )
        if not (match := _NAME.fullmatch(file.name)):
            raise ValueError(
                f"checkpoint {str(folder)!r} holds {file.name!r}; pass a folder of its own."
            )
        if other := [k for k, v in zip(own, match.groups(), strict=True) if own[k] != v]:
            raise ValueError(
                f"checkpoint {str(folder)!r} is from a sweep with different {other[0]}; pass "
                "another folder, or delete this one."
            )
    return [Store(folder / "-".join([*own.values(), str(i)])) for i in range(len(functions))]


def _of_tree(tree: Any) -> str:
    leaves, structure = jax.tree.flatten(tree)
    described = re.sub(r" at 0x[0-9a-f]+", "", repr(structure))
    return fingerprints.digest(described, *map(fingerprints.of_array, leaves))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_bytes(leaf: jax.Array) -> np.ndarray:
    return np.frombuffer(
        np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf).tobytes(), np.uint8
    )


def _from_bytes(raw: np.ndarray, like: Any) -> jax.Array:
    if _is_key(like):
        return jax.random.wrap_key_data(
            jnp.asarray(raw.view(np.uint32).reshape(*like.shape, -1)), dtype=like.dtype
        )
    return jax.device_put(raw.view(like.dtype).reshape(like.shape))
