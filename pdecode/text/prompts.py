"""From a string, chat messages or ids to the tokens of a prompt."""

import itertools
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from pdecode.errors import ContextLengthError, PromptError, SettingError, failures_named
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.text.chat.controls import controls_of
from pdecode.text.chat.messages import Message, is_messages, read_messages
from pdecode.text.chat.rendering import render
from pdecode.text.chat.template import template_of, unused_variables
from pdecode.tokenizer import frozen

Prompt = Any  # a string, a list of {"role", "content"} messages, token ids, or a `Conversation`

_CHARACTERS_PER_TOKEN = 64  # no tokenizer averages more, so a longer text is refused without being tokenized
_GAP = "[MASK]"


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    messages: list[Message] | None  # None where the prompt does not go through the chat template
    spelled: list[str]  # the control tokens whose spellings were kept as text


def as_messages(lm: LanguageModel, prompt: Prompt, options: Options) -> list[Message] | None:
    """Returns the checked conversation, or None where the prompt does not go through the chat template."""
    has_template = bool(getattr(lm.tokenizer, "chat_template", None))
    if isinstance(prompt, str) and has_template and not options.raw:
        with failures_named(PromptError, "The chat template cannot be used"):
            if template_of(lm.tokenizer, options).has_rendered(prompt):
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
    messages = read_messages(prompt)
    if not any(message.text.strip() or message.calls for message in messages):
        raise PromptError("The prompt is empty.")
    if options.system is not None and messages[0].role not in ("system", "developer"):
        messages.insert(0, Message("system", options.system))
    return messages


def encode_prompt(lm: LanguageModel, prompt: Prompt, options: Options) -> list[int]:
    tokens = read_prompt(lm, prompt, options).tokens
    unused_variables(lm.tokenizer, options)  # which refuses to lose documents
    return tokens


def read_prompt(lm: LanguageModel, prompt: Prompt, options: Options) -> EncodedPrompt:
    """Checks a prompt and encodes it."""
    context, spelled = lm.model.config.max_model_len, list[str]()
    if (messages := as_messages(lm, prompt, options)) is not None:
        if messages[-1].calls:
            raise PromptError(f"The last message, {messages[-1].number}, has tool calls. Add their results after it.")
        tokens, _, spelled = encode_chat(lm, messages, options)
    elif isinstance(prompt, str):
        tokens = encode_raw(lm, prompt) if prompt else []
    else:
        tokens = prompt
    if not (tokens := token_ids(lm, tokens)):
        raise PromptError("The prompt is empty.")
    if len(tokens) >= context:
        raise ContextLengthError(
            f"The prompt has {len(tokens)} tokens, which leaves no room in the context of {context}."
        )
    return EncodedPrompt(tokens, messages, spelled)


def encode_chat(lm: LanguageModel, messages: list[Message], options: Options, closed: bool = False) -> EncodedPrompt:
    """A `closed` chat ends with its last message, and asks for no answer."""
    controls = controls_of(frozen(lm.tokenizer))
    _check_text(lm, "".join(message.text for message in messages))
    _check_text(lm, text := render(lm.tokenizer, messages, options, controls, closed))
    return EncodedPrompt(controls.encode(text), messages, controls.hidden_in(text))


def token_ids(lm: LanguageModel, given: Any) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    kinds = set(map(type, ids)) if isinstance(ids, list | tuple | range) else {bool}
    if not all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
        raise PromptError(f"A prompt is a string, a list of chat messages or a list of ids, not {given!r:.60}.")
    vocab = lm.model.config.vocab_size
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
    """Returns the answer's tokens, with -1 for each gap.

    Spaces before a gap are left to its token, as in running text.
    """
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
    check_text(text, lm.model.config.max_model_len)


def check_text(text: str, context: int) -> None:
    if len(text) > _CHARACTERS_PER_TOKEN * context:
        raise ContextLengthError(f"The prompt has {len(text)} characters, far past the context of {context} tokens.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"The prompt is not valid Unicode: character {error.start} is a lone surrogate.") from None
