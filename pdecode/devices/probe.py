"""The one measurement that pdecode makes of a machine: how wide a CPU's pass can be before it costs more."""

import contextlib
import json
import math
import os
import platform
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.launch import dot_transposed
from pdecode import native
from pdecode.disk_cache import cache_folder
from pdecode.filesystem import replacing
from pdecode.native import calls

_PROBE_ROWS = 32
_known: dict[str, float] = {}  # so that a read-only cache folder costs one measurement per process


def bits(weights: str) -> int:
    return 4 if weights == "int4" else 8 * jnp.dtype(weights).itemsize


def tracing() -> bool:
    """Whether a caller is building a program. A clock would then measure the tracing, or another machine."""
    return isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer)


def cpu_ridge(weights: str, dtype: str, kernel: bool) -> float | None:
    """Returns the ridge of this CPU's roofline, which is measured once and stored.

    While a caller traces, it is only looked up, and None if it is not there.
    """
    matmul = "native" if kernel else "xla"
    name = f"ridge-{platform.node()}-{os.cpu_count()}-{native.status().build}-{weights}-{dtype}-{matmul}.json"
    path = cache_folder() / name
    if name not in _known:
        with contextlib.suppress(OSError, ValueError, TypeError):
            _known[name] = float(json.loads(path.read_text()))
    if name not in _known and not tracing():
        _known[name] = _time_ridge(weights, dtype, kernel)
        with contextlib.suppress(OSError), replacing(path) as partial:
            partial.write_text(json.dumps(_known[name]))
    return _known.get(name)


def _time_ridge(weights: str, dtype: str, kernel: bool) -> float:
    """Times products with 1 and with many rows, over more weights than a processor's cache holds."""
    cpu, group = jax.local_devices(backend="cpu")[0], calls.GROUPS.get(weights) if kernel else None
    packed = group and weights == "int4"
    values = np.ones((2048, 1024), np.uint8) if packed else np.ones((2048, 2048), jnp.dtype(weights))
    arrays = values, np.ones((2048, 2048 // group), jnp.bfloat16) if group else None, None, None
    matrices = [jax.device_put(jax.tree.map(np.copy, arrays), cpu) for _ in range(2**28 // values.nbytes)]

    @jax.jit
    def product(x: Array, matrices: list[calls.Weights]) -> list[Array]:
        return calls.matmul(x, matrices) if kernel else [dot_transposed(x, w[0].astype(x.dtype)) for w in matrices]

    best = {1: math.inf, _PROBE_ROWS: math.inf}
    for _ in range(4):
        for rows in best:
            x = jnp.ones((rows, 2048), dtype, device=cpu)
            start = time.perf_counter()
            jax.block_until_ready(product(x, matrices))
            best[rows] = min(best[rows], time.perf_counter() - start)
    # Plain XLA's products of a few rows are far slower than the two ends suggest.
    return _PROBE_ROWS * best[1] / best[_PROBE_ROWS] / (1 if kernel else 4)
