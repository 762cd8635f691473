"""A place in a constrained output that can move forward and back. llguidance decides what may come next."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdecode.grammar.thought import Phase, Thought, turning_tokens
from pdecode.grammar.vocabulary import LOOKAHEAD, Vocabulary


class Step(NamedTuple):
    """The state after a token."""

    phase: Phase
    held: str = ""  # text that may yet turn out to be a mark of the thought
    taken: Sequence[int] = ()  # the tokens that the matcher was given for it


class Cursor:
    def __init__(self, matcher: Any, vocabulary: Vocabulary, stops: Collection[int], thought: Thought | None) -> None:
        self.matcher, self.vocabulary, self.stops, self.thought = matcher, vocabulary, stops, thought
        self.tokens: list[int] = []
        self._steps = [Step(Phase.ANSWERING if thought is None else thought.first_phase)]

    @property
    def phase(self) -> Phase:
        return self._steps[-1].phase

    @property
    def accepting(self) -> bool:
        if self.phase in (Phase.ENDED, Phase.THINKING):
            return self.phase is Phase.ENDED
        with self._past_held_text() as fits:
            return fits and self.matcher.is_accepting()

    def push(self, token: int) -> bool:
        """Moves past the token if it is allowed. End tokens never reach the matcher, which could not undo them."""
        thought, (phase, held, _) = self.thought, self._steps[-1]
        if phase is Phase.ENDED or (token in self.stops and not self.accepting):
            return False
        if token in self.stops:
            step = Step(Phase.ENDED, taken=self._tokens_of(held))
        elif thought is None or phase is Phase.ANSWERING:
            step = Step(phase, taken=[token])
        elif thought.forced_after(held) not in (None, token):
            return False
        else:
            reading = thought.read(phase, held + (spelling := thought.spelling(token, self.vocabulary)))
            whole = reading.answer.endswith(spelling)
            taken = self._tokens_of(reading.answer.removesuffix(spelling)) + [token] * whole
            step = Step(reading.phase, reading.held, taken)
        if not self._take(step.taken):
            return False
        self.tokens.append(token)
        self._steps.append(step)
        return True

    def _tokens_of(self, text: str) -> list[int]:
        """Returns a token for each mark and each byte of a text that `Thought.read` has given."""
        thought, by_byte = self.thought, self.vocabulary.byte_tokens
        marks = (thought and thought.token_of(character) for character in text)
        return [by_byte[ord(character)] if mark is None else mark for character, mark in zip(text, marks)]

    def _take(self, tokens: Sequence[int]) -> bool:
        """Gives the matcher all of these tokens, or none."""
        if not tokens:
            return True
        if self.matcher.is_stopped() or any(token not in self.vocabulary.texts for token in tokens):
            return False
        if 0 < (count := self.matcher.try_consume_tokens(tokens)) < len(tokens):
            self.matcher.rollback(count)
        return count == len(tokens)

    @contextlib.contextmanager
    def _past_held_text(self) -> Iterator[bool]:
        """Takes the start of an opening mark for the start of the answer, and yields whether the matcher allows it."""
        tokens = self._tokens_of(self._steps[-1].held)
        fits = self._take(tokens)
        yield fits
        if fits and tokens:
            self.matcher.rollback(len(tokens))

    def allows_text(self, token: int) -> bool:
        """Whether the answer may go on with a token of text. It is much cheaper than trying it."""
        return token in self.vocabulary.texts and token not in self.stops and self.matcher.validate_tokens([token]) == 1

    def may_go_on(self) -> bool:
        """Returns whether any token other than an end token may come next."""
        return any(token not in self.stops for token in tokens_in(self.mask()))

    def back_to(self, length: int) -> None:
        if taken := sum(len(step.taken) for step in self._steps[length + 1 :]):
            self.matcher.rollback(taken)
        del self.tokens[length:], self._steps[length + 1 :]

    @contextlib.contextmanager
    def trying(self, tokens: Sequence[int]) -> Iterator[int]:
        """Moves past as many of the tokens as are allowed, yields that count, and comes back."""
        start = len(self.tokens)
        try:
            yield next((count for count, token in enumerate(tokens) if not self.push(token)), len(tokens))
        finally:
            self.back_to(start)

    def text(self, start: int = 0, end: int | None = None) -> bytes:
        """Returns what the tokens from `start` to `end` add to the answer."""
        steps = self._steps[start + 1 : None if end is None else end + 1]
        return b"".join(self.vocabulary.texts[token] for step in steps for token in step.taken)

    def way_to_the_answer(self) -> str:
        """Returns the marks that would end the thought, or an empty string if there is none to end."""
        if self.thought is None or self.phase in (Phase.ANSWERING, Phase.ENDED):
            return ""
        return self.thought.way_out(self.phase, self._steps[-1].held, bool(self.tokens))

    def forced(self) -> list[int]:
        """Returns the tokens that leave no choice, up to an end token."""
        start = len(self.tokens)
        while len(self.tokens) - start < LOOKAHEAD and (token := only_token(self.mask())) is not None:
            if not self.push(token) or self.phase is Phase.ENDED:
                break
        tokens = self.tokens[start:]
        self.back_to(start)
        return tokens

    def mask(self) -> np.ndarray:
        """Returns a bit for each token that may come next."""
        thought, (phase, held, _) = self.thought, self._steps[-1]
        mask = np.zeros(self.vocabulary.words, np.uint32)
        if thought and (forced := thought.forced_after(held)) is not None:
            set_bit(mask, forced, True)
            return mask
        if phase is Phase.THINKING:
            mask = ~mask
        elif phase is not Phase.ENDED:
            with self._past_held_text() as fits:
                mask = self._answer_mask() if fits and not self.matcher.is_stopped() else mask
        if thought and phase in (Phase.UNDECIDED, Phase.THINKING):
            for token, reading in turning_tokens(thought, self.vocabulary, phase, held).items():
                if reading.answer or phase is Phase.UNDECIDED:
                    with self.trying([token]) as allowed:
                        set_bit(mask, token, bool(allowed))
        accepting = self.accepting
        for token in self.stops:
            set_bit(mask, token, accepting)
        return mask

    def _answer_mask(self) -> np.ndarray:
        """Text that leaves no choice is spelled as the tokenizer would, unless a token could reach past it."""
        vocabulary = self.vocabulary
        mask = np.frombuffer(self.matcher.compute_bitmask(), np.uint32)[: vocabulary.words].copy()
        if vocabulary.own_end < 32 * vocabulary.words:
            set_bit(mask, vocabulary.own_end, False)
        if text := self.matcher.compute_ff_bytes()[:LOOKAHEAD]:
            reaches = any(len(vocabulary.texts.get(token, b"")) > len(text) for token in tokens_in(mask))
            if not reaches and (first := vocabulary.first_token(text)) is not None:
                mask[:] = 0
                set_bit(mask, first, True)
        return mask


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
