"""Keeps strings out of a text, however its tokens would spell them.

A state is the longest end of the text that begins a banned string. A token is forbidden if it holds one whole, or
begins with what one still lacks. Strings and tokens are kept in sorted lists, in which those with a common beginning
lie side by side, so memory is linear in their lengths.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from pdecode.grammar.cursor import has_bit
from pdecode.grammar.vocabulary import vocabulary_of
from pdecode.tokenizer import FrozenTokenizer

_NO_TEXT = b"\xff"  # UTF-8 never has this byte
_MASKS_KEPT = 256


class _Spellings:
    """The tokens that add to a text, in the order of their bytes."""

    def __init__(self, tokenizer: FrozenTokenizer, width: int) -> None:
        added = {token: x.content.encode() * (not x.special) for token, x in tokenizer.added.items()}
        self.texts = {token: x for token, x in (vocabulary_of(tokenizer, width).texts | added).items() if token < width}
        self._ids = np.array(sorted(self.texts, key=self.texts.__getitem__))
        self._sorted = [self.texts[token] for token in self._ids.tolist()]
        self._joined, self._ends = _NO_TEXT.join(self._sorted), np.cumsum([len(x) + 1 for x in self._sorted])
        self.longest = max(map(len, self._sorted))

    def holding(self, text: bytes) -> np.ndarray:
        places, at = [], -1
        while len(text) <= self.longest and (at := self._joined.find(text, at + 1)) >= 0:
            places.append(at)
        return self._ids[np.searchsorted(self._ends, places, "right")]

    def beginning_with(self, text: bytes) -> np.ndarray:
        return self._ids[_beginning_with(self._sorted, text)]


def _beginning_with(ordered: list[bytes], start: bytes) -> slice:
    """Returns where the texts that have this start lie in a sorted list."""
    first = bisect.bisect_left(ordered, start)
    return slice(first, bisect.bisect(ordered, start, first, key=lambda text: text[: len(start)]))


_spellings_of = functools.lru_cache(maxsize=4)(_Spellings)


class Bans:
    def __init__(self, tokenizer: FrozenTokenizer, width: int, strings: tuple[str, ...]) -> None:
        self._spellings, self._strings = _spellings_of(tokenizer, width), sorted(map(str.encode, strings))
        self._allowed = np.ones(-(-width // 32) * 32, bool)
        for text in self._strings:
            self._allowed[self._spellings.holding(text)] = False
        self.mask = functools.lru_cache(_MASKS_KEPT)(self._mask)

    def after(self, state: bytes, tokens: Iterable[int]) -> bytes:
        for token in tokens:
            state = next(self._begun(state + self._spellings.texts.get(token, b"")), b"")
        return state

    def allows(self, tokens: Iterable[int]) -> bool:
        """Returns whether a whole text is free of the banned strings."""
        state = b""
        for token in tokens:
            if not has_bit(self.mask(state), token):
                return False
            state = self.after(state, [token])
        return True

    def narrow(self, state: bytes, tokens: np.ndarray, parents: np.ndarray, masks: np.ndarray) -> None:
        """Takes what is forbidden out of the mask of each node of a tree, whose root the text ends in."""
        children = defaultdict(list)
        for node, parent in enumerate(parents[1:].tolist(), 1):
            children[parent].append(node)
        stack = [(0, state)]
        while stack:
            node, state = stack.pop()
            masks[node] &= self.mask(state)
            stack += [(child, self.after(state, [int(tokens[child])])) for child in children[node]]

    def _begun(self, text: bytes) -> Iterator[bytes]:
        """Yields the ends of a text with which a longer banned string begins, the longest first."""
        for end in (text[start:] for start in range(len(text))):
            following = bisect.bisect(self._strings, end)
            if following < len(self._strings) and self._strings[following].startswith(end):
                yield end

    def _mask(self, state: bytes) -> np.ndarray:
        """Returns a bit for each token that may come next."""
        allowed = self._allowed.copy()
        for begun in self._begun(state):
            for text in self._strings[_beginning_with(self._strings, begun)]:
                if 0 < len(text) - len(begun) <= self._spellings.longest:
                    allowed[self._spellings.beginning_with(text[len(begun) :])] = False
        return np.packbits(allowed, bitorder="little").view("<u4")


bans_of = functools.lru_cache(maxsize=32)(Bans)
