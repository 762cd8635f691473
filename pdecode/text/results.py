"""What decoding returns."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pdecode.errors import PdecodeError
from pdecode.text import trace

# Fields that a record has only if they are set.
ON_REQUEST = "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "tool_calls", "closing_text"
# Fields that it never has.
UNRECORDED = "prompt_ids", "weight_versions", "routing", "stop_string", "commits", "spellings", "answer_start"


@dataclass(frozen=True)
class Stats:
    """What a result cost.

    The three times do not overlap. In a batch, each row counts all of every pass that it was in.

    Attributes:
        forward_passes: The sequential passes of the model, with the prompt counting as one.
        new_tokens: The length of the output.
        prompt_tokens: The length of the prompt.
        cached_tokens: The prompt's tokens that were not computed for this result.
        prefill_seconds: The time until the first token.
        decode_seconds: The time after it.
        compile_seconds: The time spent on building and compiling.
        head_rows_share: The mean share of the vocabulary that a certified head scored exactly.
        head_fallback_rate: The share of steps at which it ran the dense head.
        method: The method that ran.
    """

    forward_passes: int
    new_tokens: int
    prompt_tokens: int
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0
    head_rows_share: float | None = None
    head_fallback_rate: float | None = None
    method: str = ""

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / max(self.forward_passes, 1)


@dataclass(frozen=True)
class Point:
    """One point of a skeleton.

    Attributes:
        title: Its line in the outline.
        text: The point as it stands in the answer, without its number.
        tokens: All that was decoded for it. They equal those of its full prompt decoded alone.
        finish_reason: As for a `Result`.
        after: The numbers of the earlier points whose text it saw.
    """

    title: str
    text: str
    tokens: list[int]
    finish_reason: str
    after: tuple[int, ...] = ()


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks your program to make.

    Attributes:
        name: The tool's name.
        arguments: Its arguments, which fit its schema.
        id: What to give as the `tool_call_id` of its result.
    """

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True, kw_only=True)
class Result:
    """The answer to one prompt. In a notebook it shows its text coloured by the pass that committed each token.

    Attributes:
        text: The answer alone, with no special tokens, and cut before a stop string. Bytes that make no character
            become U+FFFD, and never change the text before them.
        reasoning: The thought, or None.
        tool_calls: With tools, the calls that are whole and fit their schemas. Otherwise it is None.
        points: A skeleton's points.
        tokens: The new ids, the end token included.
        prompt_ids: The ids of the prompt, as the model read it.
        finish_reason: "stop"; "length" where the limit shaped the output; "invalid" where a text failed its check at
            the end; or "cancelled".
        stop_string: The one of `stop` that ended the text, or None.
        valid: Under a constraint or with tools, whether it is a whole text of the language. Otherwise it is None.
        closing_text: With `close_in_time`, the end of `text` that the grammar wrote. Otherwise it is None.
        notes: Whatever did not go as asked.
        logprobs: The log-probability of each of `tokens`, if asked for.
        top_logprobs: Pairs of a token and its log-probability in each place, the likeliest first. The list is empty for
            a token that was not drawn.
        prompt_logprobs: The log-probability of each of the prompt's tokens. The first has 0.
        prompt_top_logprobs: The prompt's `top_logprobs`, if both options were given. The first has an empty list.
        weight_versions: For each of `tokens`, what `Engine.update_weights` returned for the weights that made it, or 0
            for the model as it was given.
        routing: From a model that was loaded with `routing=True`, the experts [n, layers, top_k] that each token was
            sent to, in the layers that have any. It covers the prompt and all of `tokens` but the last.
        seed: Repeats this result.
        stats: Counts and times.
        commits: The pass that settled each token, or 0 for none.
        spellings: The text that each token adds.
        answer_start: How many of the tokens belong to the thought.
    """

    text: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    points: list[Point] = field(default_factory=list)
    tokens: list[int]
    prompt_ids: list[int] = field(default_factory=list, repr=False)
    finish_reason: str
    stop_string: str | None = None
    valid: bool | None = None
    closing_text: str | None = None
    notes: list[str] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[list[tuple[int, float]]] | None = None
    weight_versions: list[int] = field(default_factory=list, repr=False)
    routing: Any = field(default=None, repr=False, compare=False)
    seed: int
    stats: Stats
    commits: list[int] = field(default_factory=list, repr=False)
    spellings: list[str] = field(default_factory=list, repr=False)
    answer_start: int = field(default=0, repr=False)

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
        """Returns the record that the command line prints."""
        unasked = (name for name in ON_REQUEST if getattr(self, name) is None)
        left_out = dict.fromkeys((*UNRECORDED, *unasked))
        record = dataclasses.asdict(dataclasses.replace(self, **left_out))  # type: ignore[arg-type]
        return {name: value for name, value in record.items() if name not in left_out}

    def trace_html(self) -> str:
        """Returns the output, coloured by the pass that committed each token."""
        return trace.html(self.spellings, self.commits, self.stats.forward_passes)

    def _repr_html_(self) -> str:
        return self.trace_html()


@dataclass(frozen=True)
class Piece:
    """A step of a stream.

    Attributes:
        text: More of the answer. The pieces' texts join to the result's.
        reasoning: More of the thought.
        point: With a skeleton, the index in the outline of the point that this belongs to.
        preview: With a skeleton, more of that point as soon as it exists, with whatever may later be cut. `text`
            repeats it in its turn, mostly a sentence at a time.
        result: The whole result, on the last piece.
        tokens: More of the new ids, which join to the result's. Their text may come later, as where it could begin a
            stop string. A skeleton's all come at its end.
        logprobs: Their log-probabilities, if asked for.
        top_logprobs: The likeliest tokens in their places, if asked for.
        weight_versions: The version of the weights that made each of `tokens`.
        tool_calls: The calls that have become whole, which join to the result's.
        spellings: The text that each of `tokens` adds.
        answer_start: How many of all the tokens so far belong to the thought. It is final once there is text.
    """

    text: str = ""
    reasoning: str = ""
    point: int | None = None
    preview: str = ""
    result: Result | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list, repr=False)
    answer_start: int = field(default=0, repr=False)


Event = Piece | Result | PdecodeError  # a request is told pieces, and then one of the others
Listener = Callable[[Event], None]
