"""The state of attention layers: pages of keys and values. Only this file and the kernels know their layout."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels.attention import Store
from pdecode.models import sharding
from pdecode.models.paged import Paged, Path, set_rows
from pdecode.models.paging import PoolShape
from pdecode.models.sharding import AnyMesh


class KeysValues(NamedTuple):
    keys: Array  # [L, B, T, K, D] of one pass
    values: Array


class Pool(Paged):
    """Its arrays are the keys and the values, [L, pages, K, S, D]."""

    window: int | None = struct.field(pytree_node=False)  # the tokens that must be held; None for all
    ring: bool = struct.field(pytree_node=False, default=False)  # whether a table comes round to its pages again

    @staticmethod
    def empty(shape: PoolShape, shards: int, pages: int, slots: int, dtype: Any) -> "Pool":
        """With so many `pages` on each shard. Keys and values are two arrays, since each may be donated."""
        stored = jnp.zeros((shape.layers, shards * pages, shape.heads, slots, shape.size), dtype)
        return Pool((stored, jnp.copy(stored)), jnp.zeros((shards, 1), jnp.int32), shards, shape.window)

    @property
    def keys(self) -> Array:
        return self.arrays[0]

    @property
    def values(self) -> Array:
        return self.arrays[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]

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
        return KeysValues(*(on_shards(stored, self.table, lengths - 1) for stored in self.arrays))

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
        return self.replace(arrays=tuple(write(stored, new, *at) for stored, new in zip(self.arrays, fresh)))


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
    return set_rows(stored, jnp.where(pages < 0, math.prod(stored.shape[:4]), at), new)
