"""Judges how a constrained output ended: whether it is valid, what the grammar adds to it, and which calls it holds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdecode.decoding.loop import bucket
from pdecode.decoding.scoring import score
from pdecode.engine.adapters import Adapter
from pdecode.grammar import Constraint, Guide
from pdecode.grammar.bans import Bans
from pdecode.models import PagedModel
from pdecode.models.bank import with_loras
from pdecode.sampling import Logprobs, Sampling
from pdecode.text.calls import tool_calls
from pdecode.text.query import Query
from pdecode.text.results import ToolCall


class Ending(NamedTuple):
    finish_reason: str
    kept: int  # how many of the model's tokens stay
    closing: Sequence[int] = ()  # the tokens that the grammar puts after them, to close the text in time
    valid: bool | None = None
    notes: Sequence[str] = ()
    tool_calls: list[ToolCall] | None = None


def judge_ending(query: Query, guide: Guide, bans: Bans | None, tokens: list[int], finish_reason: str) -> Ending:
    """Returns the ending of an output that has stopped for this reason. The guide is left at the end of its text."""
    cursor, kept, closing, notes = guide.cursor, len(tokens), list[int](), []
    guide.follow(tokens)
    calls = query.calls
    is_an_answer = query.answer is not None and not (calls and calls.from_the_first_call(cursor.text()))
    closes = query.closes_in_time and finish_reason == "length" and is_an_answer
    # A text such as "12" is in the language of numbers, but was not what the model meant if more digits could follow.
    # Under tools alone, the text before or between calls is free, and may end anywhere.
    may_end_here = finish_reason == "stop" or closes or not is_an_answer
    valid = cursor.accepting and (may_end_here or not cursor.may_go_on())
    if not valid and closes and (closed := _close(query, guide, bans, tokens)):
        (kept, closing), valid = closed, True
        notes.append(f"The grammar wrote the output's end, in closing_text, to meet the limit of {query.limit} tokens.")
    elif not valid and finish_reason == "length":
        what = "its turn was whole. A tool call that it cut is left out" if not is_an_answer else "the output was whole"
        notes.append(f"The limit of {query.limit} tokens came before {what}.")
    cursor.back_to(kept)
    guide.follow(tokens[:kept] + closing)

    made, faults = tool_calls(calls, cursor.text(), valid, query.tokens) if calls else (None, [])
    if valid and is_an_answer and query.answer and (fault := query.answer.fault(_answer_in(query, cursor.text()))):
        faults = [fault]
    if faults:
        valid, finish_reason = False, "invalid" if finish_reason == "stop" else finish_reason
    return Ending(finish_reason, kept, closing, valid, notes + faults, made)


def cut_by_a_stop(ending: Ending, answer: Constraint, text: str) -> Ending:
    """Returns the ending of a constrained text that a stop string has cut. What is left may still be whole."""
    valid = answer.accepts(text)
    notes = [] if valid else ["A stop string came before the output was whole."]
    return ending._replace(finish_reason="stop", valid=valid, notes=[*(ending.notes if ending.closing else ()), *notes])


def closing_logprobs(
    model: PagedModel, adapter: Adapter | None, query: Query, tokens: list[int], count: int
) -> list[float]:
    """Returns the log-probabilities of the last `count` tokens, which were not drawn. Once warped, they are certain."""
    text, mode = query.tokens + tokens, query.options.scoring
    if not count or mode in (Logprobs.NONE, Logprobs.WARPED) or not model.config.autoregressive:
        return [0.0] * count
    padded = np.zeros((1, min(bucket(len(text)), model.config.max_model_len)), np.int32)
    padded[0, : len(text)] = text
    heat = (query.options.sampling or Sampling()).temperature if mode == Logprobs.TEMPERED else 1
    model = model if adapter is None else with_loras(model, adapter.loras)
    scores = score(model, padded, np.array([len(text)]), temperature=heat or 1)
    return np.asarray(scores)[0, len(text) - count : len(text)].tolist()


def _answer_in(query: Query, text: bytes) -> bytes:
    """With channels, the grammar of a turn covers the thought too. The answer follows its last mark."""
    marks = query.calls.stand_ins.values() if query.calls else ()
    return text[max((text.rfind(mark.encode()) + 1 for mark in marks), default=0) :]


def _close(query: Query, guide: Guide, bans: Bans | None, tokens: list[int]) -> tuple[int, list[int]] | None:
    """Returns what `Guide.close` does, unless the ending holds something banned."""
    if (closed := guide.close(query.limit)) is None:
        return None
    kept, closing = closed
    if any(query.bias.get(token) == -math.inf for token in closing):
        return None
    return None if bans and not bans.allows(tokens[:kept] + closing) else closed
