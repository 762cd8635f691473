"""The compiled programs that the runner calls. Each donates what it changes, so the cache is updated in place."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdecode import sharding
from pdecode.checks import MOST_LISTED
from pdecode.decoding.device_masks import DeviceMasks
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.methods.blocks import OpenBlock, Proposal
from pdecode.decoding.prefill import Chunk, Pieces, prefill_chunk
from pdecode.decoding.state import Prompts, Rows, State, Status
from pdecode.head import Tally
from pdecode.models import Cache, PagedModel, at_places
from pdecode.sampling import Sampler
from pdecode.sampling.scores import scores_of


class Sizes(NamedTuple):
    """What decides the programs, beside the decoder."""

    rows: int
    shape: Shape
    stop_tokens: int  # room for so many in each row
    pages: tuple[int, ...]  # of each pool, on each shard

    def covers(self, other: "Sizes") -> bool:
        pairs = zip((*self.shape, self.stop_tokens, *self.pages), (*other.shape, other.stop_tokens, *other.pages))
        return self.rows == other.rows and all(own >= wanted for own, wanted in pairs)


class Report(NamedTuple):
    """What the host reads after a call: what each row has gained."""

    status: Any
    passes: Any  # in all
    cached: Any  # in all
    behind: Any
    counts: Any
    tokens: Any
    scores: Any
    commits: Any
    tally: Tally


def listed(model: PagedModel) -> int:
    """Every row has room for the most `top_logprobs`, so that asking for them compiles nothing."""
    return min(MOST_LISTED, model.config.vocab_size)


def _report(decoder: Decoder, before: Rows, rows: Rows, cached: tuple[Array, Array], most: int) -> Report:
    def new(values: Array) -> Array:
        return at_places(values, (before.produced[:, None] + jnp.arange(most)) % values.shape[1])

    gains = rows.lengths - before.lengths, rows.read(before.lengths, most), new(rows.scores), new(rows.commits)
    tally = jax.tree.map(jnp.subtract, rows.tally, before.tally)
    return sharding.replicate(Report(rows.status, rows.passes, *cached, *gains, tally), decoder.model.mesh)


def _reported(decoder: Decoder, before: State, after: State, most: int) -> tuple[State, Report]:
    return after, _report(decoder, before.rows, after.rows, (after.cache.lengths, decoder.method.behind(after)), most)


def _vacant(decoder: Decoder, sizes: Sizes, scored: int = 1) -> State:
    """Returns rows that have all ended."""
    model, batch, shape = decoder.model, sizes.rows, sizes.shape

    def zeros(*size: int) -> Array:
        return jnp.zeros((batch, *size), jnp.int32)

    sampler = Sampler.greedy(batch, listed(model))
    template = None if decoder.method.causal else zeros(shape.outputs)
    prompts = Prompts(zeros(shape.text), zeros(), zeros(), zeros(sizes.stop_tokens), sampler, template)
    rows = Rows.start(model, prompts, shape.outputs, scored)
    cache = decoder.empty_cache(sizes.pages, sharding.row_shards(model.mesh, batch))
    cache = cache.with_rows([zeros(decoder.cache_layout.pages(shape.text))] * len(cache.pools), zeros())
    return State(cache, rows, decoder.method.new_scratch(model, rows), decoder.method.new_memory(model))


@functools.partial(jax.jit, static_argnums=(1, 3), keep_unused=True)  # only the unused weights tell it where to run
def vacant(decoder: Decoder, sizes: Sizes, memory: Any, most: int) -> State:
    """`memory` is copied, or made anew for None. No row gains more than `most` tokens in one call."""
    state = _vacant(decoder, sizes, most)
    if memory is not None:
        state = state.replace(memory=jax.tree.map(jnp.copy, decoder.method.recalled(memory)))
    return decoder.sharded(state)


@functools.partial(jax.jit, static_argnums=1)
def _as_long_as_a_commit(decoder: Decoder, sizes: Sizes) -> Array:
    return jnp.zeros(decoder.method.longest_commit(_vacant(decoder, sizes)))


def longest_commit(decoder: Decoder, rows: int, shape: Shape) -> int:
    """Returns the most tokens that a pass can commit, which it finds by tracing.

    A call is the cheapest way to have `jax.jit` remember that.
    """
    return len(_as_long_as_a_commit(decoder, Sizes(rows, shape, 1, (1,) * len(decoder.cache_layout.pools))))


_new_memory = jax.jit(lambda decoder: decoder.method.new_memory(decoder.model))


def memory_form(decoder: Decoder) -> Hashable:
    """Returns the structure, shapes and types of the method's memory. Nothing is compiled."""
    arrays, structure = jax.tree.flatten(_new_memory.eval_shape(decoder))
    return structure, tuple((x.shape, x.dtype) for x in arrays)


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=1)
def prefill(
    model: PagedModel, cache: Cache, pieces: Pieces, shape: tuple[int, int, int], layers: tuple[int, ...]
) -> tuple[Cache, Chunk, Array]:
    cache, chunk, last = prefill_chunk(model, cache.sharded(model.mesh), pieces, shape, layers)
    chunk, last = sharding.constrain_rows((chunk, last), model.mesh)
    return cache.sharded(model.mesh), chunk, last


