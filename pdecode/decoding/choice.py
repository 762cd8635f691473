"""Picks a method for a model, a device and a batch size.

A pass of n tokens costs about the larger of reading the weights and doing n tokens' arithmetic. The two are equal at
the ridge, which is measured once on a CPU and taken from typical ratios of arithmetic to bandwidth elsewhere.
"""

import functools
import json
import math
import os
import platform
import time

import jax
import jax.numpy as jnp
import numpy as np

from pdecode import native
from pdecode.decoding.autoregressive import Autoregressive
from pdecode.decoding.masked_diffusion import MaskedDiffusion
from pdecode.decoding.method import Method
from pdecode.decoding.recycling import Recycling
from pdecode.decoding.set_block import SetBlock
from pdecode.models import Transformer, sharding
from pdecode.models.backends import kernels
from pdecode.models.matrix import multiply
from pdecode.paths import cache_folder

# Recycling's tokens per pass by width, from `pdecode bench` on SmolLM2-135M: greedy and before loops on Spec-Bench
# prompts (interpolated between widths 8 and 64), and at temperature 1 on the built-in ones.
_GAINS = {2: (1.34, 1.13), 3: (1.51, 1.18), 4: (1.61, 1.23), 8: (1.82, 1.31), 16: (2.0, 1.44), 32: (2.2, 1.59)}
_PER_TOKEN = 0.015  # attention and drafting for one more token, as a share of a one-token pass
_RIDGES = {"cpu": 4.0, "gpu": 100.0, "tpu": 120.0}  # tokens, with two bytes per weight
_FLOAT32_SLOWDOWN = 8  # of an accelerator's full-precision products
_PROBE_ROWS = 32


def choose_method(model: Transformer, batch: int) -> Method:
    """The choice does not depend on the sampling settings, so that changing them never means a new program.

    It is the fastest width for greedy decoding among those that do not lose at temperature 1.
    """
    if not model.config.causal:
        return MaskedDiffusion()
    if model.config.block_size is not None:
        return SetBlock()
    rows = -(-batch // sharding.axis_size(model.mesh, "data"))
    ridge = _ridge(model)

    def cost(tokens: int) -> float:
        return math.cbrt(1 + (tokens / ridge) ** 3) + _PER_TOKEN * tokens * min(_RIDGES["cpu"] / ridge * 2, 1)

    slowdowns = {width: cost(rows * width) / cost(rows) for width in _GAINS}
    safe = {width: greedy / slowdowns[width] for width, (greedy, hot) in _GAINS.items() if hot >= slowdowns[width]}
    return Recycling(max(safe, key=safe.__getitem__)) if safe else Autoregressive()


def _ridge(model: Transformer) -> float:
    weights, device = model.layers[0].up.weight.dtype, jax.default_backend()
    # Hosts of one program must agree, and so cannot each trust their own clock.
    if device == "cpu" and jax.process_count() == 1:
        return _measured_ridge(weights.name, model.dtype, kernels(model.kernels)["matmul"])
    slowdown = _FLOAT32_SLOWDOWN if model.dtype == "float32" and device != "cpu" else 1
    return _RIDGES.get(device, _RIDGES["gpu"]) * weights.itemsize / 2 / slowdown


@functools.cache
def _measured_ridge(weights: str, dtype: str, matmul: str) -> float:
    name = f"ridge-{platform.node()}-{os.cpu_count()}-{native.status().available}-{weights}-{dtype}-{matmul}.json"
    path = cache_folder() / name
    try:
        return float(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        pass
    with jax.core.eval_context():  # the caller may be tracing
        ridge = _time_ridge(weights, dtype, "auto" if matmul == "native" else "xla")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(ridge))
    except OSError:
        pass  # it will be measured again
    return ridge


def _time_ridge(weights: str, dtype: str, backend: str) -> float:
    """Times products with 1 and with many rows, over more weights than a processor's cache holds."""
    count = 64 // jnp.dtype(weights).itemsize
    matrices = [jax.device_put(np.ones((2048, 2048), jnp.dtype(weights))) for _ in range(count)]
    product = jax.jit(lambda x, matrices: multiply(x, matrices, None, backend))
    best = {1: math.inf, _PROBE_ROWS: math.inf}
    for _ in range(4):
        for rows in best:
            x = jnp.ones((rows, 2048), dtype)
            start = time.perf_counter()
            jax.block_until_ready(product(x, matrices))
            best[rows] = min(best[rows], time.perf_counter() - start)
    # Plain XLA's products of a few rows are far slower than the two ends suggest.
    return _PROBE_ROWS * best[1] / best[_PROBE_ROWS] / (4 if backend == "xla" else 1)
