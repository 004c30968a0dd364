"""Writes an ``.npz`` whole or not at all, and reads one only if its checksums hold."""

import lzma
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

# A flipped bit can also make an entry seem encrypted or compressed.
SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(AttributeError, LookupError, TypeError, ValueError),
)
DRAFT = ".tmp"


def write_archive(target: Path, arrays: Mapping[str, Any]) -> None:
    """Writes beside the target and then renames, keeping any old file's permissions."""
    draft = target.with_name(f".{uuid.uuid4().hex}{DRAFT}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:  # It would name the draft, or on a full disk nothing.
        raise type(error)(error.errno, error.strerror or str(error), str(target)) from None
    finally:
        draft.unlink(missing_ok=True)


def read_archive(file: Any) -> dict[str, np.ndarray]:
    """An open file's arrays. Damage raises one of ``SIGNS_OF_DAMAGE``."""
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        # NumPy stops where a header says that its array ends, before any checksum is read.
        if damaged := cast(zipfile.ZipFile, archive.zip).testzip():
            raise zipfile.BadZipFile(damaged)
        return dict(archive)
