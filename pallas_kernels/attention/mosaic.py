"""Block-masked attention for Hopper and newer GPUs, through Mosaic GPU.

A program takes 64 rows: queries of all the heads that share a key head, token after token. The programs of a tile are
a cluster, and each block of keys is fetched once for them all. At decode widths there are too few tiles to fill the
card, so each tile's blocks are dealt out to several splits, which one more launch averages (flash-decoding).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.attention.inputs import BLIND, Inputs
from pallas_kernels.attention.softmax import FLOOR, Partial
from pallas_kernels.launch import Interpret, pad_to, power_of_two
from pallas_kernels.mosaic import H100, ROWS, Chip

_HEAD_SIZES = (64, 128, 256)
KEYS = 64  # in a block
_WIDENED = 128  # columns of an fp8 block at a time
_MOST_SPLITS = 66
# Once the card is filled, a split must read so many times the bytes of its result, which is written and read again.
_READ_PER_WRITTEN = 5
_STAGE_BYTES = 64 * 1024  # of keys and values in flight, where two stages take no more
_LOG2_E = math.log2(math.e)
LENGTH, HIDDEN, FIRST, STORED, FIRST_NEW, BLOCKS = range(6)  # what `Plan.spans` holds


class Tiling(NamedTuple):
    rows: int  # of each run
    peers: int  # programs in a tile
    tiles: int  # in each run
    splits: int
    stages: int


class Plan(NamedTuple):
    """What each tile sees. It depends on no layer's values, so one serves all the layers with the same window."""

    horizon: Array  # [B, runs, tiles * peers * 64]
    mask: Array  # [B, runs, tiles * peers * 64, new keys] int8
    seen: Array  # [B, runs, tiles, new keys] whether any row of the tile sees the key
    # [B, runs, tiles, 6] the text's length, the last position that no row sees, the first stored block to visit and
    # how many, the first new block, and how many of both kinds
    spans: Array
    table: Array  # [B, runs, n] with no page outside the store


