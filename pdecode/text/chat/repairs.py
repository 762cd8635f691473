"""Rearranges a conversation that a chat template would not show whole. Each repair probes whether it is needed."""

import itertools
from collections.abc import Callable

from pdecode.text.chat.dialect import Dialect, Thoughts
from pdecode.text.chat.messages import RESULT_ROLES, Call, Message
from pdecode.text.chat.template import PROBE_TOOL

Messages = list[Message]

_SYSTEM, _USER, _ANSWER = (Message(role, "text") for role in ("system", "user", "assistant"))
_CALLS = [Call(PROBE_TOOL, {}, name) for name in ("first", "second")]
_CALL = Message("assistant", calls=(_CALLS[0],))
_RESULTS = [Message("tool", "text", call_id=call.id, name=call.name) for call in _CALLS]


def repaired(messages: Messages, dialect: Dialect) -> Messages:
    for repair in _REPAIRS:
        messages = repair(messages, dialect)
    return messages


def in_the_order_of_their_calls(messages: Messages, dialect: Dialect) -> Messages:
    """Sorts results that came back in another order, where only their order would tell the model which is which."""
    ordered, places = Messages(), dict[str | None, int]()
    for are_results, group in itertools.groupby(messages, lambda message: message.role in RESULT_ROLES):
        run = list(group)
        if not are_results:
            places = {call.id: place for place, call in enumerate(run[-1].calls)}
        ordered += sorted(run, key=lambda result: places.get(result.call_id, len(places))) if are_results else run
    if ordered == messages:
        return messages
    both = [_USER, _CALL.replace(calls=(_CALLS[0], Call("other", {}, _CALLS[1].id)))]
    swapped = [result.replace(name="") for result in _RESULTS]
    outputs = {dialect.template.probe(dialect.write(both + results)) for results in (swapped, swapped[::-1])}
    return messages if len(outputs) > 1 else ordered


def _shows(dialect: Dialect, *messages: Message) -> bool:
    return dialect.trace(messages).is_exact


def _usual_roles(messages: Messages, dialect: Dialect) -> Messages:
    """A developer's message is a system message. A result is a tool's, and is given the id and name of its call."""
    changed, waiting = Messages(), list[Call]()
    for message in messages:
        if message.role in RESULT_ROLES:
            fitting = [call for call in waiting if call.id == message.call_id] or waiting
            if call := next((call for call in fitting if call.name == message.name), next(iter(fitting), None)):
                waiting.remove(call)
                message = message.replace(call_id=call.id, name=message.name or call.name)
            message = message.replace(role="tool")
        elif message.role == "assistant":
            waiting = list(message.calls)
        changed.append(message.replace(role="system") if message.role == "developer" else message)
    return changed


def _names_in_the_text(messages: Messages, dialect: Dialect) -> Messages:
    if _shows(dialect, _SYSTEM.replace(name="A"), _USER.replace(name="B"), _ANSWER.replace(name="C"), _USER):
        return messages
    return [
        x.saying(f"{x.name}: {x.text}" if x.text else "").replace(name="") if x.name and x.role != "tool" else x
        for x in messages
    ]


def _instructions(messages: Messages, dialect: Dialect) -> Messages:
    """The opening ones are joined. One that has no place stays where it is, as the user's."""
    count = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    opening, rest = messages[:count], messages[count:]
    if count > 1 and not _shows(dialect, _SYSTEM, _SYSTEM, _USER):
        opening = [opening[0].saying(*(message.text for message in opening))]
    ending = {"assistant": [_ANSWER], "tool": [_CALL, _RESULTS[0]] * _takes_results(dialect)}.get(messages[-1].role, [])
    if not _shows(dialect, _SYSTEM, _USER, *ending):  # Mistral Nemo's shows it only in a last message of the user's
        opening = list(map(_as_the_users, opening))
    later = _USER, _ANSWER, _SYSTEM, _USER
    if not (_shows(dialect, *later) and _shows(dialect, _SYSTEM, *later)):
        rest = [_as_the_users(message) if message.role == "system" else message for message in rest]
    return opening + rest


