"""Spells tokens one at a time, so that the text depends on the tokens alone and not on how they arrived."""

from tokenizers.decoders import DecodeStream

from pdecode.tokenizer import FrozenTokenizer

_BROKEN = "\ufffd"  # what part of a character decodes to
_PATIENCE, _TAIL = 32, 4  # tokens that may wait before all but the last few are given up as broken


class Detokeniser:
    """What it has given is never taken back. Special tokens spell nothing."""

    def __init__(self, tokenizer: FrozenTokenizer, continues: bool) -> None:
        self._backend, self._special = tokenizer.backend, tokenizer.special
        # Some tokenizers drop a space at the start of a text, so a continuation is decoded behind another token.
        self._anchor = tokenizer.encode("a")
        self._restart(self._anchor if continues else [])

    def _restart(self, context: list[int]) -> None:
        self._stream, self._context = DecodeStream(), context
        self._waiting: list[int] = []  # the tokens that the stream holds back, since they end inside a character
        self._given = 0  # of their text
        for token in context:
            self._stream.step(self._backend, token)

    def _spell(self, tokens: list[int]) -> str:
        return self._backend.decode(self._context + tokens)[len(self._backend.decode(self._context)) :]

    def push(self, token: int) -> str:
        if token in self._special or self._backend.id_to_token(token) is None:
            return ""
        self._waiting.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # a bad byte makes a byte-fallback decoder respell the good bytes before it
            return self.flush()
        if text is not None:
            text, self._waiting, self._given, self._context = text[self._given :], [], 0, self._anchor
            return text
        waiting, whole = self._waiting, self._spell(self._waiting)
        if len(waiting) > _PATIENCE and whole == self._spell(waiting[:-_TAIL]) + self._backend.decode(waiting[-_TAIL:]):
            self._waiting = waiting[:-_TAIL]
            return self.flush() + "".join(map(self.push, waiting[-_TAIL:]))
        text = whole.rstrip(_BROKEN)[self._given :]
        self._given += len(text)
        return text

    def flush(self) -> str:
        """The text of the tokens that still wait."""
        text = self._spell(self._waiting)[self._given :]
        self._restart(self._anchor)
        return text
