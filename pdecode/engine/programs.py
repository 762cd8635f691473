"""The compiled programs that the runner calls. Each donates what it changes, so the cache is updated in place.

The state has all of an engine's rows, with their texts, settings and page tables. A step names those that decode.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdecode import sharding
from pdecode.checks import MOST_LISTED
from pdecode.decoding.device_masks import DeviceMasks
from pdecode.decoding.footprint import new_memory
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.methods.blocks import OpenBlock, Proposal
from pdecode.decoding.prefill import Chunk, Pieces, PrefillBatch
from pdecode.decoding.state import Prompts, Rows, State
from pdecode.decoding.tree import Pass, Tree, run_tree_beside
from pdecode.decoding.tuning import TunedLoop
from pdecode.engine.batch import Batch, choose_rows, put_rows, take_rows
from pdecode.engine.plans import AHEAD
from pdecode.engine.step import Report, Reported
from pdecode.models import Cache, PagedModel, at_places
from pdecode.models.bank import has_banks
from pdecode.program_cache import Program, stored_jit
from pdecode.sampling import Sampler
from pdecode.sampling.history import Bias
from pdecode.sampling.scores import scores_of

STOP_TOKENS, BIASES = 8, 1024  # Each row has room for so many at first. More need other programs.


class Sizes(NamedTuple):
    """What decides the programs, beside the decoders."""

    rows: int
    shape: Shape
    pages: tuple[int, ...]  # of each pool, on each shard

    def covers(self, other: "Sizes") -> bool:
        pairs = zip((*self.shape, *self.pages), (*other.shape, *other.pages))
        return self.rows == other.rows and all(own >= wanted for own, wanted in pairs)


def listed(model: PagedModel) -> int:
    """Every row has room for the most `top_logprobs`, so that asking for them compiles nothing."""
    return min(MOST_LISTED, model.config.vocab_size)


def _report(
    decoder: Decoder, before: Rows, rows: Rows, scratch: Any, cached: Array, behind: Array, most: int
) -> Reported:
    places = (before.produced[:, None] + jnp.arange(most)) % rows.commits.shape[1]
    gains = rows.lengths - before.lengths, rows.passes - before.passes
    counters = jnp.stack([rows.status, *gains, rows.passes, cached, behind], 1)
    tally = jnp.stack(rows.tally, 1) - jnp.stack(before.tally, 1)
    commits, scores = at_places((rows.commits, rows.scores), places)
    report = Report(counters, tally, rows.read(before.lengths, most), commits, scores)
    return sharding.replicate((report.packed(), scratch if decoder.method.keeps_scratch else None), decoder.model.mesh)


def _ending(
    decoder: Decoder, state: State, batch: Batch, after: State, most: int | None = None
) -> tuple[State, Reported]:
    """Returns the whole state once the batch's rows have become `after`, and their report."""
    before, after = batch.rows_of(state), batch.released(state, after)
    most = most or before.rows.commits.shape[1]
    cached, behind = after.cache.lengths, decoder.method.behind(after)
    report = _report(decoder, before.rows, after.rows, after.scratch, cached, behind, most)
    return decoder.sharded(batch.merged(state, after)), report


def _vacant(decoder: Decoder, sizes: Sizes, ring: int = 1) -> State:
    """Returns rows that have all ended."""
    model, batch, shape = decoder.model, sizes.rows, sizes.shape

    def zeros(*size: int) -> Array:
        return jnp.zeros((batch, *size), jnp.int32)

    sampler, bias = Sampler.greedy(batch, listed(model)), Bias(zeros(BIASES), zeros(BIASES).astype(jnp.float32))
    template = None if decoder.method.causal else zeros(shape.outputs)
    prompts = Prompts(zeros(shape.text), zeros(), zeros(), zeros(STOP_TOKENS), sampler, bias, template)
    rows = Rows.start(model, prompts, shape.outputs, ring)
    cache = decoder.empty_cache(sizes.pages, sharding.row_shards(model.mesh, batch))
    cache = cache.with_rows([zeros(columns) for columns in decoder.cache_layout.listed(shape.text)], zeros())
    cache = cache.replace(adapters=zeros() if has_banks(model) else None)
    return State(cache, rows, decoder.method.new_scratch(model, rows), decoder.method.new_memory(model))


@stored_jit(static_argnums=(1, 3), keep_unused=True)  # only the unused weights tell it where to run
def vacant(decoder: Decoder, sizes: Sizes, memory: Any, reach: int) -> State:
    """`memory` is copied, or made anew for None. No pass commits more than `reach` tokens, forced ones aside."""
    state = _vacant(decoder, sizes, AHEAD + reach + 1)  # A forced end token may come on top.
    if memory is not None:
        state = state.replace(memory=jax.tree.map(jnp.copy, decoder.method.recalled(memory)))
    return decoder.sharded(state)


@stored_jit(static_argnums=1)
def _as_long_as_a_commit(decoder: Decoder, sizes: Sizes) -> Array:
    return jnp.zeros(decoder.method.longest_commit(_vacant(decoder, sizes)))


