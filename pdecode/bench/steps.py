"""The time of one pass by width and context, on random weights, beside the floor that memory bandwidth sets."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdecode.decoding.tuning import GRAPH_OPTIONS, PASSES, timed_passes
from pdecode.devices import Device
from pdecode.models import PagedModel, bytes_per_device
from pdecode.models.layers.moe import read_by_a_token
from pdecode.ops import Backend, Weights
from pdecode.ops.matmul import matmul

_PROBE_BYTES = 2**29


def best_seconds(run: Callable[[], Any], repeats: int = 5) -> float:
    """Returns the fastest of several runs, after one that compiles."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times[1:])


def bandwidth_probe() -> Callable[[], float]:
    """Returns a function that measures bytes per second: the better of a plain sum and a one-row product."""
    block = jax.device_put(np.ones((_PROBE_BYTES // 4 // 2048, 2048), np.float32))
    backend = Backend("auto", Device.default())
    readers = (jax.jit(jnp.sum), jax.jit(lambda block: matmul(jnp.ones((1, 2048)), [Weights(block)], None, backend)))
    return lambda: _PROBE_BYTES / min(best_seconds(functools.partial(reader, block), 2) for reader in readers)


def bytes_per_pass(model: PagedModel) -> int:
    """Returns the size of the weights that every pass reads.

    An embedding that is not also the head is only looked up.
    """
    return int(read_by_a_token(model.active_weights, bytes_per_device))


def time_steps(
    model: PagedModel, widths: Sequence[int], contexts: Sequence[int], bandwidth: float
) -> Iterator[dict[str, Any]]:
    """Times the automatic choice of kernels against plain XLA, and on a GPU under each setting of CUDA graphs."""
    model = model.located()
    graphs = list(GRAPH_OPTIONS) if model.device.platform == "gpu" else ["default"]
    models = {"auto": model, "xla": model.replace(kernels="xla", invariant=False)}
    if model.device.platform == "cpu":  # as `load` does for plain XLA, which is very slow on narrow weights
        models["xla"] = jax.tree.map(lambda x: x.astype(model.dtype) if x.dtype == jnp.bfloat16 else x, models["xla"])

    for context, width, kernels, buffers in itertools.product(contexts, widths, models, graphs):
        passes, cache_layout = timed_passes(models[kernels], width, context, buffers), model.cache_layout
        floor = (bytes_per_pass(model) + cache_layout.size(cache_layout.held(context))) / bandwidth
        settings = {"context": context, "width": width, "kernels": kernels, "command_buffers": buffers}
        yield {**settings, "milliseconds": 1e3 * best_seconds(passes, 3) / PASSES, "floor_milliseconds": 1e3 * floor}
