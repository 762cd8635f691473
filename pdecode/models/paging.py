"""How a model's cache is cut into pages. Whoever hands pages out needs to know no more."""

from collections.abc import Sequence
from typing import NamedTuple


class PoolShape(NamedTuple):
    """What a pool holds for each token: keys and values [layers, heads, size]."""

    layers: int
    heads: int
    size: int
    window: int | None  # the tokens that must be held; None for all


class Paging(NamedTuple):
    """Layers with the same window share a pool of pages."""

    page_size: int  # tokens
    windows: tuple[int | None, ...] = ()  # of each pool; None where it holds the whole text
    page_bytes: tuple[int, ...] = ()  # of each pool, on each device

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def held(self, tokens: int, ahead: int = 0) -> tuple[int, ...]:
        """The most pages of each pool that a text needs at once, with room for the next `ahead` of its tokens."""
        whole = self.pages(tokens)
        return tuple(whole if size is None else min(whole, self.pages(size + ahead) + 1) for size in self.windows)

    def first_seen(self, pool: int, position: int) -> int:
        """Which of a text's pages is the first that a token at `position`, or later, can see."""
        window = self.windows[pool]
        return 0 if window is None else max(position + 1 - window, 0) // self.page_size

    def size(self, pages: Sequence[int]) -> int:
        """In bytes."""
        return sum(count * size for count, size in zip(pages, self.page_bytes))
