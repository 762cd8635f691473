"""What decoding returns."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pdecode.errors import PdecodeError
from pdecode.text import trace

# Fields that a record has only if they are set.
ON_REQUEST = "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "tool_calls", "closing_text"


@dataclass(frozen=True)
class Stats:
    forward_passes: int  # sequential passes of the model, the prompt counting as one
    new_tokens: int
    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt, which were not computed for this result
    prefill_seconds: float = 0.0  # until the first token
    decode_seconds: float = 0.0  # in a batch, the rows share this time
    compile_seconds: float = 0.0
    head_rows_share: float | None = None  # a certified head's mean share of the vocabulary scored exactly
    head_fallback_rate: float | None = None
    method: str = ""

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / max(self.forward_passes, 1)


@dataclass(frozen=True)
class Point:
    """One point of a skeleton."""

    title: str
    text: str  # as it stands in the answer, without its number
    tokens: list[int]  # of the expansion
    finish_reason: str
    after: tuple[int, ...] = ()  # the numbers of the earlier points whose text it saw


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""  # for the `tool_call_id` of its result


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None  # if there were tools; only whole calls that fit their schemas
    points: list[Point] = field(default_factory=list)
    tokens: list[int]
    finish_reason: str  # "stop"; "length" where the limit shaped the output; "invalid"; or "cancelled"
    valid: bool | None = None
    closing_text: str | None = None  # with `close_in_time`, the end of `text` that the grammar wrote
    notes: list[str] = field(default_factory=list)  # whatever did not go as asked
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None  # (token, logprob) in each place, the likeliest first
    prompt_logprobs: list[float] | None = None  # of each of the prompt's tokens; 0 for the first
    prompt_top_logprobs: list[list[tuple[int, float]]] | None = None  # if both of those were asked for
    seed: int
    stats: Stats
    commits: list[int] = field(default_factory=list, repr=False)  # the pass that settled each token; 0 for none
    spellings: list[str] = field(default_factory=list, repr=False)  # the text that each token adds
    answer_start: int = field(default=0, repr=False)  # how many of the tokens belong to the thought

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation, with its thought and its calls."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls or ()
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text, **{key: x for key, x in optional.items() if x}}

    def to_dict(self) -> dict[str, Any]:
        """The record that the command line prints."""
        unasked = (name for name in ON_REQUEST if getattr(self, name) is None)
        left_out = {"commits", "spellings", "answer_start", *unasked}
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in left_out}

    def trace_html(self) -> str:
        """The output, coloured by the pass that committed each token."""
        return trace.html(self.spellings, self.commits, self.stats.forward_passes)

    def _repr_html_(self) -> str:
        return self.trace_html()


@dataclass(frozen=True)
class Piece:
    """A step of a stream. The pieces' `text` joins to the result's."""

    text: str = ""
    reasoning: str = ""  # more of a thinking model's thought
    point: int | None = None  # with a skeleton, the index of the point that this belongs to
    preview: str = ""  # with a skeleton, more of that point as soon as it exists; `text` repeats it in its turn
    result: Result | None = None  # on the last piece


Event = Piece | Result | PdecodeError  # a request is told pieces, and then one of the others
Listener = Callable[[Event], None]