def _one_call_a_message(messages: Messages, dialect: Dialect) -> Messages:
    """Each call is then followed by its own result."""
    if _shows(dialect, _USER, _CALL.replace(calls=tuple(_CALLS)), *_RESULTS) or not _takes_results(dialect):
        return messages
    changed, waiting = Messages(), Messages()
    for message in messages:
        if message.role != "tool":
            changed += waiting
            waiting = [Message("assistant", calls=(call,), number=message.number) for call in message.calls[1:]]
            message = message.replace(calls=message.calls[:1])
        elif waiting and changed[-1].role == "tool":
            changed.append(waiting.pop(0))
        while message.role == "tool" and waiting and message.call_id != changed[-1].calls[0].id:
            changed.append(waiting.pop(0))
        changed.append(message)
    return changed + waiting


def _text_before_calls(messages: Messages, dialect: Dialect) -> Messages:
    """What a template would drop beside a call becomes a message of its own. Some drop it only once it is answered."""

    def shows_a_thought(thoughts: Thoughts) -> bool:
        return dialect.trace([_USER, _CALL.replace(thought="text"), _RESULTS[0]], thoughts).is_exact

    exchange = _USER, _CALL.replace(text="text"), _RESULTS[0]
    if not _takes_results(dialect) or _shows(dialect, *exchange, _ANSWER, _USER):
        return messages
    answers = [at for at, message in enumerate(messages) if message.role == "assistant" and not message.calls]
    end = max(answers, default=0) if _shows(dialect, *exchange) else len(messages)
    moves_thoughts, changed = not any(map(shows_a_thought, Thoughts)), Messages()
    for at, message in enumerate(messages):
        if at < end and message.calls and (message.text.strip() or (moves_thoughts and message.thought)):
            changed.append(message.replace(calls=(), thought=message.thought * moves_thoughts))
            message = message.saying().replace(thought=message.thought * (not moves_thoughts), name="")
        changed.append(message)
    return changed


def _results_as_the_users(messages: Messages, dialect: Dialect) -> Messages:
    if _takes_results(dialect):
        return messages

    def told(result: Message) -> Message:
        return _as_the_users(result.saying(f"Result of {result.name or 'the call'}:\n{result.text}").replace(name=""))

    return [told(x) if x.role == "tool" else x for x in messages]


def _the_user_first(messages: Messages, dialect: Dialect) -> Messages:
    """A conversation may open with the assistant's greeting, and then answers an empty message."""
    at = next((at for at, message in enumerate(messages) if message.role != "system"), 0)
    if messages[at].role != "assistant" or _shows(dialect, _ANSWER, _USER):
        return messages
    return [*messages[:at], _as_the_users(Message("user", number=messages[at].number)), *messages[at:]]


def _alternating_turns(messages: Messages, dialect: Dialect) -> Messages:
    """Joins neighbours of one role. Calls and results between the assistant's texts do not part them."""
    if _shows(dialect, _USER, _USER, _ANSWER, _ANSWER, _USER):
        return messages
    spans_calls = not _shows(dialect, _USER, _ANSWER, _CALL, _RESULTS[0], _ANSWER, _USER) and _takes_results(dialect)
    changed, last = list[Message | None](), -1  # `last` is the place of the message that the next one could join
    for message in messages:
        if spans_calls and (message.calls or message.role == "tool"):
            last = last if last >= 0 and (earlier := changed[last]) and earlier.role == "assistant" else -1
            changed.append(message)
            continue
        if last >= 0 and (earlier := changed[last]) and earlier.role == message.role in ("user", "assistant"):
            changed[last], message = None, _joined(earlier, message)
        changed.append(message)
        last = len(changed) - 1
    return [message for message in changed if message]


def _joined(first: Message, second: Message) -> Message:
    thought = "\n\n".join(filter(None, (first.thought, second.thought)))
    both = {"thought": thought, "calls": first.calls + second.calls, "fields": {**first.fields, **second.fields}}
    return second.saying(first.text, second.text).replace(**both, stands_in=first.stands_in and second.stands_in)


def _takes_results(dialect: Dialect) -> bool:
    return _shows(dialect, _USER, _CALL, _RESULTS[0])


def _as_the_users(message: Message) -> Message:
    return message.saying(message.text).replace(role="user", stands_in=True)


_REPAIRS: tuple[Callable[[Messages, Dialect], Messages], ...] = (
    _usual_roles,
    _names_in_the_text,
    _instructions,
    _one_call_a_message,
    _text_before_calls,
    _results_as_the_users,
    _alternating_turns,
    _the_user_first,
)
