"""Hands out the pages of one pool, counts their users, and finds the pages that already hold a text's beginning.

A page that nobody uses keeps its text until it is needed for another, the longest unused first.
"""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pdecode.models.cache.layout import common_length

NO_PAGE = -1


@dataclass(eq=False, slots=True)
class _Node:
    """A page's worth of tokens, or fewer where a text ended, after those of its ancestors."""

    parent: "_Node | None" = None
    tokens: tuple[int, ...] = ()
    page: int = NO_PAGE  # a node outlives its page as long as it has children
    children: list["_Node"] = field(default_factory=list)  # in the order of their tokens

    def place(self, tokens: tuple[int, ...]) -> int:
        return bisect.bisect_left(self.children, tokens, key=lambda child: child.tokens)

    def child(self, tokens: tuple[int, ...]) -> "_Node | None":
        at = self.place(tokens)
        return self.children[at] if at < len(self.children) and self.children[at].tokens == tokens else None


class BlockManager:
    def __init__(self, count: int, size: int) -> None:
        self._size, self._users = size, [0] * count
        self._unused = OrderedDict.fromkeys(range(count))
        self._root, self._nodes = _Node(), dict[int, _Node]()

    @property
    def free(self) -> int:
        return len(self._unused)

    def take(self) -> int:
        page = next(iter(self._unused))
        self._forget(page)
        self.hold([page])
        return page

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self._users[page] += 1
                self._unused.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """A text's last pages are the first to be taken again, since they are of no use without those before."""
        for page in reversed(pages):
            if page != NO_PAGE:
                self._users[page] -= 1
                if not self._users[page]:
                    self._unused[page] = None
                    self._unused.move_to_end(page, last=self._known(page))

    def publish(self, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Lets `find` know that `pages` hold `tokens`. Their owner may write on after those, but never over them."""
        pages, node = list(pages[: -(-len(tokens) // self._size)]), self._root
        while pages and pages[-1] == NO_PAGE:
            pages.pop()
        for index, page in enumerate(pages):
            own = tuple(tokens[index * self._size : (index + 1) * self._size])
            if (child := node.child(own)) is None:
                node.children.insert(node.place(own), child := _Node(node, own))
            if child.page == NO_PAGE != page:
                self._forget(page)  # as it was when it held fewer tokens
                child.page, self._nodes[page] = page, child
            node = child

    def find(self, tokens: Sequence[int]) -> tuple[int, list[int]]:
        """Returns the longest known beginning of `tokens`, and its pages. The last may hold other tokens after it."""
        node, pages = self._root, list[int]()
        while True:
            start = len(pages) * self._size
            own = tuple(tokens[start : start + self._size])
            if len(own) < self._size or (child := node.child(own)) is None:
                break
            pages.append((node := child).page)
        at = node.place(own)
        nearest = (child for child in node.children[max(at - 1, 0) : at + 1] if child.page != NO_PAGE)
        length, page = max(((common_length(own, child.tokens), child.page) for child in nearest), default=(0, NO_PAGE))
        return start + length, pages + [page] * bool(length)

    def _known(self, page: int) -> bool:
        return page in self._nodes

    def _forget(self, page: int) -> None:
        if (node := self._nodes.pop(page, None)) is None:
            return
        node.page = NO_PAGE
        while node.parent is not None and node.page == NO_PAGE and not node.children:
            del node.parent.children[node.parent.place(node.tokens)]
            node = node.parent
