"""The state of recurrent layers. A text has one page, which each commit changes in place, and which cannot go back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import Backend, dispatch
from pdecode.models.paged import Paged, Path
from pdecode.models.paging import StateShape
from pdecode.models.sharding import AnyMesh


class Steps(NamedTuple):
    """What each token of a pass would do to the state that its parent left. All are [L, B, T, K, ...]."""

    inputs: Array  # [..., C] of the convolution
    keys: Array | None = None  # [..., D]
    updates: Array | None = None  # [..., G * D'] the matrices gain the keys times these
    decays: Array | None = None  # [..., G] the logarithm of what is left of them before that


class States(Paged):
    """Its arrays are a convolution's last inputs [L, pages, K, taps - 1, C], and any matrices [L, pages, K, G, D, D'].

    A text of no tokens has a state of zeros, whatever its page holds.
    """

    backend: Backend = struct.field(pytree_node=False)

    @staticmethod
    def empty(shape: StateShape, shards: int, pages: int, dtype: Any, backend: Backend) -> "States":
        kinds = (shape.inputs, dtype), (shape.matrices, jnp.float32)
        arrays = (jnp.zeros((shape.layers, shards * pages, shape.heads, *own), kind) for own, kind in kinds if own)
        return States(tuple(arrays), jnp.zeros((shards, 1), jnp.int32), shards, backend.anywhere())

    def dealt(self, rows: int, capacity: int, pages: int) -> "States":
        return self.replace(table=self._firsts(rows, pages))

    def forked(self, lengths: Array, samples: int, taken: int, pages: int, mesh: AnyMesh | None) -> "States":
        shared = jnp.repeat(self.table, samples, 0)
        own = len(self.table) // self.shards * taken + self._firsts(len(shared), pages)
        return self.copied(shared.reshape(self.shards, -1), own.reshape(self.shards, -1), mesh).replace(table=own)

    def read(self, layer: Array, lengths: Array, mesh: AnyMesh | None) -> list[Array]:
        """[texts, K, ...] of each array."""

        def read(stored: Array, layer: Array, pages: Array, lengths: Array) -> Array:
            found = stored.at[layer, jnp.maximum(pages, 0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return jnp.where(lengths.reshape(-1, *[1] * (found.ndim - 1)) > 0, found, 0)

        _, rows, heads = spec = self.spec(mesh)
        on_shards = sharding.per_shard(read, mesh, (spec, P(), P(rows), P(rows)), P(rows, heads))
        return [on_shards(stored, layer, self.table[:, 0], lengths) for stored in self.arrays]

    def commit(self, fresh: Steps, path: Path, mesh: AnyMesh | None) -> "States":
        _, rows, heads = spec = self.spec(mesh)
        kernel = {"native": _on_cpu} if self.arrays[1:] and not sharding.is_foreign(mesh) else {}
        best = dispatch(self.backend, _write, None, **kernel)
        write = sharding.per_shard(best, mesh, (spec, P(None, rows, None, heads), P(rows), P(rows)), spec)
        return self.replace(arrays=write(self.arrays, fresh, self.table[:, 0], path))


def texts_of(owners: Array | None, shape: tuple[int, ...], texts: int) -> Array:
    """[B, T] which of so many `texts` each token continues."""
    own = jnp.zeros(shape, jnp.int32) if owners is None else jnp.repeat(owners, shape[1] // owners.shape[1], 1)
    return own + texts // shape[0] * jnp.arange(shape[0])[:, None]


def _on_cpu(arrays: tuple[Array, ...], fresh: Any, pages: Array, path: Path) -> tuple[Array, ...]:
    texts = texts_of(path.owners, path.offsets.shape, len(pages)), pages, path.starts
    matrices = native.delta_commit(arrays[1], texts, fresh[1:], path.offsets, path.counts)
    return *_write(arrays[:1], fresh, pages, path), matrices


def _write(arrays: tuple[Array, ...], fresh: Steps, pages: Array, path: Path) -> tuple[Array, ...]:
    """One text after another, so that no second copy of all the states is made."""
    (batch, tokens), texts = path.offsets.shape, len(pages)
    packed, owners = texts > batch, texts_of(path.owners, path.offsets.shape, texts)
    order = jnp.argsort(path.counts == 0) if packed else jnp.arange(texts)

    def one(turn: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        text = order[turn]
        row, count, page = text // (texts // batch), path.counts[text], jnp.maximum(pages[text], 0)
        offsets = jnp.where(owners[row] == text, path.offsets[row], tokens)
        steps = jax.tree.map(lambda x: x[:, row], fresh)
        first = (path.starts[text] == 0) & (count > 0)
        old = (jnp.where(first, 0, lax.dynamic_index_in_dim(x, page, 1, keepdims=False)) for x in arrays)
        new = (after(x, steps, offsets, count) for after, x in zip((_inputs_after, _matrices_after), old))
        return tuple(lax.dynamic_update_index_in_dim(x, state, page, 1) for x, state in zip(arrays, new))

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
