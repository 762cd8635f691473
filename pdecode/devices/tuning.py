"""Timings that are taken once on a device, kept on disk, and shared by all the hosts of a program."""

import contextlib
import functools
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
from jax._src import distributed

import pallas_kernels
from pdecode import disk_cache
from pdecode.progress import working

Timings = dict[str, float]  # It holds seconds by name. They are infinite for what failed.

_WAIT_MILLISECONDS = 60_000
_known: dict[str, Timings | None] = {}
_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


def timings(title: str, measure: Callable[[], Timings] | None) -> Timings | None:
    """Returns the timings that go by this title, and calls `measure` only if nobody has yet.

    It may be called while a program is traced. All hosts get the same answer, and either all measure or none.

    Args:
        title: Says what is timed, with all the sizes that matter.
        measure: None if they cannot be taken now.

    Returns:
        None if they are unknown and cannot be taken, or if there are several hosts with no way to agree.
    """
    if jax.process_count() > 1 and distributed.global_state.client is None:
        return None
    with _locks[title]:
        if title not in _known:
            _known[title] = _stored(title) or None
        if _known[title] is None and measure is not None:
            # The caller may be tracing, perhaps under a mesh. Another thread knows of neither.
            with working("Tuning for this device"), ThreadPoolExecutor(1) as thread:
                _known[title] = found = _agreed(f"measured {title}", thread.submit(measure).result())
            if all(map(math.isfinite, found.values())):  # A failure may pass, as when memory was short.
                disk_cache.write(_path(title), found)
        return _known[title]


def consulted() -> dict[str, Timings | None]:
    """Returns all the timings that this process has asked for, by title."""
    return dict(_known)


def fastest(found: Timings) -> str:
    return min(sorted(found), key=found.__getitem__)


def seconds_of(runs: Mapping[str, Callable[[], Any]], rounds: int = 5) -> Timings:
    """Returns the best time of each of some compiled functions. They take turns, so that a drift treats all alike."""
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def _stored(title: str) -> Timings:
    arrays = disk_cache.read(_path(title)) or {}
    return _agreed(f"stored {title}", {name: np.asarray(x).item() for name, x in arrays.items()})


def _agreed(key: str, own: Timings) -> Timings:
    """Returns what the first host to get here had. No host waits for another, which may never need these timings."""
    if jax.process_count() == 1:
        return own
    client, key = distributed.global_state.client, f"pdecode/tuning/{xxhash.xxh3_128_hexdigest(key.encode())}"
    assert client is not None
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is set already.
        client.key_value_set(key, json.dumps(own))
    return json.loads(client.blocking_key_value_get(key, _WAIT_MILLISECONDS))


def _path(title: str) -> Path:
    device = jax.local_devices()[0]
    return disk_cache.path_of("tuning", device.device_kind, device.client.platform_version, _versions(), title)


@functools.cache
def _versions() -> tuple[str, str]:
    """JAX's version, and a hash of the kernels, which may change while pdecode's version does not."""
    sources = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
    return jax.__version__, xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources))
