"""The forms in which a chat template takes the parts of a message, and what it loses of a conversation.

A conversation is traced by rendering a copy in which each text is a marker, and counting the markers in the output.
"""

import enum
import functools
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from pdecode.text.chat.messages import RESULT_ROLES, THOUGHT_FIELDS, Call, Message
from pdecode.text.chat.template import PROBE_TOOL, QUESTION, Chat, Template
from pdecode.text.formats import written_calls
from pdecode.text.thoughts import MARKS, written_thought

Hide = Callable[[Any, Collection[str]], Any]  # keeps text from becoming control tokens, but for some marks

_MARKER = re.compile(r"pdecode\d+x")
_A, _B = "pdecode1x", "pdecode2x"
_ID = "call00001"  # nine letters and digits


class Thoughts(enum.Enum):
    """The ways to pass a thought to a template, the best first."""

    AS_GIVEN = enum.auto()
    IN_EVERY_FIELD = enum.auto()
    IN_MARKS = enum.auto()  # at the start of the text, as the model wrote it
    AS_TEXT = enum.auto()


class Loss(NamedTuple):
    message: Message
    what: str
    times: int  # that the template shows it


class Trace(NamedTuple):
    probe: Chat
    output: str  # empty if the template refused the probe
    losses: list[Loss]

    @property
    def is_exact(self) -> bool:
        return bool(self.output) and not self.losses

    @property
    def is_whole(self) -> bool:
        """Whether it shows everything, though perhaps more than once."""
        return bool(self.output) and all(loss.times for loss in self.losses)


def short_id(source: Any) -> str:
    return hashlib.sha256(ascii(source).encode()).hexdigest()[: len(_ID)]


