"""The contract of block-masked attention.

A query sees a text that is stored in pages, from position 0, and the new tokens that the mask allows. With a window,
it sees only keys less than `window` positions behind it. Slots that nothing sees may hold anything, NaN included, and
the table may say anything about pages that nothing sees. A query that the mask allows nothing is padding: its result is
finite, and means nothing. With a soft `cap`, a score s counts as cap * tanh(s / cap).

The store may be in fp8. The new keys and values must then hold only numbers that it can hold too.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

BLIND = 2**30  # the horizon of a query that sees nothing
_FEWEST_TOKENS, _MOST_GATHERED = 64, 2**26  # see `worth_gathering`; the latter is in bytes


class Store(NamedTuple):
    """Pages of S keys and values, for several layers. Kernels index the layer themselves: a slice would be a copy.

    A row's tokens are cut into equal runs, and each run names the text that it sees. So one row can hold pieces of
    several prompts.
    """

    keys: Array  # [L, pages, K, S, D], where a TPU has D padded with zeros
    values: Array  # [L, pages, K, S, D]
    table: Array  # [B, runs, n] the pages of each text, in order
    lengths: Array  # [B, runs]

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]

    @property
    def capacity(self) -> int:
        """The longest text that the table can name."""
        return self.table.shape[2] * self.page_size

    def safe_table(self) -> Array:
        return jnp.clip(self.table, 0, self.keys.shape[1] - 1)

    def pages_at(self, columns: Array) -> Array:
        """Returns the pages [B, runs, n] at `columns` [n] or [B, runs, n].

        Past a text's end its last page comes again, and no other.
        """
        columns = jnp.minimum(columns, jnp.maximum(self.lengths[..., None] - 1, 0) // self.page_size)
        return jnp.take_along_axis(self.safe_table(), columns, 2, mode="clip")


class Inputs(NamedTuple):
    queries: Array  # [B, T, H, D], already scaled
    keys: Array  # [B, T, K, D]
    values: Array  # [B, T, K, D]
    mask: Array  # [B, T, T] whether query i sees new token j
    positions: Array  # [B, T]
    layer: Array  # [] which layer of the store to read
    store: Store | None = None
    key_positions: Array | None = None  # [B, N] is given where the new keys are not the queries' own, as in `aligned`.

    @property
    def runs(self) -> int:
        return 1 if self.store is None else self.store.lengths.shape[1]

    def windowed_mask(self, window: int | None) -> Array:
        if window is None:
            return self.mask
        keys = self.positions if self.key_positions is None else self.key_positions
        return self.mask & (self.positions[:, :, None] - keys[:, None, :] < window)

    def seen_values(self) -> Array:
        """Returns the new values, with zeros for those that nothing sees: a weight of zero does not silence a NaN."""
        return jnp.where(self.mask.any(1)[:, :, None, None], self.values, 0)

    def stored_texts(self) -> list[Array]:
        """Returns copies [B * runs, capacity, K, D] of the layer's stored keys and values, in the new ones' type."""
        assert self.store is not None
        pages, (*_, key_heads, dim) = self.store.pages_at(jnp.arange(self.store.table.shape[2])), self.keys.shape
        copies = (x[self.layer, pages][..., :dim].swapaxes(3, 4) for x in self.store[:2])
        return [x.reshape(-1, self.store.capacity, key_heads, dim).astype(self.keys.dtype) for x in copies]

    @property
    def worth_gathering(self) -> bool:
        """Whether a kernel that needs `stored_texts` can pay: for a single prompt's chunk, if the copy is small."""
        batch, tokens, key_heads, dim = self.keys.shape
        gathered = 0 if self.store is None else 4 * batch * self.store.capacity * key_heads * dim
        return self.runs == 1 and tokens >= _FEWEST_TOKENS and gathered <= _MOST_GATHERED

    def horizons(self, window: int | None) -> Array:
        """Returns [B, T], the last position that is out of each query's sight. Padding sees no stored key."""
        horizons = jnp.full_like(self.positions, -1) if window is None else self.positions - window
        return jnp.where(self.mask.any(2), horizons, BLIND)
