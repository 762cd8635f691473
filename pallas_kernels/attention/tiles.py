"""Cuts attention into tiles, and finds the key blocks that each tile sees.

A tile is `tokens` queries of every head that shares a key head, so each key is read once for all.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.attention.softmax import horizons
from pallas_kernels.launch import pad_to

ROW, START, LENGTH, FIRST, END, FIELDS = range(6)  # what `Plan.spans` holds


class Sizes(NamedTuple):
    group: int  # heads per tile, padded
    tokens: int  # queries per head and tile
    new: int  # new keys per block
    stored: int  # stored keys per block


class Plan(NamedTuple):
    """What each tile sees. It depends on no layer's values, so one serves all the layers with the same window.

    Each kernel's `plan` lays these out for itself; they keep the row axis first.
    """

    horizon: Array  # [B, tiles, tokens]
    mask: Array  # [B, tiles, tokens, blocks * new]
    seen: Array  # [B, tiles, blocks] whether the tile sees any of the block's new keys
    spans: Array  # [B, tiles, stores, FIELDS] the stored row, its first position and length, and the blocks to visit


def cut(inputs: Inputs, window: int | None, sizes: Sizes) -> Plan:
    """Of the queries, keys and values, only the shapes matter."""
    batch = len(inputs.mask)
    horizon = pad_to(horizons(inputs.positions, window), 1, sizes.tokens, "edge").reshape(batch, -1, sizes.tokens)
    mask = pad_to(pad_to(inputs.windowed_mask(window), 1, sizes.tokens), 2, sizes.new).reshape(*horizon.shape, -1)
    seen = mask.reshape(*horizon.shape, -1, sizes.new).any((2, 4))

    spans = []
    for store, start in zip(inputs.stores, inputs.starts()):
        end = -(-store.lengths[:, None] // sizes.stored)
        first = jnp.clip((horizon.min(2) + 1 - start[:, None]) // sizes.stored, 0, end)
        fields = (store.row_of_each()[:, None], start[:, None], store.lengths[:, None], first, end)
        spans.append(jnp.stack(jnp.broadcast_arrays(*fields), -1))
    none = jnp.zeros((*horizon.shape[:2], FIELDS), jnp.int32)
    return Plan(horizon, mask.astype(jnp.int32), seen.astype(jnp.int32), jnp.stack(spans or [none], 2))


def stored_arrays(inputs: Inputs, sizes: Sizes) -> list[Array]:
    """The keys and the values of each store. Padding would copy them: keep a cache's capacity a multiple of 128."""
    return [pad_to(x, 3, sizes.stored) for store in inputs.stores for x in (store.keys, store.values)]
