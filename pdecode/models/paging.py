"""How a model's cache is cut into pages. Whoever hands pages out needs to know no more."""

from collections.abc import Sequence
from typing import NamedTuple

STATE = 0  # the window of a pool whose every page is the whole state of one text, however long
_FEWEST_SNAPSHOTS = 4


def with_snapshots(rows: int) -> int:
    """The states that an engine holds for so many rows."""
    return rows + max(rows // 2, _FEWEST_SNAPSHOTS)


class PoolShape(NamedTuple):
    """What a pool holds for each token: keys and values [layers, heads, size]."""

    layers: int
    heads: int
    size: int
    window: int | None  # the tokens that must be held; None for all


class StateShape(NamedTuple):
    """What recurrent layers hold for each text, for each of so many layers and heads."""

    layers: int
    heads: int
    inputs: tuple[int, int]  # the last ones of a convolution, and their size
    matrices: tuple[int, int, int] | None  # a DeltaNet's

    @property
    def window(self) -> int:
        return STATE


class Paging(NamedTuple):
    """Layers with the same window share a pool of pages."""

    page_size: int  # tokens
    windows: tuple[int | None, ...] = ()  # of each pool; None where it holds the whole text
    page_bytes: tuple[int, ...] = ()  # of each pool, on each device

    @property
    def recurrent(self) -> bool:
        return STATE in self.windows

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def listed(self, tokens: int) -> tuple[int, ...]:
        """How long a text's table is in each pool."""
        return tuple(1 if size == STATE else self.pages(tokens) for size in self.windows)

    def held(self, tokens: int, ahead: int = 0) -> tuple[int, ...]:
        """The most pages of each pool that a text needs at once, with room for the next `ahead` of its tokens."""
        pools = zip(self.listed(tokens), self.windows)
        return tuple(min(whole, self.pages(size + ahead) + 1) if size else whole for whole, size in pools)

    def first_seen(self, pool: int, position: int) -> int:
        """Which of a text's pages is the first that a token at `position`, or later, can see."""
        window = self.windows[pool]
        return max(position + 1 - window, 0) // self.page_size if window else 0

    def size(self, pages: Sequence[int]) -> int:
        """In bytes."""
        return sum(count * size for count, size in zip(pages, self.page_bytes))
