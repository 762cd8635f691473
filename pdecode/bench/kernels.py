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
from pdecode.bench.steps import best_seconds
from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.head import products
from pdecode.models import Config, Matrix, attention_kernels
from pdecode.models.attention_kernels import Scoring
from pdecode.models.backends import Backend

_CALLS = 32  # in one program, each waiting for the last
_LAYERS = 8  # that the calls take in turn, so that none finds its keys in the card's cache
_CHOSEN = 256  # rows of the head

Timed = tuple[
    Callable, tuple, int
]  # a function of (x, ...) that gives the next x, its operands, and the bytes it must read


def time_kernels(
    config: Config, dtype: str, widths: Sequence[int], contexts: Sequence[int], bandwidth: float
) -> Iterator[dict[str, Any]]:
    """On the default device, for one row. A back end that cannot take an operation is left out of it."""
    device = Device.default()
    names = [*Backend("auto", device).candidates, "xla"]
    jobs: list[tuple[str, int | None, int, str, Callable[[], Timed]]] = []
    for context, width in itertools.product(contexts, widths):
        for name in names:
            make = functools.partial(_attention, config, dtype, width, context, Backend(name, device))
            jobs.append(("attention", context, width, name, make))
        needs = attention_kernels.needs(config.head_size, dtype, Backend("auto", device), Scoring())
        if "cudnn" in names and not needs["cudnn"]:
            make = functools.partial(_unpaged, config, dtype, width, context)
            jobs.append(("attention", context, width, "cudnn, no pages or mask", make))
    for (operation, maker), width, name in itertools.product(_HEAD.items(), widths, names):
        if name != "cudnn":
            jobs.append(
                (operation, None, width, name, functools.partial(maker, config, dtype, width, Backend(name, device)))
            )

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


def _attention(config: Config, dtype: str, width: int, context: int, backend: Backend) -> Timed:
    page = backend.device.page_size
    pages = -(-context // page)
    stored = [_random(dtype, _LAYERS, pages, config.key_heads, page, config.head_size) for _ in "kv"]
    store = Store(stored[0], stored[1], jnp.arange(pages)[None, None, ::-1], jnp.array([[context]]))
    queries, keys = (_random(dtype, 1, width, heads, config.head_size) for heads in (config.heads, config.key_heads))
    layout = jnp.tri(width, dtype=bool)[None], context + jnp.arange(width)[None], jnp.int32(0)

    def run(inputs: Inputs) -> Array:
        plans = attention_kernels.plan(inputs, Scoring(), None, backend, None, None)

        @jax.jit
        def call(layer: Array, queries: Array) -> Array:
            return attention_kernels.attend(
                inputs._replace(queries=queries, layer=layer), None, None, plans, None, backend, None, None
            )

        return _repeated(call, inputs.queries)

    return run, (Inputs(queries, keys, keys, *layout, store),), 2 * context * keys[0, 0].nbytes


def _unpaged(config: Config, dtype: str, width: int, context: int) -> Timed:
    """The most that cuDNN can do: contiguous keys, all of which every query sees."""
    layers = [[_random(dtype, 1, context, config.key_heads, config.head_size) for _ in "kv"] for _ in range(_LAYERS)]

    def run(queries: Array, layers: list) -> Array:
        return _repeated(lambda i, x: jax.nn.dot_product_attention(x, *layers[i], implementation="cudnn"), queries)

    return run, (_random(dtype, 1, width, config.heads, config.head_size), layers), 2 * layers[0][0].nbytes


def _after(x: Array, results: Array) -> Array:
    return x + (0 * results.max(1, keepdims=True)).astype(x.dtype)


def _sketch(config: Config, dtype: str, width: int, backend: Backend) -> Timed:
    def run(x: Array, *sketch: Any) -> Array:
        return _repeated(lambda _, x: _after(x, products.sketch_product(x, sketch[0], sketch[1], backend)), x)

    operands = samples.sketch(width, config.vocab, config.width, 8, dtype)
    return run, operands, operands[1].nbytes


def _chosen(config: Config, dtype: str, width: int, backend: Backend) -> Timed:
    def run(x: Array, matrix: Matrix, ids: Array) -> Array:
        def call(turn: int, x: Array) -> Array:
            return _after(x, products.exact_logits(x, matrix, ids[turn], jnp.full(width, _CHOSEN), backend))

        return _repeated(call, x)

    weight = _random(dtype, config.vocab, config.width)
    ids = jax.random.randint(jax.random.key(0), (_LAYERS, width, _CHOSEN), 0, config.vocab)
    operands = _random(dtype, width, config.width), Matrix(weight, ("vocab", "width")), ids
    return run, operands, width * _CHOSEN * weight[0].nbytes


_HEAD = {"sketch product": _sketch, f"{_CHOSEN} chosen rows": _chosen}
