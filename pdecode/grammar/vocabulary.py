"""A tokenizer as the grammar engines see it: bytes for each token."""

import copy
import functools
from typing import Any

from pdecode.errors import ConstraintError

_LONGEST_TOKEN = 48
_OWN_END = "<|pdecode_end|>"


class Vocabulary:
    def __init__(self, tokenizer: Any, width: int) -> None:
        from llguidance import LLTokenizer

        self.words = -(-width // 32)  # of a bitmask
        # llguidance gets an end token of its own. The cursor deals with the model's, however many there are.
        backend = copy.copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([_OWN_END])
        self.own_end = backend.token_to_id(_OWN_END)
        try:
            self.llguidance = LLTokenizer(backend.to_str(), max(32 * self.words, self.own_end + 1), self.own_end)
        except ValueError as error:
            raise ConstraintError(f"Constraints cannot be used with this tokenizer: {error}") from None
        ids = range(min(width, len(tokenizer)))
        texts = {i: self.llguidance.decode_bytes([i]) for i in ids if not self.llguidance.is_special_token(i)}
        self.texts = {token: text for token, text in texts.items() if text}
        self._tokens = {text: token for token, text in self.texts.items()}
        self.byte_tokens = [self._tokens.get(bytes([byte]), -1) for byte in range(256)]

    def fewest_tokens(self, text: bytes) -> list[int] | None:
        """None if the vocabulary cannot spell the text."""
        best: dict[int, tuple[int, int]] = {len(text): (0, 0)}  # from each offset: a count, and the first token's end
        for start in reversed(range(len(text))):
            ends = range(start + 1, min(start + _LONGEST_TOKEN, len(text)) + 1)
            if options := [(best[end][0] + 1, -end) for end in ends if end in best and text[start:end] in self._tokens]:
                best[start] = min(options)
        if 0 not in best:
            return None
        tokens, start = [], 0
        while start < len(text):
            tokens.append(self._tokens[text[start : (start := -best[start][1])]])
        return tokens


@functools.lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Any, width: int) -> Vocabulary:
    return Vocabulary(tokenizer, width)
