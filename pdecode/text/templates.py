"""What can be told about a chat template without rendering it."""

import functools
from typing import Any

import jinja2

from pdecode.options import Options


def template_of(tokenizer: Any, options: Options) -> str:
    given = options.template_args or {}
    return tokenizer.get_chat_template(given.get("chat_template"), options.tools or given.get("tools"))


@functools.lru_cache(maxsize=4)
def names_in(template: str) -> set[str]:
    return {text for _, kind, text in jinja2.Environment().lex(template) if kind == "name"}
