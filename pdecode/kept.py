"""Arrays that are kept in the cache folder. One that is missing, damaged or cannot be written is simply made again."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from pdecode.paths import cache_folder


def path_of(kind: str, *facts: Any) -> Path:
    """The `facts` tell it from others of its kind. They may come from a model's files, and so are hashed."""
    return cache_folder() / f"{kind}-{xxhash.xxh3_128_hexdigest(repr(facts).encode())}.safetensors"


def read(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, SafetensorError, KeyError, TypeError):
        arrays = load_file(path)
        if np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
            return arrays
    return None


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    arrays, partial = {name: np.asarray(x) for name, x in arrays.items()}, Path(f"{path}.{os.getpid()}")
    with contextlib.suppress(OSError, SafetensorError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch(0o600)  # the arrays come from a model that may be private
            save_file({**arrays, "checksum": _checksum(arrays)}, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.ravel().data)
    return np.frombuffer(digest.digest(), np.uint8)
