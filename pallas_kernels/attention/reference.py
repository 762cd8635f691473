"""Block-masked attention in plain JAX, for any device.

It walks the keys in blocks and stops at the longest row, so its cost follows the cache in use. Without stores it can
be differentiated.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.inputs import Inputs, Store
from pallas_kernels.attention.softmax import Partial, horizons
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
    horizon = jnp.repeat(horizons(inputs.positions, window), group, axis=1)[..., None]

    partial = Partial.empty(*queries.shape)
    for store, start in zip(inputs.stores, inputs.starts()):
        partial = _add_store(partial, queries, store, inputs.layer, horizon - start[:, None, None])
    partial = _add_new(partial, queries, inputs, window)
    result = partial.result().reshape(batch, key_heads, tokens, group, dim).swapaxes(1, 2)
    return result.reshape(inputs.queries.shape).astype(inputs.queries.dtype)


def _add_store(partial: Partial, queries: Array, store: Store, layer: Array, horizon: Array) -> Partial:
    _, rows, key_heads, capacity, dim = store.keys.shape
    size = min(_STORED_BLOCK, capacity)
    add = jax.vmap(jax.vmap(Partial.add_stored, (0, 0, 0, 0, None, None, None)), (0, 0, 0, 0, None, 0, 0))

    def add_block(index: Array, partial: Partial) -> Partial:
        first = jnp.minimum(index * size, capacity - size)  # a last, short block overlaps the one before

        def read(stored: Array) -> Array:
            block = lax.dynamic_slice(stored, (layer, 0, 0, first, 0), (1, rows, key_heads, size, dim))[0]
            return block if store.rows is None else block[store.rows]

        unread = jnp.maximum(horizon, index * size - 1)
        return add(partial, queries, read(store.keys), read(store.values), first, store.lengths, unread)

    return lax.fori_loop(jnp.maximum(horizon.min() + 1, 0) // size, -(-store.lengths.max() // size), add_block, partial)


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
