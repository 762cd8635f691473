"""The state of recurrent layers. A text has one page, which each commit changes in place, and which cannot go back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pdecode import sharding
from pdecode.devices import Device
from pdecode.models.cache.layout import PoolLayout
from pdecode.models.cache.pool import Accepted, PagePool
from pdecode.ops import Backend
from pdecode.ops.delta_rule import DELTA_COMMIT
from pdecode.sharding import AnyMesh


class Steps(NamedTuple):
    """What each token of a pass would do to the state that its parent left. All are [L, B, T, K, ...]."""

    inputs: Array  # [..., C] enters the convolution.
    keys: Array | None = None  # [..., D]
    updates: Array | None = None  # [..., G * D'] The matrices gain the keys times these.
    decays: Array | None = None  # [..., G] is the logarithm of what is left of the matrices before that.


@dataclass(frozen=True)
class StateSpec:
    """The state that one recurrent layer keeps for each text and each of its heads."""

    heads: int
    inputs: tuple[int, int]  # It keeps so many of its convolution's last inputs, of such a size.
    matrices: tuple[int, int, int] | None = None  # A DeltaNet also keeps [G, D, D'], in float32.

    def layout(self, layers: int, device: Device, dtype: str, mesh: AnyMesh | None) -> PoolLayout:
        head = jnp.dtype(dtype).itemsize * math.prod(self.inputs) + 4 * math.prod(self.matrices or [0])
        return PoolLayout(layers * sharding.share(mesh, "model", self.heads) * head, recurrent=True)

    def empty(self, layers: int, shards: int, pages: int, dtype: str, backend: Backend) -> "StatePool":
        kinds = (self.inputs, dtype), (self.matrices, "float32")
        arrays = (jnp.zeros((layers, shards * pages, self.heads, *own), kind) for own, kind in kinds if own)
        return StatePool(tuple(arrays), jnp.zeros((shards, 1), jnp.int32), shards, backend.anywhere())


class StatePool(PagePool):
    """Its arrays are a convolution's last inputs [L, pages, K, taps - 1, C], and any matrices [L, pages, K, G, D, D'].

    A text of no tokens has a state of zeros, whatever its page holds.
    """

    def dealt(self, rows: int, capacity: int, pages: int) -> "StatePool":
        return self.replace(table=self._firsts(rows, pages))

    def forked(self, lengths: Array, samples: int, taken: int, pages: int, mesh: AnyMesh | None) -> "StatePool":
        shared = jnp.repeat(self.table, samples, 0)
        own = len(self.table) // self.shards * taken + self._firsts(len(shared), pages)
        return self.copied(shared.reshape(self.shards, -1), own.reshape(self.shards, -1), mesh).replace(table=own)

    def read(self, layer: Array, lengths: Array, mesh: AnyMesh | None) -> list[Array]:
        """Returns one layer's states [texts, K, ...] from each array."""

        def read(stored: Array, layer: Array, pages: Array, lengths: Array) -> Array:
            found = stored.at[layer, jnp.maximum(pages, 0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return jnp.where(lengths.reshape(-1, *[1] * (found.ndim - 1)) > 0, found, 0)

        _, rows, heads = spec = self.spec(mesh)
        on_shards = sharding.per_shard(read, mesh, (spec, P(), P(rows), P(rows)), P(rows, heads))
        return [on_shards(stored, layer, self.table[:, 0], lengths) for stored in self.arrays]

    def commit(self, new: Steps, path: Accepted, mesh: AnyMesh | None) -> "StatePool":
        _, rows, heads = spec = self.spec(mesh)
        best: Callable = _write
        if self.arrays[1:]:
            best = DELTA_COMMIT.select(self.backend, mesh, best, lambda kernel: functools.partial(_write_with, kernel))
        write = sharding.per_shard(best, mesh, (spec, P(None, rows, None, heads), P(rows), P(rows)), spec)
        return self.replace(arrays=write(self.arrays, new, self.table[:, 0], path))


def texts_of(segment_ids: Array | None, shape: tuple[int, ...], texts: int) -> Array:
    """Returns [B, T], which says which of so many `texts` each token continues."""
    segment_ids = jnp.zeros(shape, jnp.int32) if segment_ids is None else segment_ids
    own = jnp.repeat(segment_ids, shape[1] // segment_ids.shape[1], 1)
    return own + texts // shape[0] * jnp.arange(shape[0])[:, None]


def _write_with(
    kernel: Callable, arrays: tuple[Array, ...], new: Any, pages: Array, path: Accepted
) -> tuple[Array, ...]:
    texts = texts_of(path.segment_ids, path.offsets.shape, len(pages)), pages, path.starts
    matrices = kernel(arrays[1], texts, new[1:], path.offsets, path.counts)
    return *_write(arrays[:1], new, pages, path), matrices


def _write(arrays: tuple[Array, ...], new: Steps, pages: Array, path: Accepted) -> tuple[Array, ...]:
    """Writes one text after another, so that no second copy of all the states is made."""
    (batch, tokens), texts = path.offsets.shape, len(pages)
    packed, segment_ids = texts > batch, texts_of(path.segment_ids, path.offsets.shape, texts)
    order = jnp.argsort(path.counts == 0) if packed else jnp.arange(texts)

    def one(turn: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        text = order[turn]
        row, count, page = text // (texts // batch), path.counts[text], jnp.maximum(pages[text], 0)
        offsets = jnp.where(segment_ids[row] == text, path.offsets[row], tokens)
        steps = jax.tree.map(lambda x: x[:, row], new)
        first = (path.starts[text] == 0) & (count > 0)
        old = (jnp.where(first, 0, lax.dynamic_index_in_dim(x, page, 1, keepdims=False)) for x in arrays)
        states = (after(x, steps, offsets, count) for after, x in zip((_inputs_after, _matrices_after), old))
        return tuple(lax.dynamic_update_index_in_dim(x, state, page, 1) for x, state in zip(arrays, states))

    return lax.fori_loop(0, (path.counts > 0).sum() if packed else texts, one, arrays)


def _inputs_after(old: Array, steps: Steps, offsets: Array, count: Array) -> Array:
    held = old.shape[2]
    wanted = count - held + jnp.arange(held)
    new = jnp.take(steps.inputs, (offsets == wanted[:, None]).argmax(1), 1, mode="clip").swapaxes(1, 2)
    return jnp.where(wanted[:, None] < 0, jnp.take(old, wanted + held, 2, mode="clip"), new)


def _matrices_after(old: Array, steps: Steps, offsets: Array, count: Array) -> Array:
    """Each kept token's update decays under those that follow it."""
    kept = offsets < count
    keys, updates, decays = (jnp.where(kept[:, None, None], x, 0) for x in steps[1:])  # type: ignore[arg-type]
    later = jnp.einsum("tu,lukg->ltkg", 1.0 * (offsets[:, None] < offsets), decays, precision="highest")
    updates = updates.reshape(*decays.shape, -1) * jnp.exp(later)[..., None]
    keys = jnp.repeat(keys[:, :, :, None], decays.shape[3], 3)  # or the product would have to be transposed
    added = jnp.einsum("ltkgd,ltkgv->lkgdv", keys, updates, precision="highest")
    return old * jnp.exp(decays.sum(1))[..., None, None] + added
