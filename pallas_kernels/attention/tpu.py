"""Block-masked attention for TPUs.

A step of the grid is one tile of queries, for as many key heads as fit. It loops over just the blocks that the tile
sees, and fetches them with its own copies, a few ahead. So its time follows the tokens in use, whatever the cache's
capacity. Scalar memory holds only the page table of the step's own text, whatever the batch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.attention.softmax import Partial
from pallas_kernels.attention.tiles import END, FIELDS, FIRST, LENGTH, Plan, Sizes, cut, within_a_run
from pallas_kernels.launch import Interpret, pad_to, round_up

LANES = 128  # A copy takes whole rows of so many, and so the cache's heads must be padded to a multiple.
STAGES = 4  # blocks in flight
_TILE_QUERIES = 512  # for each key head
_STEP_QUERIES, _STEP_HEADS = 1024, 8  # of all a step's key heads, if they are of 128
_FIRST_NEW, _END_NEW = FIELDS, FIELDS + 1  # `plan` adds these to each span.


def scalar_bytes(inputs: Inputs) -> int:
    """Returns the scalar memory that the kernel needs. A table and a span are each held twice."""
    pages = 1 if inputs.store is None else inputs.store.table.shape[2]
    return 4 * (2 * round_up(pages, LANES) + 3 * LANES)


def block_sizes(inputs: Inputs, block: int | None = None) -> Sizes:
    _, tokens, heads, _ = inputs.queries.shape
    group = heads // inputs.keys.shape[2]
    per_head = min(round_up(tokens, 8), max(_TILE_QUERIES // group // 8 * 8, 8))
    new = block or min(round_up(tokens, 16), LANES)
    return Sizes(group, within_a_run(per_head, inputs), new, LANES if inputs.store is None else inputs.store.page_size)


def heads_in_a_step(inputs: Inputs) -> int:
    sizes, (*_, key_heads, dim) = block_sizes(inputs), inputs.keys.shape
    most = min(_STEP_QUERIES // (sizes.group * sizes.tokens), _STEP_HEADS) // pl.cdiv(dim, LANES)
    return max(count for count in range(1, max(most, 1) + 1) if key_heads % count == 0)


def plan(inputs: Inputs, window: int | None, block: int | None = None) -> Plan:
    """A tile's rows go head after head, and its mask block after block: [B, tiles, blocks, tokens, LANES]."""
    sizes = block_sizes(inputs, block)
    tiles = cut(inputs, window, sizes)
    blocks = jnp.arange(tiles.seen.shape[2], dtype=jnp.int32)
    new = jnp.where(tiles.seen, blocks, len(blocks)).min(2), jnp.where(tiles.seen, blocks + 1, 0).max(2)
    return tiles._replace(
        horizon=jnp.tile(tiles.horizon, sizes.group)[..., None],
        mask=pad_to(tiles.mask.reshape(*tiles.horizon.shape, -1, sizes.new).swapaxes(2, 3), 4, LANES),
        spans=jnp.concatenate([tiles.spans, jnp.stack(new, -1)], -1)[:, :, None],
        table=tiles.table[:, :, None],
    )


class _Blocks(NamedTuple):
    """A range of blocks on their way through a ring of buffers. `sources(block)` gives what each buffer is to get."""

    first: Array
    end: Array
    sources: Callable[[Array], Sequence[Any]]
    buffers: Sequence[Any]
    semaphores: Any

    def _copies(self, block: Array) -> list[Any]:
        stage, pairs = lax.rem(block, STAGES), enumerate(zip(self.sources(block), self.buffers))
        return [pltpu.make_async_copy(a, b.at[stage], self.semaphores.at[stage, i]) for i, (a, b) in pairs]

    def _start(self, block: Array) -> None:
        for copy in self._copies(block):
            copy.start()

    def begin(self) -> None:
        pl.loop(self.first, jnp.minimum(self.first + STAGES, self.end))(self._start)

    def fold(self, add: Callable[..., Partial], partial: Partial) -> Partial:
        """Calls `add(partial, block, *contents)` for each block."""

        def step(block: Array, partial: Partial) -> Partial:
            for copy in self._copies(block):
                copy.wait()
            partial = add(partial, block, *(buffer[lax.rem(block, STAGES)] for buffer in self.buffers))
            pl.when(block + STAGES < self.end)(lambda: self._start(block + STAGES))
            return partial

        return lax.fori_loop(self.first, self.end, step, partial)


