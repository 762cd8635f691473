"""A chat template with its variables, and what can be told about it by rendering probes."""

import contextlib
import functools
import json
import re
import string
from collections.abc import Mapping, Set
from datetime import datetime
from typing import Any

import jinja2

from pdecode.errors import SettingError
from pdecode.options import Options
from pdecode.text.chat.messages import as_data

Chat = list[dict[str, Any]]  # messages as a template takes them

QUESTION = {"role": "user", "content": "pdecode's probe"}
PROBE_TOOL = "pdecode_probe"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": PROBE_TOOL, "description": "A", "parameters": _PARAMETERS}}]
_MARK = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # such as <|im_start|> or [INST]
_SWITCHES = "enable_thinking", "thinking", "reasoning"  # the variables by which templates turn thinking on
_READING_MATTER = "documents", "tools"  # the arguments that transformers defines for every template
_DATE_CODES = [*(f"%{letter}" for letter in string.ascii_letters), *(f"%-{letter}" for letter in "dmHIMSj")]
_PROBES_KEPT = 256


class Template:
    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any], has_tools: bool) -> None:
        self.tokenizer, self.source, self.variables, self.has_tools = tokenizer, source, variables, has_tools
        self._probed = functools.lru_cache(_PROBES_KEPT)(self._probe)

    def render(self, chat: Chat, date: datetime | None = None, closed: bool = False, /, **variables: Any) -> str:
        """Renders a chat with these variables alone. An assistant's last message is left open, unless it has calls.

        A `closed` chat ends with its last message, whoever wrote it.
        """
        answered = chat[-1]["role"] == "assistant"
        clock = _stopped_clock(date) if date and "strftime_now" in names_in(self.source) else ""
        return self.tokenizer.apply_chat_template(
            chat,
            chat_template=clock + self.source,
            tokenize=False,
            add_generation_prompt=not answered and not closed,
            continue_final_message=answered and not closed and not chat[-1].get("tool_calls"),
            **variables,
        )

    def probe(self, chat: Chat, **variables: Any) -> str:
        """Renders a made-up chat, with a made-up tool if there are tools. It is empty if the template refuses it."""
        return self._probed(json.dumps([chat, variables], default=str))[0]

    def objection(self, chat: Chat) -> str:
        """Returns why the template refuses a probe."""
        return self._probed(json.dumps([chat, {}], default=str))[1]

    def _probe(self, question: str) -> tuple[str, str]:
        chat, changed = json.loads(question)
        variables = {**self.variables, **({"tools": _TOOLS} if self.has_tools else {}), **changed}
        try:
            return self.render(chat, datetime(2000, 1, 1), **variables), ""
        except Exception as error:  # a template is the model's own code, and may raise anything
            return "", str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__

    @functools.cached_property
    def switches(self) -> list[str]:
        """The variables that turn its thinking on and off."""
        named = [name for name in _SWITCHES if name in names_in(self.source)]
        probe = functools.partial(self.probe, [QUESTION])
        return [name for name in named if probe(**{name: True}) != probe(**{name: False})]

    def has_rendered(self, text: str) -> bool:
        """Returns whether a text has already been through the template.

        Such a text opens with the template's first mark, and holds the mark that ends a user's turn. Under a template
        that has no marks, it must begin and end exactly as the template's output does.
        """
        start = self.tokenizer.bos_token or ""
        text = text.lstrip().removeprefix(start)
        for before, after in self._around_a_question:
            before = before.lstrip().removeprefix(start)
            opening, closing = _MARK.match(before.lstrip()), _MARK.search(after)
            if opening and closing:
                if text.lstrip().startswith(opening[0]) and closing[0] in text:
                    return True
            elif before.strip() and after.strip() and text.startswith(before) and text.endswith(after):
                return True
        return False

    @functools.cached_property
    def _around_a_question(self) -> list[tuple[str, str]]:
        """What it writes before and after a user's message, without and with a system message."""
        texts = (self.probe([*first, QUESTION]) for first in ([], [{"role": "system", "content": "Be brief."}]))
        return [text.partition(QUESTION["content"])[::2] for text in texts]


def source_of(tokenizer: Any, options: Options) -> str:
    """Returns the text of the template that these options choose, or an empty string if there is none."""
    given = options.template_args or {}
    with contextlib.suppress(ValueError, AttributeError):
        return tokenizer.get_chat_template(given.get("chat_template"), options.tools or given.get("tools"))
    return ""


def template_of(tokenizer: Any, options: Options) -> Template:
    """Returns the template with the variables that the options set, but for the tools."""
    given = dict(options.template_args or {})
    source = tokenizer.get_chat_template(given.pop("chat_template", None), options.tools or given.get("tools"))
    if options.reasoning_effort is not None:
        given["reasoning_effort"] = options.reasoning_effort
    if options.thinking is not None:
        switches = _template(tokenizer, source, "{}", False).switches
        if options.thinking and not switches and "think" not in source.lower():
            raise SettingError("thinking=True has no effect: this model's chat template has no thinking mode.")
        given |= dict.fromkeys([_SWITCHES[0], *switches], options.thinking)
    return _template(tokenizer, source, json.dumps(as_data(given), default=_as_json), bool(options.tools))


def _as_json(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, Set) else str(value)


@functools.lru_cache(maxsize=16)
def _template(tokenizer: Any, source: str, variables: str, has_tools: bool) -> Template:
    return Template(tokenizer, source, json.loads(variables), has_tools)


@functools.lru_cache(maxsize=4)
def names_in(source: str) -> set[str]:
    return {text for _, kind, text in jinja2.Environment().lex(source) if kind == "name"}


def unused_variables(tokenizer: Any, options: Options) -> list[str]:
    """Returns the given ones that the template never names. It refuses to lose what the model should read."""
    given = {**(options.template_args or {}), **({"reasoning_effort": None} if options.reasoning_effort else {})}
    unused = sorted(given.keys() - names_in(source_of(tokenizer, options)) - {"chat_template"}) if given else []
    if lost := [name for name in unused if name in _READING_MATTER and given[name]]:
        raise SettingError(
            f"The chat template makes no use of the {lost[0]} in template_args, so the model would never see them. "
            "Put them in a message."
        )
    return unused


@functools.lru_cache(maxsize=4)
def _stopped_clock(date: datetime) -> str:
    """Returns a macro that hides transformers' own `strftime_now`.

    A function cannot be passed: arguments become plain data.
    """
    fields = json.dumps([(code, date.strftime(code)) for code in _DATE_CODES], ensure_ascii=False)
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set held = namespace(text=part) %}"
        f"{{% for code, value in {fields} %}}{{% set held.text = held.text.replace(code, value) %}}{{% endfor %}}"
        "{{ held.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
    )
