"""How much memory a device has, and whether a run fits in it."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp

from pdecode.errors import SettingError
from pdecode.models import sharding
from pdecode.models.config import Config


def device_memory() -> int | None:
    """The bytes that one device can hold, where that is known."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if jax.default_backend() != "cpu" or not hasattr(os, "sysconf"):
        return None
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def cache_bytes(config: Config, dtype: str, rows: int, slots: int, mesh: sharding.AnyMesh | None = None) -> int:
    """Of the KV cache, on each device."""
    size = 2 * config.layers * rows * config.key_heads * slots * config.head_size * jnp.dtype(dtype).itemsize
    for name, length in (("data", rows), ("model", config.key_heads)):
        size //= sharding.axis_size(mesh, name) if sharding.axis_for(mesh, name, length) else 1
    return size


def check_fits(needed: int, what: str, remedy: str) -> None:
    limit = device_memory()
    if limit is not None and needed > limit:
        raise SettingError(f"{what} {needed / 1e9:.1f} GB on each device, which has {limit / 1e9:.1f} GB. {remedy}")
