"""How a model's cache is cut into pages. Whoever hands pages out needs to know no more, and needs no JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FEWEST_SNAPSHOTS = 4


def with_snapshots(rows: int) -> int:
    """Returns the number of recurrent states that an engine holds for so many rows."""
    return rows + max(rows // 2, _FEWEST_SNAPSHOTS)


class PoolLayout(NamedTuple):
    page_bytes: int = 0  # A page takes so much of each device.
    window: int | None = None  # So many of a text's last tokens must be held. None stands for all.
    recurrent: bool = False  # Whether each page is the whole state of one text, however long that is.


class CacheLayout(NamedTuple):
    page_size: int  # A page holds so many tokens.
    pools: tuple[PoolLayout, ...] = ()

    @property
    def recurrent(self) -> bool:
        return any(pool.recurrent for pool in self.pools)

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def listed(self, tokens: int) -> tuple[int, ...]:
        """Returns how long a text's page table is in each pool."""
        return tuple(1 if pool.recurrent else self.pages(tokens) for pool in self.pools)

    def held(self, tokens: int, ahead: int = 0) -> tuple[int, ...]:
        """Returns the most pages of each pool that a text needs at once, with room for its next `ahead` tokens."""
        pools = zip(self.listed(tokens), self.pools)
        return tuple(min(whole, self.pages(x.window + ahead) + 1) if x.window else whole for whole, x in pools)

    def first_seen(self, pool: int, position: int) -> int:
        """Returns which of a text's pages is the first that a token at `position`, or later, can see."""
        window = self.pools[pool].window
        return max(position + 1 - window, 0) // self.page_size if window else 0

    def size(self, pages: Sequence[int]) -> int:
        """Returns the bytes that so many pages of each pool take."""
        return sum(count * pool.page_bytes for count, pool in zip(pages, self.pools))


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    size = min(len(first), len(second))
    differs = np.asarray(first[:size]) != np.asarray(second[:size])
    return int(differs.argmax()) if differs.any() else size
