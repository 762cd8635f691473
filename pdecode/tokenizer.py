"""The copy of a tokenizer that requests share.

A transformers tokenizer keeps the settings of its last call, such as truncation and `split_special_tokens`, in the
back end that all threads use. So pdecode never encodes with the user's object, but with a copy that nothing changes.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer


class FrozenTokenizer:
    """A tokenizer as it was at one moment. Any thread may use it, and what is derived from it never goes stale."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = copy.copy(backend)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.added = self.backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {added.content: token for token, added in self.added.items()}
        self.special: dict[int, str] = {token: added.content for token, added in self.added.items() if added.special}
        self.next_id = max(self.backend.get_vocab_size(with_added_tokens=False), max(self.added, default=-1) + 1)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns the ids of a text, in which the spelling of a special token is that token."""
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_plain(self, text: str) -> list[int]:
        """Returns the ids of a text, in which the spelling of a special token is ordinary text."""
        tokens = self.encode(text)
        if self.special.keys().isdisjoint(tokens):
            return tokens
        return self._splitting_special_tokens.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of some ids, with special tokens spelled out."""
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    @functools.cached_property
    def _splitting_special_tokens(self) -> Tokenizer:
        backend = copy.copy(self.backend)
        backend.encode_special_tokens = True
        return backend


_copies = weakref.WeakKeyDictionary[Any, tuple[Any, FrozenTokenizer]]()
_copying = threading.Lock()


def frozen(tokenizer: Any) -> FrozenTokenizer:
    """Returns the copy of a transformers tokenizer. It is made again if the user has since given it new tokens.

    That is told by the next free id, since listing the thousands of added tokens that some have takes milliseconds.
    """
    if isinstance(tokenizer, FrozenTokenizer):
        return tokenizer
    backend = tokenizer.backend_tokenizer
    settings = tokenizer.all_special_tokens, repr(backend.post_processor)
    with _copying:
        known, own = _copies.get(tokenizer, (None, None))
        if own is None or known != settings or backend.id_to_token(own.next_id) is not None:
            _copies[tokenizer] = settings, (own := FrozenTokenizer(backend))
        return own