def longest_commit(decoder: Decoder, rows: int, shape: Shape) -> int:
    """Returns the most tokens that a pass can commit, which it finds by tracing."""
    return len(_as_long_as_a_commit.eval_shape(decoder, Sizes(rows, shape, (1,) * len(decoder.cache_layout.pools))))


def memory_form(decoder: Decoder) -> Hashable:
    """Returns the structure, shapes and types of the method's memory. Nothing is compiled."""
    arrays, structure = jax.tree.flatten(new_memory.eval_shape(decoder))
    return structure, tuple((x.shape, x.dtype) for x in arrays)


@stored_jit(static_argnums=2, donate_argnums=0)
def write(arrays: list[Any], changes: Array, mesh: Any) -> list[Any]:
    """Applies `changes` [4, n]: the index of an array [rows] or [rows, columns], a row, a column and the new value."""
    which, row, column, value = changes

    def changed(index: int, array: Array) -> Array:
        return array.at[(jnp.where(which == index, row, len(array)), column)[: array.ndim]].set(value, mode="drop")

    return sharding.constrain_rows([x if x is None else changed(at, x) for at, x in enumerate(arrays)], mesh)


@stored_jit(static_argnums=(1, 2, 3))
def with_longer_lists(rows: Rows, stop_tokens: int, biases: int, mesh: Any) -> Rows:
    """Makes room for so many more stop tokens and biases in each row."""

    def padded(lists: Any, extra: int) -> Any:
        return jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, extra)], constant_values=-1), lists)

    banned = padded(rows.banned, 0 if rows.template is None else stop_tokens)  # They are banned in a template's gaps.
    rows = rows.replace(
        stop_tokens=padded(rows.stop_tokens, stop_tokens), banned=banned, bias=padded(rows.bias, biases)
    )
    return sharding.constrain_rows(rows, mesh)


@stored_jit(static_argnums=(4, 5, 6), donate_argnums=1)
def prefill(
    model: PagedModel, cache: Cache, text: Array, pieces: Pieces, size: int, run: int, layers: tuple[int, ...]
) -> tuple[Cache, Chunk, Array]:
    """Gives a chunk a pass of its own. Returns what `PrefillBatch.commit` does, but with no texts in the chunk."""
    cache = cache.sharded(model.mesh)
    return _prefilled(model, *PrefillBatch.of(cache, text, pieces, size, run).run(model, cache, layers))


@stored_jit(static_argnums=(5, 6), donate_argnums=1)
def run_pass_beside_prefill(
    decoder: Decoder, state: State, batch: Batch, tree: Tree, pieces: Pieces, size: int, run: int
) -> tuple[State, Pass, Chunk, Array]:
    """Does `run_pass` and `prefill` in one pass. The batch must span all rows."""
    model, state = decoder.model, decoder.sharded(state)
    packed, layers = (
        PrefillBatch.of(state.cache, state.rows.text, pieces, size, run),
        decoder.method.layers_shown(model),
    )
    own = batch.decoding(state)
    seen, output = run_tree_beside(model, decoder.head, own, tree.rooted(own.rows.newest()), layers, packed.batch)
    cache, chunk, last = _prefilled(model, *packed.commit(model, state.cache, output))
    return decoder.sharded(state.replace(cache=cache)), _placed(model, seen), chunk, last


def _prefilled(model: PagedModel, cache: Cache, chunk: Chunk, last: Array) -> tuple[Cache, Chunk, Array]:
    chunk, last = sharding.constrain_rows((chunk._replace(texts=None), last), model.mesh)  # type: ignore[arg-type]
    return cache.sharded(model.mesh), chunk, last


def _placed(model: PagedModel, seen: Pass) -> Pass:
    """Keeps the logits split as they were made, on their way to the next program."""
    return seen if sharding.tree_shards(model.mesh) > 1 else seen._replace(estimates=model.by_token(seen.estimates))


@Program
def score(model: PagedModel, hidden: Array, places: Array, targets: Array, lists: bool) -> Array:
    """Returns the scores of `targets` [B, n] after the `places` of a chunk's `hidden` [B, T, E].

    A place of -1 is none.
    """
    hidden = jnp.where(places[..., None] < 0, 0, at_places(hidden, places))  # the CPU's kernel skips rows of zeros
    scores = scores_of(model.logits(hidden), targets, listed(model), jnp.bool_(lists), model.backend)
    return sharding.replicate(scores, model.mesh)


@stored_jit(donate_argnums=1)
def follow(decoder: Decoder, memory: Any, chunk: Chunk, text: Array) -> Any:
    chunk = chunk._replace(texts=text.reshape(len(chunk.hidden), -1, text.shape[1]))
    return sharding.replicate(decoder.follow(memory, chunk), decoder.model.mesh)


