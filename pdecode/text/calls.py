"""Tool calls in an output: the constraint for a request's turn, and the text that precedes its calls."""

import functools
from typing import TYPE_CHECKING, Any

from pdecode.errors import PromptError
from pdecode.grammar import Thought
from pdecode.options import Options
from pdecode.text.chat.dialect import short_id
from pdecode.text.chat.template import template_of
from pdecode.text.formats import format_of
from pdecode.text.results import ToolCall
from pdecode.text.stops import Stops
from pdecode.tokenizer import frozen
from pdecode.tools import offered_tools

if TYPE_CHECKING:
    from pdecode.grammar.calls.constraint import Calls


def calls_for(tokenizer: Any, options: Options, thought: Thought | None) -> "Calls":
    from pdecode.grammar.calls.constraint import Turn
    from pdecode.grammar.calls.formats import Harmony

    kind: Any = format_of(template_of(tokenizer, options))
    if kind is Harmony and not (thought and thought.header):
        raise PromptError("With this model's tools, the last message cannot be the assistant's.")
    tools, mode = offered_tools(options.tool_choice, tuple(options.tools or ()))
    parallel = options.parallel_tool_calls and mode != "named"
    turn = Turn(tools, mode in ("required", "named"), parallel, options.thinking is not False, options.constraint)
    return _calls(frozen(tokenizer), kind, turn)


@functools.lru_cache(maxsize=16)
def _calls(*settings: Any) -> "Calls":
    from pdecode.grammar.calls.constraint import Calls

    return Calls(*settings)


def tool_calls(calls: "Calls", text: bytes, whole: bool, prompt: list[int]) -> tuple[list[ToolCall], list[str]]:
    """Returns what `Calls.read` does, with an id for each call. Later text does not change an id."""
    sound, faults = calls.read(text, whole)
    return [ToolCall(*call, short_id([prompt, sound[: at + 1]])) for at, call in enumerate(sound)], faults


class BeforeCalls:
    """Lets through the text that precedes the first call, without the space at its end."""

    def __init__(self, calls: "Calls") -> None:
        self._calls, self._openings, self._space = calls, Stops(calls.openings), ""
        self.is_text = False  # for certain, where a call can only stand at the start

    def add(self, text: str) -> str:
        if not self.is_text:
            text = self._openings.add(text)
            if self._calls.at_the_start and text.strip():
                self.is_text, text = True, text + self._openings.flush()
        text = self._space + text
        self._space = text[len(text.rstrip()) :]
        return text.rstrip()

    def flush(self) -> str:
        return "" if self._openings.found else self._space + self._openings.flush()
