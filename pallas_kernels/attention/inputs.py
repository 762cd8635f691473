"""The contract of block-masked attention.

A query sees the first `lengths` slots of each store, and the new tokens that the mask allows. The stores follow each
other from position 0. With a window, it sees only keys less than `window` positions behind it. A query that sees
nothing gives zeros. Slots that nothing sees may hold anything, NaN included.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Store(NamedTuple):
    """Cached keys and values of every layer. Kernels index the layer themselves, since a slice would be a copy."""

    keys: Array  # [L, rows, K, S, D]
    values: Array  # [L, rows, K, S, D]
    lengths: Array  # [B]
    rows: Array | None = None  # [B] the stored row that each row reads, for a shared prefix; None: its own

    def row_of_each(self) -> Array:
        return jnp.arange(len(self.lengths), dtype=jnp.int32) if self.rows is None else self.rows


class Inputs(NamedTuple):
    queries: Array  # [B, T, H, D], already scaled
    keys: Array  # [B, T, K, D]
    values: Array  # [B, T, K, D]
    mask: Array  # [B, T, T] whether query i sees new token j
    positions: Array  # [B, T]
    layer: Array  # [] which layer of the stores to read
    stores: tuple[Store, ...] = ()  # none, a cache, or a prefix and a cache

    def windowed_mask(self, window: int | None) -> Array:
        if window is None:
            return self.mask
        return self.mask & (self.positions[:, :, None] - self.positions[:, None, :] < window)

    def seen_values(self) -> Array:
        """The new values, with zeros for those that nothing sees: a weight of zero does not silence a NaN."""
        return jnp.where(self.mask.any(1)[:, :, None, None], self.values, 0)

    def starts(self) -> list[Array]:
        """For each store, [B] the position of its first slot."""
        starts = [jnp.zeros(len(self.mask), jnp.int32)]
        for store in self.stores:
            starts.append(starts[-1] + store.lengths)
        return starts[:-1]
