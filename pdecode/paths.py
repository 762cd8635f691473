"""Where pdecode keeps what it can rebuild: kernels, programs, measurements, primed tables and sketches."""

import contextlib
import os
from pathlib import Path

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
