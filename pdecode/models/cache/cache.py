"""The cache: pools of pages, and for each row a table of its pages and a length. Rows share a page by naming it.

A pass only reads the cache. Afterwards the tokens that were accepted are written, so rejected drafts never enter.
Each shard along the mesh's `data` has its own rows and its own pages, and a table counts within its shard.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec as P

from pdecode import sharding
from pdecode.models.cache.pool import Accepted, by_run
from pdecode.sharding import AnyMesh


class Cache(struct.PyTreeNode):
    pools: tuple[Any, ...]  # Each is a `PagePool`.
    lengths: Array  # [B] counts each row's cached tokens, and so is the position of its next.
    target_pools: tuple[Any, ...] = ()  # A draft's part of the cache may also read these.
    adapters: Array | None = None  # [B] holds the slot of the adapter that each row's text is read with, or 0 for none.

    @property
    def shards(self) -> int:
        return self.pools[0].shards

    def with_rows(self, tables: Sequence[Any], lengths: Any, adapters: Any = None) -> "Cache":
        """Returns the same pages under other rows. A table is [B, n] for each pool, with -1 where there is no page."""
        pools = tuple(pool.replace(table=table) for pool, table in zip(self.pools, tables))
        return Cache(pools, lengths, adapters=adapters)

    def with_own_pages(self, rows: int, capacity: int, pages: Sequence[int]) -> "Cache":
        """Returns empty rows for up to `capacity` tokens. Each is dealt so many `pages` of each pool for itself."""
        pools = (pool.dealt(rows, capacity, count) for pool, count in zip(self.pools, pages))
        return Cache(tuple(pools), jnp.zeros(rows, jnp.int32))

    def forked(self, samples: int, taken: Sequence[int], pages: Sequence[int], mesh: AnyMesh | None) -> "Cache":
        """Turns each row, which has `taken` pages, into `samples` rows that share those and get `pages` more each."""
        pools = (pool.forked(self.lengths, samples, old, new, mesh) for pool, old, new in zip(self.pools, taken, pages))
        return Cache(tuple(pools), jnp.repeat(self.lengths, samples))

    def sharded(self, mesh: AnyMesh | None) -> "Cache":
        rows = self.pools[0].rows_axis if self.pools else None
        lengths, adapters = jax.tree.map(lambda x: sharding.constrain(x, mesh, P(rows)), (self.lengths, self.adapters))
        return Cache(tuple(pool.sharded(mesh) for pool in self.pools), lengths, adapters=adapters)

    def specs(self, mesh: AnyMesh | None) -> Any:
        """Returns how each of its arrays is split, for `shard_map`."""
        rows: Any = P(self.pools[0].rows_axis)
        pools = tuple(pool.replace(arrays=pool.spec(mesh), table=rows) for pool in self.pools)
        return Cache(pools, rows, adapters=None if self.adapters is None else rows)

    def adapter_slots(self, shape: tuple[int, ...], segment_ids: Array | None) -> Array | None:
        """Returns the slot of each token [B, T] of a pass."""
        if self.adapters is None:
            return None
        slots = by_run(self.adapters, segment_ids)
        return jnp.repeat(slots, shape[1] // slots.shape[1], 1)

    def commit(
        self, new_kv: Sequence[Any], counts: Array, offsets: Array, segment_ids: Array | None, mesh: AnyMesh | None
    ) -> "Cache":
        """Writes the accepted tokens to the first pools, as many as there are new entries for."""
        path = Accepted(self.lengths, counts, offsets, segment_ids)
        written = tuple(pool.commit(new, path, mesh) for pool, new in zip(self.pools, new_kv))
        return self.replace(pools=written + self.pools[len(written) :], lengths=self.lengths + counts)

    def of_draft(self, pools: int, behind: Array | int = 0) -> "Cache":
        """Returns the last `pools`, which are a draft's, and may lack the newest tokens."""
        return Cache(self.pools[-pools:], self.lengths - behind, self.pools[:-pools])

    def with_draft(self, part: "Cache") -> "Cache":
        return self.replace(pools=self.pools[: -len(part.pools)] + part.pools)

    def copy_pages(self, sources: Array, targets: Array, mesh: AnyMesh | None) -> "Cache":
        """Copies pages. Both arrays are [pools, shards, n], with -1 after the last copy."""
        return self.replace(pools=tuple(pool.copied(a, b, mesh) for pool, a, b in zip(self.pools, sources, targets)))
