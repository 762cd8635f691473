"""The KV cache: an optional read-only prefix that rows share, then a tail for each row.

A pass only reads the cache. Afterwards `append` writes the tokens that were accepted, so rejected drafts never enter.
"""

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

    def take(self, nodes: Array) -> "KeysValues":
        """Only the tokens `nodes` [B, n] of each row."""
        at = nodes[None, :, :, None, None]
        return KeysValues(*(jnp.take_along_axis(x, at, axis=2, mode="clip") for x in self))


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

    def append(self, fresh: KeysValues, counts: Array, mesh: sharding.AnyMesh | None) -> "Cache":
        """Adds the first `counts` [B] tokens of `fresh` to each row."""
        offsets = jnp.arange(fresh.keys.shape[2])
        slots = jnp.where(offsets < counts[:, None], self.lengths[:, None], self.keys.shape[3]) + offsets
        spec = self.spec(mesh)
        write = sharding.per_shard(_write, mesh, (spec, P(None, spec[1], None, spec[2]), P(spec[1])), spec)
        keys, values = write(self.keys, fresh.keys, slots), write(self.values, fresh.values, slots)
        return self.replace(keys=keys, values=values, lengths=self.lengths + counts)


def _write(stored: Array, new: Array, slots: Array) -> Array:
    # The index names the four leading axes in order. With any other order XLA transposes, and so copies, the cache.
    zeros, rows = jnp.zeros_like(slots), lax.broadcasted_iota(slots.dtype, slots.shape, 0)
    numbers = lax.ScatterDimensionNumbers((0, 3, 4), (1, 3), (0, 1, 2, 3))
    index = jnp.stack([zeros, rows, zeros, slots], -1)
    return lax.scatter(stored, index, new, numbers, unique_indices=True, mode="drop")
