"""The rows that decode in a step, taken out of an engine's state and put back, so that an idle row costs nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.decoding.state import State, Status
from pdecode.models import at_places
from pdecode.sampling import Sampler


def take_rows(tree: Any, places: Array) -> Any:
    """Returns the rows at `places` [shards, n], which count within their shard, of each array [rows, ...]."""
    return jax.tree.map(lambda x: at_places(_by_shard(x, places), places).reshape(places.size, *x.shape[1:]), tree)


def put_rows(tree: Any, places: Array, new: Any) -> Any:
    """Is the inverse of `take_rows`. A place past a shard's last row is dropped."""

    def put(x: Array, own: Array) -> Array:
        on_a_shard = jax.vmap(lambda rows, at, values: rows.at[at].set(values, mode="drop"))
        return on_a_shard(_by_shard(x, places), places, _by_shard(own, places)).reshape(x.shape)

    return jax.tree.map(put, tree, new)


class Batch(NamedTuple):
    """Some of an engine's rows. One that has reached its pause is held: it counts as ended, and comes out unchanged."""

    places: Any  # [shards, n] distinct rows within each shard, or None for all
    pauses: Any  # [shards * n] the length from which each does not decode; 0 for a row that only fills the batch

    def rows_of(self, state: State) -> State:
        return state if self.places is None else _with_rows(state, take_rows(_by_row(state), self.places))

    def decoding(self, state: State) -> State:
        """Returns its part of the state, with the held rows ended.

        Those are also made greedy, since a pass pays for whatever any of its rows' settings ask for.
        """
        own = self.rows_of(state)
        rows = own.rows.fail(self._held(own), Status.STOP)
        greedy = Sampler.greedy(len(rows.text), rows.sampler.room)
        return own.replace(rows=rows.replace(sampler=choose_rows(rows.running, rows.sampler, greedy)))

    def released(self, state: State, after: State) -> State:
        """Returns the rows `after` a pass, with what `decoding` has changed in them taken back."""
        own = self.rows_of(state)
        status, scratch = choose_rows(
            self._held(own), (own.rows.status, own.scratch), (after.rows.status, after.scratch)
        )
        rows = after.rows.replace(status=status, sampler=own.rows.sampler)
        return after.replace(rows=rows, scratch=scratch, device_masks=None)

    def merged(self, state: State, after: State) -> State:
        """Returns the whole state, given its own part `after` a pass."""
        if self.places is None:
            return after
        return _with_rows(after, put_rows(_by_row(state), self.places, _by_row(after)))

    def _held(self, own: State) -> Array:
        return own.rows.running & (own.rows.lengths >= self.pauses)


def _by_row(state: State) -> tuple[Any, ...]:
    cache = state.cache
    return state.rows, state.scratch, [pool.table for pool in cache.pools], cache.lengths, cache.adapters


def _with_rows(state: State, by_row: tuple[Any, ...]) -> State:
    rows, scratch, *of_cache = by_row
    return state.replace(rows=rows, scratch=scratch, cache=state.cache.with_rows(*of_cache))


def _by_shard(x: Array, places: Array) -> Array:
    return x.reshape(len(places), len(x) // len(places), *x.shape[1:])


def choose_rows(rows: Array, first: Any, second: Any) -> Any:
    """Returns the `first` tree's values where `rows` [B] is true, and the `second`'s elsewhere."""
    return jax.tree.map(lambda x, y: jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y), first, second)
