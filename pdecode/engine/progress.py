"""The host's record of one sequence: its text, its constraint's state and its costs."""

import functools
from collections.abc import Callable

import numpy as np

from pdecode.clock import Lap
from pdecode.decoding.loop import bucket
from pdecode.decoding.pure import score
from pdecode.decoding.state import Status
from pdecode.engine.reuse import PromptCache
from pdecode.engine.runner import Entry, Gain
from pdecode.errors import DecodingError, PdecodeError, failures_named
from pdecode.grammar import Guide
from pdecode.loading.language_model import LanguageModel
from pdecode.sampling import Logprobs, Sampling
from pdecode.text.query import Query
from pdecode.text.results import Listener, Piece, Result, Stats
from pdecode.text.thoughts import usual_thought
from pdecode.text.transcript import Transcript

_UNREADABLE = "The output could not be read"


def make_guide(lm: LanguageModel, query: Query) -> Guide | None:
    constraint = query.options.constraint
    if constraint is None:
        return None
    guide = constraint.guide(lm.tokenizer, lm.model.config.vocab, query.stop_tokens, query.thought)
    if query.options.close_in_time:
        guide.check_room(query.limit)
    return guide


class Progress:
    def __init__(self, lm: LanguageModel, query: Query, notify: Listener, streams: Callable[[], bool]) -> None:
        self.query, self.notify, self._lm, self._streams = query, notify, lm, streams
        self.error: PdecodeError | None = None
        self._status, self._passes, self._cache = Status.RUNNING, 0, query.options.cache
        self._tokens, self._logprobs, self._commits = list[int](), list[float](), list[int]()
        self._tally, self._prefill, self._decode = np.zeros(3), Lap(), Lap()

    @functools.cached_property
    def guide(self) -> Guide | None:
        """Made late, so that a long queue takes little memory."""
        return make_guide(self._lm, self.query)

    @functools.cached_property
    def _transcript(self) -> Transcript:
        return Transcript(self._lm.tokenizer, self.query)

    @property
    def ended(self) -> bool:
        return self._status != Status.RUNNING or self.error is not None

    @property
    def watches(self) -> bool:
        """Whether the host must see every pass."""
        return self._streams() or bool(self.query.options.stop)

    def take_cache(self) -> PromptCache | None:
        """The one in which to look for its prompt; None after the first call."""
        cache, self._cache = self._cache, None
        return cache

    def entry(self) -> Entry:
        query, mode = self.query, Logprobs.parse(self.query.options.logprobs)
        allowed = self.guide.cursor.mask() if self.guide and not self._tokens else None
        sampling, template = query.options.sampling or Sampling(), query.template or ()
        return Entry(query.seed, sampling, mode, query.stop_tokens, template, self._passes, allowed)

    def charge(self, lap: Lap, reading: bool) -> None:
        total = self._prefill if reading and not self._tokens else self._decode
        total.working += lap.working
        total.compiling += lap.compiling

    def update(self, gain: Gain) -> None:
        self._status, self._passes = gain.status, gain.passes
        self._tokens += gain.tokens
        self._logprobs += gain.logprobs
        self._commits += gain.commits
        self._tally += gain.tally
        try:
            with failures_named(DecodingError, _UNREADABLE):
                self._follow()
        except PdecodeError as error:
            self.error = error

    def conclude(self, method: str, cached: int) -> None:
        """Tells the outcome. If the sequence has not ended, that is a cancelled result."""
        try:
            with failures_named(DecodingError, _UNREADABLE):
                outcome = self.error or self._result(method, cached)
        except PdecodeError as error:
            outcome = error
        self.notify(outcome)

    def _follow(self) -> None:
        transcript, guide, streams = self._transcript, self.guide, self._streams()
        if guide is not None:
            guide.follow(self._tokens)
            self._status = Status.STOP if self._status == Status.RUNNING and guide.exhausted else self._status
        if guide is None or not self.query.options.close_in_time:
            transcript.read(self._tokens[len(transcript.tokens) :])
        elif streams and not self.ended:  # closing the text in time may take tokens back
            transcript.read(self._tokens[len(transcript.tokens) : guide.safe_length(self.query.limit)])
        if transcript.stopped:
            self._tokens, self._status = transcript.tokens, Status.STOP
        if self._status == Status.NON_FINITE:
            if guide is not None:
                guide.check_alive()
            raise DecodingError(
                f"The model's logits were not finite (NaN or infinity) at new token {len(self._tokens)}. "
                "Its weights may be damaged; in bfloat16, try dtype='float32'."
            )
        if streams and not self.ended:
            self._tell_news()

    def _tell_news(self) -> None:
        if (piece := self._transcript.news()) != Piece():
            self.notify(piece)

    def _result(self, method: str, cached: int) -> Result:
        query, options, notes, tokens = self.query, self.query.options, list(self.query.notes), self._tokens
        if options.thinking is False and (usual := usual_thought(self._lm.tokenizer)) and usual.opening in tokens:
            notes.append("The model opened a thought in spite of thinking=False, and it stands in the text.")
        whole = self._status == Status.STOP or query.template is not None
        reason = "cancelled" if not self.ended else "stop" if whole else "length"
        if reason == "length" and query.limit < options.max_new_tokens:
            notes.append(f"The model's context of {self._lm.model.config.context} tokens ended the output.")
        decoded, closing, valid = len(tokens), list[int](), None
        if self.guide is not None:
            valid = self.guide.cursor.accepting
            if not valid and self.ended and options.close_in_time and (closed := self.guide.close(query.limit)):
                (decoded, closing), valid = closed, True
            if closing or decoded < len(tokens):
                notes.append(f"The output was steered shut to meet the limit of {query.limit} tokens.")
        tokens = tokens[:decoded] + closing
        mode = Logprobs.parse(options.logprobs)
        logprobs = [*self._logprobs[:decoded], *self._score(tokens, len(closing), mode)]
        transcript = self._transcript
        transcript.read(tokens[len(transcript.tokens) :])
        transcript.finish()
        self._tell_news()
        return Result(
            transcript.text,
            tokens,
            reason,
            query.seed,
            self._stats(len(tokens), method, cached),
            transcript.reasoning,
            valid,
            logprobs if mode else None,
            notes=notes,
            commits=self._commits[:decoded] + [0] * len(closing),
            spellings=transcript.spellings,
        )

    def _stats(self, new_tokens: int, method: str, cached: int) -> Stats:
        certified, fallbacks, share = self._tally.tolist()
        return Stats(
            forward_passes=self._passes,
            new_tokens=new_tokens,
            prompt_tokens=len(self.query.tokens),
            cached_tokens=cached,
            prefill_seconds=self._prefill.working,
            decode_seconds=self._decode.working,
            compile_seconds=self._prefill.compiling + self._decode.compiling,
            head_rows_share=share / certified if certified else None,
            head_fallback_rate=fallbacks / (certified + fallbacks) if certified + fallbacks else None,
            method=method,
        )

    def _score(self, tokens: list[int], count: int, mode: Logprobs) -> list[float]:
        """Log-probabilities of the last `count` tokens, which were not drawn; warped, they are certain."""
        model, text = self._lm.model, self.query.tokens + tokens
        if not count or mode != Logprobs.RAW or not model.config.autoregressive:
            return [0.0] * count
        padded = np.zeros((1, min(bucket(len(text)), model.config.context)), np.int32)
        padded[0, : len(text)] = text
        return np.asarray(score(model, padded, np.array([len(text)])))[0, len(text) - count : len(text)].tolist()