@jax.jit
def score(model: PagedModel, hidden: Array, places: Array, targets: Array, lists: bool) -> Array:
    """Returns the scores of `targets` [B, n] after the `places` of a chunk's `hidden` [B, T, E].

    A place of -1 is none.
    """
    hidden = jnp.where(places[..., None] < 0, 0, at_places(hidden, places))  # the CPU's kernel skips rows of zeros
    return sharding.replicate(scores_of(model.logits(hidden), targets, listed(model), jnp.bool_(lists)), model.mesh)


@functools.partial(jax.jit, donate_argnums=1)
def follow(decoder: Decoder, memory: Any, chunk: Chunk) -> Any:
    return sharding.replicate(decoder.follow(memory, chunk), decoder.model.mesh)


@functools.partial(jax.jit, donate_argnums=1)
def enter(
    decoder: Decoder, into: tuple[Rows, Any], prompts: Prompts, hidden: Any, allowed: Array, places: Array
) -> tuple[tuple[Rows, Any], Report]:
    """Starts the `prompts` in `places` among the rows and their scratch. A place past the end drops its prompt."""
    before = Rows.start(decoder.model, prompts, into[0].commits.shape[1], into[0].scores.shape[1])
    new = decoder.enter(before, hidden, allowed)
    into = jax.tree.map(lambda old, x: old.at[places].set(x, mode="drop"), into, new)
    cached = (before.lengths - (before.produced > 0)) * decoder.method.causal
    return sharding.constrain_rows(into, decoder.model.mesh), _report(decoder, before, new[0], (cached, 0 * cached), 1)


def _only(state: State, active: Array) -> State:
    """Returns the state with only the `active` rows running.

    The host ends rows at a stop string, to cancel them or to preempt them.
    """
    return state.replace(rows=state.rows.fail(~active, Status.STOP))


@functools.partial(jax.jit, static_argnums=5, donate_argnums=1)
def run(
    decoder: Decoder, state: State, passes: int, pauses: Array, device_masks: DeviceMasks | None, most: int
) -> tuple[State, Report]:
    """Decodes until a row ends or reaches its pause.

    A row whose pause is 0 does not run. None gains more than `most` tokens before its pause.
    """
    after = decoder.run(decoder.sharded(_only(state, pauses > 0).replace(device_masks=device_masks)), passes, pauses)
    return _reported(decoder, state, decoder.sharded(after.replace(device_masks=None)), most)


@functools.partial(jax.jit, static_argnums=5, donate_argnums=1)
def run_blocks(
    decoder: Decoder, state: State, passes: int, pauses: Array, device_masks: DeviceMasks, most: int
) -> tuple[State, Report, tuple[Array, Proposal], Array]:
    """Also whether the last pass is still open, with its proposal; and its logits."""
    started = decoder.sharded(_only(state, pauses > 0).replace(device_masks=device_masks))
    after, draft, is_open = decoder.run_blocks(started, passes, pauses)
    reported = _reported(decoder, state, decoder.sharded(after.replace(device_masks=None)), most)
    return *reported, sharding.replicate((is_open, draft.proposal), decoder.model.mesh), draft.logits


@functools.partial(jax.jit, donate_argnums=1)
def open_pass(decoder: Decoder, state: State, active: Array) -> tuple[State, Any, Any]:
    """Returns the draft in two parts: one for the host to edit, and a block's logits."""
    state, draft = decoder.method.open_pass(decoder.model, decoder.sharded(_only(state, active)))
    edited, logits = (draft.proposal, draft.logits) if isinstance(draft, OpenBlock) else (draft, None)
    return decoder.sharded(state), sharding.replicate(edited, decoder.model.mesh), logits


@jax.jit
def propose_again(decoder: Decoder, state: State, logits: Array, allowed: Array) -> Proposal:
    method: Any = decoder.method
    return sharding.replicate(method.propose(state, logits, allowed), decoder.model.mesh)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=1)
def step(decoder: Decoder, state: State, draft: Any, allowed: Array | None, most: int) -> tuple[State, Report]:
    return _reported(decoder, state, decoder.step(state, draft, allowed), most)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def copy_pages(cache: Cache, sources: Array, targets: Array, mesh: Any) -> Cache:
    return cache.copy_pages(sources, targets, mesh).sharded(mesh)


@functools.partial(jax.jit, static_argnums=2)
def take_pages(cache: Cache, pages: list[Any], mesh: Any) -> Any:
    return cache.take_pages(pages, mesh)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def put_pages(cache: Cache, taken: Any, pages: list[Any], mesh: Any) -> Cache:
    return cache.put_pages(taken, pages, mesh).sharded(mesh)


copy_of = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
