"""Renders a conversation so that all of it reaches the model, or refuses it and names what would not."""

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pdecode.errors import PromptError, SettingError, failures_named
from pdecode.options import Options
from pdecode.text.chat.controls import Controls
from pdecode.text.chat.dialect import Dialect, Thoughts, Trace, dialect_of
from pdecode.text.chat.messages import Message, meant_for_the_model
from pdecode.text.chat.repairs import in_the_order_of_their_calls, repaired
from pdecode.text.chat.template import PROBE_TOOL, QUESTION, Template, template_of
from pdecode.text.formats import format_of
from pdecode.text.thoughts import closing_after, opening_after

Fitted = tuple[list[Message], Thoughts]


def render(tokenizer: Any, messages: list[Message], options: Options, controls: Controls, closed: bool = False) -> str:
    """Returns the prompt's text, in which only the template and an assistant's thought spell control tokens.

    A last message of the assistant's is continued, unless the chat is `closed`. Raises `PromptError` if the template
    cannot show all the rest.
    """
    with failures_named(PromptError, "The chat template refused the prompt"):
        template = template_of(tokenizer, options)
        variables = controls.hide(dict(template.variables))
        if options.tools:
            format_of(template)  # which refuses a template that has none
            variables["tools"] = controls.hide([tool.for_template() for tool in options.tools])
        dialect = dialect_of(template)
        fitted, thoughts = fit(messages, dialect)
        text = template.render(dialect.write(fitted, thoughts, controls.hide), options.date, closed, **variables)
        if messages[-1].role == "assistant" or options.thinking is None:
            return text
        if not options.thinking:
            return text + closing_after(tokenizer, text, has_tools=bool(options.tools))
        ignored = _ignores_its_switch(template, dialect.trace(fitted, thoughts))
        return text + (opening_after(tokenizer, template.source, text) if ignored else "")


def fit(messages: list[Message], dialect: Dialect) -> Fitted:
    """Returns the conversation as it is if the template shows each of its texts once, and otherwise a repaired one."""
    for message in messages:
        for name in meant_for_the_model(message.fields):
            if not re.search(rf"\b{re.escape(str(name))}\b", dialect.template.source):
                raise PromptError(
                    f"The chat template makes no use of the {name!r:.60} of message {message.number}, so the model "
                    "would never see it. Move it into the content, or remove it."
                )
    tried: list[tuple[Fitted, Trace]] = []
    for fitted in _candidates(in_the_order_of_their_calls(messages, dialect), dialect):
        tried.append((fitted, dialect.trace(*fitted)))
        if tried[-1][1].is_exact:
            break
    # A text that the template insists on repeating is not lost. The given order of the candidates breaks ties.
    fitted, trace = min(tried, key=lambda x: (not x[1].is_whole, not x[1].output, len(x[1].losses)))
    if not trace.is_whole:
        raise _refusal(*(tried[-1] if not trace.output else (fitted, trace)), dialect.template)
    if PROBE_TOOL not in trace.output and PROBE_TOOL in dialect.template.probe([QUESTION]):
        raise SettingError("The chat template leaves the tools out of a conversation of this shape.")
    return fitted


def _candidates(messages: list[Message], dialect: Dialect) -> Iterator[Fitted]:
    yield messages, Thoughts.AS_GIVEN
    messages = repaired(messages, dialect)
    ways = list(Thoughts) if any(message.thought for message in messages) else [Thoughts.AS_GIVEN]
    yield from ((messages, thoughts) for thoughts in ways)


def _refusal(fitted: Fitted, trace: Trace, template: Template) -> PromptError:
    messages = fitted[0]
    if trace.output:
        message, what, _ = next(loss for loss in trace.losses if not loss.times)
        return PromptError(f"The chat template leaves out {what} of {_named(message)}, so the model would not see it.")
    # Many templates refuse a system message that stands alone, so the search starts after the opening ones.
    start = next((at for at, message in enumerate(messages) if message.role != "system"), 0)
    places: Sequence[int] = range(len(messages) - 1)
    at = bisect.bisect(places, False, min(start, len(places)), key=lambda at: not template.probe(trace.probe[: at + 1]))
    cause = template.objection(trace.probe)
    return PromptError(f"The chat template refused {_named(messages[at])}, {messages[at].text!r:.60}: {cause}.")


def _named(message: Message) -> str:
    return f"message {message.number} (role {message.role!r:.40})" if message.number else "the system message"


def _ignores_its_switch(template: Template, trace: Trace) -> bool:
    """Granite 3.3's template, for one, asks for a thought only where there are no instructions and no tools."""
    off = dict.fromkeys(template.switches, False)
    return bool(off) and template.probe(trace.probe, **off) == trace.output
