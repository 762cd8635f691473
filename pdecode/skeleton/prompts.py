"""The default prompts. They show no example, since a model that follows one writes thinner points than it would alone.

A point's prompt goes on from the outline's conversation, which is cached by then. It does not name the point, since
the answer is prefilled with its title; so that title is all that each point has to prefill for itself.
"""

from collections.abc import Sequence

Conversation = Sequence[tuple[str, str]]  # roles and texts, which may name {question}, {outline} and so on

_OUTLINE = (
    "{question}\n\nList {points} different points that a thorough answer would make. Give only a short heading for "
    "each, of two to five words. No two may be about the same thing. If one needs the text of earlier ones, end its "
    "heading with their numbers, as in (after 1, 2)."
)
_EXPAND = (
    "Now answer my question in detail: {question}\n\nFor each point, write three sentences: say what it is, say why it "
    "matters, and give a specific example. Do not repeat what belongs to another point."
)

OUTLINE_PROMPT: Conversation = (("user", _OUTLINE),)
POINT_PROMPT: Conversation = (*OUTLINE_PROMPT, ("assistant", "{outline}"), ("user", _EXPAND))
