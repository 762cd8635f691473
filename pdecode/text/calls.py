"""Tool calls as text: which format a chat template has, calls in a result, and calls that are passed back."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pdecode.errors import PromptError, SettingError
from pdecode.grammar import Thought
from pdecode.options import Options
from pdecode.text.results import ToolCall
from pdecode.text.stops import Stops
from pdecode.text.templates import names_in, template_of
from pdecode.tokenizer import frozen

if TYPE_CHECKING:
    from pdecode.grammar.call_formats import Format
    from pdecode.grammar.calls import Calls

_SIGNS = {  # of each format, in a template
    "Harmony": ("<|channel|>", "functions."),
    "Tagged": ("<tool_call>", "<function=", "<parameter="),
    "Hermes": ("<tool_call>", "arguments"),
    "Mistral": ("[TOOL_CALLS]", "[ARGS]"),
    "Listed": ("[TOOL_CALLS]",),
    "Granite": ("<|tool_call|>",),
    "Llama": ("<|start_header_id|>", "parameters"),
}


def format_of(tokenizer: Any, options: Options) -> "type[Format]":
    from pdecode.grammar import call_formats

    template = template_of(tokenizer, options)
    if "tools" not in names_in(template):
        raise SettingError("This model's chat template has no tools, so it cannot be given any.")
    for name, signs in _SIGNS.items():
        if all(sign in template for sign in signs) and "<arg_key>" not in template:
            return getattr(call_formats, name)
    raise SettingError(
        "This model's format for tool calls is not one of Qwen's, Llama 3's, Mistral's, Granite's or gpt-oss's. "
        "template_args={'tools': ...} still shows it the tools, and leaves its calls in the text."
    )


def calls_for(tokenizer: Any, options: Options, thought: Thought | None) -> "Calls":
    kind: Any = format_of(tokenizer, options)
    if kind.__name__ == "Harmony" and not (thought and thought.header):
        raise PromptError("With this model's tools, the last message cannot be the assistant's.")
    settings = (
        tuple(options.tools or ()),
        options.tool_choice,
        options.parallel_tool_calls,
        options.thinking is not False,
    )
    return _calls(frozen(tokenizer), kind, *settings)


@functools.lru_cache(maxsize=16)
def _calls(*settings: Any) -> "Calls":
    from pdecode.grammar.calls import Calls

    return Calls(*settings)


def tool_calls(calls: "Calls", text: bytes, prompt: list[int]) -> tuple[list[ToolCall], list[str]]:
    """Returns the whole calls that fit their tools' schemas, and a note on each whole call that does not."""
    sound, faults = [], []
    for at, (name, arguments) in enumerate(calls.read(text)):
        if fault := calls.fault_of(name, arguments):
            faults.append(f"A call of {name} is left out. {fault} It had {json.dumps(arguments):.400}.")
        else:
            sound.append(ToolCall(name, arguments, _short_id([prompt, text, at])))
    return sound, faults


def _short_id(source: Any) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return hashlib.sha256(ascii(source).encode()).hexdigest()[:9]


class BeforeCalls:
    """Lets through the text that precedes the first call, without the space at its end."""

    def __init__(self, form: "Format") -> None:
        self._form, self._openings, self._space = form, Stops(form.openings), ""
        self._is_text = False  # for certain, where a call can only stand at the start

    def add(self, text: str) -> str:
        self._is_text |= (
            self._form.at_the_start and not self._openings.found and text.lstrip()[:1] not in ("", *self._form.openings)
        )
        text = self._space + (text if self._is_text else self._openings.add(text))
        self._space = text[len(text.rstrip()) :]
        return text.rstrip()

    def flush(self) -> str:
        return "" if self._openings.found else self._space + self._openings.flush()


def with_calls_as_templates_want(message: Mapping[str, Any], number: int, short_ids: bool) -> dict[str, Any]:
    """Arguments are a dict, and calls and results have ids."""

    def named(given: Any) -> Any:
        return _short_id(given) if short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", str(given)) else given

    def call(given: Any) -> dict[str, Any]:
        given = dataclasses.asdict(given) if isinstance(given, ToolCall) else given
        given = given.model_dump() if hasattr(given, "model_dump") else given
        try:
            function = given.get("function", given)
            name, arguments = function["name"], function.get("arguments") or {}
            function = {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
        except (AttributeError, KeyError, ValueError, RecursionError):
            raise PromptError(f"A tool call in message {number} needs a name, and arguments that are JSON.") from None
        return {"id": named(given.get("id") or "call"), "type": "function", "function": function}

    changed = {key: value for key, value in message.items() if key != "tool_calls"}
    if not isinstance(calls := message.get("tool_calls") or [], list | tuple):
        raise PromptError(f"The tool_calls of message {number} must be a list.")
    if message.get("role") == "tool":
        changed["tool_call_id"] = named(message.get("tool_call_id") or "call")
    return changed | ({"tool_calls": list(map(call, calls))} if calls else {})