def _kernel(sizes: Sizes, cap: float | None, layer: Any, span: Any, table: Any, queries: Any, *refs: Any) -> None:
    horizon, (new_keys, new_values, masks), store, outs, new_ring, stored_ring = refs
    (at_once, height, _), row, tile = queries.shape, pl.program_id(0), pl.program_id(2)
    heads = pl.ds(pl.program_id(1) * at_once, at_once)

    def new_block(block: Array) -> list[Any]:
        return [new_keys.at[row, block, heads], new_values.at[row, block, heads], masks.at[row, tile, block]]

    def stored_block(block: Array) -> list[Any]:
        return [x.at[layer[0], table[0, block], heads] for x in store]

    def add_new(partial: Partial, _: Array, keys: Array, values: Array, mask: Array) -> Partial:
        visible = jnp.broadcast_to(mask[None], (sizes.group, *mask.shape)).reshape(height, -1)[:, : sizes.new] != 0
        return jax.vmap(functools.partial(Partial.add, visible=visible, cap=cap))(partial, queries[...], keys, values)

    def add_stored(partial: Partial, block: Array, keys: Array, values: Array) -> Partial:
        place: Any = {"first": block * sizes.stored, "length": span[0, LENGTH], "horizon": horizon[...], "cap": cap}
        return jax.vmap(lambda *own: Partial.add_stored(*own, **place))(partial, queries[...], keys, values)

    kinds: Any = [(_Blocks(span[0, FIRST], span[0, END], stored_block, *stored_ring), add_stored)] if store else []
    kinds.append((_Blocks(span[0, _FIRST_NEW], span[0, _END_NEW], new_block, *new_ring), add_new))
    for blocks, _ in kinds:
        blocks.begin()
    partial = Partial.empty(*queries.shape)
    for blocks, add in kinds:
        partial = blocks.fold(add, partial)
    for out, values in zip(outs, (partial.result, partial.log_total)):
        out[...] = values().astype(out.dtype)


def _as_tiles(inputs: Inputs, sizes: Sizes) -> list[Array]:
    """Queries [B, K, tiles, group * tokens, D], and keys and values [B, blocks, K, new, D], padded like the cache."""
    batch, _, key_heads, dim = inputs.keys.shape
    queries = pad_to(inputs.queries, 1, sizes.tokens).reshape(batch, -1, sizes.tokens, key_heads, sizes.group, dim)
    queries = queries.transpose(0, 3, 1, 4, 2, 5).reshape(batch, key_heads, -1, sizes.group * sizes.tokens, dim)
    new = (pad_to(x, 1, sizes.new) for x in (inputs.keys, inputs.seen_values()))
    keys, values = (x.reshape(batch, -1, sizes.new, key_heads, dim).swapaxes(2, 3) for x in new)
    return [
        pad_to(x, 4, LANES if inputs.store is None else inputs.store.keys.shape[4]) for x in (queries, keys, values)
    ]


def attend(
    inputs: Inputs,
    window: int | None = None,
    interpret: Interpret = False,
    tiles: Plan | None = None,
    cap: float | None = None,
    with_log_totals: bool = False,
    block: int | None = None,
) -> Any:
    """Computes what `reference.attend` does. `tiles` is `plan(inputs, window)`, for callers that have it.

    Give `block`, which must be the size of a page, for inputs that are `aligned` to it.
    """
    sizes, at_once, store = block_sizes(inputs, block), heads_in_a_step(inputs), list((inputs.store or ())[:2])
    tiles = plan(inputs, window, block) if tiles is None else tiles
    queries, keys, values = _as_tiles(inputs, sizes)
    batch, key_heads, count, height, dim = queries.shape

    def ring(*blocks: tuple[Sequence[int], Any]) -> list[Any]:
        buffers = [pltpu.VMEM((STAGES, *shape), dtype) for shape, dtype in blocks]
        return [buffers, pltpu.SemaphoreType.DMA((STAGES, len(blocks)))] if blocks else []

    def scalars(array: Array, tiles_for_each: int) -> pl.BlockSpec:
        shape = None, None, 1, array.shape[3]
        return pl.BlockSpec(shape, lambda b, h, t, _: (b, lax.div(t, tiles_for_each), 0, 0), memory_space=pltpu.SMEM)

    outs, anywhere = [(dim, queries.dtype), (1, jnp.float32)][: 1 + with_log_totals], pl.BlockSpec(memory_space=pl.ANY)
    tile_specs = [pl.BlockSpec((None, at_once, None, height, n), lambda b, h, t, _: (b, h, t, 0, 0)) for n, _ in outs]
    in_specs = [scalars(tiles.spans, 1), scalars(tiles.table, count // inputs.runs), tile_specs[0]]
    in_specs += [pl.BlockSpec((None, None, height, 1), lambda b, h, t, _: (b, t, 0, 0))]
    rings = [
        ring(*[((at_once, sizes.new, dim), keys.dtype)] * 2, (tiles.mask.shape[3:], tiles.mask.dtype)),
        ring(*[((at_once, sizes.stored, dim), x.dtype) for x in store]),
    ]
    [results] = pl.pallas_call(
        functools.partial(_kernel, sizes, cap),
        out_shape=[[jax.ShapeDtypeStruct((*queries.shape[:-1], n), dtype) for n, dtype in outs]],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, key_heads // at_once, count),
            in_specs=[*in_specs, [anywhere] * 3, [anywhere] * len(store)],
            out_specs=[tile_specs],
            scratch_shapes=rings,
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel")),
        interpret=interpret,
        name="block_masked_attention",
    )(inputs.layer.reshape(1), tiles.spans, tiles.table, queries, tiles.horizon, [keys, values, tiles.mask], store)

    def by_token(x: Array) -> Array:
        x = x.reshape(batch, key_heads, count, sizes.group, sizes.tokens, -1).transpose(0, 2, 4, 1, 3, 5)
        _, tokens, heads, size = inputs.queries.shape
        return x.reshape(batch, count * sizes.tokens, heads, -1)[:, :tokens, :, :size]

    return (by_token(results[0]), by_token(results[1])[..., 0]) if with_log_totals else by_token(results[0])
