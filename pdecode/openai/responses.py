"""Writes the answer to `/v1/responses`: items for the thought, the text and the calls, and their events."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pdecode.openai.answer import Answer, Json, Usage, as_one_piece, function_of, remarks
from pdecode.openai.errors import Failure
from pdecode.options import Options
from pdecode.text.results import Piece, Result, ToolCall
from pdecode.tools import offered_tools

_INCOMPLETE = {"length": "max_output_tokens", "invalid": "content_filter"}


class ResponseAnswer(Answer):
    """One item is open at a time. The calls come last, when the text is whole."""

    has_named_events = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scores, self._numbers = self.new_scores(answer_only=True), itertools.count()
        self._output: list[Json] = []  # the items that are whole
        self._open: str | None = None  # "reasoning_text" or "output_text"
        self._texts, self._logprobs = list[str](), list[Json]()  # of the open item

    def whole(self, results: Sequence[Result]) -> Json:
        deque(self.events(0, as_one_piece(results[0])), maxlen=0)
        return self._ended(results[0])

    def opening(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        result, places = piece.result, self._scores.add(piece)
        logprobs = list(map(_with_bytes, self.speller.for_a_chat(places))) if self.speller else []
        if piece.reasoning:
            yield from self._write("reasoning_text", piece.reasoning)
        is_empty = result is not None and not (result.text or result.tool_calls)
        if piece.text or is_empty or (logprobs and self._open == "output_text"):
            yield from self._write("output_text", piece.text, logprobs=logprobs)
        if result is not None:
            yield from self._close("incomplete" if result.finish_reason in _INCOMPLETE else "completed")
            for call in result.tool_calls or ():
                yield from self._call(call)

    def closing(self, results: Sequence[Result]) -> Iterator[Json]:
        response = self._ended(results[0])
        yield self._event(response["status"], response=response)

    def failing(self, failure: Failure) -> Json:
        error = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": failure.message}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _id(self, prefix: str) -> str:
        return f"{prefix}_{self.name}_{len(self._output)}"

    def _item(self, status: str, content: list[Json]) -> Json:
        """Returns the open item."""
        if self._open == "reasoning_text":
            return {"id": self._id("rs"), "type": "reasoning", "status": status, "summary": [], "content": content}
        return {"id": self._id("msg"), "type": "message", "status": status, "role": "assistant", "content": content}

    def _part(self) -> Json:
        """Returns the open item's content so far."""
        extras = {"annotations": [], "logprobs": list(self._logprobs)} if self._open == "output_text" else {}
        return {"type": self._open, "text": "".join(self._texts), **extras}

    def _place(self) -> Json:
        return {"item_id": self._item("", [])["id"], "output_index": len(self._output), "content_index": 0}

    def _write(self, kind: str, text: str, **scores: list[Json]) -> Iterator[Json]:
        if self._open != kind:
            yield from self._close("completed")
            self._open = kind
            yield self._event("output_item.added", output_index=len(self._output), item=self._item("in_progress", []))
            yield self._event("content_part.added", **self._place(), part=self._part())
        self._texts.append(text)
        self._logprobs += scores.get("logprobs", [])
        yield self._event(f"{kind}.delta", **self._place(), delta=text, **scores)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        part = self._part()
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._event(f"{self._open}.done", **self._place(), **whole)
        yield self._event("content_part.done", **self._place(), part=part)
        yield self._done(self._item(status, [part]))
        self._open, self._texts, self._logprobs = None, [], []

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = {"id": self._id("fc"), "type": "function_call", "call_id": call.id, **function_of(call)}
        place, begun = {"output_index": len(self._output)}, item | {"arguments": "", "status": "in_progress"}
        yield self._event("output_item.added", **place, item=begun)
        yield self._event("function_call_arguments.delta", **place, item_id=item["id"], delta=item["arguments"])
        yield self._event("function_call_arguments.done", **place, item_id=item["id"], **function_of(call))
        yield self._done(item | {"status": "completed"})

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _response(self, status: str) -> Json:
        """Returns the response so far, which repeats the request's settings."""
        body, options = self.body, self.request.options
        assert options.sampling is not None
        tools = ({"type": "function", **tool.for_template()["function"]} for tool in options.tools or ())
        return {
            "id": f"resp_{self.name}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": options.parallel_tool_calls,
            "reasoning": body.reasoning.model_dump(),
            "store": False,
            "temperature": options.sampling.temperature,
            "top_p": options.sampling.top_p,
            "text": {"format": {"type": "text"}} | body.text.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": _tool_choice(options),
            "tools": list(tools),
        }

    def _ended(self, result: Result) -> Json:
        usage, reason = Usage.of([result], 1), _INCOMPLETE.get(result.finish_reason)
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        response = self._response("incomplete" if reason else "completed")
        return response | {"incomplete_details": reason and {"reason": reason}, "usage": counts, **remarks(result)}


def _tool_choice(options: Options) -> Any:
    tools, mode = offered_tools(options.tool_choice, tuple(options.tools or ()))
    named = [{"type": "function", "name": tool.name} for tool in tools]
    if isinstance(options.tool_choice, Mapping):
        return {"type": "allowed_tools", "mode": mode, "tools": named}
    return named[0] if mode == "named" else mode


def _with_bytes(entry: Json) -> Json:
    """Here a special token's bytes are an empty list, where a chat has null."""
    tops = {"top_logprobs": list(map(_with_bytes, entry["top_logprobs"]))} if "top_logprobs" in entry else {}
    return entry | {"bytes": entry["bytes"] or []} | tops
