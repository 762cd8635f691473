"""A tokenizer as the grammar engines see it: bytes for each token."""

import bisect
import copy
import functools
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.tokenizer import FrozenTokenizer, frozen

LOOKAHEAD = 128  # bytes of forced text that decide its next token
STAND_INS = bytes(range(1, 9))  # control characters that no JSON holds; each can stand for a token that is no text
_LONGEST_TOKEN = 48
_OWN_END = "<|pdecode_end|>"


class Vocabulary:
    def __init__(self, engine: Any, texts: dict[int, bytes], width: int, usual: Any = None) -> None:
        """llguidance's `engine` has an end token of its own. The cursor deals with the model's, however many."""
        self.llguidance, self.texts, self.width, self._usual = engine, texts, width, usual or engine
        self.words = -(-width // 32)  # of a bitmask
        self.own_end: int = engine.eos_token
        self.tokens = {text: token for token, text in texts.items()}
        self.byte_tokens = [self.tokens.get(bytes([byte]), -1) for byte in range(256)]
        self.first_token = functools.lru_cache(maxsize=4096)(self._first_token)
        self.with_marks = functools.lru_cache(maxsize=4)(self._with_marks)

    def _first_token(self, text: bytes) -> int | None:
        """Returns the token with which the tokenizer would begin a text, or else the longest that does."""
        usual = (x for x in self._usual.tokenize_bytes(text)[:1] if text.startswith(self.texts.get(x, b"\xff")))
        longest = (self.tokens[text[:size]] for size in range(len(text), 0, -1) if text[:size] in self.tokens)
        return next(usual, next(longest, None))

    def _with_marks(self, marks: tuple[int, ...]) -> "Vocabulary":
        """Returns a vocabulary in which only these tokens spell the `STAND_INS`, so that a grammar of text can name
        them.
        """
        from llguidance import LLTokenizer, TokenizerWrapper

        texts = {token: text for token, text in self.texts.items() if text == text.translate(None, STAND_INS)}
        texts |= {token: STAND_INS[at : at + 1] for at, token in enumerate(marks)}
        ids = range(self.llguidance.vocab_size)

        class Listed:
            eos_token_id, bos_token_id = self.own_end, None
            tokens = tuple(texts.get(token, b"<%d>" % token) for token in ids)
            special_token_ids = tuple(token for token in ids if token not in texts)
            __call__ = staticmethod(self._usual.tokenize_bytes)

        return Vocabulary(LLTokenizer(TokenizerWrapper(Listed())), texts, self.width, self._usual)


def vocabulary_of(tokenizer: Any, width: int) -> Vocabulary:
    """Returns the vocabulary of a tokenizer, frozen or not, for a model whose logits have this width."""
    return _vocabulary_of(frozen(tokenizer), width)


@functools.lru_cache(maxsize=4)
def _vocabulary_of(tokenizer: FrozenTokenizer, width: int) -> Vocabulary:
    from llguidance import LLTokenizer

    backend = copy.copy(tokenizer.backend)
    backend.add_special_tokens([_OWN_END])
    end = backend.token_to_id(_OWN_END)
    assert end is not None
    try:
        engine = LLTokenizer(backend.to_str(), max(-(-width // 32) * 32, end + 1), end)
    except ValueError as error:
        raise ConstraintError(f"Constraints cannot be used with this tokenizer: {error}") from None
    size = min(width, tokenizer.backend.get_vocab_size())
    ids = (token for token in range(size) if not engine.is_special_token(token))
    return Vocabulary(engine, {token: text for token in ids if (text := engine.decode_bytes([token]))}, width)


@functools.cache
def single_bytes() -> Any:
    """Returns llguidance's tokenizer whose ids are the bytes."""
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class Speller:
    """Spells texts in the fewest tokens. It works from the end, and keeps its work on what two have in common there."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens, self._text = vocabulary.tokens, b""
        # For each number of last bytes: the tokens that they take, and the bytes left after the first.
        self._best: list[tuple[float, int]] = [(0, 0)]

    def count(self, text: bytes) -> float:
        """Returns the fewest tokens that spell a text, which is infinite if the vocabulary cannot."""
        best, size, before = self._best, len(text), self._text
        del best[bisect.bisect(range(size + 1), False, key=lambda last: not before.endswith(text[size - last :])) :]
        for last in range(len(best), size + 1):
            rests = range(max(last - _LONGEST_TOKEN, 0), last)
            ways = ((best[rest][0] + 1, rest) for rest in rests if text[size - last : size - rest] in self._tokens)
            best.append(min(ways, default=(float("inf"), 0)))
        self._text = text
        return best[size][0]

    def spell(self, text: bytes) -> list[int]:
        self.count(text)
        tokens, size, last = [], len(text), len(text)
        while last:
            tokens.append(self._tokens[text[size - last : size - (last := self._best[last][1])]])
        return tokens
