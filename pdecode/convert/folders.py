"""The folders that pdecode writes: `pdecode.json` beside an Orbax checkpoint. They appear whole or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pdecode.convert.hub import read_json
from pdecode.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "pdecode.json"
_ARRAYS = "arrays"

Location = str | os.PathLike[str]


def check_free(folder: Location, overwrite: bool = False) -> Path:
    folder = Path(folder).expanduser().resolve()
    taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if taken and not (overwrite and (folder / MANIFEST).exists()):
        raise CheckpointError(f"{folder} already exists. Choose another folder, or remove it first.")
    return folder


@contextlib.contextmanager
def writing(folder: Location, overwrite: bool = False) -> Iterator[Path]:
    """Yields a staging folder that becomes `folder` if the body succeeds. Every host of a job must call this."""
    folder = check_free(folder, overwrite)
    staging, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    leads = jax.process_index() == 0
    try:
        _meet()
        if leads:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
        _meet()
        yield staging
        _meet()
        if leads:
            shutil.rmtree(old, ignore_errors=True)
            if folder.exists():
                folder.rename(old)
            staging.rename(folder)
            shutil.rmtree(old, ignore_errors=True)
        _meet()
    except OSError as error:
        raise CheckpointError(f"{folder} could not be written: {error}.") from None
    finally:
        if leads:
            shutil.rmtree(staging, ignore_errors=True)


def _meet() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("pdecode folder")


def write(staging: Path, kind: str, facts: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(staging / _ARRAYS, dict(arrays))
    if jax.process_index() == 0:
        for marker in (staging / _ARRAYS).glob("commit_success.txt"):
            marker.write_text("")  # Orbax writes the local path here, which should not travel with the folder
        manifest = {"format": kind, "version": FORMAT_VERSION, **facts}
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def kind_of(folder: Path) -> str | None:
    return read_json(folder / MANIFEST, required=False).get("format")


@contextlib.contextmanager
def reading(folder: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Yields the manifest. A field that the body finds missing or malformed is reported as damage."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != kind:
        raise CheckpointError(f"{folder} holds a pdecode {manifest.get('format')}, where a pdecode {kind} is needed.")
    if manifest.get("version") not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(f"{folder} has format version {manifest.get('version')!r}. Upgrade pdecode to read it.")
    try:
        yield manifest
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{folder / MANIFEST} is damaged: {error!r}.") from None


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
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            arrays = checkpointer.restore((folder / _ARRAYS).resolve(), request)
    except Exception as error:  # Orbax reports damaged data as a bare Exception
        cause = str(error).partition("\n")[0][:200]
        raise CheckpointError(f"The arrays in {folder} are damaged or incomplete: {cause}") from None
    if missing := [name for name in targets if not isinstance(arrays.get(name), jax.Array | np.ndarray)]:
        raise CheckpointError(f"{folder} lacks the array {missing[0]}.")
    return arrays
