"""Log-probabilities in the protocol's three forms, and which tokens have them."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pdecode.grammar.vocabulary import vocabulary_of
from pdecode.loading.language_model import LanguageModel
from pdecode.text.results import Piece, Result
from pdecode.tokenizer import frozen

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and the protocol writes this.


class Scored(NamedTuple):
    token: int
    logprob: float
    top: Sequence[tuple[int, float]]
    spelling: str


def scored(tokens: list[int], logprobs: list[float] | None, tops: Any, spellings: Iterable[str]) -> list[Scored]:
    return list(map(Scored, tokens, logprobs or (), tops or itertools.repeat(()), spellings))


class OutputScores:
    """Lets an output's scores through once it is certain that they belong to its text.

    The end token's never do. With `answer_only`, those of the thought do not either.
    """

    def __init__(self, end_tokens: Collection[int], answer_only: bool) -> None:
        self._end_tokens, self._answer_only = end_tokens, answer_only
        self._all: list[Scored] = []
        self._passed, self._is_answering = 0, not answer_only

    def add(self, piece: Piece) -> list[Scored]:
        self._all += scored(piece.tokens, piece.logprobs, piece.top_logprobs, piece.spellings)
        self._is_answering |= bool(piece.text or piece.result)
        if not self._is_answering or not self._all:
            return []
        met_its_limit = piece.result is not None and piece.result.finish_reason == "length"
        end = len(self._all) - (self._all[-1].token in self._end_tokens and not met_its_limit)
        start = max(self._passed, (piece.result or piece).answer_start * self._answer_only)
        self._passed = max(start, end)
        return self._all[start:end]


class Speller:
    """Writes scores with so many `alternatives` each. With `as_ids`, a token is spelled as in vLLM: `token_id:42`."""

    def __init__(self, lm: LanguageModel, alternatives: int, as_ids: bool = False) -> None:
        self._tokenizer, self._alternatives, self._as_ids = frozen(lm.tokenizer), alternatives, as_ids
        self._texts = vocabulary_of(self._tokenizer, lm.model.config.vocab_size).texts

    def for_a_chat(self, places: Sequence[Scored]) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            shown = None if token in self._tokenizer.special else list(self._bytes(token))  # They join to the content.
            return {"token": self._name(token), "logprob": max(logprob, _IMPOSSIBLE), "bytes": shown}

        return [entry(x.token, x.logprob) | {"top_logprobs": [entry(*own) for own in self._top(x)]} for x in places]

    def for_a_completion(self, places: Sequence[Scored], offset: int, opens_a_prompt: bool) -> dict[str, Any]:
        """`offset` is that of the first token in the text. A prompt's first token has no score."""

        def top(place: Scored) -> dict[str, float]:
            """The chosen token is always among them, and it wins over others of the same spelling."""
            pairs = (*reversed(self._top(place)), (place.token, place.logprob))
            return {self._name(token): max(logprob, _IMPOSSIBLE) for token, logprob in pairs}

        unscored, rest = [None] * opens_a_prompt, places[opens_a_prompt:]
        return {
            "tokens": [self._name(place.token) for place in places],
            "token_logprobs": [*unscored, *(max(place.logprob, _IMPOSSIBLE) for place in rest)],
            "top_logprobs": [*unscored, *map(top, rest)],
            "text_offset": list(itertools.accumulate((len(x.spelling) for x in places), initial=offset))[:-1],
        }

    def for_a_prompt(self, result: Result) -> list[dict[str, Any] | None]:
        """Returns vLLM's `prompt_logprobs`. A token's rank is null if it is not among the alternatives."""

        def by_id(place: Scored) -> dict[str, Any]:
            ranks = {token: rank for rank, (token, _) in enumerate(self._top(place), 1)}
            return {
                str(token): {
                    "logprob": max(x, _IMPOSSIBLE),
                    "rank": ranks.get(token),
                    "decoded_token": self._name(token),
                }
                for token, x in ((place.token, place.logprob), *self._top(place))
            }

        places = scored(result.prompt_ids, result.prompt_logprobs, result.prompt_top_logprobs, itertools.repeat(""))
        return [None, *map(by_id, places[1:])]

    def _top(self, place: Scored) -> Sequence[tuple[int, float]]:
        return place.top[: self._alternatives]

    def _bytes(self, token: int) -> bytes:
        return self._texts.get(token) or (self._tokenizer.backend.id_to_token(token) or "").encode()

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._bytes(token).decode(errors="replace")
