"""Reads the input of `/v1/responses`, which is a list of items, as chat messages."""

from collections.abc import Mapping
from typing import Any

from pdecode.errors import PromptError, failures_named

Message = dict[str, Any]


def messages_of(instructions: str | None, given: Any) -> list[Message]:
    """A thought, a text and calls that follow each other become one message of the assistant's."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not items or not all(isinstance(item, Mapping) for item in items):
        raise PromptError("The body needs an input: a string, or a list of items.")
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate(items, 1):
        with failures_named(PromptError, f"Item {number} of the input cannot be read"):
            _add(messages, item, number)
    return messages


def _add(messages: list[Message], item: Mapping[str, Any], number: int) -> None:
    match item.get("type") or "message":
        case "message" if item.get("role") == "assistant":
            _turn(messages, without=("content", "tool_calls"))["content"] = _without_scores(item.get("content"))
        case "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        case "reasoning":
            if thought := "\n\n".join(part["text"] for part in item.get("content") or item.get("summary") or ()):
                messages.append({"role": "assistant", "reasoning_content": thought})
        case "function_call":
            call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
            _turn(messages).setdefault("tool_calls", []).append(call)
        case "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        case kind:
            raise PromptError(f"Item {number} of the input has the type {kind!r:.40}, which is not supported.")


def _turn(messages: list[Message], without: tuple[str, ...] = ()) -> Message:
    """Returns the assistant's last message if it is `without` these fields, and otherwise adds a new one."""
    if not messages or messages[-1]["role"] != "assistant" or not messages[-1].keys().isdisjoint(without):
        messages.append({"role": "assistant"})
    return messages[-1]


def _without_scores(content: Any) -> Any:
    """Clients send an earlier output back as they got it, with what they have parsed from it."""
    if not isinstance(content, list):
        return content
    added = "logprobs", "parsed"
    return [
        {k: v for k, v in part.items() if k not in added} if isinstance(part, Mapping) else part for part in content
    ]
