"""What pdecode's folders hold: `pdecode.json`, with a checksum of itself and of every file, and an Orbax checkpoint."""

import contextlib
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


def write(staging: Path, kind: str, facts: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """The manifest covers whatever else `staging` holds by now."""
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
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


def read_arrays(folder: Path, targets: Mapping[str, jax.ShapeDtypeStruct], on_host: bool = False) -> dict[str, Any]:
    """Restores the named arrays, each straight into its target's sharding and type; or `on_host`, as NumPy arrays."""
    import orbax.checkpoint as ocp

    default = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def arguments(target: jax.ShapeDtypeStruct) -> Any:
        if on_host:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=target.sharding or default, global_shape=target.shape, dtype=target.dtype)

    request = ocp.args.PyTreeRestore(
        dict(targets), restore_args={name: arguments(target) for name, target in targets.items()}, partial_restore=True
    )
    alone = all(target.sharding is None or target.sharding.is_fully_addressable for target in targets.values())
    own = jax.process_index()  # a host that shares no array with the others must not wait for them
    hosts = ocp.options.MultiprocessingOptions(*((own, {own}) if alone and jax.process_count() > 1 else ()))
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=hosts)
    with (
        failures_named(CheckpointError, f"The arrays in {folder} are damaged or incomplete"),
        ocp.Checkpointer(handler, multiprocessing_options=hosts) as checkpointer,
    ):
        arrays = checkpointer.restore((folder / _ARRAYS).resolve(), request)
    if missing := [name for name in targets if not isinstance(arrays.get(name), jax.Array | np.ndarray)]:
        raise CheckpointError(f"{folder} lacks the array {missing[0]}.")
    return arrays