def _stages(head_size: int) -> int:
    return max(_STAGE_BYTES // (4 * KEYS * head_size), 2)


def shared_memory(head_size: int, chip: Chip) -> int:
    """Returns the bytes of a program, with what Mosaic and CUDA keep for themselves."""
    weights = 0 if chip.has_wgmma else ROWS * KEYS
    return 2 * (head_size * (ROWS + 2 * _stages(head_size) * KEYS) + weights) + 4096


def lacks(head_size: int, dtype: Any, chip: Chip) -> str | None:
    if not chip.multiplies(dtype):
        return "bfloat16"
    if head_size not in _HEAD_SIZES:
        return "a head size of 64, 128 or 256"
    return (
        None if shared_memory(head_size, chip) <= chip.shared_memory else f"more shared memory for heads of {head_size}"
    )


def tiling(inputs: Inputs, window: int | None, chip: Chip, block: int | None = None) -> Tiling:
    (batch, tokens, heads, dim), key_heads = inputs.queries.shape, inputs.keys.shape[2]
    rows = tokens // inputs.runs * heads // key_heads
    peers = min(power_of_two(pl.cdiv(rows, ROWS)), chip.peers)
    tiles = pl.cdiv(rows, peers * ROWS)
    reach = 0 if inputs.store is None else min(inputs.store.capacity, window + KEYS if window else math.inf)
    resident = chip.cores * min(chip.shared_memory // shared_memory(dim, chip), 2)  # registers allow no more
    programs = batch * key_heads * inputs.runs * tiles * peers
    worthwhile = max(2 * reach // (_READ_PER_WRITTEN * rows), pl.cdiv(chip.cores, programs))
    splits = min(resident // programs, worthwhile, reach // KEYS + 1, _MOST_SPLITS)
    return Tiling(rows, peers, tiles, 1 if block else max(int(splits), 1), _stages(dim))


def plan(inputs: Inputs, window: int | None, chip: Chip, block: int | None = None) -> Plan:
    """Plans the tiles. Of the queries, keys and values, only the shapes matter."""
    cut, store, (batch, tokens) = tiling(inputs, window, chip, block), inputs.store, inputs.positions.shape

    def by_row(x: Array, fill: int) -> Array:
        x = jnp.repeat(x, cut.rows * inputs.runs // tokens, 1).reshape(batch, inputs.runs, cut.rows, *x.shape[2:])
        return pad_to(x, 2, cut.peers * ROWS, constant_values=fill)

    horizon, mask = by_row(inputs.horizons(window), BLIND), by_row(pad_to(inputs.windowed_mask(window), 2, KEYS), 0)
    hidden = horizon.reshape(batch, inputs.runs, cut.tiles, -1).min(3)
    seen = mask.reshape(*hidden.shape, cut.peers * ROWS, -1).any(3)
    nothing = jnp.zeros((batch, 1, 1), jnp.int32)
    table, length = (nothing, nothing) if store is None else (store.safe_table(), store.lengths[..., None])
    first = jnp.maximum(hidden + 1, 0) // KEYS
    stored = jnp.where(hidden + 1 < length, -(-length // KEYS) - first, 0)
    blocks = jnp.arange(seen.shape[3]) // KEYS
    first_new, end_new = jnp.where(seen, blocks, len(blocks)).min(3), jnp.where(seen, blocks + 1, 0).max(3)
    fields = length, hidden, first, stored, first_new, stored + jnp.maximum(end_new - first_new, 0)
    table = table if store is None else pad_to(table, 2, max(KEYS // store.page_size, 1))
    spans = jnp.stack(jnp.broadcast_arrays(*fields), -1).astype(jnp.int32)
    return Plan(horizon.astype(jnp.int32), mask.astype(jnp.int8), seen.astype(jnp.int32), spans, table)


class _Refs(NamedTuple):
    layer: Any
    plan: Plan
    queries: Any  # [B, K, runs, rows, D]
    new: tuple[Any, ...]
    stored: tuple[Any, ...]


def _kernel(cut: Tiling, cap: float | None, chip: Chip, at: list[Array], refs: _Refs, *others: Any) -> None:
    results, log_totals, queries, stages, widened, queries_arrived, *barriers = others
    _, key_heads, runs, _, dim = refs.queries.shape
    split, (row, head, run, tile) = at[1], mosaic.unravel(at[0], key_heads, runs, cut.tiles)
    rows = pl.ds((tile * cut.peers + mosaic.peer(cut.peers)) * ROWS, ROWS)
    mosaic.fetch(refs.queries.at[row, head, run, rows], queries, queries_arrived)
    length, hidden, first, stored, first_new, blocks = (refs.plan.spans[row, run, tile, i] for i in range(BLOCKS + 1))
    horizon = mosaic.read(refs.plan.horizon.at[row, run, rows], mosaic.column)
    layer, piece, shape = refs.layer[0], _piece(refs.stored), (ROWS, KEYS)

    def locate(step: Array) -> tuple[Array, Array]:
        """Whether the step's block is a stored one, and its first key's index among its kind."""
        block = split + step * cut.splits
        return block < stored, lax.select(block < stored, first + block, first_new + block - stored) * KEYS

    def start(step: Array, stage: Array, arrived: Any) -> None:
        is_stored, begin = locate(step)

        def copy(sources: Any, place: Any) -> None:
            for offset in range(0, KEYS, piece):
                index = place(begin + offset)
                for source, target in zip(sources, stages):
                    mosaic.fetch(source.at[index], target.at[stage, pl.ds(offset, piece)], arrived, cut.peers)

        def in_pages(position: Array) -> tuple:
            size = jnp.int32(refs.stored[0].shape[3])
            slot = 0 if refs.stored[0].shape[3] == piece else pl.multiple_of(lax.rem(position, size), piece)
            return layer, refs.plan.table[row, run, lax.div(position, size)], head, pl.ds(slot, piece)

        if refs.stored:
            pl.when(is_stored)(lambda: copy(refs.stored, in_pages))
        pl.when(~is_stored)(lambda: copy(refs.new, lambda key: (row, pl.ds(key, piece), head)))

    def use(step: Array, stage: Array, partial: Partial) -> Partial:
        (is_stored, begin), (keys, values) = locate(step), widened or [x.at[stage] for x in stages]
        for narrow, wide in zip(stages, widened):  # So the products and their sums are as exact as with any cache.
            for part in (pl.ds(i, min(dim, _WIDENED)) for i in range(0, dim, _WIDENED)):
                codes = mosaic.read(narrow.at[stage, :, part], mosaic.matrix)
                wide[:, part] = codes.astype(jnp.float32).astype(wide.dtype)
        if widened:
            mosaic.publish()

        def silence(kept: Array) -> None:
            """Zeros the values that no row sees, since a weight of zero does not silence a NaN."""
            for part in (values.at[:, pl.ds(i, KEYS)] for i in range(0, dim, KEYS)):
                part[...] = jnp.where(kept, mosaic.matrix(part[...]), 0)
            mosaic.publish()

        def mask_stored(scores: Array) -> Array:
            @pl.when((begin <= hidden) | (begin + KEYS > length))
            def _() -> None:
                places = begin + mosaic.indices(shape, 0)
                silence((places > hidden) & (places < length))

            slots = begin + mosaic.indices(shape, 1)
            return jnp.where((slots > mosaic.across(horizon, shape)) & (slots < length), scores, -jnp.inf)

        def mask_new(scores: Array) -> Array:
            block = pl.ds(begin, KEYS)
            silence(mosaic.across(mosaic.read(refs.plan.seen.at[row, run, tile, block], mosaic.column), shape) != 0)
            visible = mosaic.read(refs.plan.mask.at[row, run, rows, block], mosaic.matrix)
            return jnp.where(visible.astype(jnp.int32) != 0, scores, -jnp.inf)

        scores, left = mosaic.matrix(jnp.zeros(shape, jnp.float32)), mosaic.held_operand(queries, chip)
        scores = mosaic.multiply_add(scores, left, keys, chip, transposed=True)
        scores = scores * _LOG2_E if cap is None else jnp.tanh(scores * (1 / cap)) * (cap * _LOG2_E)
        scores = lax.cond(is_stored, mask_stored, mask_new, scores) if refs.stored else mask_new(scores)
        peak = jnp.maximum(partial.peak, scores.max(1))
        weights, decay = jnp.exp2(scores - mosaic.across(peak, shape)), jnp.exp2(partial.peak - peak)
        sums = partial.sums * mosaic.across(decay, partial.sums.shape)
        sums = mosaic.multiply_add(sums, mosaic.as_operand(weights.astype(values.dtype), chip), values, chip)
        if widened or not chip.has_wgmma:
            mosaic.publish()  # the block was read by plain loads, which the next copy must not overtake
        return Partial(peak, partial.total * decay + weights.sum(1), sums)

    peak, total = (mosaic.column(jnp.full(ROWS, fill, jnp.float32)) for fill in (FLOOR, 0))
    empty = Partial(peak, total, mosaic.matrix(jnp.zeros((ROWS, dim), jnp.float32)))
    mosaic.wait(queries_arrived)
    steps = lax.div(blocks - split + cut.splits - 1, jnp.int32(cut.splits))
    peak, total, sums = mosaic.pipeline(steps, start, use, empty, barriers)
    total = jnp.maximum(total, 1)  # it is 0 or at least 1
    queries[...] = (sums * mosaic.across(1 / total, sums.shape)).astype(queries.dtype)
    log_totals[split, row, head, run, rows] = peak * (1 / _LOG2_E) + jnp.log(total)
    mosaic.send(queries, results.at[split, row, head, run, rows])


def _piece(stored: Any) -> int:
    """Returns the keys of one copy, which lie in one page."""
    return math.gcd(KEYS, stored[0].shape[3]) if stored else KEYS


def _average(results: Array, log_totals: Array, like: Any, interpret: Interpret) -> Array:
    """Returns the average [B, T, H, D] of the splits' results [splits, B, K, runs, rows, D].

    XLA would make three launches of this.
    """
    splits, _, key_heads, runs, _, dim = results.shape
    tokens, group = like.shape[1] // runs, like.shape[2] // key_heads

    def kernel(at: list[Array], results: Any, log_totals: Any, out: Any) -> None:
        row, run, token, head, member = mosaic.unravel(at[0], runs, tokens, key_heads, group)
        index = row, head, run, token * group + member

        def add(split: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            share = jnp.exp(log_totals[(split, *index)] - peak)
            part = mosaic.read(results.at[(split, *index)], mosaic.vector).astype(jnp.float32)
            return carry[0] + share, carry[1] + share * part

        lowest, nothing = jnp.float32(-jnp.inf), (jnp.float32(0), mosaic.vector(jnp.zeros(dim, jnp.float32)))
        peak = lax.fori_loop(0, splits, lambda split, peak: jnp.maximum(peak, log_totals[(split, *index)]), lowest)
        total, sums = lax.fori_loop(0, splits, add, nothing)
        out[at[0]] = (sums * (1 / total)).astype(out.dtype)

    flat = jax.ShapeDtypeStruct((math.prod(like.shape[:3]), dim), like.dtype)
    average = mosaic.launch(kernel, "average_splits", flat, flat.shape[:1], interpret=interpret)
    return average(results, log_totals).reshape(like.shape)


def attend(
    inputs: Inputs,
    window: int | None = None,
    interpret: Interpret = False,
    tiles: Plan | None = None,
    cap: float | None = None,
    with_log_totals: bool = False,
    chip: Chip = H100,
    block: int | None = None,
) -> Any:
    """Computes what `reference.attend` does. `tiles` is `plan(inputs, window, chip)`, for callers that have it.

    Give `block`, which must be `KEYS`, for inputs that are `aligned` to it. The keys are then not split, since the
    splits would depend on the batch.
    """
    (batch, tokens, heads, dim), dtype, key_heads = inputs.queries.shape, inputs.queries.dtype, inputs.keys.shape[2]
    if need := lacks(dim, dtype, chip):
        raise ValueError(f"The Mosaic kernel needs {need}.")
    cut, tiles = tiling(inputs, window, chip, block), plan(inputs, window, chip, block) if tiles is None else tiles
    by_head = (batch, tokens, key_heads, heads // key_heads)
    queries = inputs.queries.reshape(*by_head, dim).swapaxes(1, 2).reshape(batch, key_heads, inputs.runs, -1, dim)
    stored = tuple((inputs.store or ())[:2])
    held = stored[0].dtype if stored else dtype
    new = tuple(mosaic.in_tiles(x.astype(held), 1) for x in (inputs.keys, inputs.values))
    refs = _Refs(inputs.layer.reshape(1), tiles, mosaic.in_tiles(queries, 3), new, stored)
    stages, widened = [mosaic.tiled((cut.stages, KEYS, dim), held)] * 2, [mosaic.tiled((KEYS, dim), dtype)] * 2
    barriers = mosaic.pipeline_barriers(cut.stages, 2 * KEYS // _piece(stored), cut.peers)
    results, log_totals = mosaic.launch(
        functools.partial(_kernel, cut, cap, chip),
        "block_masked_attention",
        [
            jax.ShapeDtypeStruct((cut.splits, *refs.queries.shape), dtype),
            jax.ShapeDtypeStruct((cut.splits, *queries.shape[:3], tiles.horizon.shape[2]), jnp.float32),
        ],
        (batch * key_heads * inputs.runs * cut.tiles, cut.splits),
        [mosaic.tiled((ROWS, dim), dtype), stages, widened * (held != dtype), mosaic.barrier(), *barriers],
        cut.peers,
        interpret,
    )(refs)

    def by_token(x: Array) -> Array:
        x = x[:, :, :, : cut.rows].reshape(batch, key_heads, tokens, -1, *x.shape[4:])
        return x.swapaxes(1, 2).reshape(batch, tokens, heads, *x.shape[4:])

    result = by_token(results[0]) if cut.splits == 1 else _average(results, log_totals, inputs.queries, interpret)
    return (result, by_token(jax.nn.logsumexp(log_totals, 0))) if with_log_totals else result
