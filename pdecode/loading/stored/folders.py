"""What pdecode's folders hold: `pdecode.json`, with a checksum of itself and of every file, and an Orbax checkpoint."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from pdecode.errors import CheckpointError, failures_named
from pdecode.loading.checkpoint.files import read_json
from pdecode.loading.storage import MANIFEST

FORMAT_VERSION = 3
_ARRAYS = "arrays"
_READ_AT_ONCE = 4  # arrays
_CACHED_BYTES = 2**24  # They hold the index of the checkpoint, which would otherwise be read for each array.


def write(staging: Path, kind: str, facts: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """The manifest covers whatever else `staging` holds by now."""
    import orbax.checkpoint as ocp

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False)) as checkpointer:
        checkpointer.save(staging / _ARRAYS, dict(arrays))
    if jax.process_index() == 0:
        for marker in (staging / _ARRAYS).glob("commit_success.txt"):
            marker.write_text("")  # Orbax writes the local path here, which should not travel with the folder
        names = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        files = _checksums(staging, [name for name in names if (staging / name).stat().st_size])
        manifest = json.loads(json.dumps({"format": kind, "version": FORMAT_VERSION, **facts, "files": files}))
        (staging / MANIFEST).write_text(json.dumps(manifest | {"checksum": _own_checksum(manifest)}, indent=2) + "\n")


def _checksums(folder: Path, names: list[str]) -> dict[str, str | None]:
    def checksum(name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError), (folder / name).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
        return None

    with failures_named(CheckpointError, f"{folder} cannot be read"), ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(checksum, names)))


def _own_checksum(manifest: Mapping[str, Any]) -> str:
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())


def kind_of(folder: Path) -> str | None:
    return read_json(folder / MANIFEST, required=False).get("format")


@contextlib.contextmanager
def reading(folder: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Yields the manifest. A field that the body finds missing or malformed is reported as damage."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("version") not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(f"{folder} has format version {manifest.get('version')!r}. Upgrade pdecode to read it.")
    if (manifest["version"] > 1 or "checksum" in manifest) and manifest.get("checksum") != _own_checksum(manifest):
        raise CheckpointError(f"{folder / MANIFEST} is damaged, or was edited. Restore the folder from a copy.")
    if manifest.get("format") != kind:
        raise CheckpointError(f"{folder} holds a pdecode {manifest.get('format')}, where a pdecode {kind} is needed.")
    try:
        yield manifest
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{folder / MANIFEST} is damaged: {error!r}.") from None


def verify(folder: Path, kind: str) -> None:
    """Refuses a folder whose files are not those that were written. Format version 1 has no checksums."""
    with reading(folder, kind) as manifest:
        files = manifest.get("files", {})
    for name, found in _checksums(folder, list(files)).items():
        if found != files[name]:
            fault = f"incomplete: it lacks {name}" if found is None else f"damaged: {name} is not as it was written"
            raise CheckpointError(f"{folder} is {fault}. Restore the folder from a copy.")


def read_arrays(folder: Path, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Restores the named arrays in their targets' types. Each host reads only the parts that its devices hold."""
    stored = StoredArrays(folder)

    def restored(name: str) -> jax.Array:
        target = targets[name]
        sharding = target.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        return jax.make_array_from_callback(
            target.shape,
            sharding,
            lambda index: stored.read(name, target.shape, index).astype(target.dtype, copy=False),
        )

    with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
        return dict(zip(targets, threads.map(restored, targets)))


class StoredArrays:
    """Reads a folder's checkpoint with TensorStore, as Orbax does, but without Orbax's cost for each call and array."""

    def __init__(self, folder: Path) -> None:
        import tensorstore

        self._folder, self._open = folder, functools.partial(tensorstore.open, read=True, recheck_cached=False)
        self._context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHED_BYTES}})
        self._base = {"driver": "file", "path": f"{(folder / _ARRAYS).resolve()}/"}

    def read(self, name: str, shape: tuple[int, ...], index: Any = ...) -> np.ndarray:
        """Returns an array, which must have this shape, or a part of it."""
        store = {"driver": "ocdbt", "base": self._base, "path": name}
        spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
        with failures_named(CheckpointError, f"The array {name} in {self._folder} is damaged or missing"):
            return self._open(spec, shape=shape, context=self._context).result()[index].read().result()
