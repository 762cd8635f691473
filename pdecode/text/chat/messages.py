"""Reads chat messages, as any client writes them, into one form that depends on no template."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdecode.checks import plain
from pdecode.errors import PromptError, failures_named

THOUGHT_FIELDS = "reasoning_content", "thinking", "reasoning"
RESULT_ROLES = "tool", "function", "ipython"
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their keys
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file"}
_READ_HERE = {"role", "content", "name", "refusal", "tool_calls", "function_call", "tool_call_id", *THOUGHT_FIELDS}
# What clients and logs keep about a message or a part. None of it is meant for the model.
_BOOKKEEPING = {"id", "type", "index", "status", "weight", "timestamp", "created_at", "metadata", "annotations"}
_BOOKKEEPING |= {"cache_control", "signature", "finish_reason", "parsed", "provider_specific_fields"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str
    as_text: str | None = None  # the arguments, if they came as JSON text


@dataclass(frozen=True)
class Message:
    role: str
    text: str = ""
    parts: tuple[str, ...] | None = None  # the pieces of `text`, if it came as a list of content parts
    is_json: bool = False  # whether `text` is the JSON of a tool's result that came as a value
    thought: str = ""
    thought_field: str = THOUGHT_FIELDS[0]
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a result answers
    name: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)  # any others, which a template may know
    number: int = 0  # its place in the conversation as it was given, from 1
    stands_in: bool = False  # whether it was given the user's role because the template lacks its own

    def replace(self, **changes: Any) -> "Message":
        return dataclasses.replace(self, **changes)

    def saying(self, *texts: str) -> "Message":
        """Returns the message with these paragraphs as its text."""
        return self.replace(text="\n\n".join(filter(None, texts)), parts=None, is_json=False)


def is_message(value: Any) -> bool:
    """A message is a mapping, or an object such as those of OpenAI's client."""
    return isinstance(value, Mapping | Message) or (hasattr(value, "role") and _is_record(value))


def is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(map(is_message, prompt))


def read_messages(given: Sequence[Any], first: int = 1) -> list[Message]:
    """Checks a conversation. Raises `PromptError` for what no text model can take, naming the message."""
    messages = []
    for number, message in enumerate(given, first):
        with failures_named(PromptError, f"Message {number} cannot be read"):
            messages.append(message if isinstance(message, Message) else _message(as_data(message), number))
    return messages


