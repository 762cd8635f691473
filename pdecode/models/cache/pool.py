"""What all pools of pages have in common: arrays [L, pages, K, ...], whose pages are copied and moved whole."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pdecode import sharding
from pdecode.devices import Device
from pdecode.models.cache.layout import PoolLayout
from pdecode.ops import Backend
from pdecode.ops.scatter import set_rows
from pdecode.sharding import AnyMesh


class Spec(Protocol):
    """What one layer caches, as a hashable value. Each kind of cache has such a class, and a `PagePool`."""

    def layout(self, layers: int, device: Device, dtype: str, mesh: AnyMesh | None) -> PoolLayout:
        """Returns what the scheduler must know of a pool for so many layers."""

    def empty(self, layers: int, shards: int, pages: int, dtype: str, backend: Backend) -> Any:
        """Returns that pool, with so many `pages` on each of `shards`."""


class PoolSpec(NamedTuple):
    spec: Spec
    layers: int


class Accepted(NamedTuple):
    """The tokens of a pass that are kept."""

    starts: Array  # [texts] holds the position of each text's first.
    counts: Array  # [texts]
    offsets: Array  # [B, T] counts from the text's start. A token whose offset is not below the count is dropped.
    segment_ids: Array | None  # [B, runs] is as in the `ForwardBatch`.


class PagePool(struct.PyTreeNode):
    """A subclass adds `commit`, which writes accepted tokens, and `dealt` and `forked`, which `Cache` describes."""

    arrays: tuple[Array, ...]
    table: Array  # [B, n] is each row's page table.
    shards: int = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)

    @property
    def rows_axis(self) -> str | None:
        return "data" if self.shards > 1 else None

    def spec(self, mesh: AnyMesh | None) -> P:
        return P(None, self.rows_axis, sharding.axis_for(mesh, "model", self.arrays[0].shape[2]))

    def sharded(self, mesh: AnyMesh | None) -> Self:
        arrays = tuple(sharding.constrain(x, mesh, self.spec(mesh)) for x in self.arrays)
        return self.replace(arrays=arrays, table=sharding.constrain(self.table, mesh, P(self.rows_axis)))

    def copied(self, sources: Array, targets: Array, mesh: AnyMesh | None) -> Self:
        def copy(stored: Array, sources: Array, targets: Array) -> Array:
            def one(turn: Array, stored: Array) -> Array:
                page = lax.dynamic_slice_in_dim(stored, sources[0, turn], 1, 1)
                at = stored.shape[1] * jnp.arange(len(stored))[:, None] + targets[0, turn]
                return set_rows(stored, at, page, self.backend, mesh)

            return lax.fori_loop(0, (sources >= 0).sum(), one, stored)

        on_shards = self._on_shards(copy, mesh, P(self.rows_axis), self.spec(mesh))
        return self.replace(arrays=tuple(on_shards(x, sources, targets) for x in self.arrays))

    def take(self, pages: Array, mesh: AnyMesh | None) -> tuple[Array, ...]:
        def take(stored: Array, _: None, pages: Array) -> Array:
            absent = pages.reshape(-1, *[1] * (stored.ndim - 2)) < 0
            taken = jnp.where(absent, 0, jnp.take(stored, pages[0], 1, mode="clip"))
            return lax.psum(taken, "data") if self.rows_axis else taken

        on_shards = self._on_shards(take, mesh, P(), P(None, None, self.spec(mesh)[2]))
        return tuple(on_shards(x, None, pages) for x in self.arrays)

    def put(self, taken: Sequence[Array], pages: Array, mesh: AnyMesh | None) -> Self:
        def put(stored: Array, taken: Array, pages: Array) -> Array:
            layers, count = stored.shape[:2]
            at = jnp.where(pages < 0, layers * count, count * jnp.arange(layers)[:, None] + pages)
            return set_rows(stored, at, taken, self.backend, mesh)

        on_shards = self._on_shards(put, mesh, P(None, None, self.spec(mesh)[2]), self.spec(mesh))
        return self.replace(arrays=tuple(on_shards(*pair, pages) for pair in zip(self.arrays, taken)))

    def _firsts(self, rows: int, pages: int) -> Array:
        return pages * (jnp.arange(rows, dtype=jnp.int32)[:, None] % (rows // self.shards))

    def _on_shards(self, function: Callable, mesh: AnyMesh | None, second: P, result: P) -> Callable:
        """Runs a function of the stored array, one more operand and page numbers [shards, n] on each shard."""
        return sharding.per_shard(function, mesh, (self.spec(mesh), second, P(self.rows_axis)), result)


def by_run(values: Array, segment_ids: Array | None) -> Array:
    """Returns [B, runs, ...], given a value [texts, ...] for each text."""
    if segment_ids is None:
        return values[:, None]
    values = values.reshape(len(segment_ids), -1, *values.shape[1:])
    indices = segment_ids.reshape(segment_ids.shape + (1,) * (values.ndim - 2))
    return jnp.take_along_axis(values, indices, 1, mode="clip")


def stack_layers(layers: Sequence[Any], last: Array) -> Any:
    """Stacks the new entries of a pool's layers. `last` [B, T, n] is anything that the last of them led to."""
    return jax.tree.map(lambda *arrays: jnp.stack([*arrays[:-1], after_reading(arrays[-1], last)]), *layers)


def after_reading(new: Array, read: Array) -> Array:
    """Makes `new` [B, T, K, D] depend on something [B, T, n] that comes from the last `read` of its pool.

    Otherwise XLA copies the pool to write it. Barriers are dropped too early to prevent that.
    """
    return new + (0 * read[:, :, :1, None]).astype(new.dtype)
