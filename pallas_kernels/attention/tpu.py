"""Block-masked attention for TPUs.

The last grid axis walks the stored pages, a few at each step and as far as the longest text goes, and then the blocks
of new keys. For a block that the tile does not see, the index map repeats a neighbour's index, so nothing is fetched,
and the body is skipped.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.attention.softmax import Partial
from pallas_kernels.attention.tiles import END, FIELDS, FIRST, LENGTH, RUN, Plan, Sizes, cut, within_a_run
from pallas_kernels.launch import Interpret, pad_to, round_up

_TILE_QUERIES = 512
_LAYER, _STORED_STEPS = range(2)
PAGES_PER_STEP = 4  # a step of the grid has a cost of its own, whatever it fetches


def block_sizes(inputs: Inputs) -> Sizes:
    _, tokens, heads, _ = inputs.queries.shape
    group = heads // inputs.keys.shape[2]
    per_head = min(round_up(tokens, 8), max(_TILE_QUERIES // group // 8 * 8, 8))
    return Sizes(group, within_a_run(per_head, inputs), 128, 128 if inputs.store is None else inputs.store.page_size)


def plan(inputs: Inputs, window: int | None) -> Plan:
    """A tile's rows go head after head. `seen` becomes, for each block of new keys, the latest one that is seen."""
    sizes = block_sizes(inputs)
    tiles = cut(inputs, window, sizes)
    latest = lax.cummax(jnp.where(tiles.seen > 0, jnp.arange(tiles.seen.shape[2], dtype=jnp.int32), -1), axis=2)
    mask = tiles.mask.reshape(len(latest), -1, tiles.mask.shape[3])
    return tiles._replace(horizon=jnp.tile(tiles.horizon, sizes.group)[..., None], mask=mask, seen=latest)


def _as_tiles(inputs: Inputs, sizes: Sizes) -> tuple[Array, Array, Array]:
    """Queries [B, K, tiles, group * tokens, D], and keys and values [B, K, blocks * new, D]."""
    batch, _, key_heads, dim = inputs.keys.shape
    queries = pad_to(inputs.queries, 1, sizes.tokens).reshape(batch, -1, sizes.tokens, key_heads, sizes.group, dim)
    queries = queries.transpose(0, 3, 1, 4, 2, 5).reshape(batch, key_heads, -1, sizes.group * sizes.tokens, dim)
    keys, values = (pad_to(x.swapaxes(1, 2), 2, sizes.new) for x in (inputs.keys, inputs.seen_values()))
    return queries, keys, values


