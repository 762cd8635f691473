"""Turns the body of a request into the library's prompts and options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pdecode.checks import check_choice
from pdecode.errors import PromptError, SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.openai.bodies import BODIES, Body, ChatBody, ChoicesBody, CompletionBody, ResponsesBody, parsed
from pdecode.openai.constraints import constraint_of
from pdecode.openai.errors import FieldError
from pdecode.openai.items import messages_of
from pdecode.options import Options
from pdecode.sampling import Sampling
from pdecode.text.chat.messages import is_messages
from pdecode.text.prompts import Prompt, encode_raw, token_ids


class Request(NamedTuple):
    body: Any  # one of `BODIES`
    prompts: list[Prompt]
    options: Options
    n: int  # samples of each prompt


def read_request(lm: LanguageModel, url: Any, given: Any, defaults: Options, n: int = 1) -> Request:
    """Checks a request. What its body leaves out comes from `defaults` and `n`.

    Raises:
        PdecodeError: one that is also a `ValueError`, and names the field that cannot be honoured.
    """
    check_choice("The url", url, BODIES)
    return request_of(lm, parsed(BODIES[url], given), defaults, n)


def request_of(lm: LanguageModel, body: Body, defaults: Options, n: int = 1) -> Request:
    """Is the second half of `read_request`. It compiles the body's constraint, and so may take a while."""
    changes = _shared_changes(lm, body, defaults)
    if isinstance(body, ResponsesBody):
        messages = _messages(messages_of(body.instructions, body.input))
        return Request(body, [messages], defaults.replace(**changes, **_response_changes(body)), 1)
    assert isinstance(body, ChatBody | CompletionBody)
    n = body.n or n
    if isinstance(body, ChatBody):
        prompts, changes = [_chat(body)], changes | _chat_changes(body)
    elif body.best_of in (None, n):
        prompts, changes = _prompts(lm, body), changes | _completion_changes(body)
    else:
        raise FieldError("best_of", "is supported only where it equals n.")
    if body.prompt_logprobs is not None:
        listed = max(body.prompt_logprobs, changes.get("top_logprobs", defaults.top_logprobs))
        changes |= {"prompt_logprobs": True, "top_logprobs": listed}
    return Request(body, prompts, defaults.replace(**changes), n)


def token_limit(body: Body) -> int | None:
    """Returns the limit that a body gives, under any of its names."""
    names = "max_tokens", "max_completion_tokens", "max_output_tokens"
    if len(limits := {getattr(body, name, None) for name in names} - {None}) > 1:
        raise SettingError("The body gives max_tokens and max_completion_tokens, with different values.")
    if 0 in limits and not isinstance(body, CompletionBody):
        raise FieldError("max_tokens", "must be at least 1.")
    return next(iter(limits), None)


def listed_alternatives(request: Request) -> int | None:
    """Returns how many of the likeliest tokens go with each log-probability of the output, or None for no such list."""
    body, options = request.body, request.options
    if not isinstance(body, ChoicesBody) or body.prompt_logprobs is None:
        return options.top_logprobs if options.scoring else None
    if isinstance(body, ChatBody):  # The prompt's lists may have made the options ask for more than the body does.
        return body.top_logprobs or 0 if body.logprobs or body.top_logprobs else None
    return request.body.logprobs


def _set(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _shared_changes(lm: LanguageModel, body: Body, defaults: Options) -> dict[str, Any]:
    numbers = _set(**{name: getattr(body, name) for name in Sampling.traced})
    if body.top_p == 0:
        numbers |= {"top_p": 1, "top_k": 1}
    stop_tokens = None
    if body.ignore_eos or body.stop_token_ids:
        usual = lm.model.config.end_tokens if defaults.stop_tokens is None else defaults.stop_tokens
        stop_tokens = list(dict.fromkeys((*(() if body.ignore_eos else usual), *body.stop_token_ids)))
    return _set(
        sampling=(defaults.sampling or Sampling(1.0)).updated(**numbers),  # the protocol's temperature
        seed=body.seed if body.seed is None or body.seed >= 0 else body.seed % 2**64,
        max_new_tokens=token_limit(body),
        min_new_tokens=body.min_tokens,
        stop=() if body.stop == "" else body.stop,
        stop_tokens=stop_tokens,
        banned=() if body.bad_words == "" else body.bad_words,
        constraint=constraint_of(body),
    )


def _messages(given: Any) -> Prompt:
    """In this protocol, the developer's role is the new name of the system's."""
    if not is_messages(given):
        raise PromptError("The body needs messages, as a list of objects.")
    return [{**x, "role": "system"} if isinstance(x, Mapping) and x.get("role") == "developer" else x for x in given]


def _chat(body: ChatBody) -> Prompt:
    """A last message of the assistant's is always continued, and any other is answered. A body may only agree."""
    messages = _messages(body.messages)
    continues = isinstance(messages[-1], Mapping) and messages[-1].get("role") == "assistant"
    if body.continue_final_message not in (None, continues):
        raise FieldError("continue_final_message", "must be true just where the last message is the assistant's.")
    if body.add_generation_prompt is False and not continues:
        raise FieldError("add_generation_prompt", "can be false only where the last message is the assistant's.")
    return messages


def _conversing_changes(body: ChatBody | ResponsesBody) -> dict[str, Any]:
    names = "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"
    return _set(raw=False, template_args=body.chat_template_kwargs, **{name: getattr(body, name) for name in names})


def _chat_changes(body: ChatBody) -> dict[str, Any]:
    return _conversing_changes(body) | _set(logprobs=body.logprobs, reasoning_effort=body.reasoning_effort)


def _response_changes(body: ResponsesBody) -> dict[str, Any]:
    for tool in body.tools if isinstance(body.tools, list) else ():
        if isinstance(tool, Mapping) and tool.get("type") != "function":
            raise FieldError("tools", f"may hold only functions, and not the type {tool.get('type')!r:.40}.")
    logprobs = "message.output_text.logprobs" in body.include or None
    return _conversing_changes(body) | _set(logprobs=logprobs, reasoning_effort=body.reasoning.effort)


def _prompts(lm: LanguageModel, body: CompletionBody) -> list[Prompt]:
    if (given := body.prompt) is None or is_messages(given):
        raise PromptError("The body needs a prompt: a string, a list of token ids, or a list of either.")
    several = isinstance(given, list) and given and all(isinstance(part, str | list) for part in given)
    prompts = given if several else [given]
    if any(map(is_messages, prompts)):
        raise PromptError("A plain completion takes no messages. Send them as a chat.")
    if body.add_special_tokens and body.truncate_prompt_tokens is None:
        return prompts
    ids = (encode_raw(lm, x, body.add_special_tokens) if isinstance(x, str) else token_ids(lm, x) for x in prompts)
    return [own[-(body.truncate_prompt_tokens or 0) :] for own in ids]


def _completion_changes(body: CompletionBody) -> dict[str, Any]:
    """To score a prompt, a request asks for no tokens. One is decoded, and left out of the answer."""
    changes: dict[str, Any] = dict.fromkeys(("system", "thinking", "reasoning_effort", "template_args", "tools"))
    changes |= {"raw": True, "tool_choice": "auto", **({"max_new_tokens": 1} if body.max_tokens == 0 else {})}
    scores = {"logprobs": True, "top_logprobs": body.logprobs, "prompt_logprobs": body.echo}
    return changes | ({} if body.logprobs is None else scores)