def holds_text(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(holds_text, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and bool(value.strip())


def meant_for_the_model(fields: Mapping[str, Any]) -> list[str]:
    return [name for name, value in fields.items() if name not in _BOOKKEEPING and holds_text(value)]


def _is_record(value: Any) -> bool:
    return not isinstance(value, type) and (hasattr(value, "model_dump") or dataclasses.is_dataclass(value))


def as_data(value: Any) -> Any:
    """Returns a copy made of dicts, lists and Python's own scalars."""
    if _is_record(value):
        value = value.model_dump(mode="json") if hasattr(value, "model_dump") else dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    value = value if isinstance(value, list | tuple) else plain(value)
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def _message(given: dict[str, Any], number: int) -> Message:
    if not isinstance(role := given.get("role"), str):
        raise PromptError(f"Message {number} needs a 'role', as text.")
    fields = {key: value for key, value in given.items() if key not in _READ_HERE and value is not None}
    _check_is_no_media([key for key, value in fields.items() if value], number)
    thought_field = next((key for key in THOUGHT_FIELDS if given.get(key)), THOUGHT_FIELDS[0])
    thoughts = [*dict.fromkeys(_text(given, key, number) for key in THOUGHT_FIELDS)]
    calls = given.get("tool_calls") or [*filter(None, [given.get("function_call")])]
    if not isinstance(calls, list):
        raise PromptError(f"The tool_calls of message {number} must be a list.")
    message = Message(
        role,
        thought_field=thought_field,
        calls=tuple(_call(call, number) for call in calls),
        call_id=None if given.get("tool_call_id") is None else str(given["tool_call_id"]),
        name=_text(given, "name", number),
        fields=fields,
        number=number,
    )

    content = given.get("content")
    if isinstance(content, str):
        message = message.replace(text=content)
    elif role in RESULT_ROLES and "content" in given and not _are_parts(content):
        with failures_named(PromptError, f"The tool's result in message {number} is not text or JSON"):
            message = message.replace(text=json.dumps(content, ensure_ascii=False), is_json=True)
    elif isinstance(content, list):
        thoughts += [_thought_in(part) for part in content if _is_a_thought(part)]
        parts = tuple(_text_of_a_part(part, number) for part in content if not _is_a_thought(part))
        message = message.replace(text="".join(parts), parts=parts or None)
    elif content is not None or not (calls or any(thoughts) or given.get("refusal")):
        raise PromptError(f"Message {number} needs a 'content': text, or a list of text parts.")
    if refusal := _text(given, "refusal", number):
        message = message.saying(message.text, refusal)
    message = message.replace(thought="\n\n".join(filter(None, thoughts)))
    if role != "assistant" and (message.calls or message.thought):
        raise PromptError(f"Message {number} holds a thought or a tool call, which only the assistant's can.")
    return message


def _text(given: dict[str, Any], key: str, number: int) -> str:
    if not isinstance(value := given.get(key) or "", str):
        raise PromptError(f"The {key!r} of message {number} must be text.")
    return value


def _call(given: Any, number: int) -> Call:
    try:
        function = given.get("function") or given
        name, arguments = function["name"], function.get("arguments") or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (AttributeError, KeyError, ValueError, RecursionError):
        name = parsed = None
    if not isinstance(name, str) or not isinstance(parsed, dict):
        raise PromptError(f"A tool call in message {number} needs a name, and arguments that are a JSON object.")
    return Call(name, parsed, str(given.get("id") or "call"), arguments if isinstance(arguments, str) else None)


def _are_parts(result: Any) -> bool:
    """Tells a tool's content parts from its records, which may happen to have a `text` or a `type`."""

    def is_a_part(item: Any) -> bool:
        if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
            return False
        keys = {key for key, value in item.items() if value is not None} - {"type", "annotations", "cache_control"}
        if kind in _TEXT_PARTS:
            return keys == {_TEXT_PARTS[kind]} and isinstance(item[_TEXT_PARTS[kind]], str)
        return _medium(kind) is not None and not keys.isdisjoint({kind, "source", "data"})

    return isinstance(result, list) and bool(result) and all(map(is_a_part, result))


def _is_a_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _thought_in(part: dict[str, Any]) -> str:
    """Mistral's client nests text parts in it."""
    thought = part.get(part["type"]) or part.get("text") or ""
    return "".join([thought] if isinstance(thought, str) else (inner["text"] for inner in thought))


def _text_of_a_part(part: Any, number: int) -> str:
    if isinstance(part, str):
        return part
    part = part if isinstance(part, dict) else {"type": type(part).__name__}
    kind = part.get("type") or "text"
    _check_is_no_media([kind, *(key for key, value in part.items() if value)], number)
    if kind not in _TEXT_PARTS or not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise PromptError(f"Message {number} has a part of type {kind!r:.40} that holds no text that pdecode can read.")
    if others := meant_for_the_model({key: value for key, value in part.items() if key != _TEXT_PARTS[kind]}):
        raise PromptError(f"A part of message {number} has a field {others[0]!r:.40}, which the model would not see.")
    return text


def _medium(name: Any) -> str | None:
    """Takes names such as `image_url`, `input_audio` and `images`."""
    return _MEDIA.get(str(name).removeprefix("input_").removesuffix("_url").removesuffix("s"))


def _check_is_no_media(names: list[Any], number: int) -> None:
    if medium := next(filter(None, map(_medium, names)), None):
        raise PromptError(f"Message {number} holds {medium}, and pdecode reads only text.")
