"""The state of attention layers: pages of keys and values. Only this file and the kernels know their layout."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pallas_kernels.attention import Store
from pdecode.models import sharding
from pdecode.models.paging import PoolShape
from pdecode.models.sharding import AnyMesh


class KeysValues(NamedTuple):
    keys: Array  # [L, B, T, K, D] of one pass, or whole pages
    values: Array


class Path(NamedTuple):
    """The tokens of a pass that are kept."""

    starts: Array  # [texts] the position of each text's first
    counts: Array  # [texts]
    offsets: Array  # [B, T] of each token from its text's start; one that is not below the count is dropped
    owners: Array | None  # [B, runs] as in the feed


class Pool(struct.PyTreeNode):
    keys: Array  # [L, pages, K, S, D]
    values: Array  # [L, pages, K, S, D]
    table: Array  # [B, n]
    window: int | None = struct.field(pytree_node=False)  # the tokens that must be held; None for all
    shards: int = struct.field(pytree_node=False)
    ring: bool = struct.field(pytree_node=False, default=False)  # whether a table comes round to its pages again

    @staticmethod
    def empty(shape: PoolShape, shards: int, pages: int, slots: int, dtype: Any) -> "Pool":
        """With so many `pages` on each shard. Keys and values are two arrays, since each may be donated."""
        stored = jnp.zeros((shape.layers, shards * pages, shape.heads, slots, shape.size), dtype)
        return Pool(stored, jnp.copy(stored), jnp.zeros((shards, 1), jnp.int32), shape.window, shards)

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]

    @property
    def rows_axis(self) -> str | None:
        return "data" if self.shards > 1 else None

    def spec(self, mesh: AnyMesh | None) -> P:
        return P(None, self.rows_axis, sharding.axis_for(mesh, "model", self.keys.shape[2]))

    def sharded(self, mesh: AnyMesh | None) -> "Pool":
        keys, values = (sharding.constrain(x, mesh, self.spec(mesh)) for x in (self.keys, self.values))
        return self.replace(keys=keys, values=values, table=sharding.constrain(self.table, mesh, P(self.rows_axis)))

    def store(self, lengths: Array, owners: Array | None) -> Store:
        return Store(self.keys, self.values, _by_run(self.table, owners), _by_run(lengths, owners))

    def newest(self, lengths: Array, mesh: AnyMesh | None) -> KeysValues:
        """[L, texts, K, D] what is stored for the last token of each text; zeros for an empty one."""

        def read(stored: Array, table: Array, at: Array) -> Array:
            pages = jnp.take_along_axis(table, at[:, None] // self.page_size, 1, mode="clip")[:, 0]
            found = stored.at[:, pages, :, at % self.page_size].get(mode="clip", wrap_negative_indices=False)
            return jnp.where(at[:, None, None] < 0, 0, found.swapaxes(0, 1))

        spec, rows = self.spec(mesh), P(self.rows_axis)
        on_shards = sharding.per_shard(read, mesh, (spec, rows, rows), spec)
        return KeysValues(*(on_shards(stored, self.table, lengths - 1) for stored in (self.keys, self.values)))

    def dealt(self, rows: int, capacity: int, pages: int) -> "Pool":
        columns = jnp.arange(-(-capacity // self.page_size), dtype=jnp.int32)
        return self.replace(table=self._firsts(rows, pages) + columns % pages, ring=self.window is not None)

    def forked(self, lengths: Array, samples: int, taken: int, pages: int, mesh: AnyMesh | None) -> "Pool":
        """Whole pages are shared. The one in which a text ends is copied, since each sample writes on in it."""
        shared, whole = jnp.repeat(self.table, samples, 0), jnp.repeat(lengths // self.page_size, samples)[:, None]
        firsts = len(self.table) // self.shards * taken + self._firsts(len(shared), pages)
        beyond = jnp.arange(shared.shape[1], dtype=jnp.int32) - whole
        ends = jnp.take_along_axis(shared, whole, 1, mode="clip")
        pool = self.copied(ends.reshape(self.shards, -1), firsts.reshape(self.shards, -1), mesh)
        return pool.replace(table=jnp.where(beyond < 0, shared, firsts + beyond % pages))

    def commit(self, fresh: KeysValues, path: Path, mesh: AnyMesh | None) -> "Pool":
        batch, tokens = path.offsets.shape
        table, starts, counts = (_by_run(x, path.owners) for x in (self.table, path.starts, path.counts))
        offsets = path.offsets.reshape(batch, table.shape[1], -1)
        positions, kept = starts[..., None] + offsets, offsets < counts[..., None]
        if self.ring and self.window:  # two tokens of one write must not meet in a slot
            kept &= counts[..., None] - offsets <= self.window
        pages = jnp.take_along_axis(table, positions // self.page_size, 2, mode="clip")
        at = jnp.where(kept, pages, -1).reshape(batch, tokens), (positions % self.page_size).reshape(batch, tokens)
        _, rows, heads = spec = self.spec(mesh)
        write = sharding.per_shard(_write, mesh, (spec, P(None, rows, None, heads), P(rows), P(rows)), spec)
        return self.replace(keys=write(self.keys, fresh.keys, *at), values=write(self.values, fresh.values, *at))

    def copied(self, sources: Array, targets: Array, mesh: AnyMesh | None) -> "Pool":
        def copy(stored: Array, sources: Array, targets: Array) -> Array:
            def one(turn: Array, stored: Array) -> Array:
                page = lax.dynamic_slice_in_dim(stored, sources[0, turn], 1, 1)
                return lax.dynamic_update_slice_in_dim(stored, page, targets[0, turn], 1)

            return lax.fori_loop(0, (sources >= 0).sum(), one, stored)

        on_shards = self._on_shards(copy, mesh, P(self.rows_axis), self.spec(mesh))
        return self.replace(
            keys=on_shards(self.keys, sources, targets), values=on_shards(self.values, sources, targets)
        )

    def take(self, pages: Array, mesh: AnyMesh | None) -> KeysValues:
        def take(stored: Array, _: None, pages: Array) -> Array:
            taken = jnp.where(pages[0, :, None, None, None] < 0, 0, jnp.take(stored, pages[0], 1, mode="clip"))
            return lax.psum(taken, "data") if self.rows_axis else taken

        on_shards = self._on_shards(take, mesh, P(), P(None, None, self.spec(mesh)[2]))
        return KeysValues(on_shards(self.keys, None, pages), on_shards(self.values, None, pages))

    def put(self, taken: KeysValues, pages: Array, mesh: AnyMesh | None) -> "Pool":
        def put(stored: Array, taken: Array, pages: Array) -> Array:
            layers, count = stored.shape[:2]
            at = jnp.where(pages < 0, layers * count, count * jnp.arange(layers)[:, None] + pages)
            return _set_rows(stored, at, taken)

        on_shards = self._on_shards(put, mesh, P(None, None, self.spec(mesh)[2]), self.spec(mesh))
        keys, values = (on_shards(*pair, pages) for pair in zip((self.keys, self.values), taken))
        return self.replace(keys=keys, values=values)

    def _firsts(self, rows: int, pages: int) -> Array:
        return pages * (jnp.arange(rows, dtype=jnp.int32)[:, None] % (rows // self.shards))

    def _on_shards(self, function: Callable, mesh: AnyMesh | None, second: P, result: P) -> Callable:
        """For a function of the stored array, something else, and page numbers [shards, n]."""
        return sharding.per_shard(function, mesh, (self.spec(mesh), second, P(self.rows_axis)), result)


def after_reading(fresh: Array, read: Array) -> Array:
    """`fresh` [B, T, K, D], made to depend on something [B, T, n] that comes from the last `read` of its pool.

    Otherwise XLA copies the pool to write it. Barriers are dropped too early to prevent that.
    """
    return fresh + (0 * read[:, :, :1, None]).astype(fresh.dtype)


def _by_run(values: Array, owners: Array | None) -> Array:
    """[B, runs, ...] from a value [texts, ...] for each text."""
    if owners is None:
        return values[:, None]
    values = values.reshape(len(owners), -1, *values.shape[1:])
    return jnp.take_along_axis(values, owners.reshape(owners.shape + (1,) * (values.ndim - 2)), 1, mode="clip")


def _write(stored: Array, new: Array, pages: Array, slots: Array) -> Array:
    """Each token [B, T] goes to a slot of a page, or nowhere for page -1."""
    layers, count, key_heads, size, _ = stored.shape
    pages, layer = pages[..., None], jnp.arange(layers).reshape(-1, 1, 1, 1)
    at = ((layer * count + pages) * key_heads + jnp.arange(key_heads)) * size + slots[..., None]
    return _set_rows(stored, jnp.where(pages < 0, math.prod(stored.shape[:4]), at), new)


def _set_rows(stored: Array, at: Array, new: Array) -> Array:
    """`at` indexes the leading axes of `stored`, as one. An index past the end is dropped.

    Every compiler scatters whole rows in place. With a window on both sides of the indexed axes, the TPU's picks a
    layout that the kernels cannot read, and so copies the cache at every pass.
    """
    row, at = new.shape[at.ndim :], at.ravel()
    leading = stored.shape[: -len(row)]
    count = math.prod(leading)
    at = jnp.where(at < count, at, count + jnp.arange(len(at)))  # unique, so that no write need be atomic
    new = new.reshape(-1, *row)

    def flattened(stored: Array) -> Array:
        return stored.reshape(count, *row).at[at].set(new, mode="drop", unique_indices=True).reshape(stored.shape)

    def as_it_is(stored: Array) -> Array:
        """The CPU's compiler copies an array that is reshaped in a loop, if it has an axis of size 1."""
        strides = [math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
        index = (lax.div(at, strides[0]), *(lax.rem(lax.div(at, s), n) for s, n in zip(strides[1:], leading[1:])))
        return stored.at[index].set(new, mode="drop", unique_indices=True)

    return lax.platform_dependent(stored, cpu=as_it_is, default=flattened)
