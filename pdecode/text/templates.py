"""What can be told about a chat template: the names that it uses, and what its output looks like."""

import contextlib
import functools
import re
from typing import Any

import jinja2

from pdecode.options import Options

_MARK = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # such as <|im_start|> or [INST]
_QUESTION = "pdecode's probe"


def template_of(tokenizer: Any, options: Options) -> str:
    given = options.template_args or {}
    return tokenizer.get_chat_template(given.get("chat_template"), options.tools or given.get("tools"))


@functools.lru_cache(maxsize=4)
def names_in(template: str) -> set[str]:
    return {text for _, kind, text in jinja2.Environment().lex(template) if kind == "name"}


def is_templated(tokenizer: Any, options: Options, text: str) -> bool:
    """Returns whether a text has already been through the chat template.

    Such a text opens with the template's first mark, and holds the mark that ends a user's turn. Under a template
    that has no marks, it must begin and end exactly as the template's output does.
    """
    start = tokenizer.bos_token or ""
    text = text.lstrip().removeprefix(start)
    for before, after in _around_a_question(tokenizer, template_of(tokenizer, options)):
        before = before.lstrip().removeprefix(start)
        opening, closing = _MARK.match(before.lstrip()), _MARK.search(after)
        if opening and closing:
            if text.lstrip().startswith(opening[0]) and closing[0] in text:
                return True
        elif before.strip() and after.strip() and text.startswith(before) and text.endswith(after):
            return True
    return False


@functools.lru_cache(maxsize=4)
def _around_a_question(tokenizer: Any, template: str) -> list[tuple[str, str]]:
    """Returns what the template writes before and after a user's message, without and with a system message."""
    found = []
    for first in ([], [{"role": "system", "content": "Be brief."}]):
        chat = [*first, {"role": "user", "content": _QUESTION}]
        with contextlib.suppress(Exception):  # a template may refuse a system message, or need more arguments
            text = tokenizer.apply_chat_template(
                chat, chat_template=template, tokenize=False, add_generation_prompt=True
            )
            before, _, after = text.partition(_QUESTION)
            found.append((before, after))
    return found
