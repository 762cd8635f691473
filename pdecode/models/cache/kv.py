"""The KV cache of attention layers. Only this file and the kernels know their layout."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels.attention import Store
from pallas_kernels.launch import pad_to, round_up
from pdecode import sharding
from pdecode.checks import check_integer
from pdecode.devices import Device
from pdecode.models.cache.layout import PoolLayout
from pdecode.models.cache.pool import Accepted, PagePool, by_run
from pdecode.ops import Backend
from pdecode.ops.scatter import set_rows
from pdecode.sharding import AnyMesh


@dataclass(frozen=True)
class CacheSpec:
    """The keys and values that one attention layer caches for each token.

    Attributes:
        num_kv_heads: The number of key heads, which is also that of value heads.
        head_dim: The size of each.
        window: With a sliding window, a token sees itself and the `window - 1` before it, and older pages are freed.

    Raises:
        SettingError: A size is not a positive integer.
    """

    num_kv_heads: int
    head_dim: int
    window: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_kv_heads", "head_dim", *["window"] * (self.window is not None)):
            object.__setattr__(self, name, check_integer(name, getattr(self, name), 1))

    def layout(self, layers: int, device: Device, dtype: str, mesh: AnyMesh | None) -> PoolLayout:
        rows = 2 * layers * sharding.share(mesh, "model", self.num_kv_heads) * device.page_size
        return PoolLayout(rows * round_up(self.head_dim, device.lanes) * jnp.dtype(dtype).itemsize, self.window)

    def empty(self, layers: int, shards: int, pages: int, dtype: str, backend: Backend) -> "KVPool":
        # Keys and values are two arrays, since each may be donated.
        page = backend.device.page_size, round_up(self.head_dim, backend.device.lanes)
        stored = jnp.zeros((layers, shards * pages, self.num_kv_heads, *page), dtype)
        table = jnp.zeros((shards, 1), jnp.int32)
        return KVPool((stored, jnp.copy(stored)), table, shards, backend, self.window, self.head_dim)


class NewKV(NamedTuple):
    """The keys and values of one pass: [B, T, K, D] for a layer, or [L, B, T, K, D] for a pool."""

    keys: Array
    values: Array


class KVPool(PagePool):
    """Its arrays are the keys and the values, [L, pages, K, S, D]."""

    window: int | None = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)  # The arrays' last axis may be padded beyond it.
    ring: bool = struct.field(pytree_node=False, default=False)  # Whether a table comes round to its pages again.

    @property
    def keys(self) -> Array:
        return self.arrays[0]

    @property
    def values(self) -> Array:
        return self.arrays[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]

    def store(self, lengths: Array, segment_ids: Array | None) -> Store:
        return Store(self.keys, self.values, by_run(self.table, segment_ids), by_run(lengths, segment_ids))

    def newest(self, lengths: Array, dtype: str, mesh: AnyMesh | None) -> NewKV:
        """Returns what is stored for the last token of each text, as [L, texts, K, D]. An empty text gives zeros."""

        def read(stored: Array, table: Array, at: Array) -> Array:
            pages = jnp.take_along_axis(table, at[:, None] // self.page_size, 1, mode="clip")[:, 0]
            found = stored.at[:, pages, :, at % self.page_size].get(mode="clip", wrap_negative_indices=False)
            return jnp.where(at[:, None, None] < 0, 0, found.swapaxes(0, 1)[..., : self.head_dim].astype(dtype))

        spec, rows = self.spec(mesh), P(self.rows_axis)
        on_shards = sharding.per_shard(read, mesh, (spec, rows, rows), spec)
        return NewKV(*(on_shards(stored, self.table, lengths - 1) for stored in self.arrays))

    def dealt(self, rows: int, capacity: int, pages: int) -> "KVPool":
        columns = jnp.arange(-(-capacity // self.page_size), dtype=jnp.int32)
        return self.replace(table=self._firsts(rows, pages) + columns % pages, ring=self.window is not None)

    def forked(self, lengths: Array, samples: int, taken: int, pages: int, mesh: AnyMesh | None) -> "KVPool":
        """Whole pages are shared. The one in which a text ends is copied, since each sample writes on in it."""
        shared, whole = jnp.repeat(self.table, samples, 0), jnp.repeat(lengths // self.page_size, samples)[:, None]
        firsts = len(self.table) // self.shards * taken + self._firsts(len(shared), pages)
        beyond = jnp.arange(shared.shape[1], dtype=jnp.int32) - whole
        ends = jnp.take_along_axis(shared, whole, 1, mode="clip")
        pool = self.copied(ends.reshape(self.shards, -1), firsts.reshape(self.shards, -1), mesh)
        return pool.replace(table=jnp.where(beyond < 0, shared, firsts + beyond % pages))

    def commit(self, new_kv: NewKV, path: Accepted, mesh: AnyMesh | None) -> "KVPool":
        batch, tokens = path.offsets.shape
        table, starts, counts = (by_run(x, path.segment_ids) for x in (self.table, path.starts, path.counts))
        offsets = path.offsets.reshape(batch, table.shape[1], -1)
        positions, kept = starts[..., None] + offsets, offsets < counts[..., None]
        if self.ring and self.window:  # Two tokens of one write must not meet in a slot.
            kept &= counts[..., None] - offsets <= self.window
        pages = jnp.take_along_axis(table, positions // self.page_size, 2, mode="clip")
        at = jnp.where(kept, pages, -1).reshape(batch, tokens), (positions % self.page_size).reshape(batch, tokens)
        _, rows, heads = spec = self.spec(mesh)
        write: Callable = functools.partial(_write, backend=self.backend, mesh=mesh)
        write = sharding.per_shard(write, mesh, (spec, P(None, rows, None, heads), P(rows), P(rows)), spec)
        return self.replace(arrays=tuple(write(stored, new, *at) for stored, new in zip(self.arrays, new_kv)))


def _write(stored: Array, new: Array, pages: Array, slots: Array, backend: Backend, mesh: AnyMesh | None) -> Array:
    """Each token [B, T] goes to a slot of a page, or nowhere for page -1."""
    layers, count, kv_heads, size, padded = stored.shape
    new = pad_to(new.astype(stored.dtype), 4, padded)
    pages, layer = pages[..., None], jnp.arange(layers).reshape(-1, 1, 1, 1)
    at = ((layer * count + pages) * kv_heads + jnp.arange(kv_heads)) * size + slots[..., None]
    return set_rows(stored, jnp.where(pages < 0, math.prod(stored.shape[:4]), at), new, backend, mesh)
