"""What ptxas and Mosaic say of the kernels that they build, from Mosaic's dumps."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple


class Built(NamedTuple):
    name: str
    target: str
    registers: int
    spilled: int  # bytes
    shared: int  # bytes, without the barriers
    serialised: bool  # whether ptxas had to make the tensor cores wait after each instruction


def _reports():
    folder = os.environ.get("MOSAIC_GPU_DUMP_TO")
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("*.ptxas")} if folder else {}


def _read(path):
    text = path.read_text() + path.with_suffix(".resources.txt").read_text()
    patterns = (
        r"function '(\w+)_mosaic_gpu",
        r"for '(\w+)'",
        r"Used (\d+) reg",
        r"(\d+) bytes spill st",
        r"scratch_bytes=(\d+)",
    )
    name, target, *counts = (re.search(pattern, text)[1] for pattern in patterns)
    return Built(name, target, *map(int, counts), "serialized" in text)


@contextlib.contextmanager
def watching():
    """Gives a list, which at the end holds the kernels that were built meanwhile."""
    before, built = _reports(), []
    yield built
    built += [_read(path) for path, time in _reports().items() if before.get(path) != time and path.stat().st_size]
