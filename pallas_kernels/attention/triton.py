"""Block-masked attention for Ampere and newer GPUs, through Triton.

The kernel reads and writes the model's own layouts. At decode widths there are too few tiles to fill the card, so each
tile's key blocks are dealt out to several programs, whose results one more operation averages (flash-decoding).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import fp8
from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.attention.softmax import Partial
from pallas_kernels.attention.tiles import END, FIRST, LENGTH, RUN, Plan, Sizes, cut, within_a_run
from pallas_kernels.launch import Interpret, pad_to, power_of_two, triton_options

_PROGRAMS = 256  # about two for each multiprocessor of a large card
_MAX_SPLITS = 16
_SMALLEST_DOT = 16  # rows; a smaller block is repeated, inside the kernel, until it has as many
_BLOCK_BYTES = 16 * 1024  # of one block of keys or queries, so that two stages fit in 99 KB of shared memory


def lacks(head_size: int) -> str | None:
    return None if head_size == power_of_two(max(head_size, _SMALLEST_DOT)) else "a head size of 16, 32, 64, ..."


def block_sizes(inputs: Inputs) -> Sizes:
    _, tokens, heads, dim = inputs.queries.shape
    group = power_of_two(heads // inputs.keys.shape[2])
    block = max(min(_BLOCK_BYTES // (dim * inputs.queries.dtype.itemsize), 64), _SMALLEST_DOT)
    new = min(power_of_two(tokens), block)
    stored = block if inputs.store is None else math.gcd(block, inputs.store.page_size)
    return Sizes(group, within_a_run(min(new, max(block // group, 1)), inputs), new, stored)


def key_splits(inputs: Inputs) -> int:
    sizes = block_sizes(inputs)
    batch, tokens, key_heads, _ = inputs.keys.shape
    blocks = 0 if inputs.store is None else inputs.store.capacity // sizes.stored
    most = min(_PROGRAMS // (batch * key_heads * pl.cdiv(tokens, sizes.tokens)), blocks, _MAX_SPLITS)
    return power_of_two(most // 2 + 1)  # the largest that is at most so many


def plan(inputs: Inputs, window: int | None) -> Plan:
    """The horizon and the mask get a row for each row of a tile: token after token, each with all its heads."""
    sizes = block_sizes(inputs)
    tiles, copies = cut(inputs, window, sizes), max(_SMALLEST_DOT // (sizes.tokens * sizes.group), 1)

    def for_each_row(x: Array) -> Array:
        return jnp.tile(jnp.repeat(x, sizes.group, 2), (1, 1, copies, 1))

    mask = pad_to(tiles.mask, 3, _SMALLEST_DOT)  # nothing sees the repeats of a small block of keys
    return tiles._replace(horizon=for_each_row(tiles.horizon[..., None]), mask=for_each_row(mask))


def _repeated(block: Array) -> Array:
    if len(block) >= _SMALLEST_DOT:
        return block
    return jnp.broadcast_to(block[None], (_SMALLEST_DOT // len(block), *block.shape)).reshape(_SMALLEST_DOT, -1)


def _kernel(
    sizes: Sizes, splits: int, cap: float | None, layer: Any, spans: Any, seen: Any, queries: Any, *refs: Any
) -> None:
    horizon_ref, keys, values, mask, table, *stored, out, log_total = refs
    head, split = pl.program_id(1), pl.program_id(2)
    height = sizes.tokens * sizes.group
    tile, horizon = _repeated(queries[...].reshape(height, -1)), horizon_ref[...]

    def add_store(partial: Partial) -> Partial:
        run, length, first, end = (spans[field] for field in (RUN, LENGTH, FIRST, END))
        page_size = stored[0].shape[3]

        def add_block(turn: Array, partial: Partial) -> Partial:
            position = (first + split + turn * splits) * sizes.stored
            page, slots = table[run, lax.div(position, page_size)], pl.ds(lax.rem(position, page_size), sizes.stored)
            block = (layer[0], page, head, slots, slice(None))
            return partial.add_stored(tile, stored[0][block], stored[1][block], position, length, horizon, cap)

        return lax.fori_loop(0, lax.div(end - first - split + splits - 1, splits), add_block, partial)

    def add_new(block: Array, partial: Partial) -> Partial:
        def add() -> Partial:
            at = pl.ds(block * sizes.new, sizes.new)
            key, value = _repeated(keys[at, :]), _repeated(values[at, :])
            visible = mask[:, pl.ds(block * len(key), len(key))]
            value = jnp.where(visible.max(0)[:, None] != 0, value, jnp.zeros_like(value))  # 0 * NaN is NaN
            return partial.add(tile, key, value, visible != 0, cap)

        return lax.cond((seen[block] != 0) & (lax.rem(block, splits) == splits - 1 - split), add, lambda: partial)

    def write(ref: Any, rows: Array) -> None:
        rows = rows if len(rows) == height else rows.reshape(-1, height, rows.shape[1]).max(0)  # the repeats are equal
        ref[...] = rows.reshape(ref.shape).astype(ref.dtype)

    partial = Partial.empty(*tile.shape)
    partial = add_store(partial) if stored else partial
    partial = lax.fori_loop(0, seen.shape[0], add_new, partial)
    write(out, partial.result())
    write(log_total, partial.log_total())


def _average(results: Array, log_totals: Array, dtype: Any, interpret: Interpret) -> Array:
    """Returns the average of the splits' results [splits, B, T, K, group, D].

    XLA would make two or three launches of this.
    """
    splits, batch, tokens, key_heads, group, dim = results.shape

    def kernel(results: Any, log_totals: Any, out: Any) -> None:
        shares = jnp.exp(log_totals[...] - log_totals[...].max(0)[None])
        out[...] = ((shares * results[...]).sum(0) / shares.sum(0)).astype(dtype)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(results.shape[1:], dtype),
        grid=(batch, tokens, key_heads),
        in_specs=[pl.BlockSpec((splits, None, None, None, group, n), lambda *at: (0, *at, 0, 0)) for n in (dim, 1)],
        out_specs=pl.BlockSpec((None, None, None, group, dim), lambda *at: (*at, 0, 0)),
        name="average_splits",
        **triton_options(interpret),
    )(results, log_totals)


def attend(
    inputs: Inputs,
    window: int | None = None,
    interpret: Interpret = False,
    tiles: Plan | None = None,
    cap: float | None = None,
    with_log_totals: bool = False,
) -> Any:
    """Computes what `reference.attend` does. `tiles` is `plan(inputs, window)`, for callers that have it."""
    batch, tokens, heads, dim = inputs.queries.shape
    if lacks(dim):
        raise ValueError(f"The Triton kernel needs {lacks(dim)}, not {dim}.")
    sizes, splits, key_heads = block_sizes(inputs), key_splits(inputs), inputs.keys.shape[2]
    tiles = plan(inputs, window) if tiles is None else tiles
    count, stored, layer = tiles.seen.shape[1], [*map(fp8.as_bytes, (inputs.store or ())[:2])], inputs.layer.reshape(1)
    # Triton's blocks are powers of two. Only widths and groups that are not need padding.
    queries = pad_to(pad_to(inputs.queries.reshape(batch, tokens, key_heads, -1, dim), 3, sizes.group), 1, sizes.tokens)
    keys, values = (pad_to(x, 1, sizes.new) for x in (inputs.keys, inputs.values))

    def per_tile(array: Array) -> pl.BlockSpec:
        rest = array.shape[2:]
        return pl.BlockSpec((None, None, *rest), lambda i, h, s: (i // count, i % count, *(0 for _ in rest)))

    def whole(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec(array.shape, lambda *_: (0,) * array.ndim)

    tile = (None, sizes.tokens, None, sizes.group)
    new_spec = pl.BlockSpec((None, keys.shape[1], None, dim), lambda i, h, s: (i // count, 0, h, 0))
    results, log_totals = pl.pallas_call(
        functools.partial(_kernel, sizes, splits, cap),
        out_shape=[
            jax.ShapeDtypeStruct((splits, *queries.shape), queries.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((splits, *queries.shape[:-1], 1), jnp.float32),
        ],
        grid=(batch * count, key_heads, splits),
        in_specs=[
            whole(layer),
            per_tile(tiles.spans),
            per_tile(tiles.seen),
            pl.BlockSpec((*tile, dim), lambda i, h, s: (i // count, i % count, h, 0, 0)),
            per_tile(tiles.horizon),
            new_spec,
            new_spec,
            per_tile(tiles.mask),
            pl.BlockSpec((None, *tiles.table.shape[1:]), lambda i, h, s: (i // count, 0, 0)),
            *map(whole, stored),
        ],
        out_specs=[
            pl.BlockSpec((None, *tile, n), lambda i, h, s: (s, i // count, i % count, h, 0, 0)) for n in (dim, 1)
        ],
        name="block_masked_attention",
        **triton_options(interpret),
    )(layer, tiles.spans, tiles.seen, queries, tiles.horizon, keys, values, tiles.mask, tiles.table, *stored)
    result = results[0] if splits == 1 else _average(results, log_totals, queries.dtype, interpret)

    def by_token(x: Array) -> Array:
        return x[:, :tokens, :, : heads // key_heads].reshape(batch, tokens, heads, -1)

    return (
        (by_token(result), by_token(jax.nn.logsumexp(log_totals, 0))[..., 0]) if with_log_totals else by_token(result)
    )
