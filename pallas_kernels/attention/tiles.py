"""Cuts attention into tiles, and finds the key blocks that each tile sees.

A tile is `tokens` queries of every head that shares a key head, so each key is read once for all. It lies in one run.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.launch import pad_to

RUN, LENGTH, FIRST, END, FIELDS = range(5)  # what `Plan.spans` holds


class Sizes(NamedTuple):
    group: int  # heads per tile, padded
    tokens: int  # queries per head and tile
    new: int  # new keys per block
    stored: int  # stored keys per block, which lie in one page


class Plan(NamedTuple):
    """What each tile sees. It depends on no layer's values, so one serves all the layers with the same window.

    Each kernel's `plan` lays these out for itself; they keep the row axis first.
    """

    horizon: Array  # [B, tiles, tokens]
    mask: Array  # [B, tiles, tokens, blocks * new]
    seen: Array  # [B, tiles, blocks] whether the tile sees any of the block's new keys
    spans: Array  # [B, tiles, FIELDS] the tile's run, its text's length, and the stored blocks to visit
    table: Array  # [B, runs, n] with no page outside the store


def within_a_run(tokens: int, inputs: Inputs) -> int:
    """Returns a tile's queries per head: `tokens`, or fewer if tiles would otherwise cross runs."""
    return tokens if inputs.runs == 1 else math.gcd(tokens, inputs.queries.shape[1] // inputs.runs)


def cut(inputs: Inputs, window: int | None, sizes: Sizes) -> Plan:
    """Cuts the queries into tiles. Of the queries, keys and values, only the shapes matter."""
    batch, store = len(inputs.mask), inputs.store
    horizon = pad_to(inputs.horizons(window), 1, sizes.tokens, "edge").reshape(batch, -1, sizes.tokens)
    mask = pad_to(pad_to(inputs.windowed_mask(window), 1, sizes.tokens), 2, sizes.new).reshape(*horizon.shape, -1)
    seen = mask.reshape(*horizon.shape, -1, sizes.new).any((2, 4))

    nothing = jnp.zeros((batch, 1, 1), jnp.int32)
    table, lengths = (nothing, nothing[:, 0]) if store is None else (store.safe_table(), store.lengths)
    tiles_per_run = horizon.shape[1] // inputs.runs
    lengths, runs = jnp.repeat(lengths, tiles_per_run, 1), jnp.arange(horizon.shape[1]) // tiles_per_run
    end = -(-lengths // sizes.stored)
    first = jnp.clip((horizon.min(2) + 1) // sizes.stored, 0, end)
    spans = jnp.stack(jnp.broadcast_arrays(runs, lengths, first, end), -1).astype(jnp.int32)
    return Plan(horizon, mask.astype(jnp.int32), seen.astype(jnp.int32), spans, table)
