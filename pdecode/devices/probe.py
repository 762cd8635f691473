"""The one measurement that pdecode makes of a machine: how wide a CPU's pass can be before it costs more."""

import functools
import os
import platform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pallas_kernels.launch import dot_transposed
from pdecode import native
from pdecode.devices import tuning
from pdecode.native import calls

_PROBE_ROWS = 32
with jax.core.eval_context():
    _NOT_TRACING = core.get_opaque_trace_state()


def bits(weights: str) -> int:
    return 4 if weights == "int4" else 8 * jnp.dtype(weights).itemsize


def tracing() -> bool:
    """Whether a caller is building a program. A clock would then measure the tracing, or another machine."""
    return core.get_opaque_trace_state() != _NOT_TRACING


def cpu_ridge(weights: str, dtype: str, kernel: bool) -> float | None:
    """Returns the ridge of this CPU's roofline, which is measured once and stored.

    While a caller traces, it is only looked up, and None if it is not there.
    """
    machine = f"{platform.node()} with {os.cpu_count()} cores, by {native.status().build if kernel else 'xla'}"
    measure = None if tracing() else functools.partial(_time_products, weights, dtype, kernel)
    seconds = tuning.timings(f"products of {weights} weights in {dtype} on {machine}", measure)
    # Plain XLA's products of a few rows are far slower than the two ends suggest.
    return (seconds and _PROBE_ROWS * seconds["one"] / seconds["many"] / (1 if kernel else 4)) or None


def _time_products(weights: str, dtype: str, kernel: bool) -> tuning.Timings:
    """Times products with 1 and with many rows, over more weights than a processor's cache holds."""
    cpu, group = jax.local_devices(backend="cpu")[0], calls.GROUPS.get(weights) if kernel else None
    packed = group and weights == "int4"
    values = np.ones((2048, 1024), np.uint8) if packed else np.ones((2048, 2048), jnp.dtype(weights))
    arrays = values, np.ones((2048, 2048 // group), jnp.bfloat16) if group else None, None, None
    matrices = [jax.device_put(jax.tree.map(np.copy, arrays), cpu) for _ in range(2**28 // values.nbytes)]

    @jax.jit
    def product(x: Array, matrices: list[calls.Weights]) -> list[Array]:
        return calls.matmul(x, matrices) if kernel else [dot_transposed(x, w[0].astype(x.dtype)) for w in matrices]

    inputs = {name: np.ones((rows, 2048), jnp.dtype(dtype)) for name, rows in (("one", 1), ("many", _PROBE_ROWS))}
    return tuning.seconds_of({name: functools.partial(product, x, matrices) for name, x in inputs.items()}, rounds=3)
