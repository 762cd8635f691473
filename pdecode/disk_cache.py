"""The folder in which pdecode keeps what it can rebuild: kernels, programs, measurements, primed tables and sketches.

An entry that is missing, damaged or cannot be written is simply made again.
"""

import contextlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from pdecode.filesystem import replacing

_OWNER_ONLY = 0o700


def cache_folder() -> Path:
    if chosen := os.environ.get("PDECODE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdecode"


def private_folder(name: str) -> Path:
    """Returns a folder in the cache that only its owner can enter, for copies of models and for compiled programs.

    The cache folder itself is left as it is, since the user may have named one that others share.
    """
    folder = cache_folder() / name
    with contextlib.suppress(FileExistsError):
        folder.mkdir(_OWNER_ONLY, parents=True)
    folder.chmod(_OWNER_ONLY)
    return folder


def own_file(folder: str, name: str) -> Path:
    """Returns the path of a file in a private folder, for one that holds code.

    Raises:
        OSError: It is missing, or someone else owns it or its folder, or may write to it.
    """
    path = private_folder(folder) / name
    for status in (path.parent.stat(), path.lstat()) if hasattr(os, "geteuid") else ():
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"Someone else may have written {path}")
    return path


def path_of(kind: str, *facts: Any) -> Path:
    """Returns an entry's path. The `facts` tell it from others of its kind. A model gives some, so they are hashed."""
    return cache_folder() / f"{kind}-{xxhash.xxh3_128_hexdigest(repr(facts).encode())}.safetensors"


def read(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, SafetensorError, KeyError, TypeError):
        arrays = load_file(path)
        if np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
            return arrays
    return None


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    """Stores the arrays for their owner alone, since they come from a model that may be private."""
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    with contextlib.suppress(OSError), replacing(path, 0o600) as partial:
        partial.write_bytes(save({**arrays, "checksum": _checksum(arrays)}))


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.ravel().data)
    return np.frombuffer(digest.digest(), np.uint8)
