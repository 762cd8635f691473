"""Writes results as the body of a response."""

import dataclasses
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from pdecode.grammar.vocabulary import vocabulary_of
from pdecode.loading.language_model import LanguageModel
from pdecode.openai.requests import ChatBody, CompletionBody, Request
from pdecode.options import Options
from pdecode.text.detokeniser import Detokeniser
from pdecode.text.prompts import Prompt, encode_prompt
from pdecode.text.results import Result, ToolCall
from pdecode.tokenizer import frozen

Body = dict[str, Any]


class _Scored(NamedTuple):
    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


def response_body(lm: LanguageModel, request: Request, results: Sequence[Result], name: str) -> Body:
    """Returns the answer to a request, given its results in order. Its id is made from the `name`."""
    body = request.body
    if isinstance(body, ChatBody):
        heading = {"id": f"chatcmpl-{name}", "object": "chat.completion"}
        choices = [_chat_choice(lm, request.options, result) for result in results]
    else:
        heading = {"id": f"cmpl-{name}", "object": "text_completion"}
        if body.max_tokens == 0:
            nothing: dict[str, Any] = {"text": "", "tokens": [], "reasoning": None, "answer_start": 0}
            results = [dataclasses.replace(result, finish_reason="length", **nothing) for result in results]
        prompts = (prompt for prompt in request.prompts for _ in range(request.n))
        choices = [_completion_choice(lm, body, request.options, *pair) for pair in zip(prompts, results)]
    for index, (choice, result) in enumerate(zip(choices, results)):
        choice |= {"index": index, "finish_reason": _finish_reason(result)}
        choice |= {"valid": False} if result.valid is False else {}
        choice |= {"notes": result.notes} if result.notes else {}
    model = body.model if isinstance(body.model, str) else lm.name
    usage = _usage(results, request.n)
    return heading | {"created": int(time.time()), "model": model, "choices": choices, "usage": usage}


def error_code(cause: Exception) -> str:
    """The errors that a request can cause are all ValueErrors."""
    return "invalid_request" if isinstance(cause, ValueError) else "server_error"


def _chat_choice(lm: LanguageModel, options: Options, result: Result) -> Body:
    """The log-probabilities are those of the content, and so leave out the thought."""
    message: Body = {"role": "assistant", "content": result.text, "refusal": None, **_thought(result)}
    if result.tool_calls:
        message |= {"content": result.text or None, "tool_calls": list(map(_call, result.tool_calls))}
    if result.logprobs is None:
        return {"message": message, "logprobs": None}
    special, spell = frozen(lm.tokenizer).special, _speller(lm)

    def entry(token: int, logprob: float) -> Body:
        shown = None if token in special else list(spell(token))  # so that they join to the content
        return {"token": spell(token).decode(errors="replace"), "logprob": logprob, "bytes": shown}

    scored = _scored_output(lm, options, result)[result.answer_start :]
    entries = [entry(x.token, x.logprob) | {"top_logprobs": [entry(*own) for own in x.top]} for x in scored]
    return {"message": message, "logprobs": {"content": entries, "refusal": None}}


def _completion_choice(
    lm: LanguageModel, body: CompletionBody, options: Options, prompt: Prompt, result: Result
) -> Body:
    echo, scored, spellings = "", _scored_output(lm, options, result), result.spellings
    if body.echo:
        tokens = encode_prompt(lm, prompt, options)
        echoed = list(map(Detokeniser(frozen(lm.tokenizer), False).push, tokens))
        echo, spellings = prompt if isinstance(prompt, str) else "".join(echoed), echoed + spellings
        scored = _scored(tokens, result.prompt_logprobs, result.prompt_top_logprobs) + scored
    choice = {"text": echo + result.text, "logprobs": None, **_thought(result)}
    if result.logprobs is None:
        return choice
    spell = _speller(lm)

    def top(place: _Scored) -> dict[str, float]:
        """The chosen token is always among them, and it wins over others of the same spelling."""
        pairs = (*reversed(place.top), (place.token, place.logprob))
        return {spell(token).decode(errors="replace"): logprob for token, logprob in pairs}

    start = len(prompt) if isinstance(prompt, str) and not body.echo else 0
    unscored = [None] * body.echo  # nothing precedes a prompt's first token
    logprobs = {
        "tokens": [spell(place.token).decode(errors="replace") for place in scored],
        "token_logprobs": [*unscored, *(place.logprob for place in scored[len(unscored) :])],
        "top_logprobs": [*unscored, *map(top, scored[len(unscored) :])],
        "text_offset": list(itertools.accumulate(map(len, spellings), initial=start))[: len(scored)],
    }
    return choice | {"logprobs": logprobs}


def _usage(results: Sequence[Result], n: int) -> Body:
    """A prompt counts once for its `n` samples."""
    read = sum(result.stats.prompt_tokens for result in results[::n])
    written, thought = sum(len(result.tokens) for result in results), sum(result.answer_start for result in results)
    usage: Body = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return usage | ({"completion_tokens_details": {"reasoning_tokens": thought}} if thought else {})


def _finish_reason(result: Result) -> str:
    """OpenAI has no word for a text that failed its last check, and this one alone says not to trust it."""
    reasons = {"stop": "tool_calls" if result.tool_calls else "stop", "invalid": "content_filter"}
    return reasons.get(result.finish_reason, result.finish_reason)


def _call(call: ToolCall) -> Body:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _thought(result: Result) -> dict[str, str]:
    return {} if result.reasoning is None else {"reasoning_content": result.reasoning}


def _scored_output(lm: LanguageModel, options: Options, result: Result) -> list[_Scored]:
    """The end token is no part of the text, and is left out."""
    ends = lm.model.config.end_tokens if options.stop_tokens is None else options.stop_tokens
    ended = result.finish_reason != "length" and result.tokens[-1] in ends
    return _scored(result.tokens[: len(result.tokens) - ended], result.logprobs, result.top_logprobs)


def _scored(tokens: list[int], logprobs: list[float] | None, tops: Any) -> list[_Scored]:
    return list(map(_Scored, tokens, logprobs or (), tops or itertools.repeat(())))


def _speller(lm: LanguageModel) -> Any:
    """Returns a function from a token to its bytes."""
    tokenizer = frozen(lm.tokenizer)
    texts = vocabulary_of(tokenizer, lm.model.config.vocab_size).texts
    return lambda token: texts.get(token) or (tokenizer.backend.id_to_token(token) or "").encode()
