"""Results as the lines of an OpenAI Batch output file."""

import dataclasses
import itertools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pdecode.batch.inputs import Task
from pdecode.batch.sink import Record, openai_id
from pdecode.files import Row
from pdecode.grammar.vocabulary import vocabulary_of
from pdecode.loading.language_model import LanguageModel
from pdecode.text.detokeniser import Detokeniser
from pdecode.text.query import prompt_tokens
from pdecode.text.results import Result, ToolCall
from pdecode.tokenizer import FrozenTokenizer, frozen

Body = Mapping[str, Any]


def line(index: int, row: Row, body: Body) -> Record:
    response = {"status_code": 200, "request_id": f"req_{index:012}", "body": body}
    return {"id": openai_id(index), "custom_id": row.values["custom_id"], "response": response, "error": None}


def failed_line(index: int, row: Row, cause: Exception) -> Record:
    """The errors that a request can cause are all ValueErrors."""
    code = "invalid_request" if isinstance(cause, ValueError) else "server_error"
    error = {"code": code, "message": f"Line {row.line}: {cause}"}
    return {"id": openai_id(index), "custom_id": row.values.get("custom_id"), "response": None, "error": error}


def chat(lm: LanguageModel, index: int, request: Body, _: Sequence[Task], results: Sequence[Result]) -> Body:
    tokenizer = frozen(lm.tokenizer)

    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = _bytes(lm, tokenizer, token)
        shown = None if token in tokenizer.special else list(text)  # so that they join to the content
        return {"token": text.decode(errors="replace"), "logprob": logprob, "bytes": shown}

    def choice(result: Result) -> dict[str, Any]:
        message = {"role": "assistant", "content": result.text, "refusal": None, **_thought(result)}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": list(map(_call, result.tool_calls))}  # type: ignore[dict-item]
        entries = [
            entry(token, x) | {"top_logprobs": [entry(*y) for y in top]} for token, x, top in _scored(lm, result)
        ]
        return {
            "message": message,
            "logprobs": None if result.logprobs is None else {"content": entries, "refusal": None},
        }

    body = _body(lm, request, results, list(map(choice, results)), len(results))
    return {"id": f"chatcmpl-{index:012}", "object": "chat.completion", **body}


def completion(lm: LanguageModel, index: int, request: Body, tasks: Sequence[Task], results: Sequence[Result]) -> Body:
    tokenizer = frozen(lm.tokenizer)

    def spelled(token: int) -> str:
        return _bytes(lm, tokenizer, token).decode(errors="replace")

    def choice(task: Task, result: Result) -> dict[str, Any]:
        echo, scored, spellings, start = "", _scored(lm, result), result.spellings, 0
        if request.get("echo"):
            tokens = prompt_tokens(lm, *task)
            echoed = list(map(Detokeniser(tokenizer, False).push, tokens))
            echo, spellings = task[0] if isinstance(task[0], str) else "".join(echoed), echoed + spellings
            scored = _with_tops(tokens, result.prompt_logprobs, result.prompt_top_logprobs) + scored
        elif isinstance(task[0], str):
            start = len(task[0])
        logprobs = {
            "tokens": [spelled(token) for token, _, _ in scored],
            "token_logprobs": [logprob for _, logprob, _ in scored],
            "top_logprobs": [{spelled(token): x for token, x in reversed(top)} for _, _, top in scored],
            "text_offset": list(itertools.accumulate(map(len, spellings), initial=start))[: len(scored)],
        }
        return {
            "text": echo + result.text,
            "logprobs": None if result.logprobs is None else logprobs,
            **_thought(result),
        }

    if request.get("max_tokens") == 0:
        results = [dataclasses.replace(x, text="", tokens=[], finish_reason="length", reasoning=None) for x in results]
    prompts = 1 if tasks[0][0] is request["prompt"] else len(request["prompt"])
    body = _body(lm, request, results, list(map(choice, tasks, results)), len(results) // prompts)
    return {"id": f"cmpl-{index:012}", "object": "text_completion", **body}


def _body(lm: LanguageModel, request: Body, results: Sequence[Result], choices: list[dict[str, Any]], n: int) -> Body:
    """A prompt counts once for its `n` samples."""
    read = sum(result.stats.prompt_tokens for result in results[::n])
    written = sum(len(result.tokens) for result in results)
    for number, (choice, result) in enumerate(zip(choices, results)):
        choice |= {
            "index": number,
            "finish_reason": _finish_reason(result),
            **({"valid": False} if result.valid is False else {}),
            **({"notes": result.notes} if result.notes else {}),
        }
    return {
        "created": int(time.time()),
        "model": request["model"] if isinstance(request.get("model"), str) else lm.name,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _finish_reason(result: Result) -> str:
    """OpenAI has no word for a text that failed its last check, and this one alone says not to trust it."""
    return {"stop": "tool_calls" if result.tool_calls else "stop", "invalid": "content_filter"}.get(
        result.finish_reason, result.finish_reason
    )


def _call(call: ToolCall) -> Body:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _thought(result: Result) -> dict[str, str]:
    return {} if result.reasoning is None else {"reasoning_content": result.reasoning}


def _scored(lm: LanguageModel, result: Result) -> list[tuple[int, float, Any]]:
    """The end token is no part of the text, and is left out."""
    ended = result.finish_reason != "length" and result.tokens[-1] in lm.model.config.end_tokens
    return _with_tops(result.tokens[: len(result.tokens) - ended], result.logprobs, result.top_logprobs)


def _with_tops(tokens: list[int], logprobs: list[float] | None, tops: Any) -> list[tuple[int, float, Any]]:
    return list(zip(tokens, logprobs or (), tops or itertools.repeat(())))


def _bytes(lm: LanguageModel, tokenizer: FrozenTokenizer, token: int) -> bytes:
    texts = vocabulary_of(tokenizer, lm.model.config.vocab).texts
    return texts.get(token) or (tokenizer.backend.id_to_token(token) or "").encode()