def attend(
    inputs: Inputs,
    window: int | None = None,
    interpret: Interpret = False,
    tiles: Plan | None = None,
    cap: float | None = None,
    with_log_totals: bool = False,
) -> Any:
    """Computes what `reference.attend` does. `tiles` is `plan(inputs, window)`, for callers that have it."""
    sizes = block_sizes(inputs)
    tiles = plan(inputs, window) if tiles is None else tiles
    queries, keys, values = _as_tiles(inputs, sizes)
    batch, key_heads, count, height, dim = queries.shape
    new_blocks, (_, runs, pages) = tiles.seen.shape[2], tiles.table.shape
    at_once = 0 if inputs.store is None else min(PAGES_PER_STEP, pages)
    stored = (inputs.store or ())[:2] * at_once
    stored_steps = at_once and pl.cdiv(tiles.spans[..., END].max(), at_once)
    scalars = jnp.array([inputs.layer, stored_steps], jnp.int32)  # in the order of `_LAYER` and `_STORED_STEPS`

    def span(spans: Any, row: Array, tile: Array, field: int) -> Array:
        return spans[(row * count + tile) * FIELDS + field]

    def latest_seen(latest: Any, row: Array, tile: Array, new_step: Array) -> Array:
        return latest[(row * count + tile) * new_blocks + jnp.maximum(new_step, 0)]

    def stored_block(turn: int, b: Array, h: Array, t: Array, step: Array, *tables: Any) -> tuple:
        scalars, spans, _, table = tables
        field = functools.partial(span, spans, b, t)
        block = jnp.maximum(jnp.minimum(jnp.maximum(step * at_once + turn, field(FIRST)), field(END) - 1), 0)
        return scalars[_LAYER], table[(b * runs + field(RUN)) * pages + block], h, 0, 0

    def new_block(b: Array, h: Array, t: Array, step: Array, *tables: Any) -> tuple:
        return b, h, jnp.maximum(latest_seen(tables[2], b, t, step - tables[0][_STORED_STEPS]), 0), 0

    def kernel(scalars: Any, spans: Any, latest: Any, _table: Any, queries: Any, horizon: Any, *refs: Any) -> None:
        keys, values, mask, *stored, outs, peak, total, sums = refs
        row, tile, step = pl.program_id(0), pl.program_id(2), pl.program_id(3)
        field, new_step = functools.partial(span, spans, row, tile), step - scalars[_STORED_STEPS]

        def keep(partial: Partial) -> None:
            peak[...], total[...], sums[...] = partial

        def running() -> Partial:
            return Partial(peak[...], total[...], sums[...])

        def add_stored(turn: int) -> None:
            block = step * at_once + turn

            @pl.when((block >= field(FIRST)) & (block < field(END)))
            def add() -> None:
                arrays = (queries[...], stored[2 * turn][...], stored[2 * turn + 1][...])
                keep(running().add_stored(*arrays, block * sizes.stored, field(LENGTH), horizon[...], cap))

        pl.when(step == 0)(lambda: keep(Partial.empty(height, dim)))
        for turn in range(at_once):
            add_stored(turn)

        @pl.when((new_step >= 0) & (latest_seen(latest, row, tile, new_step) == new_step))
        def add_new() -> None:
            visible = jnp.broadcast_to(mask[...][None], (sizes.group, *mask.shape)).reshape(height, -1) != 0
            keep(running().add(queries[...], keys[...], values[...], visible, cap))

        @pl.when(new_step == new_blocks - 1)
        def finish() -> None:
            for out, values in zip(outs, (running().result, running().log_total)):
                out[...] = values().astype(out.dtype)

    outs = [(dim, queries.dtype), (1, jnp.float32)][: 1 + with_log_totals]
    tile_specs = [pl.BlockSpec((None, None, None, height, n), lambda b, h, t, *_: (b, h, t, 0, 0)) for n, _ in outs]
    new_spec = pl.BlockSpec((None, None, sizes.new, dim), new_block)
    in_specs = [
        tile_specs[0],
        pl.BlockSpec((None, None, height, 1), lambda b, h, t, *_: (b, t, 0, 0)),
        new_spec,
        new_spec,
        pl.BlockSpec((None, sizes.tokens, sizes.new), lambda b, h, t, *rest: (b, t, new_block(b, h, t, *rest)[2])),
    ]
    for index in range(len(stored)):
        in_specs.append(
            pl.BlockSpec((None, None, None, sizes.stored, dim), functools.partial(stored_block, index // 2))
        )
    [results] = pl.pallas_call(
        kernel,
        out_shape=[[jax.ShapeDtypeStruct((*queries.shape[:-1], n), dtype) for n, dtype in outs]],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(batch, key_heads, count, stored_steps + new_blocks),
            in_specs=in_specs,
            out_specs=[tile_specs],
            scratch_shapes=[pltpu.VMEM((height, size), jnp.float32) for size in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="block_masked_attention",
    )(
        *(x.ravel() for x in (scalars, tiles.spans, tiles.seen, tiles.table)),  # scalar memory pads each axis
        *(queries, tiles.horizon, keys, values, tiles.mask, *stored),
    )

    def by_token(x: Array) -> Array:
        x = x.reshape(batch, key_heads, count, sizes.group, sizes.tokens, -1).transpose(0, 2, 4, 1, 3, 5)
        return x.reshape(batch, count * sizes.tokens, -1, x.shape[-1])[:, : inputs.queries.shape[1]]

    return (by_token(results[0]), by_token(results[1])[..., 0]) if with_log_totals else by_token(results[0])
