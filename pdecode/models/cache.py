"""The KV cache: an optional read-only prefix that rows share, then a tail for each row.

A pass only reads the cache. Afterwards `append` writes the tokens that were accepted, so rejected drafts never enter.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pallas_kernels.attention import Store
from pdecode.models import sharding
from pdecode.models.config import Config


class KeysValues(NamedTuple):
    """Those of one pass."""

    keys: Array  # [L, B, T, K, D]
    values: Array  # [L, B, T, K, D]


class Prefix(NamedTuple):
    """Texts that several rows begin with, stored once."""

    keys: Array  # [L, texts, K, S, D]
    values: Array  # [L, texts, K, S, D]


class Cache(struct.PyTreeNode):
    keys: Array  # [L, B, K, S, D]
    values: Array  # [L, B, K, S, D]
    lengths: Array  # [B] slots in use
    prefix_lengths: Array  # [B] tokens of the prefix that come before slot 0
    prefix_texts: Array  # [B] which of the prefix's texts
    prefix: Prefix | None = None

    @staticmethod
    def empty(config: Config, batch: int, capacity: int, dtype: Any) -> "Cache":
        shape = (config.layers, batch, config.key_heads, capacity, config.head_size)
        stored, counts = jnp.zeros(shape, dtype), jnp.zeros(batch, jnp.int32)
        return Cache(stored, jnp.copy(stored), counts, jnp.copy(counts), jnp.copy(counts))  # each may be donated

    @property
    def position(self) -> Array:
        """[B] the position of the next token."""
        return self.prefix_lengths + self.lengths

    def stores(self) -> tuple[Store, ...]:
        tail = Store(self.keys, self.values, self.lengths)
        return (tail,) if self.prefix is None else (Store(*self.prefix, self.prefix_lengths, self.prefix_texts), tail)

    def spec(self, mesh: sharding.AnyMesh | None) -> P:
        _, batch, key_heads, _, _ = self.keys.shape
        return P(None, sharding.axis_for(mesh, "data", batch), sharding.axis_for(mesh, "model", key_heads))

    def sharded(self, mesh: sharding.AnyMesh | None) -> "Cache":
        keys, values = (sharding.constrain(x, mesh, self.spec(mesh)) for x in (self.keys, self.values))
        counts = sharding.constrain_rows((self.lengths, self.prefix_lengths, self.prefix_texts), mesh)
        return Cache(keys, values, *counts, prefix=self.prefix)  # type: ignore[misc]

    def append(
        self, fresh: KeysValues, counts: Array, mesh: sharding.AnyMesh | None, offsets: Array | None = None
    ) -> "Cache":
        """Adds `counts` [B] tokens of `fresh` to each row: those whose `offsets` [B, T] are lower, or the first."""
        offsets = jnp.arange(fresh.keys.shape[2]) if offsets is None else offsets
        slots = jnp.where(offsets < counts[:, None], self.lengths[:, None] + offsets, self.keys.shape[3])
        spec = self.spec(mesh)
        write = sharding.per_shard(_write, mesh, (spec, P(None, spec[1], None, spec[2]), P(spec[1])), spec)
        keys, values = write(self.keys, fresh.keys, slots), write(self.values, fresh.values, slots)
        return self.replace(keys=keys, values=values, lengths=self.lengths + counts)

    def insert(self, new: "Cache", rows: Array, mesh: sharding.AnyMesh | None) -> "Cache":
        """Moves row i of `new` to `rows[i]`; a row past the end drops it."""
        spec = self.spec(mesh)

        def move(stored: Array, source: Array, rows: Array) -> Array:
            layers, batch = stored.shape[:2]
            rows -= lax.axis_index(spec[1]) * batch if spec[1] and not sharding.is_foreign(mesh) else 0
            at = jnp.where((rows >= 0) & (rows < batch), jnp.arange(layers)[:, None] * batch + rows, layers * batch)
            return _set_rows(stored, at, source)

        on_shards = sharding.per_shard(move, mesh, (spec, P(None, None, spec[2]), P()), spec)
        counts = {
            name: getattr(self, name).at[rows].set(getattr(new, name), mode="drop")
            for name in ("lengths", "prefix_lengths", "prefix_texts")
        }
        keys, values = on_shards(self.keys, new.keys, rows), on_shards(self.values, new.values, rows)
        return self.replace(keys=keys, values=values, **counts)


def _write(stored: Array, new: Array, slots: Array) -> Array:
    layers, batch, key_heads, capacity, _ = stored.shape
    firsts = capacity * jnp.arange(layers * batch * key_heads).reshape(layers, batch, 1, key_heads)
    at = jnp.where(slots[..., None] < capacity, firsts + slots[..., None], capacity * firsts.size)
    return _set_rows(stored, at, new)


def _set_rows(stored: Array, at: Array, new: Array) -> Array:
    """`at` indexes the leading axes of `stored`, as one. An index past the end is dropped.

    Every compiler scatters whole rows in place. With a window on both sides of the indexed axes, the TPU's picks a
    layout that the kernels cannot read, and so copies the cache at every pass.
    """
    row, at = new.shape[at.ndim :], at.ravel()
    leading = stored.shape[: -len(row)]
    count = math.prod(leading)
    if not stored.size:
        return stored
    at = jnp.where(at < count, at, count + jnp.arange(len(at)))  # unique, so that no write need be atomic
    new = new.reshape(-1, *row)

    def flattened(stored: Array) -> Array:
        return stored.reshape(count, *row).at[at].set(new, mode="drop", unique_indices=True).reshape(stored.shape)

    def as_it_is(stored: Array) -> Array:
        """The CPU's compiler copies an array that is reshaped in a loop, if it has an axis of size 1."""
        index = (at // (count // leading[0]), *jnp.unravel_index(at % count, leading)[1:])
        return stored.at[index].set(new, mode="drop", unique_indices=True)

    return lax.platform_dependent(stored, cpu=as_it_is, default=flattened)
