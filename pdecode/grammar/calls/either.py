"""Follows several grammars at once, with the methods of one llguidance matcher.

One grammar with both alternatives would not do: its lexer takes the longest lexeme and never goes back, so a call that
begins with a brace would shut out an answer in JSON.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


class EitherMatcher:
    def __init__(self, matchers: Sequence[Any]) -> None:
        self._matchers = matchers
        self._counts = [0] * len(matchers)  # of the tokens that each has taken; one that lags behind has failed

    def deep_copy(self) -> "EitherMatcher":
        copy = EitherMatcher([matcher.deep_copy() for matcher in self._matchers])
        copy._counts = list(self._counts)
        return copy

    def _alive(self) -> dict[int, Any]:
        length = max(self._counts)
        return {at: matcher for at, matcher in enumerate(self._matchers) if self._counts[at] == length}

    def _running(self) -> dict[int, Any]:
        return {at: matcher for at, matcher in self._alive().items() if not matcher.is_stopped()}

    def try_consume_tokens(self, tokens: Sequence[int]) -> int:
        before = max(self._counts)
        for at, matcher in self._running().items():
            self._counts[at] += matcher.try_consume_tokens(tokens)
        return max(self._counts) - before

    def validate_tokens(self, tokens: Sequence[int]) -> int:
        return max((matcher.validate_tokens(tokens) for matcher in self._running().values()), default=0)

    def rollback(self, count: int) -> None:
        length = max(self._counts) - count
        for at, matcher in enumerate(self._matchers):
            if self._counts[at] > length:
                matcher.rollback(self._counts[at] - length)
                self._counts[at] = length

    def reset(self) -> bool:
        self._counts = [0] * len(self._matchers)
        return all(matcher.reset() for matcher in self._matchers)

    def compute_bitmask(self) -> bytes:
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint32) for matcher in self._running().values()]
        return np.bitwise_or.reduce(masks).tobytes()

    def compute_ff_bytes(self) -> bytes:
        first, *others = self._alive().values()
        return b"" if others else first.compute_ff_bytes()

    def is_accepting(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._alive().values())

    def is_stopped(self) -> bool:
        return not self._running()

    def is_error(self) -> bool:
        return any(matcher.is_error() for matcher in self._matchers)

    def get_error(self) -> str:
        return "".join(matcher.get_error() for matcher in self._matchers)
