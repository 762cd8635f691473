"""Turns one row's growing list of tokens into text: the thought, stop strings, and what a stream may show."""

import bisect
from collections.abc import Sequence
from typing import Any

from pdecode.text.requests import Request
from pdecode.text.results import Piece

_BROKEN = "\ufffd"  # what half a character decodes to
_CONTEXT = 8  # tokens before one that can change how it is spelled


def _stop_at(text: str, stops: Sequence[str]) -> int | None:
    return min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)


def visible_text(text: str, stops: Sequence[str], finished: bool) -> str:
    """The text before any stop string. Until it is finished, half a character or the start of a stop string waits."""
    if (at := _stop_at(text, stops)) is not None or finished:
        return text[:at]
    text = text.rstrip(_BROKEN)
    held = max((n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
    return text[: len(text) - held]


class Transcript:
    def __init__(self, tokenizer: Any, request: Request) -> None:
        self._tokenizer, self._request = tokenizer, request
        self._shown = Piece()
        # Some tokenizers drop a space at the start of a text, so a continuation is decoded behind another token.
        exact = request.continues or request.options.constraint is not None
        self._anchor = tokenizer.encode("a", add_special_tokens=False) if tokenizer is not None and exact else []
        self._anchor_length = len(self._decode(self._anchor))

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)

    def _spell(self, tokens: list[int]) -> str:
        return self._decode(self._anchor + tokens)[self._anchor_length :]

    def read(self, tokens: list[int]) -> tuple[str | None, str]:
        """The thought and the answer, before any stop string is applied."""
        request = self._request
        tokens = tokens[:-1] if tokens and tokens[-1] in request.stop_tokens else tokens
        span = request.thought.split(tokens) if request.thought else None
        if span is None:
            return None, self._spell(tokens)
        thought, answer = self._decode(span[0]).strip(), self._spell(span[1])
        return thought, answer if request.options.constraint else answer.lstrip()

    def stop_length(self, tokens: list[int]) -> int | None:
        """How many tokens it takes for a stop string to appear, so that the cut is the same for every method."""

        def stops(count: int) -> bool:
            return _stop_at(self.read(tokens[:count])[1], self._request.options.stop) is not None

        if not self._request.options.stop or not stops(len(tokens)):
            return None
        return bisect.bisect_left(range(len(tokens)), True, key=stops)

    def final(self, tokens: list[int]) -> tuple[str | None, str]:
        thought, text = self.read(tokens)
        return thought, visible_text(text, self._request.options.stop, True)

    def advance(self, tokens: list[int], finished: bool) -> Piece:
        """What is new since the last call."""
        thought, text = self.read(tokens)
        thought = thought if finished else (thought or "").rstrip(_BROKEN).rstrip()
        text = visible_text(text, self._request.options.stop, finished)
        piece = Piece(text[len(self._shown.text) :], (thought or "")[len(self._shown.reasoning) :])
        self._shown = Piece(self._shown.text + piece.text, self._shown.reasoning + piece.reasoning)
        return piece

    def spellings(self, tokens: list[int]) -> list[str]:
        """The text that each token adds. A character that is split over tokens goes to the last of them."""
        spellings, done = [], 0
        for end in range(1, len(tokens) + 1):
            start = max(done - _CONTEXT, 0)
            text = self._spell(tokens[start:end])
            if text.endswith(_BROKEN) and end < len(tokens) and end - done < _CONTEXT:
                spellings.append("")
            else:
                spellings.append(text[len(self._spell(tokens[start:done])) :])
                done = end
        return spellings
