"""Turns one row's tokens into its thought and its answer, as they come."""

from collections.abc import Iterable, Mapping
from typing import Any

from pdecode.grammar import JsonSchema
from pdecode.grammar.thought import Phase, Thought
from pdecode.text.calls import BeforeCalls
from pdecode.text.detokeniser import Detokeniser
from pdecode.text.query import Query
from pdecode.text.results import Piece
from pdecode.text.stops import Affixes, Stops
from pdecode.text.thoughts import spelled


class Transcript:
    """Each token is read once and alone, so a stream, a result and a stop agree under every method."""

    def __init__(self, query: Query) -> None:
        self.tokens: list[int] = []
        self.spellings: list[str] = []  # the text that each token adds; a split character goes to its last token
        self.answer_start = 0  # the number of tokens that the thought takes, with its marks and the space after it
        self._tokenizer: Any = query.tokenizer
        self._query, self._stops, self._marks = query, Stops(query.options.stop), query.thought
        self._exact = query.continues or query.answer is not None  # whether a space at the start belongs to the text
        self._answer: list[str] = []
        self._thought: list[str] | None = None
        self._phase, self._held = Phase.UNDECIDED if self._marks else Phase.ANSWERING, ""
        self._spaces = ""  # that may turn out to end the thought
        self._shown = (0, 0)
        self._speller: Any = query.tokenizer and Detokeniser(query.tokenizer, self._exact)
        specials = query.tokenizer.special.items() if query.tokenizer and query.options.stop else ()
        self._named = {token: text for token, text in specials if any(text in stop for stop in query.options.stop)}
        self._label, self._tags = Affixes(self._marks.label if self._marks else ""), Affixes("")

        channels = self._marks and self._marks.pause
        self._gate = BeforeCalls(query.calls) if query.calls and not channels else None
        self._trimming = self._gate is not None and isinstance(query.answer, JsonSchema)  # A space may come first.
        self._calling = False  # with channels: whether a message is addressed to a tool
        self._header: list[int] | None = [] if self._marks and self._marks.header else None
        if self._marks and self._marks.opened and self._header is None:
            self._open(self._marks.begun)
            self._restart(self._marks.begun)

    @property
    def stopped(self) -> bool:
        return self._stops.found is not None

    @property
    def stop_string(self) -> str | None:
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
            was_answering = self._phase is Phase.ANSWERING
            self.spellings.append(self._read(token) if self._speller else "")
            self.tokens.append(token)
            only_space = self._trimming and self.spellings[-1].isspace()
            if (self._thought is not None or self._header) and (only_space or not (was_answering or self.text)):
                self.answer_start = len(self.tokens)

    def finish(self) -> None:
        if self._speller and (rest := self._add(self._speller.flush())):
            self.spellings[-1] += rest
        self._release()
        self._add_thought(self._label.flush())
        self._show(self._tags.flush())
        if self._gate:
            self._answer.append(self._stops.add(self._gate.flush()))
        self._answer.append(self._stops.flush())

    def news(self) -> Piece:
        """Returns the text that has become certain since the last call."""
        thought, (answered, thought_out) = self._thought or [], self._shown
        self._shown = len(self._answer), len(thought)
        return Piece("".join(self._answer[answered:]), "".join(thought[thought_out:]))

    def _read(self, token: int) -> str:
        """Takes one token, and returns its spelling."""
        marks, calls = self._marks, self._query.calls
        if marks and marks.pause:
            if (skipped := self._in_a_header(marks, token)) is not None:
                return skipped
            if self._calling:
                return self._speller.push(token)
        elif marks and token in marks.tokens and self._phase is not Phase.ANSWERING:
            rest = self._add(self._speller.flush())
            if self._phase is Phase.ANSWERING:  # A broken character has begun the answer, in which a mark is text.
                return rest + self._read(token)
            self._add(marks.mark_of(token))
            self._restart(self._exact and self._phase is Phase.ANSWERING)
            return rest + self._tokenizer.backend.decode([token])
        elif marks and token in self._tokenizer.special and self._phase is not Phase.ANSWERING:
            rest = self._add(self._speller.flush())
            self._release()
            return rest + self._read_text(token)
        if calls and self._gate and token in calls.stand_ins and not self._gate.is_text:
            rest = self._add(self._speller.flush())
            self._add(calls.stand_ins[token])
            return rest + self._tokenizer.backend.decode([token])
        return self._read_text(token)

    def _read_text(self, token: int) -> str:
        if token in self._named and self._phase is not Phase.THINKING:
            rest = self._add(self._speller.flush())
            self._answer.append(self._stops.add(self._named[token], False, self._may_end))
            return rest
        return "" if token in self._query.stop_tokens else self._add(self._speller.push(token))

    def _in_a_header(self, marks: Thought, token: int) -> str | None:
        """Follows Harmony's channels. Returns None for a token of a message's text."""
        mark = marks.mark_of(token)
        if self._query.calls and self._header and mark in (marks.opening, marks.closing[-1]):
            self._calling |= " to=" in self._tokenizer.backend.decode(self._header)
        if mark and mark != marks.closing[-1]:
            self._header = [token]
            return self._add(self._speller.flush())
        if self._header is None:
            return None
        if not mark:
            self._header.append(token)
            return ""
        header, self._header = spelled(self._tokenizer, marks, self._header), None
        if header.startswith(marks.closing[:-1]):
            self._close()
            self.answer_start = len(self.tokens) + 1
        elif not self._calling:
            self._open(False)
        self._restart(self._exact and self._phase is Phase.ANSWERING)
        return ""

    def _restart(self, keeps_space: bool) -> None:
        self._speller = Detokeniser(self._tokenizer, keeps_space)

    def _open(self, begun: bool) -> None:
        self._spaces = "\n\n" if self._thought else ""
        self._thought, self._phase, self._trimming = self._thought or [], Phase.THINKING, not begun

    def _close(self) -> None:
        answer = self._query.answer
        self._add_thought(self._label.flush())
        self._phase, self._trimming = Phase.ANSWERING, answer is None or isinstance(answer, JsonSchema)
        if self._marks and self._marks.answer_tags and answer is None:
            self._tags = Affixes(*self._marks.answer_tags)

    def _add(self, spelling: str) -> str:
        """Gives some text to the thought or the answer, as the marks in it say. Returns the text."""
        marks = self._marks
        if marks is None or marks.pause or self._phase is Phase.ANSWERING:
            (self._add_thought if self._phase is Phase.THINKING else self._add_answer)(spelling)
            return spelling
        text = self._held + spelling
        reading = marks.read(self._phase, text)
        if self._phase is Phase.UNDECIDED and text.startswith(marks.opening):
            self._open(False)
        self._add_thought(self._label.add(self._respelled(reading.thought, {})))
        if self._phase is Phase.THINKING and reading.phase is Phase.ANSWERING:
            self._close()
        self._phase, self._held = reading.phase, reading.held
        self._add_answer(self._respelled(reading.answer, self._query.calls.stand_ins if self._query.calls else {}))
        return spelling

    def _release(self) -> None:
        """Gives up the text that could have become a mark."""
        held, self._held = self._respelled(self._held, {}), ""
        if self._phase is Phase.THINKING:
            self._add_thought(self._label.add(held))
        elif held:
            self._phase = Phase.ANSWERING
            self._add_answer(held)

    def _respelled(self, text: str, stand_ins: Mapping[int, str]) -> str:
        """Returns the text with the marks in it as they would be spelled anywhere else."""
        if self._marks is None or text.isascii():
            return text
        tokens = ((character, self._marks.token_of(character)) for character in text)
        return "".join(
            x if own is None else stand_ins.get(own) or self._tokenizer.backend.decode([own]) for x, own in tokens
        )

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._trimming else text
        self._trimming &= not text
        return text

    def _add_thought(self, text: str) -> None:
        """A thought is shown without the space around it."""
        if self._thought is None or not text:
            return
        if words := (text := self._trimmed(text)).rstrip():
            self._thought.append(self._spaces + words)
            self._spaces = ""
        self._spaces += text[len(words) :]

    def _add_answer(self, text: str) -> None:
        """The answer is shown without the space after a thought."""
        if text:
            self._show(self._tags.add(self._trimmed(text)))

    def _show(self, text: str) -> None:
        self._answer.append(self._stops.add(self._gate.add(text) if self._gate else text, may_end=self._may_end))
