"""The compiled programs that the engine calls. Each donates the state, so the cache is updated in place."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Method
from pdecode.decoding.prefill import prefill
from pdecode.decoding.state import Prompts, Rows, State, Status
from pdecode.head import Tally
from pdecode.models import Cache, Prefix, Transformer, sharding


class Fixed(NamedTuple):
    """What the programs read and must not donate."""

    decoder: Decoder
    prefix: Prefix | None

    def attach(self, state: State) -> State:
        return state.replace(cache=state.cache.replace(prefix=self.prefix))

    def without_layers(self) -> "Fixed":
        """For the programs that run no pass. Dispatch costs time for each array, even one that is never read."""
        return Fixed(self.decoder.replace(model=self.decoder.model.replace(layers=())), None)

    def finish(self, state: State) -> tuple[State, "Report"]:
        state = self.decoder.sharded(state.replace(cache=state.cache.replace(prefix=None)))
        rows = state.rows
        tokens = rows.read(rows.prompt_lengths, rows.logprobs.shape[1])
        counts = (rows.status, rows.produced, rows.passes, state.cache.position)
        return state, self.to_host(Report(*counts, tokens, rows.logprobs, rows.commits, rows.tally))

    def to_host(self, tree: Any) -> Any:
        return sharding.replicate(tree, self.decoder.model.mesh)


class Report(NamedTuple):
    """What the host reads after each call."""

    status: Any
    produced: Any
    passes: Any
    cached: Any
    tokens: Any
    logprobs: Any
    commits: Any
    tally: Tally


@functools.partial(jax.jit, static_argnums=1)
def new_cache(model: Transformer, capacity: int, prefix_lengths: Array, prefix_texts: Array) -> Cache:
    cache = model.empty_cache(len(prefix_lengths), capacity)
    return cache.replace(prefix_lengths=prefix_lengths, prefix_texts=prefix_texts).sharded(model.mesh)


@jax.jit
def own_memory(model: Transformer, method: Method, memory: Any) -> Any:
    """A copy that may be donated; or a new memory, for None."""
    return sharding.replicate(
        method.new_memory(model) if memory is None else jax.tree.map(jnp.copy, memory), model.mesh
    )


@functools.partial(jax.jit, donate_argnums=0)
def preload(cache: Cache, row: int, stored: Prefix, length: int) -> Cache:
    """Starts a row with the first `length` tokens of a stored text."""

    def copy(into: Array, source: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(into, source[:, :, :, : into.shape[3]], row, 1)

    keys, values = copy(cache.keys, stored.keys), copy(cache.values, stored.values)
    cache = cache.replace(keys=keys, values=values, lengths=cache.lengths.at[row].set(length))
    return cache.sharded(sharding.mesh_of(keys))


@jax.jit
def extract(cache: Cache, row: int) -> Prefix:
    return Prefix(*(lax.dynamic_slice_in_dim(x, row, 1, 1) for x in (cache.keys, cache.values)))


@functools.partial(jax.jit, donate_argnums=2)
def read(model: Transformer, prompts: Prompts, cache: Cache) -> Cache:
    """Prefill alone, for a shared prefix. Its texts are not split over `data`, since any row may read any of them."""
    cache = prefill(model, cache, Rows.start(model, prompts, 1), lambda *_: (), ())[0]
    spec = sharding.P(None, None, cache.spec(model.mesh)[2])
    return cache.replace(**{n: sharding.constrain(getattr(cache, n), model.mesh, spec) for n in ("keys", "values")})


@functools.partial(jax.jit, static_argnums=4, donate_argnums=(2, 3))
def begin(
    fixed: Fixed, prompts: Prompts, cache: Cache, memory: Any, outputs: int, allowed: Any
) -> tuple[State, Report]:
    return fixed.finish(fixed.decoder.begin(prompts, cache.replace(prefix=fixed.prefix), memory, outputs, allowed))


@functools.partial(jax.jit, donate_argnums=1)
def run(fixed: Fixed, state: State, passes: int, until_any_ends: bool) -> tuple[State, Report]:
    return fixed.finish(fixed.decoder.run(fixed.attach(state), passes, until_any_ends))


@functools.partial(jax.jit, donate_argnums=1)
def halt(fixed: Fixed, state: State, rows: Array) -> State:
    return fixed.finish(state.replace(rows=state.rows.fail(rows, Status.STOP)))[0]


@functools.partial(jax.jit, static_argnums=2)
def vacant(fixed: Fixed, like: State, slots: int) -> State:
    """A state of `slots` rows that have all ended."""
    rows, scratch = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype), (like.rows, like.scratch))
    cache = fixed.decoder.model.empty_cache(slots, like.cache.keys.shape[3])
    return fixed.decoder.sharded(State(cache, rows.replace(status=jnp.full(slots, Status.STOP, jnp.int32)), scratch))


@functools.partial(jax.jit, donate_argnums=1)
def insert(fixed: Fixed, state: State, new: State, slots: Array) -> tuple[State, Report]:
    """Moves row i of `new` to `slots[i]`; a slot past the end drops it. Neither state holds a memory."""
    own = (state.rows, state.scratch), (new.rows, new.scratch)
    rows, scratch = jax.tree.map(lambda into, source: into.at[slots].set(source, mode="drop"), *own)
    return fixed.finish(State(state.cache.insert(new.cache, slots, fixed.decoder.model.mesh), rows, scratch))
