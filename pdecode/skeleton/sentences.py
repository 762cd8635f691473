"""Cuts a point between its sentences: where it starts to repeat earlier points, or before its limit broke one off."""

import functools
import re

_SENTENCE_END = re.compile(r"(?:[!?]|(?<!\b[A-Za-z])\.)(?=\s)|[\u3002\uff01\uff1f]")  # "U.S." ends none.
_GRAM = 16  # characters, so that no language needs its words found
_REPEATED = 0.6  # the share of a sentence that stands in earlier text


def whole_sentences(text: str, finished: bool) -> str:
    """Returns the text without an unfinished last sentence, unless that is the only one.

    A growing "3." may yet become "3.5".
    """
    ends = _SENTENCE_END.finditer(text + " " * finished)
    return text[: max((match.end() for match in ends), default=len(text))]


def unrepeated(text: str, earlier: str, finished: bool) -> str:
    """Returns the sentences before the first that `earlier` has said. A growing text's last is held back."""
    if not earlier:
        return text if finished else whole_sentences(text, finished=False)
    known, start = _grams(earlier), 0
    for end in [match.end() for match in _SENTENCE_END.finditer(text)] + [len(text)] * finished:
        if (own := _grams(text[start:end])) and len(own & known) >= _REPEATED * len(own):
            break
        start = end
    return text[:start]


@functools.lru_cache(maxsize=64)  # a stream asks about the same texts at every piece
def _grams(text: str) -> frozenset[str]:
    text = " ".join(text.casefold().split())
    return frozenset(text[at : at + _GRAM] for at in range(len(text) - _GRAM + 1))
