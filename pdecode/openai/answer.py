"""What the answers to the three kinds of request have in common."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pdecode.loading.language_model import LanguageModel
from pdecode.openai.errors import Failure
from pdecode.openai.logprobs import OutputScores, Speller
from pdecode.openai.requests import Request, listed_alternatives
from pdecode.text.results import Piece, Result, ToolCall

Json = dict[str, Any]


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt's tokens
    output: int
    reasoning: int  # of the output's

    @staticmethod
    def of(results: Sequence[Result], n: int) -> "Usage":
        """A prompt counts once for its `n` samples, and is cached as far as none of them computed it."""
        groups = [[result.stats for result in results[at : at + n]] for at in range(0, len(results), n)]
        return Usage(
            sum(group[0].prompt_tokens for group in groups),
            sum(min(stats.cached_tokens for stats in group) for group in groups),
            sum(len(result.tokens) for result in results),
            sum(result.answer_start for result in results),
        )


class Answer:
    """Writes the answer to one request, either whole or as events. A whole output is written as a single piece.

    Args:
        lm: The model that answers.
        request: What it answers.
        name: What the answer's ids are made from.
        prompt_ids: The prompt of each output.
    """

    end_of_stream: str | None = None  # what follows the last event
    has_named_events = False

    def __init__(self, lm: LanguageModel, request: Request, name: str, prompt_ids: Sequence[list[int]]) -> None:
        self.lm, self.request, self.name, self.prompt_ids = lm, request, name, prompt_ids
        self.body, self.created = request.body, int(time.time())
        self.model = self.body.model if isinstance(self.body.model, str) else lm.name
        alternatives, as_ids = listed_alternatives(request), getattr(self.body, "return_tokens_as_token_ids", False)
        self.speller = None if alternatives is None else Speller(lm, alternatives, as_ids)

    def whole(self, results: Sequence[Result]) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterator[Json]:
        """Yields the events that come before any piece."""
        yield from ()

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        """Yields the events for a piece of one of the outputs."""
        raise NotImplementedError

    def closing(self, results: Sequence[Result]) -> Iterator[Json]:
        """Yields the events that come after all pieces."""
        raise NotImplementedError

    def failing(self, failure: Failure) -> Json:
        """Returns the event that ends a stream which has failed."""
        return failure.body()

    def new_scores(self, answer_only: bool) -> OutputScores:
        given = self.request.options.stop_tokens
        return OutputScores(self.lm.model.config.end_tokens if given is None else given, answer_only)


def as_one_piece(result: Result) -> Piece:
    return Piece(
        result.text,
        result.reasoning or "",
        result=result,
        tokens=result.tokens,
        logprobs=result.logprobs or [],
        top_logprobs=result.top_logprobs or [],
        tool_calls=result.tool_calls or [],
        spellings=result.spellings,
    )


def remarks(result: Result) -> Json:
    """Returns what the protocol has no field for, where there is something to say."""
    return ({"valid": False} if result.valid is False else {}) | ({"notes": result.notes} if result.notes else {})


def function_of(call: ToolCall) -> Json:
    return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
