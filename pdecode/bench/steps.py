"""The time of one pass by width and context, on random weights, beside the floor that memory bandwidth sets."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdecode.decoding.loop import bucket
from pdecode.devices import Device
from pdecode.loading.families import read_config
from pdecode.models import Cache, ForwardBatch, ModelConfig, PagedModel, bytes_per_device
from pdecode.models.layers.moe import read_by_a_token
from pdecode.ops import Backend, Weights
from pdecode.ops.linear import matmul
from pdecode.sampling import ranking

_SIZES = "model_type", "num_hidden_layers", "hidden_size", "intermediate_size"
_KEYS = *_SIZES, "num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"
SHAPES = {
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 151_936, False),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, False),
    "qwen3.5-9b": ("qwen3_5_text", 32, 4096, 12288, 16, 4, 248_320, False),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128_256, False),
    "llama-3.1-70b": ("llama", 80, 8192, 28672, 64, 8, 128_256, False),
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 49_152, True),
    "tiny": ("qwen3", 1, 32, 32, 2, 1, 64, False),
}
_PASSES = 8
_PROBE_BYTES = 2**29


def shape_config(name: str) -> ModelConfig:
    more = {"head_dim": 128, "norm_topk_prob": True} if SHAPES[name][0] == "qwen3_moe" else {}
    return read_config({**dict(zip(_KEYS, SHAPES[name])), **more, "max_position_embeddings": 32_768}, {})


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


def _passes(model: PagedModel, cache: Cache, tokens: Array) -> tuple[Cache, Array]:
    def one(turn: Array, carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
        cache, tokens = carry
        hidden, new_kv, _ = model.forward(cache, ForwardBatch.chain(tokens, cache.lengths))
        return model.commit(cache, new_kv, jnp.ones_like(cache.lengths)), ranking.argmax(model.logits(hidden))

    # A dynamic bound, like decoding's own loop, which XLA cannot unroll.
    cache, tokens = lax.fori_loop(0, _PASSES * (cache.lengths[0] >= 0), one, (cache, tokens))
    return cache.replace(lengths=cache.lengths - _PASSES), tokens


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _full_cache(model: PagedModel, context: int, capacity: int) -> Cache:
    pages = model.cache_layout.held(capacity)
    cache = model.empty_cache(pages, 1).with_own_pages(1, capacity, pages)
    return cache.replace(lengths=jnp.array([context], jnp.int32))


def time_steps(
    model: PagedModel, widths: Sequence[int], contexts: Sequence[int], bandwidth: float
) -> Iterator[dict[str, Any]]:
    """Times each of the platform's kernels against plain XLA; on a GPU, with and without command buffers
    (CUDA graphs).
    """
    model = model.located()
    graphs: dict[str, Any] = {"default": {}}
    if model.device.platform == "gpu":
        graphs = {"on": {}, "off": {"xla_gpu_enable_command_buffer": ""}}
    models = {"auto": model, "xla": model.replace(kernels="xla")}
    if model.device.platform == "cpu":  # as `load` does for plain XLA, which is very slow on narrow weights
        models["xla"] = jax.tree.map(lambda x: x.astype(model.dtype) if x.dtype == jnp.bfloat16 else x, models["xla"])

    for context, width, kernels, buffers in itertools.product(contexts, widths, models, graphs):
        run = jax.jit(_passes, donate_argnums=1, compiler_options=graphs[buffers])
        capacity, cache_layout = bucket(context + _PASSES + width), model.cache_layout
        carry = [_full_cache(model, context, capacity), jnp.ones((1, width), jnp.int32)]

        def passes(run: Any = run, carry: list = carry, model: PagedModel = models[kernels]) -> Any:
            carry[:] = run(model, *carry)
            return carry

        floor = (bytes_per_pass(model) + cache_layout.size(cache_layout.held(context))) / bandwidth
        settings = {"context": context, "width": width, "kernels": kernels, "command_buffers": buffers}
        yield {**settings, "milliseconds": 1e3 * best_seconds(passes, 3) / _PASSES, "floor_milliseconds": 1e3 * floor}
