"""A place in a constrained output that can move forward and back. llguidance decides what may come next."""

import contextlib
import enum
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdecode.grammar.vocabulary import LOOKAHEAD, Vocabulary


class Thought(NamedTuple):
    """How a thinking model marks its thought. Constraints and stop strings apply after it."""

    opening: int
    closing: tuple[int, ...]  # where there are several, the last is forced once the others stand
    opened: bool  # by the prompt; otherwise the first token may open it
    begun: bool = False  # whether the prompt holds some of its text
    label: tuple[int, ...] = ()  # what follows the opening, and is no part of the thought
    pause: tuple[int, ...] = ()  # with channels: what stands between one message and the next one's header
    header: bool = False  # with channels: whether the prompt ends before a message's text

    def closes_next(self, tokens: Sequence[int]) -> bool:
        """Whether only the last token of `closing` is missing."""
        return len(self.closing) == 1 or tuple(tokens[1 - len(self.closing) :]) == self.closing[:-1]

    def way_out(self, tokens: Sequence[int]) -> list[int]:
        pause = self.pause if tokens or not self.header else ()
        return list(self.closing[-1:] if self.closes_next(tokens) else pause + self.closing)


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # a thought or the answer may begin
    THINKING = enum.auto()
    ANSWERING = enum.auto()
    ENDED = enum.auto()


class Cursor:
    def __init__(self, matcher: Any, vocabulary: Vocabulary, stops: Collection[int], thought: Thought | None) -> None:
        self.matcher, self.vocabulary, self.stops, self.thought = matcher, vocabulary, stops, thought
        self.tokens: list[int] = []
        first = Phase.ANSWERING if thought is None else Phase.THINKING if thought.opened else Phase.UNDECIDED
        self.steps = [(first, False)]  # the phase after each token, and whether the matcher took that token

    @property
    def phase(self) -> Phase:
        return self.steps[-1][0]

    @property
    def accepting(self) -> bool:
        return self.phase is Phase.ENDED or (self.phase is not Phase.THINKING and self.matcher.is_accepting())

    @property
    def _must_close(self) -> bool:
        return self.thought is not None and len(self.thought.closing) > 1 and self.thought.closes_next(self.tokens)

    def push(self, token: int) -> bool:
        """Moves past the token if it is allowed. End tokens never reach the matcher, which could not undo them."""
        thought, phase = self.thought, self.phase
        if phase is Phase.ENDED or (token in self.stops and not self.accepting):
            return False
        if token in self.stops:
            step = (Phase.ENDED, False)
        elif thought and phase is Phase.THINKING:
            if self._must_close and token != thought.closing[-1]:
                return False
            closes = token == thought.closing[-1] and thought.closes_next(self.tokens)
            step = (Phase.ANSWERING if closes else phase, False)
        elif thought and phase is Phase.UNDECIDED and token == thought.opening:
            step = (Phase.THINKING, False)
        elif (
            token in self.vocabulary.texts
            and not self.matcher.is_stopped()
            and self.matcher.try_consume_tokens([token])
        ):
            step = (Phase.ANSWERING, True)
        else:
            return False
        self.tokens.append(token)
        self.steps.append(step)
        return True

    def allows_text(self, token: int) -> bool:
        """Whether the answer may go on with a token of text. It is much cheaper than trying it."""
        return token in self.vocabulary.texts and token not in self.stops and self.matcher.validate_tokens([token]) == 1

    def may_go_on(self) -> bool:
        """Returns whether any token other than an end token may come next."""
        return any(token not in self.stops for token in tokens_in(self.mask()))

    def back_to(self, length: int) -> None:
        if taken := sum(took for _, took in self.steps[length + 1 :]):
            self.matcher.rollback(taken)
        del self.tokens[length:], self.steps[length + 1 :]

    @contextlib.contextmanager
    def trying(self, tokens: Sequence[int]) -> Iterator[int]:
        """Moves past as many of the tokens as are allowed, yields that count, and comes back."""
        start = len(self.tokens)
        try:
            yield next((count for count, token in enumerate(tokens) if not self.push(token)), len(tokens))
        finally:
            self.back_to(start)

    def text(self) -> bytes:
        """The answer so far."""
        return b"".join(self.vocabulary.texts[token] for token, (_, took) in zip(self.tokens, self.steps[1:]) if took)

    def forced(self) -> list[int]:
        """The tokens that leave no choice, up to an end token."""
        start = len(self.tokens)
        while len(self.tokens) - start < LOOKAHEAD and (token := only_token(self.mask())) is not None:
            if not self.push(token) or self.phase is Phase.ENDED:
                break
        tokens = self.tokens[start:]
        self.back_to(start)
        return tokens

    def mask(self) -> np.ndarray:
        """A bit for each token that may come next."""
        words = self.vocabulary.words
        if self.phase is Phase.THINKING:
            assert self.thought is not None
            mask = np.full(words, 0 if self._must_close else 2**32 - 1, np.uint32)
            set_bit(mask, self.thought.closing[-1], True)
        elif self.phase is Phase.ENDED or self.matcher.is_stopped():
            mask = np.zeros(words, np.uint32)
        else:
            mask = np.frombuffer(self.matcher.compute_bitmask(), np.uint32)[:words].copy()
            if self.vocabulary.own_end < 32 * words:
                set_bit(mask, self.vocabulary.own_end, False)
            self._force(mask)
        if self.thought and self.phase is Phase.UNDECIDED:
            set_bit(mask, self.thought.opening, True)
        for token in self.stops:
            set_bit(mask, token, self.accepting)
        return mask

    def _force(self, mask: np.ndarray) -> None:
        """Text that leaves no choice is spelled as the tokenizer would, unless a token could reach past it."""
        if text := self.matcher.compute_ff_bytes()[:LOOKAHEAD]:
            reaches = any(len(self.vocabulary.texts.get(token, b"")) > len(text) for token in tokens_in(mask))
            if not reaches and (first := self.vocabulary.first_token(text)) is not None:
                mask[:] = 0
                set_bit(mask, first, True)


def tokens_in(mask: np.ndarray) -> Iterator[int]:
    for at in np.flatnonzero(mask).tolist():
        word = int(mask[at])
        while word:
            yield 32 * at + (word & -word).bit_length() - 1
            word &= word - 1


def only_token(mask: np.ndarray) -> int | None:
    tokens = list(itertools.islice(tokens_in(mask), 2)) if np.count_nonzero(mask) == 1 else []
    return tokens[0] if len(tokens) == 1 else None


def has_bit(mask: np.ndarray, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1)


def set_bit(mask: np.ndarray, token: int, allowed: bool) -> None:
    bit = np.uint32(1 << (token & 31))
    mask[token >> 5] = mask[token >> 5] | bit if allowed else mask[token >> 5] & ~bit
