"""Renders a conversation with the model's chat template."""

import functools
import json
import string
from datetime import datetime
from typing import Any

from pdecode.errors import PromptError, SettingError, failures_named
from pdecode.options import Options
from pdecode.text.calls import format_of
from pdecode.text.controls import Controls
from pdecode.text.templates import names_in, template_of
from pdecode.text.thoughts import MARKS

_READING_MATTER = "documents", "tools"  # the arguments that transformers defines for every template
_DATE_CODES = [*(f"%{letter}" for letter in string.ascii_letters), *(f"%-{letter}" for letter in "dmHIMSj")]


def render(tokenizer: Any, messages: list[dict[str, Any]], options: Options, controls: Controls) -> str:
    """A last assistant message is continued. Only the template, and an assistant's thought, spell control tokens."""
    if options.thinking and "think" not in str(tokenizer.chat_template).lower():
        raise SettingError("thinking=True has no effect: this model's chat template has no thinking mode.")
    continued = messages[-1]["role"] == "assistant"
    form = format_of(tokenizer, options)(str) if options.tools else None
    with failures_named(PromptError, "The chat template refused the prompt"):
        hidden = [controls.hide(message) for message in messages]
        for message, copy in zip(messages, hidden):
            if message["role"] == "assistant":
                copy["content"] = controls.hide(message["content"], keep=MARKS)
            if form and "tool_calls" in copy and "tool_calls" not in template_of(tokenizer, options):
                calls = [(call["function"]["name"], call["function"]["arguments"]) for call in copy.pop("tool_calls")]
                copy["content"] = f"{copy['content']}\n{form.written(calls)}".lstrip("\n")
        given = (options.template_args or {}).items()
        arguments = {name: value if name == "chat_template" else controls.hide(value) for name, value in given}
        arguments |= {"tools": controls.hide([tool.for_template() for tool in options.tools])} if options.tools else {}
        arguments |= {} if options.thinking is None else {"enable_thinking": options.thinking}
        if options.date and "strftime_now" in names_in(template := template_of(tokenizer, options)):
            arguments["chat_template"] = _stopped_clock(options.date) + template
        return tokenizer.apply_chat_template(
            hidden, tokenize=False, add_generation_prompt=not continued, continue_final_message=continued, **arguments
        )


def unused_arguments(tokenizer: Any, options: Options) -> list[str]:
    """Returns the `template_args` that the chat template never names. It refuses to lose what the model should read."""
    if not options.template_args:
        return []
    unused = sorted(options.template_args.keys() - names_in(template_of(tokenizer, options)) - {"chat_template"})
    if lost := [name for name in unused if name in _READING_MATTER and options.template_args[name]]:
        raise SettingError(
            f"The chat template makes no use of the {lost[0]} in template_args, so the model would never see them. "
            "Put them in a message."
        )
    return unused


@functools.lru_cache(maxsize=4)
def _stopped_clock(date: datetime) -> str:
    """A macro that hides transformers' own `strftime_now`. A function cannot be passed: arguments become plain data."""
    fields = json.dumps([(code, date.strftime(code)) for code in _DATE_CODES], ensure_ascii=False)
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set held = namespace(text=part) %}"
        f"{{% for code, value in {fields} %}}{{% set held.text = held.text.replace(code, value) %}}{{% endfor %}}"
        "{{ held.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
    )
