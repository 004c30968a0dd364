"""Saves results as one ``.npz`` of arrays with a JSON manifest, and reads them without pickle.

The array ``manifest`` holds ``{"format": "jaxtl", "version": number, "root": node}``.
"""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.archives import SIGNS_OF_DAMAGE, read_archive, write_archive
from jaxtl._src.inputs import checks
from jaxtl._src.saving.migrations import VERSION, migrate
from jaxtl._src.saving.modules import Templates, UnknownResultError
from jaxtl._src.saving.nodes import decode, encode

_FORMAT = "jaxtl"


def save(path: str | os.PathLike[str], result: Any, *, keep_rows: bool = False) -> None:
    """Writes a result to one file, at exactly ``path``. If that fails, any old file stays whole.

    Args:
        path: By convention it ends in ``.npz``.
        result: Any :class:`Result`, batched or not, or dicts, lists and tuples of them and arrays.
            Of a Flax NNX or Equinox module inside it, the arrays and numbers are saved.
        keep_rows: Whether to write the raw rows that an adapted fit's ``check`` needs, and the text
            of rare levels. Such a file is as private as the data.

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
    root = encode(result, arrays, "result", checks.flag("keep_rows", keep_rows))
    manifest = {"format": _FORMAT, "version": VERSION, "root": root}
    arrays["manifest"] = np.bytes_(json.dumps(manifest))
    try:
        decode(json.loads(arrays["manifest"].item())["root"], arrays, Templates(result))
    except (UnknownResultError, OverflowError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"result could not be loaded again, so it was not saved ({error})."
        ) from None
    write_archive(target, arrays)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads what :func:`save` wrote, in this or any earlier version of jaxtl.

    Args:
        path: The file. Reading it runs no code from it, and imports nothing, so define
            any :class:`Result` of your own first.
        like: For a file that holds Flax NNX or Equinox modules: one built the same way, or a tuple
            of them, in the order in which they were saved. Copies get the saved arrays and numbers.
    """
    with _check_path(path).open("rb") as file:
        try:
            arrays = read_archive(file)
            manifest = json.loads(arrays["manifest"].item())
            if manifest["format"] != _FORMAT or manifest["version"] < 1:
                raise KeyError(_FORMAT)
            if manifest["version"] <= VERSION:
                root = migrate(manifest["root"], manifest["version"], arrays)
                return decode(root, arrays, Templates(like))
        except UnknownResultError as error:
            raise ValueError(f"{path} holds {error}.") from None
        except OverflowError as error:
            raise ValueError(
                f"{path} holds {error} arrays, which would lose digits; first call "
                "jax.config.update('jax_enable_x64', True)."
            ) from None
        except jax.errors.JaxRuntimeError:  # The device is at fault, as when its memory is full.
            raise
        except SIGNS_OF_DAMAGE as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a jaxtl file ({error!r}); pass a whole file "
                "that jaxtl.save wrote."
            ) from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, which is newer than this jaxtl's "
        f"{VERSION}; upgrade jaxtl."
    )


def _check_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; pass a file name, before any result.")
    return Path(path)
