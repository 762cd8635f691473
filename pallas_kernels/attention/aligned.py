"""Lays attention's keys out so that a query's result does not depend on which of its keys are new.

A kernel sums a block of keys in an order that depends on their places in it. So each query gets the end of its text as
it would be stored: the cached part of the last block, and then the new tokens that it sees, in blocks that begin at
multiples of the block's size. The store keeps only its whole blocks. A block that a query does not see changes no bit
of its result.

The tokens of a chain share one such end. Each node of a tree gets its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.launch import round_up


class Alignment(NamedTuple):
    """Where each of N places takes its key from. It serves all the layers of a pass."""

    mask: Array  # [B, T, N]
    positions: Array  # [B, N]
    tokens: Array  # [B, N] says which new token a place holds, or is -1 for a stored one.
    pages: Array  # [B, N] holds the stored ones' pages.


def alignment(inputs: Inputs, block: int, chains: bool) -> Alignment:
    """With `chains`, the mask must hold nothing else. Of the queries, keys and values, only the shapes matter."""
    (batch, tokens, _), store = inputs.mask.shape, inputs.store
    cached = 0 if store is None else block - 1  # at most so many in a last block
    places = (
        round_up(tokens + inputs.runs * (cached + block - 1), block)
        if chains
        else tokens * round_up(cached + tokens, block)
    )
    indices, slots = jnp.arange(tokens, dtype=jnp.int32), jnp.arange(places, dtype=jnp.int32)
    nothing = jnp.zeros((batch, 1, 1), jnp.int32)
    table, lengths = (nothing, nothing[:, 0]) if store is None else (store.safe_table(), store.lengths)

    def of_row(mask: Array, positions: Array, table: Array, lengths: Array) -> Alignment:
        runs, counts = indices // (tokens // inputs.runs), mask.sum(1, dtype=jnp.int32)
        lengths = lengths[runs]
        # Each text's end is laid out for its tip, which is the chain's last token or else the node itself.
        tips = jnp.where(mask, indices[:, None], -1).max(0) if chains else indices
        sizes = jnp.where((tips == indices) & (counts > 0), -(-(lengths % block + counts) // block) * block, 0)
        ends = jnp.cumsum(sizes)
        tip = jnp.minimum((slots[:, None] >= ends).sum(1, dtype=jnp.int32), tokens - 1)
        depth = slots - (ends - sizes + lengths % block)[tip]  # It is negative for a stored key.
        if chains:
            source = (jnp.cumsum(mask, 1)[tip] <= depth[:, None]).sum(1, dtype=jnp.int32)
        else:
            source = jnp.argsort(jnp.where(mask, positions, 2**30), 1)[tip, jnp.clip(depth, 0, tokens - 1)]
        source, stored = jnp.minimum(source, tokens - 1), lengths[tip] + depth
        seen = (tips[:, None] == tip) & (depth < counts[:, None]) & (counts[:, None] > 0) & (slots < ends[-1])
        pages = table[
            runs[tip], jnp.clip(stored // (block if store is None else store.page_size), 0, table.shape[1] - 1)
        ]
        return Alignment(seen, jnp.where(depth < 0, stored, positions[source]), jnp.where(depth < 0, -1, source), pages)

    return jax.vmap(of_row)(inputs.mask, inputs.positions, table, lengths)


def outline(inputs: Inputs, layout: Alignment, block: int) -> Inputs:
    """Returns what `aligned` does, but with mere shapes for the keys and values."""
    keys = jax.ShapeDtypeStruct((*layout.tokens.shape, *inputs.keys.shape[2:]), inputs.keys.dtype)
    store = inputs.store and inputs.store._replace(lengths=inputs.store.lengths // block * block)
    return inputs._replace(keys=keys, values=keys, mask=layout.mask, store=store, key_positions=layout.positions)  # type: ignore[arg-type]


def aligned(inputs: Inputs, layout: Alignment, block: int) -> Inputs:
    """Returns the same attention, with the ends of the texts as its new keys and values."""
    rows = jnp.arange(len(layout.tokens))[:, None]

    def placed(new: Array, stored: Array | None) -> Array:
        own = new[rows, jnp.maximum(layout.tokens, 0)]
        if stored is None:
            return own
        cached = stored[inputs.layer, layout.pages, :, layout.positions % stored.shape[3], : new.shape[3]]
        return jnp.where(layout.tokens[:, :, None, None] < 0, cached.astype(new.dtype), own)

    keys, values = map(placed, (inputs.keys, inputs.values), inputs.store[:2] if inputs.store else (None, None))
    return outline(inputs, layout, block)._replace(keys=keys, values=values)
