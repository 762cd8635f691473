"""Where pdecode keeps what it can rebuild: kernels, programs, measurements, primed tables and sketches."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("PDECODE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdecode"
