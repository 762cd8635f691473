"""Where a prompt leaves a thinking model: before its thought, inside it, or past it."""

import functools

from pdecode.grammar import Thought
from pdecode.tokenizer import FrozenTokenizer

_PAIRS = ("<think>", "</think>", ""), ("[THINK]", "[/THINK]", ""), ("<|channel>", "<channel|>", "thought\n")
_HARMONY = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
MARKS = tuple(mark for pair in _PAIRS for mark in pair[:2])
_HEADER_TOKENS = 4  # between the special token that begins a turn and the mark that opens its thought
_OPENING_TOKENS = 12  # enough for the mark and the space after it, even a byte at a time


@functools.lru_cache(maxsize=4)
def usual_thought(tokenizer: FrozenTokenizer) -> Thought | None:
    """At the start of a turn. With Harmony's channels, all that comes before the final one is thought."""
    added = tokenizer.added_ids

    def spelled(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text))

    if added.keys() >= set(_HARMONY):
        start, channel, message, end = (added[mark] for mark in _HARMONY)
        closing, pause = (channel, *spelled("final"), message), (end, start, *spelled("assistant"))
        return Thought(channel, closing, opened=True, pause=pause, header=True)
    found = (pair for pair in _PAIRS if added.keys() >= set(pair[:2]))
    return next((Thought(added[a], (added[b],), opened=False, label=spelled(label)) for a, b, label in found), None)


def find_thought(tokenizer: FrozenTokenizer, tokens: list[int], thinking: bool | None, chat: bool) -> Thought | None:
    """None where no thought can follow. Outside a `chat`, a mark in the middle of running text opens nothing."""
    if (usual := usual_thought(tokenizer)) is None:
        return None
    if usual.pause:
        return _in_channels(usual, tokens)
    special, marks = tokenizer.special, (usual.opening, *usual.closing)
    last = next((at for at in reversed(range(len(tokens))) if tokens[at] in marks or tokens[at] in special), None)
    if last is not None and tokens[last] in marks:
        begun = bool(tokenizer.decode(tokens[last + 1 :]).removeprefix(tokenizer.decode(usual.label)).strip())
        in_a_turn = chat or not special.keys().isdisjoint(tokens[max(last - _HEADER_TOKENS, 1) : last])
        if not begun or in_a_turn:
            label = usual.label if last == len(tokens) - 1 else ()
            return usual._replace(opened=True, begun=begun, label=label) if tokens[last] == usual.opening else None
    return None if thinking is False else usual


def _in_channels(usual: Thought, tokens: list[int]) -> Thought | None:
    marks = {usual.opening, usual.closing[-1], *usual.pause[:2]}
    *_, before, last = -1, -1, *(at for at, token in enumerate(tokens) if token in marks)
    if last < 0:
        return None
    if tokens[last] != usual.closing[-1]:
        return usual
    aside = (
        tokens[before] == usual.opening and tuple(tokens[before:last][: len(usual.closing) - 1]) != usual.closing[:-1]
    )
    return usual._replace(header=False, begun=last < len(tokens) - 1) if aside else None


def closing(tokenizer: FrozenTokenizer, tokens: list[int]) -> list[int]:
    """What ends a thought that a template has just opened; nothing if it has opened none."""
    if (usual := usual_thought(tokenizer)) and usual.pause:
        return list(usual.closing) if _in_channels(usual, tokens) == usual else []
    text = tokenizer.decode(tokens[-_OPENING_TOKENS:]).rstrip()
    shut = next((shut for opening, shut, label in _PAIRS if text.endswith(opening + label.rstrip())), "")
    return tokenizer.encode(f"\n{shut}\n\n" if shut == MARKS[1] else shut)
