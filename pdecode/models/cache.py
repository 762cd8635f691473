"""The cache: pools of pages, and for each row a table of its pages and a length. Rows share a page by naming it.

A pass only reads the cache. Afterwards the tokens that were accepted are written, so rejected drafts never enter.
Each shard along the mesh's `data` has its own rows and its own pages, and a table counts within its shard.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec as P

from pdecode.models import sharding
from pdecode.models.paged import Path
from pdecode.models.sharding import AnyMesh


class Cache(struct.PyTreeNode):
    pools: tuple[Any, ...]  # each a `Pool` or `States`
    lengths: Array  # [B] the tokens that each row has cached, which is the position of its next
    lent: tuple[Any, ...] = ()  # in a draft's part of the cache: the target's pools, which it may read

    def with_rows(self, tables: Sequence[Any], lengths: Any) -> "Cache":
        """The same pages under other rows. A table is [B, n] for each pool, with -1 where there is no page."""
        return Cache(tuple(pool.replace(table=table) for pool, table in zip(self.pools, tables)), lengths)

    def with_own_pages(self, rows: int, capacity: int, pages: Sequence[int]) -> "Cache":
        """Empty rows for up to `capacity` tokens, which each have so many `pages` of each pool to themselves."""
        pools = (pool.dealt(rows, capacity, count) for pool, count in zip(self.pools, pages))
        return Cache(tuple(pools), jnp.zeros(rows, jnp.int32))

    def forked(self, samples: int, taken: Sequence[int], pages: Sequence[int], mesh: AnyMesh | None) -> "Cache":
        """Each row, which has `taken` pages, as `samples` rows that share those and go on in `pages` of their own."""
        pools = (pool.forked(self.lengths, samples, old, new, mesh) for pool, old, new in zip(self.pools, taken, pages))
        return Cache(tuple(pools), jnp.repeat(self.lengths, samples))

    def sharded(self, mesh: AnyMesh | None) -> "Cache":
        rows = self.pools[0].rows_axis if self.pools else None
        return Cache(tuple(pool.sharded(mesh) for pool in self.pools), sharding.constrain(self.lengths, mesh, P(rows)))

    def specs(self, mesh: AnyMesh | None) -> Any:
        """How each of its arrays is split, for `shard_map`."""
        rows: Any = P(self.pools[0].rows_axis)
        return Cache(tuple(pool.replace(arrays=pool.spec(mesh), table=rows) for pool in self.pools), rows)

    def commit(
        self, fresh: Sequence[Any], counts: Array, offsets: Array, owners: Array | None, mesh: AnyMesh | None
    ) -> "Cache":
        """Writes the first pools, as many as there is something `fresh` for."""
        path = Path(self.lengths, counts, offsets, owners)
        written = tuple(pool.commit(new, path, mesh) for pool, new in zip(self.pools, fresh))
        return self.replace(pools=written + self.pools[len(written) :], lengths=self.lengths + counts)

    def of_draft(self, pools: int, behind: Array | int = 0) -> "Cache":
        """The last `pools`, which are a draft's, and may lack the newest tokens."""
        return Cache(self.pools[-pools:], self.lengths - behind, self.pools[:-pools])

    def with_draft(self, part: "Cache") -> "Cache":
        return self.replace(pools=self.pools[: -len(part.pools)] + part.pools)

    def copy_pages(self, sources: Array, targets: Array, mesh: AnyMesh | None) -> "Cache":
        """Both are [pools, shards, n], with -1 after the last copy."""
        return self.replace(pools=tuple(pool.copied(a, b, mesh) for pool, a, b in zip(self.pools, sources, targets)))

    def take_pages(self, pages: Sequence[Array], mesh: AnyMesh | None) -> tuple[Any, ...]:
        """Copies of each pool's `pages` [shards, n], for `put_pages`. Each is -1 on all shards but one at most."""
        return tuple(pool.take(own, mesh) for pool, own in zip(self.pools, pages))

    def put_pages(self, taken: Sequence[Any], pages: Sequence[Array], mesh: AnyMesh | None) -> "Cache":
        return self.replace(pools=tuple(pool.put(own, at, mesh) for pool, own, at in zip(self.pools, taken, pages)))
