"""From a string, chat messages or ids to the tokens of a prompt."""

import itertools
import json
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from pdecode.errors import PromptError, SettingError, failures_named
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.text.calls import with_calls_as_templates_want
from pdecode.text.chat import render
from pdecode.text.controls import Controls, controls_of
from pdecode.text.results import ToolCall
from pdecode.text.templates import is_templated, template_of
from pdecode.tokenizer import frozen

Prompt = Any  # a string, a list of {"role", "content"} messages, or token ids

_CHARACTERS_PER_TOKEN = 64  # no tokenizer averages more, so a longer text is refused without being tokenized
_GAP = "[MASK]"


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    messages: list[dict[str, Any]] | None  # None where the prompt does not go through the chat template
    spelled: list[str]  # the control tokens whose spellings were kept as text


def is_messages(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(part, Mapping) for part in prompt)


def as_messages(lm: LanguageModel, prompt: Prompt, options: Options) -> list[dict[str, Any]] | None:
    """The checked conversation, or None where the prompt does not go through the chat template."""
    has_template = bool(getattr(lm.tokenizer, "chat_template", None))
    if isinstance(prompt, str) and has_template and not options.raw:
        with failures_named(PromptError, "The chat template cannot be used"):
            if is_templated(lm.tokenizer, options, prompt):
                raise PromptError(
                    "The prompt has already been through the chat template. Pass raw=True (--raw) to use it as it is. "
                    "If its marks are meant as text, pass it as a user's message."
                )
        prompt = [{"role": "user", "content": prompt}]
    if not is_messages(prompt):
        if options.system is not None or options.thinking or options.template_args or options.tools:
            raise SettingError(
                "system, thinking, tools and template_args need a prompt that goes through a chat template."
            )
        return None
    if options.raw or not has_template:
        raise PromptError(
            "Chat messages need a chat template, "
            + ("which raw=True skips." if has_template else "and this model has none.")
        )
    messages = [_checked_message(message, number) for number, message in enumerate(prompt, 1)]
    if options.tools or any(isinstance(x, ToolCall) for message in messages for x in _calls_of(message)):
        short_ids = "[TOOL_CALLS]" in template_of(lm.tokenizer, options)
        messages = [with_calls_as_templates_want(x, number, short_ids) for number, x in enumerate(messages, 1)]
    if not any(message["content"].strip() for message in messages):
        raise PromptError("The prompt is empty.")
    if options.system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": options.system})
    return messages


def _calls_of(message: Mapping[str, Any]) -> Iterable[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list | tuple) else ()


def _checked_message(message: Mapping[str, Any], number: int) -> dict[str, Any]:
    content = "" if message.get("content") is None and message.get("tool_calls") else message.get("content")
    if (
        isinstance(content, list)
        and (content or message.get("role") != "tool")
        and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content)
    ):
        content = "".join(part["text"] for part in content)
    if message.get("role") == "tool" and "content" in message and not isinstance(content, str):
        with failures_named(PromptError, f"The tool's result in message {number} is not text or JSON"):
            content = json.dumps(content, ensure_ascii=False)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise PromptError(f"Message {number} needs a 'role' and a 'content', both text.")
    return {**message, "content": content}


def encode_prompt(lm: LanguageModel, prompt: Prompt, options: Options, controls: Controls | None = None) -> list[int]:
    return read_prompt(lm, prompt, options, controls).tokens


def read_prompt(lm: LanguageModel, prompt: Prompt, options: Options, controls: Controls | None = None) -> EncodedPrompt:
    """Checks a prompt and encodes it. `controls` replaces the tokenizer's usual set of control tokens."""
    context, spelled = lm.model.config.context, []
    if (messages := as_messages(lm, prompt, options)) is not None:
        controls = controls or controls_of(frozen(lm.tokenizer))
        _check_text(lm, "".join(message["content"] for message in messages))
        _check_text(lm, text := render(lm.tokenizer, messages, options, controls))
        tokens, spelled = controls.encode(text), controls.hidden_in(text)
    elif isinstance(prompt, str):
        tokens = encode_raw(lm, prompt) if prompt else []
    else:
        tokens = prompt
    if not (tokens := token_ids(lm, tokens)):
        raise PromptError("The prompt is empty.")
    if len(tokens) >= context:
        raise PromptError(f"The prompt has {len(tokens)} tokens, which leaves no room in the context of {context}.")
    return EncodedPrompt(tokens, messages, spelled)


def token_ids(lm: LanguageModel, given: Any) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    kinds = set(map(type, ids)) if isinstance(ids, list | tuple | range) else {bool}
    if not all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
        raise PromptError(f"A prompt is a string, a list of chat messages or a list of ids, not {given!r:.60}.")
    vocab = lm.model.config.vocab
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise PromptError(f"The token id {outside[0]} is outside the vocabulary of {vocab}.")
    return list(map(int, ids))


def encode_raw(lm: LanguageModel, text: str, opens: bool = True) -> list[int]:
    """Raw text may spell special tokens, since the user is then the template; but never the mask.

    One that `opens` a text gets the tokens that the tokenizer puts around any.
    """
    _check_text(lm, text)
    tokenizer, start, mask = frozen(lm.tokenizer), lm.tokenizer.bos_token, lm.model.config.mask_token
    tokens = tokenizer.encode(text, add_special_tokens=opens and not (start and text.startswith(start)))
    if mask not in tokens:
        return tokens
    spelled = tokenizer.encode_plain(lm.tokenizer.convert_ids_to_tokens(mask))
    return [part for token in tokens for part in (spelled if token == mask else [token])]


def encode_plain(lm: LanguageModel, text: str) -> list[int]:
    _check_text(lm, text)
    return frozen(lm.tokenizer).encode_plain(text)


def encode_infill(lm: LanguageModel, template: str) -> list[int]:
    """The answer's tokens, with -1 for each gap. Spaces before a gap are left to its token, as in running text."""
    if lm.model.config.causal:
        raise SettingError("infill needs a masked diffusion model, such as LLaDA or Dream.")
    if _GAP not in template:
        raise SettingError(f"infill must hold {_GAP} once for each token to fill.")
    *pieces, last = template.split(_GAP)
    return [*_flatten([*encode_plain(lm, piece.rstrip(" ")), -1] for piece in pieces), *encode_plain(lm, last)]


def _flatten(lists: Iterable[list[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(lists))


def _check_text(lm: LanguageModel, text: str) -> None:
    if lm.tokenizer is None:
        raise PromptError("This checkpoint has no tokenizer, so prompts must be token ids.")
    if len(text) > _CHARACTERS_PER_TOKEN * lm.model.config.context:
        raise PromptError(
            f"The prompt has {len(text)} characters, far past the context of {lm.model.config.context} tokens."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"The prompt is not valid Unicode: character {error.start} is a lone surrogate.") from None
