"""The experts that each token was sent to, cached like its keys and values.

So they follow a text through drafts, chunks and shared prefixes with no code of their own. A pool has one layer and one
head, whose keys hold the first half of a token's numbers and whose values hold the second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.launch import pad_to
from pdecode.devices import Device
from pdecode.models.cache.kv import CacheSpec, KVPool, NewKV
from pdecode.models.cache.layout import PoolLayout
from pdecode.ops import Backend
from pdecode.sharding import AnyMesh

UNKNOWN = -1  # It stands for the experts of a token that the model has not read.


@dataclass(frozen=True)
class RoutingSpec:
    """A `pool.Spec`. Its arrays are float32 whatever the arithmetic is, since bfloat16 counts only to 256."""

    layers: int  # that have experts
    top_k: int

    @property
    def _as_attention(self) -> CacheSpec:
        return CacheSpec(1, -(-self.layers * self.top_k // 2))

    def layout(self, layers: int, device: Device, dtype: str, mesh: AnyMesh | None) -> PoolLayout:
        return self._as_attention.layout(layers, device, "float32", mesh)

    def empty(self, layers: int, shards: int, pages: int, dtype: str, backend: Backend) -> KVPool:
        return self._as_attention.empty(layers, shards, pages, "float32", backend)

    def entries(self, by_layer: Sequence[Array]) -> NewKV:
        """Returns what is committed, given each layer's experts [B, T, top_k]."""
        ids = pad_to(jnp.concatenate(by_layer, 2), 2, 2).astype(jnp.float32)
        return NewKV(*jnp.split(ids[None, :, :, None], 2, 4))

    def in_pages(self, keys: Any, values: Any, library: Any = np) -> Any:
        """Returns [..., tokens, layers, top_k], given a text's pages [..., n, 1, S, D] in order."""
        half = self._as_attention.head_dim
        ids = library.concatenate([keys[..., :half], values[..., :half]], -1)[..., : self.layers * self.top_k]
        return ids.reshape(*keys.shape[:-4], -1, self.layers, self.top_k).astype(np.int32)

    def of_rows(self, pool: KVPool, lengths: Array) -> Array:
        """Returns [B, capacity, layers, top_k] for all the rows of a cache."""
        shards = jnp.arange(len(lengths))[:, None] // (len(lengths) // pool.shards)
        firsts = shards * (pool.keys.shape[1] // pool.shards)
        keys, values = (x[0].at[firsts + pool.table].get(mode="clip") for x in pool.arrays)
        ids = self.in_pages(keys, values, jnp)
        return jnp.where((jnp.arange(ids.shape[1]) < lengths[:, None])[..., None, None], ids, UNKNOWN)

    def joined(self, parts: Sequence[np.ndarray], valid: int, length: int) -> np.ndarray:
        """Returns [length, layers, top_k], in which the first tokens have the `parts`, as far as those are `valid`."""
        unknown = np.full((length, self.layers, self.top_k), UNKNOWN, np.int32)
        return np.concatenate([np.concatenate([*parts, unknown])[:valid], unknown])[:length]
