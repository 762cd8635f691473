"""The settings of a skeleton."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from pdecode.checks import check_choice, check_integer, plain
from pdecode.errors import SettingError, failures_named
from pdecode.skeleton.prompts import OUTLINE_PROMPT, POINT_PROMPT, Conversation
from pdecode.skeleton.router import suits_skeleton


@dataclass(frozen=True)
class Skeleton:
    """Skeleton-of-Thought (arXiv 2307.15337): the model writes an outline, and expands its points side by side.

    Attributes:
        router: Which questions get a skeleton. "auto" uses a few regular expressions, and passes only English ones.
            "model" asks the model what kind of request it is, in any language, in one pass over the question's first
            and last 500 characters. "always" takes all. A function is your own test of the question.
        max_points: The most points. The outline is asked for one for every 64 of `max_new_tokens`, and for at least
            five.
        point_tokens: The most tokens of one point. `max_new_tokens` bounds the whole answer, and is shared equally.
        constrain_outline: Holds the outline to a numbered list of titles without colons, long dashes or lone hyphens,
            which end at a full stop, and to at least five if `max_points` allows. The parser also reads free-form ones.
        outline_prompt: A string, or a conversation of (role, text) pairs that ends with the user's. It names
            {question}, and may name {points}, the most that are wanted.
        point_prompt: Likewise, and it may also name {outline}, {number} and {point}. What differs between points should
            come last, since the rest is stored once.

    Raises:
        SettingError: A value is out of range, or a prompt does not name {question}.
    """

    router: str | Callable[[str], bool] = "auto"
    max_points: int = 10
    point_tokens: int = 96
    constrain_outline: bool = True
    outline_prompt: str | Conversation = field(default=OUTLINE_PROMPT, repr=False)
    point_prompt: str | Conversation = field(default=POINT_PROMPT, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        if not callable(self.router):
            check_choice("router", self.router, ("always", "auto", "model"))
        check_integer("max_points", self.max_points, 2, 64)
        check_integer("point_tokens", self.point_tokens, 1)
        for name in ("outline_prompt", "point_prompt"):
            turns = getattr(self, name)
            wanted = f"{name} must be text, or (role, text) pairs, that name {{question}}"
            with failures_named(SettingError, wanted):
                turns = (("user", turns),) if isinstance(turns, str) else tuple((role, text) for role, text in turns)
                if "{question}" not in "\n".join(text for _, text in turns):
                    raise SettingError(f"{wanted}.")
            object.__setattr__(self, name, turns)

    def routes(self, question: str) -> bool:
        """Whether it may get a skeleton, as far as is known without the model."""
        if callable(self.router):
            return bool(self.router(question))
        return self.router != "auto" or suits_skeleton(question)


def fill(prompt: str | Conversation, **values: object) -> list[dict[str, str]]:
    """Returns the prompt's messages. Names are replaced in one sweep, so braces in a question stay text."""
    assert not isinstance(prompt, str)

    def replace(match: re.Match[str]) -> str:
        return str(values.get(match[1], match[0]))

    return [{"role": role, "content": re.sub(r"\{(\w+)\}", replace, text)} for role, text in prompt]
