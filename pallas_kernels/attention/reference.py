"""Block-masked attention in plain JAX, for any device.

It walks each text's pages in blocks, from the first that a window leaves in sight, so its cost follows those in use.
The heads of a group are rows of one product, so no key is repeated. Without a store it can be differentiated.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import Inputs, Store
from pallas_kernels.attention.softmax import Partial
from pallas_kernels.launch import pad_to

_STORED_BLOCK = 128
_NEW_BLOCK = 512
# On a wide device a block costs several launches and a word with the host, so it is as large as these allow.
_GATHERED_BYTES = 2**23  # of keys and values; about what the card reads in that time
_SCORE_BYTES = 2**25


def attend(
    inputs: Inputs,
    window: int | None = None,
    cap: float | None = None,
    with_log_totals: bool = False,
    wide: bool = False,
) -> Any:
    """Returns [B, T, H, D], and if asked the log-sum-exp [B, T, H] of each query's scores."""
    batch, tokens, heads, dim = inputs.queries.shape
    key_heads = inputs.keys.shape[2]
    group = heads // key_heads
    queries = inputs.queries.reshape(batch, tokens, key_heads, group, dim).swapaxes(1, 2)
    queries = queries.reshape(batch, key_heads, tokens * group, dim)

    if inputs.store is None:
        partial = Partial.empty(*queries.shape)
    else:
        horizon = jnp.repeat(inputs.horizons(window), group, axis=1).reshape(batch, inputs.runs, -1, 1)
        by_run = queries.reshape(batch, key_heads, inputs.runs, -1, dim).swapaxes(1, 2)
        partial = _of_store(by_run, inputs.store, inputs.layer, horizon, cap, block_pages(inputs, window, wide))
        partial = Partial(*(x.swapaxes(1, 2).reshape(*queries.shape[:3], -1) for x in partial))
    partial = _add_new(partial, queries, inputs, window, cap)

    def by_token(x: Array) -> Array:
        return x.reshape(batch, key_heads, tokens, group, -1).swapaxes(1, 2).reshape(batch, tokens, heads, -1)

    result = by_token(partial.result()).astype(inputs.queries.dtype)
    return (result, by_token(partial.log_total())[..., 0]) if with_log_totals else result


def block_pages(inputs: Inputs, window: int | None, wide: bool) -> int:
    """How many pages of each text are gathered at once."""
    assert inputs.store is not None
    (batch, tokens, heads, dim), store, keys = inputs.queries.shape, inputs.store, _STORED_BLOCK
    if wide:
        gathered = 2 * batch * inputs.runs * inputs.keys.shape[2] * dim * store.keys.dtype.itemsize
        most = min(_GATHERED_BYTES // gathered, _SCORE_BYTES // (4 * batch * tokens * heads))
        keys = max(most if window is None else min(most, window + 2 * store.page_size), keys)
    return min(max(keys // store.page_size, 1), store.table.shape[2])


def _of_store(queries: Array, store: Store, layer: Array, horizon: Array, cap: float | None, pages: int) -> Partial:
    """`queries` are [B, runs, K, n, D], and `horizon` is [B, runs, n, 1]."""
    size, first = store.page_size, jnp.maximum(horizon.min((2, 3)) + 1, 0) // store.page_size
    add = jax.vmap(jax.vmap(jax.vmap(functools.partial(Partial.add_stored, cap=cap), (0, 0, 0, 0, None, None, None))))

    def add_block(index: Array | int, partial: Partial) -> Partial:
        start = first + index * pages
        chosen, heads = store.pages_at(start[..., None] + jnp.arange(pages))[:, :, None], jnp.arange(queries.shape[2])

        def read(stored: Array) -> Array:
            block = stored.at[layer, chosen, heads[:, None]].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return block.reshape(*queries.shape[:3], pages * size, -1)[..., : queries.shape[4]]

        return add(partial, queries, read(store.keys), read(store.values), start * size, store.lengths, horizon)

    empty, blocks = Partial.empty(*queries.shape), -((first * size - store.lengths) // (pages * size))
    return add_block(0, empty) if pages == store.table.shape[2] else lax.fori_loop(0, blocks.max(), add_block, empty)


def _add_new(partial: Partial, queries: Array, inputs: Inputs, window: int | None, cap: float | None) -> Partial:
    tokens = inputs.keys.shape[1]
    size = min(_NEW_BLOCK, tokens)
    keys, values = (pad_to(x.swapaxes(1, 2), 2, size) for x in (inputs.keys, inputs.seen_values()))
    mask = pad_to(inputs.windowed_mask(window), 2, size)
    add = jax.vmap(jax.vmap(functools.partial(Partial.add, cap=cap), (0, 0, 0, 0, None)))

    def add_block(index: Array | int, partial: Partial) -> Partial:
        key, value, visible = (lax.dynamic_slice_in_dim(x, index * size, size, 2) for x in (keys, values, mask))
        return add(partial, queries, key, value, jnp.repeat(visible, queries.shape[2] // tokens, axis=1))

    return add_block(0, partial) if size == tokens else lax.fori_loop(0, keys.shape[2] // size, add_block, partial)
