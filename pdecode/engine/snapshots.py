"""Hands out the pages of a pool of recurrent states, and finds the one from which a text can go on.

A state cannot be cut back, so it serves only texts that begin with all that it has read.
"""

from collections.abc import Sequence

from pdecode.engine.block_manager import BlockManager


class Snapshots(BlockManager):
    """A page is either one sequence's, which changes it, or unused, and then it may be known by its text."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__(count, size)
        self._texts, self._wanted = dict[int, list[int]](), set[int]()

    def take(self) -> int:
        """Snapshots that are known to be wanted go last, unless they fill more than half of the room."""
        others = [page for page in self._unused if page not in self._wanted]
        if 2 * len(others) >= self.free:
            self._unused.move_to_end(others[0], last=False)
        return super().take()

    def want(self, page: int) -> None:
        self._wanted.add(page)
        self._unused.move_to_end(page)

    def keep(self, tokens: Sequence[int], page: int) -> None:
        """Takes back a page that holds the state after `tokens`."""
        if tokens and len(tokens) not in self.within(tokens):
            self._texts[page] = list(tokens)
        self.release([page])

    def within(self, tokens: Sequence[int]) -> dict[int, int]:
        """Returns the page for each length at which a beginning of `tokens` is known."""
        return {len(text): page for page, text in self._texts.items() if text == tokens[: len(text)]}

    def _known(self, page: int) -> bool:
        return page in self._texts

    def _forget(self, page: int) -> None:
        self._texts.pop(page, None)
        self._wanted.discard(page)
