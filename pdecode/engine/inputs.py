"""Lays out a plan and its new requests as the arrays that the programs take."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pallas_kernels.launch import round_up
from pdecode.decoding.prefill import Pieces
from pdecode.decoding.state import NO_TEMPLATE, Prompts, Rows
from pdecode.engine.batch import Batch
from pdecode.engine.block_manager import NO_PAGE
from pdecode.engine.plans import Copy, Limits, Plan, PrefillChunk, Sequence
from pdecode.engine.step import NewRequest
from pdecode.sampling import Sampler, Sampling
from pdecode.sampling.history import NO_TOKEN, Bias
from pdecode.sampling.noise import seed_words

_CHANGES_AT_ONCE = 1024
_SCORED_AT_ONCE = 64  # tokens of a chunk, whose logits exist at one time
_TEXT, _LENGTHS, _ADAPTERS, _TABLES = range(4)  # the arrays that changes go to


def filled(rows: Mapping[int, Any], shape: tuple[int, ...], fill: int = 0) -> np.ndarray:
    """Returns an array with the given values, or beginnings of rows."""
    array = np.full(shape, fill, np.int32)
    for row, values in rows.items():
        array[(row, slice(len(values))) if len(shape) > 1 else row] = values
    return array


def no_changes() -> np.ndarray:
    return filled({}, (4, _CHANGES_AT_ONCE), -1)


def changes_of(plan: Plan) -> Iterator[np.ndarray]:
    """Yields what `programs.write` must change in the texts, the cached lengths, the adapters and the page tables."""
    entries = [(_TABLES + pool, row, column, page) for (pool, row, column), page in plan.new_pages.items()]
    entries += [(_LENGTHS, sequence.row, 0, cached) for sequence, cached in plan.admitted.items()]
    entries += [(_ADAPTERS, sequence.row, 0, sequence.slot) for sequence in plan.admitted]
    if entries:
        texts = (np.broadcast_arrays(_TEXT, x.row, np.arange(len(x.tokens)), x.tokens) for x in plan.admitted)
        changes = np.concatenate([np.array(entries).T, *map(np.stack, texts)], 1)
        for start in range(0, changes.shape[1], _CHANGES_AT_ONCE):
            yield filled(dict(enumerate(changes[:, start : start + _CHANGES_AT_ONCE])), (4, _CHANGES_AT_ONCE), -1)


def batch_of(plan: Plan, limits: Limits, sizes: Iterable[int]) -> tuple[Batch, dict[Sequence, int]]:
    """Returns the batch of the first of `sizes` that holds each shard's decoding rows, and their slots in it."""
    own = limits.rows // limits.shards
    by_shard: list[list[Sequence]] = [[] for _ in range(limits.shards)]
    for sequence in plan.pauses:
        by_shard[sequence.row // own].append(sequence)
    size = next(size for size in sizes if size >= max(map(len, by_shard)))
    places, slots = None, {sequence: sequence.row for sequence in plan.pauses}
    if size < own:
        busy = ([sequence.row % own for sequence in sequences] for sequences in by_shard)
        places = np.array([[*dict.fromkeys([*rows, *range(size)])][:size] for rows in busy], np.int32)
        slots = {x: shard * size + at for shard, sequences in enumerate(by_shard) for at, x in enumerate(sequences)}
    pauses = filled({slots[sequence]: pause for sequence, pause in plan.pauses.items()}, (limits.shards * size,))
    return Batch(places, pauses), slots


def chunk_of(plan: Plan, limits: Limits) -> tuple[Pieces, int, int]:
    """Returns what `PrefillBatch.of` takes. Where a chunk holds only one prompt, all its queries read keys together."""
    own, shape = limits.rows // limits.shards, (limits.shards, limits.pieces)

    def each(value: Any, fill: int = 0) -> Any:
        return filled({shard: list(map(value, chunks)) for shard, chunks in enumerate(plan.chunks)}, shape, fill)

    rows = each(lambda chunk: chunk.sequence.row % own, own)
    pieces = Pieces(rows, each(lambda chunk: chunk.size), each(lambda chunk: len(chunk.sequence.tokens)))
    return pieces, plan.budget, limits.run if limits.pieces > 1 else plan.budget


def copies_of(copies: list[list[Copy]], limits: Limits) -> np.ndarray:
    """Returns the sources and the targets, each [pools, shards, n]."""
    pages = np.full((2, len(limits.pages), limits.shards, limits.pieces), NO_PAGE, np.int32)
    for shard, own in enumerate(copies):
        for pool in range(len(limits.pages)):
            for at, copy in enumerate(copy for copy in own if copy.pool == pool):
                pages[:, pool, shard, at] = copy.source, copy.target
    return pages


def scored_places(plan: Plan, limits: Limits) -> tuple[list[Any], dict[Sequence, tuple[int, slice]]]:
    """Returns groups of places in the chunk with the tokens to score after them, and where each sequence's are."""
    places, targets, spans = dict[int, list[int]](), dict[int, list[int]](), {}
    for shard, chunks in enumerate(plan.chunks):
        start, places[shard], targets[shard] = 0, [], []
        for sequence, size, _, first, own in chunks:
            if own:
                spans[sequence] = shard, slice(len(places[shard]), len(places[shard]) + len(own))
                places[shard] += range(start + first, start + first + len(own))
                targets[shard] += own
            start += round_up(size, limits.run)
    group = min(plan.budget, _SCORED_AT_ONCE)
    shape = limits.shards, round_up(max(1, *map(len, places.values())), group)
    columns = filled(places, shape, -1), filled(targets, shape)
    return list(zip(*(np.split(x, shape[1] // group, 1) for x in columns))), spans


def entering(plan: Plan, limits: Limits, requests: Mapping[Sequence, NewRequest]) -> dict[Sequence, int]:
    """Returns the place among all shards' pieces of each sequence that starts to decode."""
    pieces: Iterable[tuple[int, PrefillChunk]] = (
        pair for shard, chunks in enumerate(plan.chunks) for pair in enumerate(chunks, shard * limits.pieces)
    )
    return {chunk.sequence: at for at, chunk in pieces if chunk.sequence in requests}


def prompts_of(new: Mapping[int, tuple[Sequence, NewRequest]], count: int, rows: Rows) -> Prompts:
    """Returns `count` prompts without their texts, which fit these `rows`. Those that are not `new` are empty."""
    nobody = Sequence([], 0, 0), NewRequest()
    sequences, requests = zip(*(new.get(at, nobody) for at in range(count)))

    def column(values: Iterable[Any], dtype: Any = np.int32) -> Any:
        return np.array(list(values), dtype)

    def lists(name: str, like: Any, fill: int) -> np.ndarray:
        return filled({at: getattr(x, name) for at, (_, x) in new.items()}, (count, like.shape[1]), fill)

    whole_numbers = "logprobs", "top_logprobs", "min_new_tokens"
    sampler = Sampler(
        keys=column((seed_words(request.seed) for request in requests), np.uint32),
        biased=column((bool(request.bias) for request in requests), bool),
        **{name: column(getattr(x, name) for x in requests) for name in whole_numbers},
        **{name: column((getattr(x.sampling, name) for x in requests), np.float32) for name in Sampling.numbers},
        room=rows.sampler.room,
    )
    return Prompts(
        text=None,
        lengths=column(len(x.tokens) for x in sequences),
        limits=column(x.end - x.prompt_length for x in sequences),
        stop_tokens=lists("stop_tokens", rows.stop_tokens, NO_TOKEN),
        sampler=sampler,
        bias=Bias.of([request.bias for request in requests], rows.bias.ids.shape[1]),
        template=None if rows.template is None else lists("template", rows.template, NO_TEMPLATE),
        produced=column(len(x.tokens) - x.prompt_length for x in sequences),
        passes=column(request.passes for request in requests),
        private=column((x.private for x in sequences), bool),
    )


def scratch_of(new: Mapping[int, tuple[Sequence, NewRequest]], count: int, like: Any) -> Any:
    """Returns which of `count` rows have kept a scratch, and all their scratch, with zeros for the others."""
    blank = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), like)
    kept = {at: request.scratch.read() for at, (_, request) in new.items() if request.scratch}
    scratch = jax.tree.map(lambda *rows: np.stack(rows), *(kept.get(at, blank) for at in range(count)))
    return np.isin(np.arange(count), list(kept)), scratch