class Dialect:
    def __init__(self, template: Template) -> None:
        self.template = template

    def write(
        self, messages: Sequence[Message], thoughts: Thoughts = Thoughts.AS_GIVEN, hide: Hide = lambda value, _: value
    ) -> Chat:
        """Returns the messages as the template takes them. It drops old thoughts that it cannot pass in a field."""
        turn = _start_of_the_turn(messages)
        in_a_field = thoughts in (Thoughts.AS_GIVEN, Thoughts.IN_EVERY_FIELD)
        kept = (x if in_a_field or at >= turn else x.replace(thought="") for at, x in enumerate(messages))
        return [self._written(message, thoughts, hide) for message in kept]

    def _written(self, message: Message, thoughts: Thoughts, hide: Hide) -> dict[str, Any]:
        marks = MARKS if message.role == "assistant" else ()
        written = hide({**message.fields, "role": message.role, **({"name": message.name} if message.name else {})}, ())
        if message.role in RESULT_ROLES:
            written["tool_call_id"] = hide(self._id(message.call_id or "call"), ())
        if message.is_json and self._takes_as_a_result(type(value := json.loads(message.text))):
            return written | {"content": hide(value, ())}

        pieces = message.parts if message.parts and self._takes_parts(message.role) else None
        parts, in_parts = hide(list(pieces or [message.text]), marks), pieces or self._needs_parts
        if thought := hide(message.thought, ()):
            if thoughts is Thoughts.AS_GIVEN:
                written |= dict.fromkeys((*THOUGHT_FIELDS[:2], message.thought_field), thought)
            elif thoughts is Thoughts.IN_EVERY_FIELD:
                written |= dict.fromkeys((*THOUGHT_FIELDS, "thought"), thought)
            elif thoughts is Thoughts.IN_MARKS:
                parts[0] = written_thought(self.template.tokenizer, self.template.source, thought) + parts[0]
            else:
                parts[0] = f"{thought}\n\n{parts[0]}".rstrip("\n")
        if message.calls and self._shown_arguments:
            written["tool_calls"] = hide([self._call(call) for call in message.calls], ())
        elif message.calls:
            calls = [(hide(call.name, ()), hide(call.arguments, ())) for call in message.calls]
            parts[-1] += "\n" * (parts[-1][-1:] not in ("", "\n")) + written_calls(self.template, calls)
        return written | {"content": [{"type": "text", "text": part} for part in parts] if in_parts else parts[0]}

    def _call(self, call: Call) -> dict[str, Any]:
        arguments: Any = call.arguments
        if dict not in self._shown_arguments:
            arguments = call.as_text or json.dumps(call.arguments, ensure_ascii=False)
        elif call.as_text and str in self._shown_arguments:
            arguments = call.as_text
        return {"id": self._id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _id(self, given: str) -> str:
        return given if re.fullmatch("[a-zA-Z0-9]{9}", given) or not self._needs_short_ids else short_id(given)

    def _exchange(self, arguments: Any = None, result: Any = "done", call_id: str = _ID) -> str:
        """Renders a question, a call and its result."""
        if arguments is None:
            arguments = {"key": "value"} if dict in self._shown_arguments else '{"key": "value"}'
        call = {"id": call_id, "type": "function", "function": {"name": PROBE_TOOL, "arguments": arguments}}
        answer = {"role": "tool", "tool_call_id": call_id, "name": PROBE_TOOL, "content": result}
        return self.template.probe([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, answer])

    @functools.cached_property
    def _shown_arguments(self) -> set[type]:
        """The types in which it takes a call's arguments. It takes text only if that comes out as a dict would."""
        as_dict, as_text = self._exchange({"key": _A}), self._exchange(text := json.dumps({"key": _A}))
        if _A in as_dict and f"{{'key': '{_A}'}}" not in as_dict:
            return {dict, str} if as_text == as_dict else {dict}
        return {str} if text in as_text else set()

    @functools.cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's models know no others, and most of their templates refuse them."""
        return "[TOOL_CALLS]" in self.template.source or (bool(self._exchange()) and not self._exchange(call_id="call"))

    def _takes_as_a_result(self, kind: type) -> bool:
        """Returns whether it encodes such a value itself. It would then put quotes around JSON that came as text."""
        record = {"text": _A, "page": _B}
        if kind is dict:
            output = self._exchange(result=record)
            return _A in output and _B in output and repr(record) not in output
        item, output = json.dumps(record).replace(" ", ""), "".join(self._exchange(result=[record] * 2).split())
        return kind is not type(None) and output.count(item) == 2 and 2 * item not in output

    @functools.cached_property
    def _needs_parts(self) -> bool:
        return QUESTION["content"] not in self.template.probe([QUESTION]) and self._takes_parts("user")

    def _takes_parts(self, role: str) -> bool:
        """A template that prints the list itself does not take it."""

        def said(own: str, *texts: str) -> dict[str, Any]:
            return {"role": own, "content": [{"type": "text", "text": text} for text in texts]}

        message = said(role, _A, _B)
        if role in RESULT_ROLES:
            output = self._exchange(result=message["content"])
        elif role == "user":
            output = self.template.probe([message])
        else:
            question = said("user", "Hello") if self._needs_parts else QUESTION
            output = self.template.probe([*[question] * (role == "assistant"), message, question])
        return _A in output and "text" not in output.partition(_A)[2].partition(_B)[0] and _B in output

    def trace(self, messages: Sequence[Message], thoughts: Thoughts = Thoughts.AS_GIVEN) -> Trace:
        """Finds what the template would leave out of these messages, or repeat. Earlier turns' thoughts may go."""
        numbers, wanted, ids = itertools.count(1), dict[str, tuple[Message, str]](), dict[str | None, str]()

        def marked(message: Message, is_old: bool) -> Message:
            def marker(text: str, what: str | None) -> str:
                own = f"pdecode{next(numbers)}x" if text.strip() else ""
                if own and what:
                    wanted[own] = message, f"{what}, {text!r:.60}," if what == "the text" else what
                return own

            def call_id(given: str | None) -> str:
                return ids.setdefault(given, f"call{len(ids):05}")

            def call(given: Call) -> Call:
                arguments = {"key": marker(given.name, f"the call of {given.name:.60}")}
                return Call(PROBE_TOOL, arguments, call_id(given.id), given.as_text and json.dumps(arguments))

            parts = tuple(marker(part, "the text") for part in message.parts or [message.text])
            is_a_result = message.role in RESULT_ROLES
            return message.replace(
                text=json.dumps({"key": parts[0]}) if message.is_json else "".join(parts),
                parts=message.parts and parts,
                thought=marker(message.thought, None if is_old else "the thought"),
                calls=tuple(map(call, message.calls)),
                call_id=call_id(message.call_id or "call") if is_a_result else None,
                name=message.name and (PROBE_TOOL if is_a_result else marker(message.name, "the name")),
            )

        turn = _start_of_the_turn(messages)
        probe = self.write([marked(message, at < turn) for at, message in enumerate(messages)], thoughts)
        output = self.template.probe(probe)
        counts = Counter(_MARKER.findall(output))
        return Trace(probe, output, [Loss(*place, counts[x]) for x, place in wanted.items() if counts[x] != 1])


def _start_of_the_turn(messages: Sequence[Message]) -> int:
    """Returns the place after the last message that the user wrote."""
    return max((at + 1 for at, x in enumerate(messages) if x.role == "user" and not x.stands_in), default=0)


dialect_of = functools.lru_cache(maxsize=16)(Dialect)
