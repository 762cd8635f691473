"""How a model marks its thought, and the one rule that tells the thought from the answer.

A mark may be one token, or text that the model spells in any way. In the strings here, a mark that is a token stands as
a lone surrogate, which no decoded text holds. So both kinds are found by searching a string.
"""

import enum
import functools
import re
from typing import NamedTuple

from pdecode.grammar.vocabulary import Vocabulary

NO_TEXT = "\0"  # what any other special token spells, so that it interrupts a mark
_FIRST_SURROGATE = 0xD800


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # a thought or the answer may begin
    THINKING = enum.auto()
    ANSWERING = enum.auto()
    ENDED = enum.auto()


class Reading(NamedTuple):
    """Where an output stands after some more text, and how that text divides."""

    phase: Phase
    held: str = ""  # the end of the output, as far as it could begin a mark
    thought: str = ""
    answer: str = ""


def mark_at(index: int) -> str:
    """Returns the character that stands for `Thought.tokens[index]`."""
    return chr(_FIRST_SURROGATE + index)


class Thought(NamedTuple):
    """A model's marks, and where a prompt leaves it. Constraints and stop strings apply after the thought."""

    opening: str
    closing: str
    tokens: tuple[int, ...]  # the marks that are single tokens
    opened: bool = False  # by the prompt; otherwise the output may begin with the opening
    begun: bool = False  # whether the prompt holds some of the thought's text
    label: str = ""  # what follows the opening, and is no part of the thought
    call_openings: tuple[str, ...] = ()  # each ends the thought too, and belongs to the answer
    answer_tags: tuple[str, str] | None = None  # which the model writes around its answer
    pause: str = ""  # with channels: what stands between one message and the next one's header
    header: bool = False  # with channels: whether the prompt ends before a message's text

    @property
    def first_phase(self) -> Phase:
        return Phase.THINKING if self.opened else Phase.UNDECIDED

    def mark_of(self, token: int) -> str:
        """Returns the character for a token that is a mark, and an empty string for any other."""
        return mark_at(self.tokens.index(token)) if token in self.tokens else ""

    def token_of(self, character: str) -> int | None:
        index = ord(character) - _FIRST_SURROGATE
        return self.tokens[index] if 0 <= index < len(self.tokens) else None

    def spelling(self, token: int, vocabulary: Vocabulary) -> str:
        """Returns a token as `read` takes it, with one character for each byte."""
        return self.mark_of(token) or vocabulary.texts.get(token, b"").decode("latin-1") or NO_TEXT

    def read(self, phase: Phase, text: str) -> Reading:
        """Divides a text that comes before the answer has begun. It must start with what the last reading held."""
        if phase is Phase.UNDECIDED:
            if not text.startswith(self.opening):
                return Reading(phase, text) if self.opening.startswith(text) else Reading(Phase.ANSWERING, answer=text)
            text = text.removeprefix(self.opening)
        endings = self.closing, *self.call_openings
        if found := [(text.index(mark), mark) for mark in endings if mark in text]:
            at, mark = min(found)
            answer = text[at + len(mark) :].lstrip(" \t\r\n") if mark == self.closing else text[at:]
            return Reading(Phase.ANSWERING, thought=text[:at], answer=answer)
        starts = range(max(len(text) - max(map(len, endings)), 0), len(text))
        start = next((at for at in starts if any(mark.startswith(text[at:]) for mark in endings)), len(text))
        return Reading(Phase.THINKING, held=text[start:], thought=text[:start])

    def forced_after(self, held: str) -> int | None:
        """With channels, returns the token that must end the final one's header, so that a constraint starts there."""
        return self.token_of(self.closing[-1]) if self.pause and held == self.closing[:-1] else None

    def way_out(self, phase: Phase, held: str, has_output: bool) -> str:
        """Returns the shortest text that leads from here to the answer."""
        if phase is Phase.UNDECIDED:
            return self.opening.removeprefix(held) + self.closing if held else ""
        if held and self.closing.startswith(held):
            return self.closing.removeprefix(held)
        return (self.pause if has_output or not self.header else "") + self.closing


@functools.lru_cache(maxsize=256)
def turning_tokens(thought: Thought, vocabulary: Vocabulary, phase: Phase, held: str) -> dict[int, Reading]:
    """Returns the tokens that begin, continue or complete a mark, each with the reading after it.

    Any other token goes on with an open thought, or begins the answer where none was opened.
    """
    marks = thought.opening, thought.closing, *thought.call_openings
    overlaps = [held[at:] for at in range(len(held) + 1)]
    wanted = {mark[len(begun)] for mark in marks for begun in overlaps if mark.startswith(begun) and mark != begun}
    candidates = list(thought.tokens)
    if letters := "".join(filter(str.isascii, wanted)):
        search = re.compile(f"[{re.escape(letters)}]".encode()).search
        candidates += [token for token, text in vocabulary.texts.items() if search(text)]

    turning = {}
    for token in candidates:
        text = held + thought.spelling(token, vocabulary)
        usual = Reading(phase, thought=text) if phase is Phase.THINKING else Reading(Phase.ANSWERING, answer=text)
        if (reading := thought.read(phase, text)) != usual:
            turning[token] = reading
    return turning
