"""Turns one row's tokens into its thought and its answer, as they come."""

from collections.abc import Iterable
from typing import Any

from pdecode.grammar import Thought
from pdecode.text.calls import BeforeCalls
from pdecode.text.detokeniser import Detokeniser
from pdecode.text.query import Query
from pdecode.text.results import Piece
from pdecode.text.stops import Stops


class Transcript:
    """Each token is read once and alone, so a stream, a result and a stop agree under every method."""

    def __init__(self, query: Query) -> None:
        self.tokens: list[int] = []
        self.spellings: list[str] = []  # the text that each token adds; a split character goes to its last token
        self._tokenizer: Any = query.tokenizer
        self._query, self._stops = query, Stops(query.options.stop)
        self._exact = query.continues or query.options.constraint is not None
        self._answer: list[str] = []
        self._thought: list[str] | None = None
        self._thinking = self._trimming = False
        self._spaces = ""  # that may turn out to end the thought
        self._shown = (0, 0)
        self._speller: Any = query.tokenizer and Detokeniser(query.tokenizer, self._exact)
        specials = query.tokenizer.special.items() if query.tokenizer and query.options.stop else ()
        self._named = {token: text for token, text in specials if any(text in stop for stop in query.options.stop)}
        channels = query.thought and query.thought.pause
        self._gate = BeforeCalls(query.calls.format) if query.calls and not channels else None
        self._calling = False  # with channels: whether a message is addressed to a tool
        self._label = list(query.thought.label) if query.thought else []  # what may yet be passed over
        self._header: list[int] | None = [] if query.thought and query.thought.header else None
        if query.thought and query.thought.opened and self._header is None:
            self._open(query.thought.begun)

    @property
    def stopped(self) -> bool:
        return self._stops.found

    @property
    def text(self) -> str:
        return "".join(self._answer)

    @property
    def reasoning(self) -> str | None:
        return None if self._thought is None else "".join(self._thought)

    @property
    def _may_end(self) -> bool:
        return len(self.tokens) >= self._query.options.min_new_tokens

    def read(self, tokens: Iterable[int]) -> None:
        """Takes the next tokens, up to the one that completes a stop string."""
        for token in tokens:
            if self.stopped:
                return
            self.spellings.append(self._read(token) if self._speller else "")
            self.tokens.append(token)

    def finish(self) -> None:
        if self._speller and (rest := self._add(self._speller.flush())):
            self.spellings[-1] += rest
        if self._gate:
            self._answer.append(self._stops.add(self._gate.flush()))
        self._answer.append(self._stops.flush())

    def news(self) -> Piece:
        """What has become certain since the last call."""
        thought, (answered, thought_out) = self._thought or [], self._shown
        self._shown = len(self._answer), len(thought)
        return Piece("".join(self._answer[answered:]), "".join(thought[thought_out:]))

    def _read(self, token: int) -> str:
        marks, calls = self._query.thought, self._query.calls
        if marks and marks.pause:
            if (skipped := self._in_a_header(marks, token)) is not None:
                return skipped
            if self._calling:
                return self._speller.push(token)
        elif marks and token == marks.opening and not self.tokens and not marks.opened:
            self._open(False)
            return self._tokenizer.backend.decode([token])
        elif marks and token == marks.closing[0] and self._thinking:
            return self._close() + self._tokenizer.backend.decode([token])
        elif self._thinking and self._label and token == self._label.pop(0):
            return ""
        self._label = []
        if calls and self._gate and token in calls.stand_ins and not self._thinking:
            rest = self._add(self._speller.flush())
            self._add(calls.stand_ins[token])
            return rest + self._tokenizer.backend.decode([token])
        if token in self._named and not self._thinking:
            rest = self._add(self._speller.flush())
            self._answer.append(self._stops.add(self._named[token], False, self._may_end))
            return rest
        return "" if token in self._query.stop_tokens else self._add(self._speller.push(token))

    def _in_a_header(self, marks: Thought, token: int) -> str | None:
        """Follows Harmony's channels. None for a token of a message's text."""
        if self._query.calls and self._header and token in (marks.opening, marks.closing[-1]):
            self._calling |= " to=" in self._tokenizer.backend.decode(self._header)
        if token in (marks.opening, *marks.pause[:2]):
            self._header = [token]
            return self._add(self._speller.flush())
        if self._header is None:
            return None
        if token != marks.closing[-1]:
            self._header.append(token)
            return ""
        header, self._header = tuple(self._header), None
        if header[: len(marks.closing) - 1] == marks.closing[:-1]:
            return self._close()
        if not self._calling:
            self._open(False)
        return ""

    def _open(self, begun: bool) -> None:
        self._spaces = "\n\n" if self._thought else ""
        self._thought, self._thinking, self._trimming = self._thought or [], True, not begun
        self._speller = Detokeniser(self._tokenizer, begun)

    def _close(self) -> str:
        rest = self._add(self._speller.flush())
        self._thinking, self._trimming = False, self._query.options.constraint is None
        self._speller = Detokeniser(self._tokenizer, self._exact)
        return rest

    def _add(self, spelling: str) -> str:
        """A thought is shown without the space around it, and the answer without the space after a thought."""
        text = spelling.lstrip() if self._trimming else spelling
        self._trimming &= not text
        if not self._thinking or self._thought is None:
            self._answer.append(self._stops.add(self._gate.add(text) if self._gate else text, may_end=self._may_end))
        elif words := text.rstrip():
            self._thought.append(self._spaces + words)
            self._spaces = text[len(words) :]
        else:
            self._spaces += text
        return spelling
