"""Cuts attention's inputs into the tiles that both kernels work on, and finds the key blocks that each tile sees.

A tile is `tokens` queries of every head that shares a key head, head after head, so each key is read once for all.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.attention.softmax import horizons
from pallas_kernels.launch import pad_to

ROW, START, LENGTH, FIRST, END, FIELDS = range(6)  # what `Tiles.spans` holds


class Sizes(NamedTuple):
    group: int  # heads per tile, padded
    tokens: int  # queries per head and tile
    new: int  # new keys per block
    stored: int  # stored keys per block


class Tiles(NamedTuple):
    queries: Array  # [B, K, tiles, group * tokens, D]
    horizon: Array  # [B, tiles, group * tokens, 1]
    keys: Array  # [B, K, blocks * new, D]
    values: Array  # [B, K, blocks * new, D]
    mask: Array  # [B, tiles * tokens, blocks * new]
    seen: Array  # [B, tiles, blocks] whether the tile sees any of the block's new keys
    spans: Array  # [B, tiles, stores, FIELDS] the stored row, its first position and length, and the blocks to visit
    stored: list[Array]  # the keys and the values of each store


def cut(inputs: Inputs, window: int | None, sizes: Sizes) -> Tiles:
    batch, tokens, _, dim = inputs.queries.shape
    key_heads = inputs.keys.shape[2]
    queries = pad_to(pad_to(inputs.queries.reshape(batch, tokens, key_heads, -1, dim), 3, sizes.group), 1, sizes.tokens)
    queries = queries.reshape(batch, -1, sizes.tokens, key_heads, sizes.group, dim).transpose(0, 3, 1, 4, 2, 5)
    tiles = queries.shape[2]
    horizon = pad_to(horizons(inputs.positions, window), 1, sizes.tokens, "edge").reshape(batch, tiles, -1)
    mask = pad_to(pad_to(inputs.windowed_mask(window), 1, sizes.tokens), 2, sizes.new)

    spans = jnp.zeros((batch, tiles, max(len(inputs.stores), 1), FIELDS), jnp.int32)
    for index, (store, start) in enumerate(zip(inputs.stores, inputs.starts())):
        end = -(-store.lengths[:, None] // sizes.stored)
        first = jnp.clip((horizon.min(2) + 1 - start[:, None]) // sizes.stored, 0, end)
        fields = (store.row_of_each()[:, None], start[:, None], store.lengths[:, None], first, end)
        spans = spans.at[:, :, index].set(jnp.stack(jnp.broadcast_arrays(*fields), -1))

    return Tiles(
        queries=queries.reshape(batch, key_heads, tiles, -1, dim),
        horizon=jnp.tile(horizon, sizes.group)[..., None],
        keys=pad_to(inputs.keys.swapaxes(1, 2), 2, sizes.new),
        values=pad_to(inputs.seen_values().swapaxes(1, 2), 2, sizes.new),
        mask=mask.astype(jnp.int32),
        seen=mask.reshape(batch, tiles, sizes.tokens, -1, sizes.new).any((2, 4)).astype(jnp.int32),
        spans=spans,
        # Padding would copy the cache, so callers that care keep its capacity a multiple of 128.
        stored=[pad_to(x, 3, sizes.stored) for store in inputs.stores for x in (store.keys, store.values)],
    )


def repeat_for_group(mask: Array, group: int) -> Array:
    """Inside a kernel: a [tokens, keys] mask for a whole tile."""
    return jnp.broadcast_to(mask[None], (group, *mask.shape)).reshape(-1, mask.shape[1]) != 0


def join(result: Array, inputs: Inputs, sizes: Sizes) -> Array:
    """From the layout of `Tiles.queries` back to [B, T, H, D]."""
    batch, tokens, heads, dim = inputs.queries.shape
    key_heads = inputs.keys.shape[2]
    result = result.reshape(batch, key_heads, -1, sizes.group, sizes.tokens, dim).transpose(0, 2, 4, 1, 3, 5)
    result = result.reshape(batch, -1, key_heads, sizes.group, dim)[:, :tokens, :, : heads // key_heads]
    return result.reshape(inputs.queries.shape).astype(inputs.queries.dtype)
