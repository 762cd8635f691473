"""Each kernel by itself, under every back end that is here, beside the floor that memory bandwidth sets."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.attention import Inputs, Store
from pallas_kernels.launch import round_up
from pdecode.bench.steps import best_seconds
from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models import AttentionConfig, ModelConfig
from pdecode.ops import Backend, ForwardContext, Linear, attention, sparse_head
from pdecode.ops.attention import Scoring

_CALLS = 32  # in one program, each waiting for the last
_LAYERS = 8  # that the calls take in turn, so that none finds its keys in the card's cache
_CHOSEN = 256  # rows of the head

# It holds a function of (x, ...) that gives the next x, its operands, and the bytes that it must read.
Timed = tuple[Callable, tuple, int]


def time_kernels(
    config: ModelConfig, dtype: str, widths: Sequence[int], contexts: Sequence[int], bandwidth: float
) -> Iterator[dict[str, Any]]:
    """Times the kernels on the default device, for one row.

    A back end that cannot take an operation is left out of it.
    """
    device = Device.default()
    names = [*Backend("auto", device).candidates, "xla"]
    jobs: list[tuple[str, int | None, int, str, Callable[[], Timed]]] = []
    for context, width in itertools.product(contexts, widths):
        for name in names:
            make = functools.partial(_attention, config.attention, dtype, width, context, Backend(name, device))
            jobs.append(("attention", context, width, name, make))
        needs = attention.needs(config.attention.head_dim, dtype, Backend("auto", device), Scoring())
        if "cudnn" in names and not needs["cudnn"]:
            make = functools.partial(_unpaged, config.attention, dtype, width, context)
            jobs.append(("attention", context, width, "cudnn, no pages or mask", make))
    for (operation, maker), width, name in itertools.product(_HEAD.items(), widths, names):
        if name not in ("cudnn", "jax-tpu"):
            make = functools.partial(maker, config, dtype, width, Backend(name, device))
            jobs.append((operation, None, width, name, make))

    for *settings, job in jobs:
        run, operands, size = job()
        try:
            seconds = best_seconds(functools.partial(jax.jit(run), *operands), 3) / _CALLS
        except SettingError:
            continue
        figures = {"microseconds": 1e6 * seconds, "floor_microseconds": 1e6 * size / bandwidth}
        yield dict(zip(("operation", "context", "width", "kernels"), settings)) | figures


def _random(dtype: Any, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype) / 4


def _repeated(call: Callable[[int, Array], Array], x: Array) -> Array:
    return lax.fori_loop(
        0, _CALLS // _LAYERS, lambda _, x: functools.reduce(lambda x, i: call(i, x), range(_LAYERS), x), x
    )


def _attention(config: AttentionConfig, dtype: str, width: int, context: int, backend: Backend) -> Timed:
    page = backend.device.page_size
    pages, padded = -(-context // page), round_up(config.head_dim, backend.device.lanes)
    stored = [_random(dtype, _LAYERS, pages, config.num_kv_heads, page, padded) for _ in "kv"]
    store = Store(stored[0], stored[1], jnp.arange(pages)[None, None, ::-1], jnp.array([[context]]))
    queries, keys = (_random(dtype, 1, width, n, config.head_dim) for n in (config.num_heads, config.num_kv_heads))
    layout = jnp.tri(width, dtype=bool)[None], context + jnp.arange(width)[None], jnp.int32(0)

    def run(inputs: Inputs) -> Array:
        where = ForwardContext(dtype, backend, None)
        plans = attention.plan(where, inputs, Scoring())

        @jax.jit
        def call(layer: Array, queries: Array) -> Array:
            return attention.attend(where, inputs._replace(queries=queries, layer=layer), None, plans, Scoring())

        return _repeated(call, inputs.queries)

    return run, (Inputs(queries, keys, keys, *layout, store),), 2 * context * keys[0, 0].nbytes


def _unpaged(config: AttentionConfig, dtype: str, width: int, context: int) -> Timed:
    """Returns the most that cuDNN can do: contiguous keys, all of which every query sees."""
    layers = [[_random(dtype, 1, context, config.num_kv_heads, config.head_dim) for _ in "kv"] for _ in range(_LAYERS)]

    def run(queries: Array, layers: list) -> Array:
        return _repeated(lambda i, x: jax.nn.dot_product_attention(x, *layers[i], implementation="cudnn"), queries)

    return run, (_random(dtype, 1, width, config.num_heads, config.head_dim), layers), 2 * layers[0][0].nbytes


def _after(x: Array, results: Array) -> Array:
    return x + (0 * results.max(1, keepdims=True)).astype(x.dtype)


def _sketch(config: ModelConfig, dtype: str, width: int, backend: Backend) -> Timed:
    def run(x: Array, *sketch: Any) -> Array:
        return _repeated(lambda _, x: _after(x, sparse_head.sketch_product(x, sketch[0], sketch[1], backend)), x)

    operands = samples.sketch(width, config.vocab_size, config.hidden_size, 8, dtype)
    return run, operands, operands[1].nbytes


def _chosen(config: ModelConfig, dtype: str, width: int, backend: Backend) -> Timed:
    def run(x: Array, matrix: Linear, ids: Array) -> Array:
        def call(turn: int, x: Array) -> Array:
            return _after(x, sparse_head.exact_logits(x, matrix, ids[turn], jnp.full(width, _CHOSEN), backend))

        return _repeated(call, x)

    weight = _random(dtype, config.vocab_size, config.hidden_size)
    ids = jax.random.randint(jax.random.key(0), (_LAYERS, width, _CHOSEN), 0, config.vocab_size)
    operands = _random(dtype, width, config.hidden_size), Linear(weight, ("vocab", "width")), ids
    return run, operands, width * _CHOSEN * weight[0].nbytes


_HEAD = {"sketch product": _sketch, f"{_CHOSEN} chosen rows": _chosen}
