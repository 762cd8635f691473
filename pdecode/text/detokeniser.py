"""Spells tokens one at a time, so that the text depends on the tokens alone and not on how they arrived."""

from pdecode.tokenizer import FrozenTokenizer

_BROKEN = "\ufffd"  # Part of a character decodes to this.
_PATIENCE, _TAIL = 32, 4  # So many tokens may wait before all but the last few are given up as broken.


class Detokeniser:
    """What it has given is never taken back. Special tokens spell nothing.

    Each token is decoded behind one fixed token, and not behind its own text. So a decoder cannot drop its space as
    that of a text's start, and a bad byte cannot make a byte-fallback decoder respell the good bytes before it.
    """

    def __init__(self, tokenizer: FrozenTokenizer, continues: bool) -> None:
        self._backend, self._special = tokenizer.backend, tokenizer.special
        self._anchor = (tokens := tokenizer.encode("a")), len(self._backend.decode(tokens))
        self._context = self._anchor if continues else ([], 0)
        self._waiting: list[int] = []  # These tokens end inside a character.
        self._given = 0  # So much of their text has been returned.

    def _spell(self, tokens: list[int]) -> str:
        return self._backend.decode(self._context[0] + tokens)[self._context[1] :]

    def push(self, token: int) -> str:
        """Returns the text that this token makes certain."""
        if token in self._special or self._backend.id_to_token(token) is None:
            return ""
        self._waiting.append(token)
        waiting, whole = self._waiting, self._spell(self._waiting)
        if whole and not whole.endswith(_BROKEN):
            return self._rest_of(whole)
        if len(waiting) > _PATIENCE and whole == self._spell(waiting[:-_TAIL]) + self._backend.decode(waiting[-_TAIL:]):
            return self._rest_of(self._spell(waiting[:-_TAIL])) + "".join(map(self.push, waiting[-_TAIL:]))
        text = whole.rstrip(_BROKEN)[self._given :]
        self._given += len(text)
        return text

    def flush(self) -> str:
        """Returns the text of the tokens that still wait."""
        return self._rest_of(self._spell(self._waiting))

    def _rest_of(self, whole: str) -> str:
        text, self._waiting, self._given, self._context = whole[self._given :], [], 0, self._anchor
        return text
