"""The folder of compiled programs. Reading an entry runs code, so only its owner's own entries are ever read."""

import contextlib
import io
import os
import pickle
from pathlib import Path
from typing import Any

import jax
import xxhash

from pdecode import disk_cache
from pdecode.errors import SettingError
from pdecode.filesystem import replacing

_FOLDER = "executables"
_USUAL_MEGABYTES = 2048
_CHECKSUM_BYTES = 16


def size_limit() -> int:
    """Returns the most bytes that the folder may hold. With 0, nothing is stored or read."""
    given = os.environ.get("PDECODE_PROGRAM_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not given.isdecimal():
        raise SettingError(f"PDECODE_PROGRAM_CACHE_MB must be a whole number of megabytes, not {given!r:.40}.")
    return int(given) * 2**20


def read(key: str) -> Any:
    """Returns what was written under the key, or None if that is missing, damaged or someone else's."""
    with contextlib.suppress(Exception):  # Unpickling may raise anything, as when a class is gone.
        content = disk_cache.own_file(_FOLDER, key).read_bytes()
        if content[:_CHECKSUM_BYTES] == _checksum(key, body := content[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(disk_cache.cache_folder() / _FOLDER / key)
            return _Unpickler(io.BytesIO(body)).load()
    return None


def write(key: str, value: Any) -> None:
    """Stores the value if it can, and removes the entries that have gone longest unused until the folder fits."""
    with contextlib.suppress(OSError, pickle.PicklingError, TypeError, AttributeError):  # Pickle raises all three.
        _Pickler(body := io.BytesIO()).dump(value)
        folder = disk_cache.private_folder(_FOLDER)
        with replacing(folder / key, 0o600) as partial:
            partial.write_bytes(_checksum(key, body.getvalue()) + body.getvalue())
        _prune(folder)


def _prune(folder: Path) -> None:
    room = size_limit()
    for status, path in sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda x: -x[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def _checksum(key: str, body: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + body)


class _Pickler(pickle.Pickler):
    """Stores a device by its name, since a result's structure may hold a mesh."""

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        return (value.platform, value.id) if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: tuple[str, int]) -> Any:
        return next(device for device in jax.devices(name[0]) if device.id == name[1])
