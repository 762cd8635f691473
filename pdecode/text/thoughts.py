"""Where a prompt leaves a thinking model: before its thought, inside it, or past it."""

import functools
from typing import Any

from pdecode.grammar import Thought
from pdecode.text.detokeniser import special_spellings

MARKS = ("<think>", "</think>")
_HEADER_TOKENS = 4  # between the special token that begins a turn and the mark that opens its thought
_OPENING_TOKENS = 12  # enough for the mark and the space after it, even a byte at a time


@functools.lru_cache(maxsize=4)
def think_tokens(tokenizer: Any) -> tuple[int, int] | None:
    added = {} if tokenizer is None else tokenizer.get_added_vocab()
    return (added[MARKS[0]], added[MARKS[1]]) if set(MARKS) <= added.keys() else None


def find_thought(tokenizer: Any, tokens: list[int], thinking: bool | None, chat: bool) -> Thought | None:
    """None where no thought can follow. Outside a `chat`, a mark in the middle of running text opens nothing."""
    if (marks := think_tokens(tokenizer)) is None:
        return None
    special = special_spellings(tokenizer)
    last = next((at for at in reversed(range(len(tokens))) if tokens[at] in marks or tokens[at] in special), None)
    if last is not None and tokens[last] in marks:
        begun = bool(tokenizer.decode(tokens[last + 1 :]).strip())
        in_a_turn = chat or not special.keys().isdisjoint(tokens[max(last - _HEADER_TOKENS, 1) : last])
        if not begun or in_a_turn:
            return Thought(*marks, opened=True, begun=begun) if tokens[last] == marks[0] else None
    return None if thinking is False else Thought(*marks, opened=False)


def closing(tokenizer: Any, tokens: list[int]) -> list[int]:
    """What ends a thought that a template has just opened; nothing if it has opened none."""
    opened = tokenizer.decode(tokens[-_OPENING_TOKENS:]).rstrip().endswith(MARKS[0])
    return tokenizer.encode(f"\n{MARKS[1]}\n\n", add_special_tokens=False) if opened else []
