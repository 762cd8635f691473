"""Which marks a model puts around its thought, and where a prompt leaves it: before that, inside it, or past it."""

import functools
import itertools
import re
from typing import Any, NamedTuple

from pdecode.grammar.thought import Thought, mark_at
from pdecode.tokenizer import FrozenTokenizer, frozen


class _Marks(NamedTuple):
    opening: str
    closing: str
    label: str = ""
    space: str = ""  # that templates put inside the marks, and twice after them


_PAIRS = (
    _Marks("<think>", "</think>", space="\n"),
    _Marks("[THINK]", "[/THINK]"),
    _Marks("<|channel>", "<channel|>", label="thought\n"),
)
MARKS = tuple(mark for pair in _PAIRS for mark in pair[:2])
_HARMONY = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
_ANSWER_TAGS = "<response>", "</response>"  # Granite 3.3's
_RUNNING_TEXT = re.compile(r"""([\w,] +|["'`(])\Z""")  # what precedes a mark that is only mentioned


def _marks_of(tokenizer: FrozenTokenizer, template: str) -> _Marks | None:
    """Returns the pair that the tokenizer has as tokens, or else the one that the chat template spells."""
    as_tokens = (pair for pair in _PAIRS if tokenizer.added_ids.keys() >= set(pair[:2]))
    as_text = (pair for pair in _PAIRS if pair.opening in template or pair.closing in template)
    return next(itertools.chain(as_tokens, as_text), None)


@functools.lru_cache(maxsize=4)
def usual_thought(tokenizer: FrozenTokenizer, template: str) -> Thought | None:
    """Returns the thought at the start of a turn. With Harmony's channels, all before the final one is thought."""
    added = tokenizer.added_ids
    if added.keys() >= set(_HARMONY):
        channel, message, end, start = map(mark_at, range(len(_HARMONY)))
        tokens, pause = tuple(added[mark] for mark in _HARMONY), f"{end}{start}assistant"
        return Thought(channel, f"{channel}final{message}", tokens, opened=True, pause=pause, header=True)
    if (pair := _marks_of(tokenizer, template)) is None:
        return None
    single = [mark for mark in pair[:2] if mark in added]
    opening, closing = (mark_at(single.index(mark)) if mark in single else mark for mark in pair[:2])
    tags = _ANSWER_TAGS if "".join(_ANSWER_TAGS) in template else None
    return Thought(opening, closing, tuple(added[mark] for mark in single), label=pair.label, answer_tags=tags)


def spelled(tokenizer: FrozenTokenizer, thought: Thought, tokens: list[int]) -> str:
    """Returns the text of some tokens, with the thought's marks as `Thought.read` takes them."""
    runs = itertools.groupby(tokens, thought.tokens.__contains__)
    return "".join("".join(map(thought.mark_of, run)) if marks else tokenizer.decode(list(run)) for marks, run in runs)


def find_thought(tokenizer: FrozenTokenizer, usual: Thought, tokens: list[int], kind: str) -> Thought | None:
    """Returns the thought that a prompt leaves open, `usual` if one may begin, or None if the prompt is past it.

    The `kind` of the prompt is "raw", "question", or "continued" if it ends inside the assistant's message.
    """
    if usual.pause:
        return _in_channels(tokenizer, usual, tokens)
    ends_a_turn = (at for at in reversed(range(len(tokens))) if tokens[at] in tokenizer.special)
    start = next((at + 1 for at in ends_a_turn if tokens[at] not in usual.tokens), 0)
    text = spelled(tokenizer, usual, tokens[start:])
    at, mark = max((text.rfind(mark), mark) for mark in (usual.opening, usual.closing))
    if at < 0:
        return usual
    after = text[at + len(mark) :]
    begun = bool(after.removeprefix(usual.label).strip())
    if mark == usual.closing:
        return usual if begun and kind != "continued" else None
    if begun and (kind == "question" or (kind == "raw" and _RUNNING_TEXT.search(text, max(at - 80, 0), at))):
        return usual
    return usual._replace(opened=True, begun=begun, label="" if after else usual.label)


def _in_channels(tokenizer: FrozenTokenizer, usual: Thought, tokens: list[int]) -> Thought | None:
    *_, before, last = -1, -1, *(at for at, token in enumerate(tokens) if token in usual.tokens)
    if last < 0:
        return None
    if usual.mark_of(tokens[last]) != usual.closing[-1]:
        return usual
    header = spelled(tokenizer, usual, tokens[before:last])
    is_an_aside = header.startswith(usual.opening) and not header.startswith(usual.closing[:-1])
    return usual._replace(header=False, begun=last < len(tokens) - 1) if is_an_aside else None


def closing_after(tokenizer: Any, prompt: str, has_tools: bool) -> str:
    """Returns what ends a thought that a template has just opened. With channels, a call precedes the final one."""
    if frozen(tokenizer).added_ids.keys() >= set(_HARMONY):
        return "" if has_tools or _HARMONY[-1] not in prompt else f"{_HARMONY[0]}final{_HARMONY[1]}"
    for opening, closing, label, space in _PAIRS:
        if prompt.rstrip().endswith((opening, opening + label.rstrip())):
            return space + closing + 2 * space
    return ""


def opening_after(tokenizer: Any, template: str, prompt: str) -> str:
    """Returns what opens a thought, unless the template has just opened one."""
    pair = _marks_of(frozen(tokenizer), template)
    return pair.opening + pair.label if pair and not closing_after(tokenizer, prompt, False) else ""


def written_thought(tokenizer: Any, template: str, thought: str) -> str:
    """Returns a thought in the model's marks, or as a paragraph if it has none."""
    if (pair := _marks_of(frozen(tokenizer), template)) is None:
        return f"{thought}\n\n"
    return f"{pair.opening}{pair.label}{pair.space}{thought}{pair.space}{pair.closing}{2 * pair.space}"
