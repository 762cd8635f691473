"""Writes the answers to `/v1/chat/completions` and `/v1/completions`, which are lists of choices."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pdecode.openai.answer import Answer, Json, Usage, as_one_piece, function_of, remarks
from pdecode.openai.logprobs import Scored, Speller, scored
from pdecode.text.detokeniser import Detokeniser
from pdecode.text.results import Piece, Result
from pdecode.tokenizer import frozen


class _Choices(Answer):
    end_of_stream = "[DONE]"
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._begun: set[int] = set()

    def whole(self, results: Sequence[Result]) -> Json:
        results = list(map(self._as_shown, results))
        choices = [self._choice(index, as_one_piece(result)) for index, result in enumerate(results)]
        return self._with_heading(self.kind, choices) | {"usage": self._usage(results)}

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        has_ids = piece.tokens and (self.speller or self.body.return_token_ids)
        if piece.text or piece.reasoning or piece.tool_calls or piece.result or has_ids:
            yield self._with_heading(self.chunk_kind, [self._choice(index, piece)])

    def closing(self, results: Sequence[Result]) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._with_heading(self.chunk_kind, []) | {"usage": self._usage(list(map(self._as_shown, results)))}

    def _content(self, index: int, piece: Piece, is_first: bool) -> Json:
        """Returns the fields of a choice that depend on the kind of request."""
        raise NotImplementedError

    def _as_shown(self, result: Result) -> Result:
        return result

    def _with_heading(self, kind: str, choices: list[Json]) -> Json:
        heading = {"id": self.id_prefix + self.name, "object": kind, "created": self.created, "model": self.model}
        return heading | {"choices": choices}

    def _choice(self, index: int, piece: Piece) -> Json:
        is_first, body, result = index not in self._begun, self.body, piece.result
        self._begun.add(index)
        if result and result.stop_string and body.include_stop_str_in_output:
            piece = dataclasses.replace(piece, text=piece.text + result.stop_string)
        choice = {"index": index, **self._content(index, piece, is_first), "finish_reason": None}
        if body.return_token_ids:
            choice |= {"token_ids": piece.tokens} | ({"prompt_token_ids": self.prompt_ids[index]} if is_first else {})
        if result is None:
            return choice
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = Speller(self.lm, body.prompt_logprobs).for_a_prompt(result)
        if result.stop_string:
            choice["stop_reason"] = result.stop_string
        return choice | {"finish_reason": _finish_reason(result), **remarks(result)}

    def _usage(self, results: Sequence[Result]) -> Json:
        usage = Usage.of(results, self.request.n)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class ChatAnswer(_Choices):
    """Its log-probabilities are those of the content, and so leave out the thought."""

    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scores = defaultdict[int, Any](functools.partial(self.new_scores, answer_only=True))
        self._calls = Counter[int]()  # that each choice has streamed

    def _with_heading(self, kind: str, choices: list[Json]) -> Json:
        """A chat has one prompt, so vLLM puts what concerns it beside the choices."""
        names = "prompt_token_ids", "prompt_logprobs"
        of_the_prompt = {name: choice.pop(name) for choice in choices for name in names if name in choice}
        return super()._with_heading(kind, choices) | of_the_prompt

    def _content(self, index: int, piece: Piece, is_first: bool) -> Json:
        logprobs = self.speller and {
            "content": self.speller.for_a_chat(self._scores[index].add(piece)),
            "refusal": None,
        }
        calls = [{"id": call.id, "type": "function", "function": function_of(call)} for call in piece.tool_calls]
        if not self.body.stream:
            message = {"role": "assistant", "content": piece.text, "refusal": None, **_thought(piece)}
            message |= {"content": piece.text or None, "tool_calls": calls} if calls else {}
            return {"message": message, "logprobs": logprobs}
        delta: Json = {"role": "assistant", "content": ""} if is_first else {}
        delta |= ({"content": piece.text} if piece.text else {}) | _thought(piece)
        if calls:
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls, self._calls[index])]
            self._calls[index] += len(calls)
        return {"delta": delta, "logprobs": logprobs}


class CompletionAnswer(_Choices):
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scores = defaultdict[int, Any](functools.partial(self.new_scores, answer_only=False))
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        """A prompt's scores come with the result, so an answer that opens with them is a single chunk."""
        if self.body.max_tokens != 0 and not (self.body.echo and self.speller):
            yield from super().events(index, piece)
        elif piece.result:
            yield from super().events(index, as_one_piece(self._as_shown(piece.result)))

    def _as_shown(self, result: Result) -> Result:
        """A request for no tokens has had one decoded all the same."""
        nothing: Json = {"text": "", "tokens": [], "reasoning": None, "answer_start": 0, "stop_string": None}
        return dataclasses.replace(result, finish_reason="length", **nothing) if self.body.max_tokens == 0 else result

    def _content(self, index: int, piece: Piece, is_first: bool) -> Json:
        prompt, echoes = self.request.prompts[index // self.request.n], is_first and self.body.echo
        echo, echoed = self._echo(prompt, self.prompt_ids[index], piece.result) if echoes else ("", [])
        choice: Json = {"text": echo + piece.text, "logprobs": None, **_thought(piece)}
        if self.speller is None:
            return choice
        places = echoed + self._scores[index].add(piece)
        offset = self._offsets.get(index, len(prompt) if isinstance(prompt, str) and not echoes else 0)
        self._offsets[index] = offset + sum(len(place.spelling) for place in places)
        return choice | {"logprobs": self.speller.for_a_completion(places, offset, echoes)}

    def _echo(self, prompt: Any, tokens: list[int], result: Result | None) -> tuple[str, list[Scored]]:
        spellings = list(map(Detokeniser(frozen(self.lm.tokenizer), False).push, tokens))
        places = scored(tokens, result.prompt_logprobs, result.prompt_top_logprobs, spellings) if result else []
        return prompt if isinstance(prompt, str) else "".join(spellings), places


def _finish_reason(result: Result) -> str:
    """OpenAI has no word for a text that failed its last check, and this one alone says not to trust it."""
    reasons = {"stop": "tool_calls" if result.tool_calls else "stop", "invalid": "content_filter"}
    return reasons.get(result.finish_reason, result.finish_reason)


def _thought(piece: Piece) -> Json:
    """Clients look for it under either name."""
    has_one = piece.reasoning or (piece.result and piece.result.reasoning == "")
    return dict.fromkeys(("reasoning_content", "reasoning"), piece.reasoning) if has_one else {}
