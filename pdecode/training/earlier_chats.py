"""How format versions 1 and 2 rendered a chat. A run that was begun so must find the examples that it had."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pdecode.errors import PromptError, failures_named
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.text.chat.controls import Controls
from pdecode.text.chat.messages import as_data
from pdecode.text.chat.template import template_of
from pdecode.text.thoughts import MARKS


def text_of(message: Mapping[str, Any]) -> Any:
    content, is_a_result = message.get("content"), message.get("role") == "tool"
    texts = (
        [x.get("text") if isinstance(x, Mapping) else None for x in content] if isinstance(content, list) else [None]
    )
    if all(isinstance(text, str) for text in texts) and (texts or not is_a_result):
        return "".join(map(str, texts))
    if is_a_result and not isinstance(content, str):
        return json.dumps(content, ensure_ascii=False)
    return "" if content is None else content


def encode_chat(lm: LanguageModel, messages: Sequence[Mapping[str, Any]], controls: Controls) -> list[int]:
    with failures_named(PromptError, "The chat template refused the prompt"):
        chat = [
            controls.hide(as_data(x)) | {"content": controls.hide(text_of(x), MARKS * (x["role"] == "assistant"))}
            for x in messages
        ]
        return controls.encode(template_of(lm.tokenizer, Options()).render(chat))
