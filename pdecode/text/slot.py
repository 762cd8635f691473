"""The host's record of one row while it is decoded."""

from collections.abc import Iterator

import numpy as np

from pdecode.decoding.loop import bucket
from pdecode.decoding.pure import score
from pdecode.decoding.state import Status
from pdecode.errors import DecodingError, PdecodeError
from pdecode.grammar import Guide
from pdecode.loading.language_model import LanguageModel
from pdecode.sampling import Logprobs
from pdecode.text.clock import Lap
from pdecode.text.programs import Report
from pdecode.text.requests import Request
from pdecode.text.results import Piece, Result, Stats
from pdecode.text.thoughts import think_tokens
from pdecode.text.transcript import Transcript

Event = Piece | Result | PdecodeError


def make_guide(lm: LanguageModel, request: Request) -> Guide | None:
    constraint = request.options.constraint
    if constraint is None:
        return None
    guide = constraint.guide(lm.tokenizer, lm.model.config.vocab, request.stop_tokens, request.thought)
    if request.options.close_in_time:
        guide.check_room(request.limit)
    return guide


class Slot:
    def __init__(self, lm: LanguageModel, request: Request, method: str, streams: bool) -> None:
        self.request, self.guide = request, make_guide(lm, request)
        self.cached = request.prefix_length
        self.prefill, self.decode = Lap(), Lap()
        self.outcome: Result | PdecodeError | None = None
        self._lm, self._method, self._streams = lm, method, streams
        self._transcript = Transcript(lm.tokenizer, request)
        self._tokens: list[int] = []

    @property
    def watches(self) -> bool:
        """Whether the host must see every pass."""
        return self._streams or bool(self.request.options.stop)

    def update(self, report: Report, row: int) -> Iterator[Event]:
        """Takes in the row's progress. Once the row has ended, for whatever reason, `outcome` is set."""
        status = Status(report.status[row])
        if status == Status.RUNNING and not self.watches and self.guide is None:
            return
        transcript, limit = self._transcript, self.request.limit
        self._tokens += report.tokens[row, len(self._tokens) : report.produced[row]].tolist()
        try:
            if self.guide is not None:
                self.guide.follow(self._tokens)
                status = Status.STOP if status == Status.RUNNING and self.guide.exhausted else status
            if self.guide is None or not self.request.options.close_in_time:
                transcript.read(self._tokens[len(transcript.tokens) :])
            elif self._streams and status == Status.RUNNING:  # closing the text in time may take tokens back
                transcript.read(self._tokens[len(transcript.tokens) : self.guide.safe_length(limit)])
            if transcript.stopped:
                self._tokens, status = transcript.tokens, Status.STOP
            if status == Status.NON_FINITE:
                if self.guide is not None:
                    self.guide.check_alive()
                raise DecodingError(
                    f"The model's logits were not finite (NaN or infinity) at new token {len(self._tokens)}. "
                    "Its weights may be damaged; in bfloat16, try dtype='float32'."
                )
            if status != Status.RUNNING:
                self.outcome = self._result(self._tokens, status, report, row)
        except PdecodeError as error:
            self.outcome = error
            return
        if self._streams and (piece := transcript.news()) != Piece():
            yield piece

    def _result(self, tokens: list[int], status: Status, report: Report, row: int) -> Result:
        request, options, notes = self.request, self.request.options, list(self.request.notes)
        if options.thinking is False and (marks := think_tokens(self._lm.tokenizer)) and marks[0] in tokens:
            notes.append("The model opened a thought in spite of thinking=False, and it stands in the text.")
        reason = "stop" if status == Status.STOP or request.template is not None else "length"
        if reason == "length" and request.limit < options.max_new_tokens:
            notes.append(f"The model's context of {self._lm.model.config.context} tokens ended the output.")
        decoded, closing, valid = len(tokens), list[int](), None
        if self.guide is not None:
            valid = self.guide.cursor.accepting
            if not valid and options.close_in_time and (closed := self.guide.close(request.limit)):
                (decoded, closing), valid = closed, True
            if closing or decoded < len(tokens):
                notes.append(f"The output was steered shut to meet the limit of {request.limit} tokens.")
        tokens = tokens[:decoded] + closing
        mode = Logprobs.parse(options.logprobs)
        logprobs = [*report.logprobs[row, :decoded].tolist(), *self._score(tokens, len(closing), mode)]
        certified, fallbacks, share = (float(x[row]) for x in report.tally)
        stats = Stats(
            forward_passes=int(report.passes[row]),
            new_tokens=len(tokens),
            prompt_tokens=len(request.tokens),
            cached_tokens=self.cached,
            head_rows_share=share / certified if certified else None,
            head_fallback_rate=fallbacks / (certified + fallbacks) if certified + fallbacks else None,
            method=self._method,
        )
        transcript = self._transcript
        transcript.read(tokens[len(transcript.tokens) :])
        transcript.finish()
        return Result(
            *(
                transcript.text,
                tokens,
                reason,
                request.seed,
                stats,
                transcript.reasoning,
                valid,
                logprobs if mode else None,
            ),
            notes=notes,
            commits=report.commits[row, :decoded].tolist() + [0] * len(closing),
            spellings=transcript.spellings,
        )

    def _score(self, tokens: list[int], count: int, mode: Logprobs) -> list[float]:
        """Log-probabilities of the last `count` tokens, which were not drawn; warped, they are certain."""
        model, text = self._lm.model, self.request.tokens + tokens
        if not count or mode != Logprobs.RAW or not model.config.causal:
            return [0.0] * count
        padded = np.zeros((1, min(bucket(len(text)), model.config.context)), np.int32)
        padded[0, : len(text)] = text
        return np.asarray(score(model, padded, np.array([len(text)])))[0, len(text) - count : len(text)].tolist()
