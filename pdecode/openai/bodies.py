"""The fields of a request's body. Each is honoured, a mere hint, or refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, WithJsonSchema

from pdecode.checks import INT32_MAX, MOST_LISTED
from pdecode.errors import DataError
from pdecode.openai.errors import FieldError

CHAT, COMPLETION, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

# These say how a service should treat a request, or what its author would prefer. None changes what is valid.
HINTS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity", "max_tool_calls"}
HINTS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
HINTS |= {"request_id", "session_id", "guided_decoding_backend", "spaces_between_special_tokens"}  # vLLM's
# The values at which a field that is not supported asks for nothing.
_NEUTRAL = {"suffix": "", "tools": [], "tool_choice": "none", "modalities": ["text"], "functions": [], "echo": False}
_NEUTRAL |= {"background": False, "truncation": "disabled", "n": 1}
_NEUTRAL |= {"skip_special_tokens": True, "add_generation_prompt": True, "add_special_tokens": False}
_NEUTRAL |= {"use_beam_search": False, "length_penalty": 1, "include_reasoning": True}


def _list_of(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item}


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


# The library checks these, with better messages. Their schemas only describe the usual forms.
_TEXT, _IDS = {"type": "string"}, _list_of({"type": "integer", "minimum": 0})
_MESSAGE = _object(role={"enum": ["system", "developer", "user", "assistant", "tool"]}, content=_TEXT)
_Texts = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _list_of(_TEXT)]})]
_Prompts = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _IDS, _list_of(_TEXT), _list_of(_IDS)]})]
_Messages = Annotated[Any, WithJsonSchema(_list_of(_MESSAGE))]
_Items = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _list_of(_MESSAGE), _list_of(_object(type=_TEXT))]})]
_Tools = Annotated[Any, WithJsonSchema(_list_of(_object(type={"const": "function"})))]

_Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
_Positive = Annotated[int, Field(ge=1, le=INT32_MAX)]
_Listed = Annotated[int, Field(ge=0, le=MOST_LISTED)]


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(BaseModel, extra="forbid"):
    """vLLM's ways to constrain an answer."""

    definition: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # a hint
    continuous_usage_stats: bool | None = None  # vLLM's; the usage comes once all the same


class Body(BaseModel, extra="forbid"):
    """The fields that every kind of request has."""

    model: Annotated[Any, WithJsonSchema(_TEXT)] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    stop: _Texts = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Any, float] | None = None

    # vLLM adds these.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _Count | None = None
    bad_words: _Texts = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str | None = None
    structured_outputs: StructuredOutputs | None = None


class ChoicesBody(Body):
    """The fields that chats and plain completions share."""

    n: _Positive | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Positive | None = None
    response_format: ResponseFormat | None = None

    # vLLM adds these.
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: _Listed | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


class Conversing(BaseModel):
    """The fields that chats and responses share."""

    top_logprobs: _Listed | None = None
    tools: _Tools = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # vLLM's


class ChatBody(ChoicesBody, Conversing, json_schema_extra={"required": ["messages"]}):
    messages: _Messages = None
    logprobs: bool | None = None
    reasoning_effort: str | None = None

    # vLLM adds these.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class CompletionBody(ChoicesBody, json_schema_extra={"required": ["prompt"]}):
    prompt: _Prompts = None
    logprobs: _Listed | None = None
    echo: bool = False
    best_of: int | None = None

    # vLLM adds these.
    add_special_tokens: bool = True
    truncate_prompt_tokens: _Positive | None = None


class Reasoning(BaseModel):
    """Its other fields are hints. The whole thought is returned, and no summary."""

    effort: str | None = None


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextConfig(BaseModel):
    format: TextFormat | None = None


class ResponsesBody(Body, Conversing, json_schema_extra={"required": ["input"]}):
    input: _Items = None
    instructions: str | None = None
    max_output_tokens: _Positive | None = None
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    metadata: dict[str, Any] | None = None


BODIES: dict[str, type[Body]] = {CHAT: ChatBody, COMPLETION: CompletionBody, RESPONSES: ResponsesBody}
_STATEFUL = "previous_response_id", "conversation", "prompt", "background"


def parsed(kind: type[Body], given: Any) -> Body:
    """Returns a body with its fields in their types. A field that is null counts as left out."""
    if not isinstance(given, Mapping):
        raise DataError("The body must be an object.")
    fields = {key: value for key, value in given.items() if value is not None}
    known = kind.model_fields
    fields = {key: x for key, x in fields.items() if key in known or (key not in HINTS and x != _NEUTRAL.get(key))}
    if fields.get("logprobs") is False and kind is CompletionBody:
        del fields["logprobs"]
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False)[0]
        name = ".".join(map(str, first["loc"]))
        if kind is ResponsesBody and name in _STATEFUL:
            raise FieldError(name, "is not supported, since nothing is stored. Send the whole input.") from None
        if first["type"] == "extra_forbidden":
            raise FieldError(name, "is not supported.") from None
        cause = "It must be an object" if first["type"] == "model_type" else first["msg"]
        raise FieldError(name, f"cannot be {first['input']!r:.60}. {cause}.") from None
