"""Block-masked attention in plain JAX, for any device.

It walks the pages in blocks and stops at the longest text, so its cost follows the cache in use. Without a store it
can be differentiated.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import Inputs, Store
from pallas_kernels.attention.softmax import Partial
from pallas_kernels.launch import pad_to

_STORED_BLOCK = 128
_NEW_BLOCK = 512


def attend(inputs: Inputs, window: int | None = None) -> Array:
    """Returns [B, T, H, D]."""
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
        partial = _of_store(by_run, inputs.store, inputs.layer, horizon)
        partial = Partial(*(x.swapaxes(1, 2).reshape(*queries.shape[:3], -1) for x in partial))
    partial = _add_new(partial, queries, inputs, window)
    result = partial.result().reshape(batch, key_heads, tokens, group, dim).swapaxes(1, 2)
    return result.reshape(inputs.queries.shape).astype(inputs.queries.dtype)


def _of_store(queries: Array, store: Store, layer: Array, horizon: Array) -> Partial:
    """`queries` are [B, runs, K, n, D], and `horizon` is [B, runs, n, 1]."""
    pages = max(_STORED_BLOCK // store.page_size, 1)
    size, table = pages * store.page_size, pad_to(store.safe_table(), 2, pages)
    add = jax.vmap(Partial.add_stored, (0, 0, 0, 0, None, None, None))
    for _ in ("runs", "rows"):
        add = jax.vmap(add, (0, 0, 0, 0, None, 0, 0))

    def add_block(index: Array, partial: Partial) -> Partial:
        chosen = lax.dynamic_slice_in_dim(table, index * pages, pages, 2)[:, :, None]
        heads = jnp.arange(queries.shape[2])[:, None]

        def read(stored: Array) -> Array:
            block = stored.at[layer, chosen, heads].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return block.reshape(*queries.shape[:3], size, -1)

        return add(partial, queries, read(store.keys), read(store.values), index * size, store.lengths, horizon)

    blocks = jnp.maximum(horizon.min() + 1, 0) // size, -(-store.lengths.max() // size)
    return lax.fori_loop(*blocks, add_block, Partial.empty(*queries.shape))


def _add_new(partial: Partial, queries: Array, inputs: Inputs, window: int | None) -> Partial:
    tokens = inputs.keys.shape[1]
    size = min(_NEW_BLOCK, tokens)
    keys, values = (pad_to(x.swapaxes(1, 2), 2, size) for x in (inputs.keys, inputs.seen_values()))
    mask = pad_to(inputs.windowed_mask(window), 2, size)
    add = jax.vmap(jax.vmap(Partial.add, (0, 0, 0, 0, None)))

    def add_block(index: Array | int, partial: Partial) -> Partial:
        key, value, visible = (lax.dynamic_slice_in_dim(x, index * size, size, 2) for x in (keys, values, mask))
        return add(partial, queries, key, value, jnp.repeat(visible, queries.shape[2] // tokens, axis=1))

    return add_block(0, partial) if size == tokens else lax.fori_loop(0, keys.shape[2] // size, add_block, partial)