@stored_jit(donate_argnums=1)
def enter(
    decoder: Decoder, into: tuple[Rows, Any], prompts: Prompts, hidden: Any, allowed: Array, places: Array
) -> tuple[tuple[Rows, Any], Reported]:
    """Starts the `prompts`, whose texts are in their rows already, at `places` [shards, n] among the rows and scratch.

    A place past a shard's last row drops its prompt.
    """
    rows = into[0]
    prompts = prompts._replace(text=take_rows(rows.text, places))
    before = Rows.start(decoder.model, prompts, rows.outputs, rows.commits.shape[1])
    new = decoder.enter(before, hidden, allowed)
    if prompts.scratch is not None:
        has_one, kept = prompts.scratch
        new = new[0], choose_rows(has_one, kept, new[1])
    cached = (before.lengths - (before.produced > 0)) * decoder.method.causal
    report = _report(decoder, before, *new, cached, 0 * cached, 1)
    return sharding.constrain_rows(put_rows(into, places, new), decoder.model.mesh), report


def _started(
    decoder: Decoder, state: State, batch: Batch, masks: DeviceMasks | None, since: Any
) -> tuple[State, Batch]:
    """Returns the rows that a loop starts from, and the batch with pauses that keep their gains within a report.

    The states in `masks` hold for the lengths `since`. A row that has left its tables waits for the host.
    """
    rows = batch.rows_of(state).rows
    pauses = jnp.minimum(batch.pauses, rows.lengths + AHEAD)
    if masks is not None:
        masks = masks.caught_up(since, rows)
        masks = masks._replace(rooms=masks.rooms + pauses - batch.pauses)
        pauses = jnp.where(masks.states < 0, jnp.minimum(pauses, 1), pauses)
    batch = batch._replace(pauses=pauses)
    return decoder.sharded(batch.decoding(state).replace(device_masks=masks)), batch


@TunedLoop
def run(
    decoder: Decoder, state: State, batch: Batch, passes: int, masks: DeviceMasks | None = None, since: Any = None
) -> tuple[State, Reported]:
    """Decodes for so many passes, or until a row ends or reaches its pause."""
    started, batch = _started(decoder, state, batch, masks, since)
    return _ending(decoder, state, batch, decoder.run(started, passes, batch.pauses))


@TunedLoop
def run_blocks(
    decoder: Decoder, state: State, batch: Batch, passes: int, masks: DeviceMasks, since: Array
) -> tuple[State, Reported, tuple[Array, Array, Proposal], Array]:
    """Is `run` for blocks. Also returns whether the last pass is open, its pauses and proposal; and its logits."""
    started, batch = _started(decoder, state, batch, masks, since)
    after, draft, is_open = decoder.run_blocks(started, passes, batch.pauses)
    opened = sharding.replicate((is_open, batch.pauses, draft.proposal), decoder.model.mesh)
    return *_ending(decoder, state, batch, after), opened, draft.logits


@stored_jit(donate_argnums=1)
def open_pass(decoder: Decoder, state: State, batch: Batch) -> tuple[State, Any, Any]:
    """Returns the draft in two parts: one that the host may read, and a block's logits."""
    after, draft = decoder.method.open_pass(decoder.model, decoder.sharded(batch.decoding(state)))
    readable, logits = (draft.proposal, draft.logits) if isinstance(draft, OpenBlock) else (draft, None)
    state = batch.merged(state, batch.released(state, after))
    return decoder.sharded(state), sharding.replicate(readable, decoder.model.mesh), logits


@Program
def run_pass(decoder: Decoder, state: State, batch: Batch, tree: Tree, allowed: Array | None) -> Pass:
    method: Any = decoder.method
    own = decoder.sharded(batch.decoding(state))
    seen = method.run_pass(decoder.model, decoder.head, own, tree.rooted(own.rows.newest()), True, allowed)
    return _placed(decoder.model, seen)


@Program
def propose_again(decoder: Decoder, state: State, batch: Batch, logits: Array, allowed: Array) -> Proposal:
    method: Any = decoder.method
    return sharding.replicate(method.propose(batch.decoding(state), logits, allowed), decoder.model.mesh)


@stored_jit(donate_argnums=1)
def close_pass(
    decoder: Decoder, state: State, batch: Batch, seen: Pass | Proposal, allowed: Array | None
) -> tuple[State, Reported]:
    """Commits what the model agrees with in a tree, or what the host has left of a block's proposal."""
    method: Any = decoder.method
    operands = decoder.model, decoder.head, decoder.sharded(batch.decoding(state))
    if isinstance(seen, Proposal):
        return _ending(
            decoder, state, batch, method.close_pass(*operands, OpenBlock(seen, None), None), seen.tokens.shape[1]
        )
    return _ending(decoder, state, batch, method.accept(*operands, seen, allowed), seen.tree.tokens.shape[1])


@stored_jit(static_argnums=3, donate_argnums=0)
def copy_pages(cache: Cache, sources: Array, targets: Array, mesh: Any) -> Cache:
    return cache.copy_pages(sources, targets, mesh).sharded(mesh)


@stored_jit(static_argnums=2)
def take_pages(pool: Any, pages: Array, mesh: Any) -> tuple[Array, ...]:
    return pool.take(pages, mesh)


@stored_jit(static_argnums=3, donate_argnums=0)
def put_pages(pool: Any, taken: tuple[Array, ...], pages: Array, mesh: Any) -> Any:
    return pool.put(taken, pages, mesh).sharded(mesh)


@Program
def copy_of(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
