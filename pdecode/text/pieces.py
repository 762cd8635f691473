"""Cuts an output into a stream's pieces, each with what the ones before did not have."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdecode.grammar import Guide
from pdecode.sampling import Score
from pdecode.text.calls import tool_calls
from pdecode.text.query import Query
from pdecode.text.results import Piece, ToolCall
from pdecode.text.transcript import Transcript

_GROWTH = (
    17 / 16
)  # A turn that cannot end yet is searched for calls when it has grown so much, which takes linear time.


@dataclass
class StreamProgress:
    """How much of an output its stream has been given."""

    tokens: int = 0
    calls: int = 0
    searched: int = 0  # the tokens of the turn when it was last searched for calls

    def calls_so_far(self, query: Query, guide: Guide | None) -> list[ToolCall]:
        """Returns the whole calls of an unfinished turn, or none if it is not worth a search now."""
        if query.calls is None or guide is None:
            return []
        length = len(guide.cursor.tokens)
        if not guide.cursor.accepting and length < _GROWTH * self.searched:
            return []
        self.searched = length
        return tool_calls(query.calls, guide.cursor.text(), False, query.tokens)[0]

    def news(
        self, query: Query, transcript: Transcript, tokens: list[int], scores: Sequence[Score], calls: list[ToolCall]
    ) -> Piece | None:
        """Returns the next piece, given all that is certain so far."""
        text, spellings = transcript.news(), transcript.spellings[self.tokens :]
        new, scores, calls = tokens[self.tokens :], scores[self.tokens : len(tokens)], calls[self.calls :]
        self.tokens, self.calls = self.tokens + len(new), self.calls + len(calls)
        if not (text.text or text.reasoning or new or calls):
            return None
        logprobs = [score.logprob for score in scores] if query.options.scoring else []
        tops = [score.top for score in scores] if query.options.top_logprobs else []
        return Piece(
            text.text,
            text.reasoning,
            tokens=new,
            logprobs=logprobs,
            top_logprobs=tops,
            tool_calls=calls,
            spellings=spellings + [""] * (len(new) - len(spellings)),
            answer_start=transcript.answer_start,
        )
