"""Block-masked attention for GPUs, through Triton.

At decode widths there are too few tiles to fill the card, so each tile's key blocks are dealt out to several programs
and their partial softmaxes are merged afterwards (flash-decoding).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.attention.softmax import Partial
from pallas_kernels.attention.tiles import END, FIRST, LENGTH, ROW, START, Sizes, cut, join, repeat_for_group
from pallas_kernels.launch import Interpret, power_of_two, triton_options

_PROGRAMS = 256  # about two for each multiprocessor of a large card
_MAX_SPLITS = 16
_SMALLEST_DOT = 16
_BLOCK_BYTES = 16 * 1024  # of one block of keys or queries, so that two stages fit in 99 KB of shared memory


def supports(head_size: int) -> bool:
    return head_size >= _SMALLEST_DOT and head_size == power_of_two(head_size)


def block_sizes(inputs: Inputs) -> Sizes:
    _, tokens, heads, dim = inputs.queries.shape
    group = power_of_two(heads // inputs.keys.shape[2])
    block = max(min(_BLOCK_BYTES // (dim * inputs.queries.dtype.itemsize), 64), _SMALLEST_DOT)
    per_head = max(min(power_of_two(tokens), block // group), _SMALLEST_DOT // group, 1)
    return Sizes(group, per_head, min(max(power_of_two(tokens), _SMALLEST_DOT), block), block)


def key_splits(inputs: Inputs) -> int:
    sizes = block_sizes(inputs)
    batch, tokens, key_heads, _ = inputs.keys.shape
    blocks = sum(store.keys.shape[3] for store in inputs.stores) // sizes.stored
    return max(min(_PROGRAMS // (batch * key_heads * pl.cdiv(tokens, sizes.tokens)), blocks, _MAX_SPLITS), 1)


def _kernel(sizes: Sizes, splits: int, layer: Any, spans: Any, seen: Any, queries: Any, *refs: Any) -> None:
    horizon_ref, keys, values, mask, *stored, peak, total, sums = refs
    head, split = pl.program_id(1), pl.program_id(2)
    tile, horizon = queries[...], horizon_ref[...]

    def add_store(store: int, partial: Partial) -> Partial:
        row, start, length, first, end = (spans[store, field] for field in (ROW, START, LENGTH, FIRST, END))

        def add_block(turn: Array, partial: Partial) -> Partial:
            slot = (first + split + turn * splits) * sizes.stored
            block = (layer[0], row, head, pl.ds(slot, sizes.stored), slice(None))
            return partial.add_stored(
                tile, stored[2 * store][block], stored[2 * store + 1][block], slot, length, horizon - start
            )

        return lax.fori_loop(0, lax.div(end - first - split + splits - 1, splits), add_block, partial)

    def add_new(block: Array, partial: Partial) -> Partial:
        at = pl.ds(block * sizes.new, sizes.new)
        return lax.cond(
            (seen[block] != 0) & (lax.rem(block, splits) == splits - 1 - split),
            lambda: partial.add(tile, keys[at, :], values[at, :], repeat_for_group(mask[:, at], sizes.group)),
            lambda: partial,
        )

    partial = Partial.empty(*tile.shape)
    for store in range(len(stored) // 2):
        partial = add_store(store, partial)
    peak[...], total[...], sums[...] = lax.fori_loop(0, seen.shape[0], add_new, partial)


def attend(inputs: Inputs, window: int | None = None, interpret: Interpret = False) -> Array:
    """Returns [B, T, H, D]."""
    if not supports(inputs.queries.shape[3]):
        raise ValueError(f"The GPU kernel needs a head size of 16, 32, 64, ..., not {inputs.queries.shape[3]}.")
    sizes, splits = block_sizes(inputs), key_splits(inputs)
    tiles = cut(inputs, window, sizes)
    batch, key_heads, count, height, dim = tiles.queries.shape

    def per_tile(array: Array) -> pl.BlockSpec:
        rest = array.shape[2:]
        return pl.BlockSpec((None, None, *rest), lambda i, h, s: (i // count, i % count, *(0 for _ in rest)))

    def whole(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec(array.shape, lambda *_: (0,) * array.ndim)

    new_spec = pl.BlockSpec((None, None, *tiles.keys.shape[2:]), lambda i, h, s: (i // count, h, 0, 0))
    mask = tiles.mask.reshape(batch, count, sizes.tokens, -1)
    layer = inputs.layer.reshape(1)
    peak, total, sums = pl.pallas_call(
        functools.partial(_kernel, sizes, splits),
        out_shape=[
            jax.ShapeDtypeStruct((splits, batch, key_heads, count, height, n), jnp.float32) for n in (1, 1, dim)
        ],
        grid=(batch * count, key_heads, splits),
        in_specs=[
            whole(layer),
            per_tile(tiles.spans),
            per_tile(tiles.seen),
            pl.BlockSpec((None, None, None, height, dim), lambda i, h, s: (i // count, h, i % count, 0, 0)),
            per_tile(tiles.horizon),
            new_spec,
            new_spec,
            per_tile(mask),
            *map(whole, tiles.stored),
        ],
        out_specs=[
            pl.BlockSpec((None, None, None, None, height, n), lambda i, h, s: (s, i // count, h, i % count, 0, 0))
            for n in (1, 1, dim)
        ],
        name="block_masked_attention",
        **triton_options(interpret),
    )(layer, tiles.spans, tiles.seen, tiles.queries, tiles.horizon, tiles.keys, tiles.values, mask, *tiles.stored)
    share = jnp.exp(peak - peak.max(0))
    return join(Partial(peak.max(0), (share * total).sum(0), (share * sums).sum(0)).result(), inputs, sizes)
