"""Reads the body of a request for a chat or a plain completion. Each field is honoured, a mere hint, or refused."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic

from pdecode.checks import check_choice
from pdecode.errors import DataError, PromptError, SettingError
from pdecode.grammar import JsonSchema
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.sampling import Sampling
from pdecode.text.chat.messages import is_messages
from pdecode.text.prompts import Prompt

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"

# These say how a service should treat a request, or what its author would prefer. None changes what is valid.
HINTS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"}
HINTS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
# The values at which a field that is not supported asks for nothing.
_NEUTRAL = {"stream": False, "suffix": "", "tools": [], "tool_choice": "none", "modalities": ["text"], "functions": []}
_NEUTRAL |= {"skip_special_tokens": True, "include_stop_str_in_output": False, "add_generation_prompt": True}
_SCHEMAS_KEPT = 32


class _NamedSchema(pydantic.BaseModel):
    definition: dict[str, Any] = pydantic.Field(alias="schema")
    strict: bool | None = None


class _Format(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _Body(pydantic.BaseModel, extra="forbid"):
    """The fields that both kinds of request have."""

    model: Any = None
    n: int | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Any = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Any, float] | None = None
    response_format: _Format | None = None

    # vLLM adds these.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    bad_words: Any = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False


class ChatBody(_Body):
    messages: Any = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # vLLM's


class CompletionBody(_Body):
    prompt: Any = None
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None


class Request(NamedTuple):
    body: ChatBody | CompletionBody
    prompts: list[Prompt]
    options: Options
    n: int  # samples of each prompt


def read_request(lm: LanguageModel, url: Any, given: Any, defaults: Options, n: int = 1) -> Request:
    """Checks a request. What its body leaves out comes from `defaults` and `n`.

    Raises:
        PdecodeError: one that is also a `ValueError`, and names the field that cannot be honoured.
    """
    check_choice("The url", url, (CHAT, COMPLETION))
    body = _parsed(ChatBody if url == CHAT else CompletionBody, given)
    n = n if body.n is None else body.n
    changes = _shared_changes(lm, body, defaults)
    if isinstance(body, ChatBody):
        return Request(body, [_messages(body.messages)], defaults.replace(**changes, **_chat_changes(body)), n)
    if body.best_of not in (None, n):
        raise SettingError("The body's best_of is supported only where it equals n.")
    return Request(body, _prompts(body.prompt), defaults.replace(**changes | _completion_changes(body)), n)


def _parsed(kind: type[ChatBody] | type[CompletionBody], given: Any) -> ChatBody | CompletionBody:
    if not isinstance(given, Mapping):
        raise DataError("The body must be an object.")
    fields = {key: value for key, value in given.items() if value is not None and key not in HINTS}
    fields = {key: x for key, x in fields.items() if key in kind.model_fields or x != _NEUTRAL.get(key)}
    if fields.get("logprobs") is False and kind is CompletionBody:
        del fields["logprobs"]
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name = f"{'.'.join(map(str, first['loc']))!r:.80}"
        if first["type"] == "extra_forbidden":
            raise SettingError(f"The body's {name} is not supported.") from None
        cause = "It must be an object" if first["type"] == "model_type" else first["msg"]
        raise SettingError(f"The body's {name} cannot be {first['input']!r:.60}. {cause}.") from None


def _set(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _shared_changes(lm: LanguageModel, body: _Body, defaults: Options) -> dict[str, Any]:
    if len(limits := {body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise SettingError("The body gives max_tokens and max_completion_tokens, with different values.")
    numbers = _set(**{name: getattr(body, name) for name in Sampling.traced})
    if body.top_p == 0:
        numbers |= {"top_p": 1, "top_k": 1}
    stop_tokens = None
    if body.ignore_eos or body.stop_token_ids:
        usual = lm.model.config.end_tokens if defaults.stop_tokens is None else defaults.stop_tokens
        stop_tokens = [*(() if body.ignore_eos else usual), *body.stop_token_ids]
    return _set(
        sampling=(defaults.sampling or Sampling(1.0)).updated(**numbers),  # the protocol's temperature
        seed=body.seed if body.seed is None or body.seed >= 0 else body.seed % 2**64,
        max_new_tokens=next(iter(limits), None),
        min_new_tokens=body.min_tokens,
        stop=() if body.stop == "" else body.stop,
        stop_tokens=stop_tokens,
        banned=() if body.bad_words == "" else body.bad_words,
        constraint=_constraint(body.response_format),
    )


def _constraint(form: _Format | None) -> JsonSchema | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return _schema('{"type": "object"}', True)
    if form.json_schema is None:
        raise DataError("The response_format needs a json_schema, with an object as its schema.")
    return _schema(json.dumps(form.json_schema.definition), bool(form.json_schema.strict))


_schema = functools.lru_cache(_SCHEMAS_KEPT)(JsonSchema)


def _messages(given: Any) -> Prompt:
    """In this protocol, the developer's role is the new name of the system's."""
    if not is_messages(given):
        raise PromptError("The body needs messages, as a list of objects.")
    return [{**x, "role": "system"} if isinstance(x, Mapping) and x.get("role") == "developer" else x for x in given]


def _chat_changes(body: ChatBody) -> dict[str, Any]:
    names = "logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"
    return _set(raw=False, template_args=body.chat_template_kwargs, **{name: getattr(body, name) for name in names})


def _prompts(given: Any) -> list[Prompt]:
    if given is None or is_messages(given):
        raise PromptError("The body needs a prompt: a string, a list of token ids, or a list of either.")
    several = isinstance(given, list) and given and all(isinstance(part, str | list) for part in given)
    return given if several else [given]


def _completion_changes(body: CompletionBody) -> dict[str, Any]:
    """To score a prompt, a request asks for no tokens. One is decoded, and left out of the answer."""
    changes: dict[str, Any] = dict.fromkeys(("system", "thinking", "reasoning_effort", "template_args", "tools"))
    changes |= {"raw": True, "tool_choice": "auto", **({"max_new_tokens": 1} if body.max_tokens == 0 else {})}
    scores = {"logprobs": True, "top_logprobs": body.logprobs, "prompt_logprobs": body.echo}
    return changes | ({} if body.logprobs is None else scores)
