"""The host's record of one sequence: its text, its constraint's state and its costs."""

import dataclasses
import functools
import operator
import time

import numpy as np

from pdecode.clock import Lap
from pdecode.decoding.state import Status
from pdecode.engine.ending import Ending, closing_logprobs, cut_by_a_stop, judge_ending
from pdecode.engine.step import KeptScratch, NewRequest, StepOutput
from pdecode.engine.tickets import Ticket
from pdecode.errors import AllBannedError, DecodingError, PdecodeError, named
from pdecode.grammar import Guide
from pdecode.grammar.bans import Bans, bans_of
from pdecode.grammar.cursor import only_token
from pdecode.grammar.tables import Tables, Wanted
from pdecode.loading.language_model import LanguageModel
from pdecode.reuse import PromptCache
from pdecode.sampling import Sampling, Score
from pdecode.text.pieces import StreamProgress
from pdecode.text.query import Query, usual_thought_of
from pdecode.text.results import Listener, Result, Stats, ToolCall
from pdecode.text.thoughts import spelled
from pdecode.text.transcript import Transcript

_READ_AT_ONCE = 32  # tokens of a text that nobody is waiting for
_DAMAGED = "Its weights may be damaged; in bfloat16, try dtype='float32'."


def make_guide(lm: LanguageModel, query: Query) -> Guide | None:
    constraint = query.constraint
    if constraint is None:
        return None
    guide = constraint.guide(query.tokenizer, lm.model.config.vocab_size, query.stop_tokens, query.thought)
    if query.closes_in_time:
        constraint.check_room(guide, query.limit)
    return guide


def make_bans(lm: LanguageModel, query: Query) -> Bans | None:
    strings = query.banned_strings
    return bans_of(query.tokenizer, lm.model.config.vocab_size, strings) if strings else None


class RequestState:
    def __init__(self, lm: LanguageModel, version: int, query: Query, notify: Listener, ticket: Ticket) -> None:
        self.query, self.notify, self._ticket, self.adapter = query, notify, ticket, ticket.adapter
        self._lm, self._version, self._earlier_versions = lm, version, list[int]()  # those of its first tokens
        self.error: PdecodeError | None = None
        self._status, self._passes, self._cache = Status.RUNNING, 0, query.options.cache
        self._tokens, self._scores, self._commits = list[int](), list[Score](), list[int]()
        self._prompt_scores, self._notes = list[Score](), list(query.notes)
        self._place: tuple[int, int] | None = None  # a number of its tokens, and the state of its tables after them
        self._scratch: KeptScratch | None = None
        self._routing: list[np.ndarray] = []
        self.begun = b""  # the state of its `bans`
        self._tally, self._prefill, self._decode = [0.0] * 3, Lap(), Lap()
        self.host_seconds, self.is_slow, self.rests_until = 0.0, False, 0.0  # see `masks.throttle`
        self._streamed, self._scoring = StreamProgress(), query.options.scoring

    def streams(self) -> bool:
        return self._ticket.streams

    def failing_alone(self) -> "RequestState":
        """Makes an exception in a `with` block this request's error. All host work for one request runs inside one."""
        return self

    def __enter__(self) -> None:
        self.host_seconds -= time.thread_time()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self.host_seconds += time.thread_time()
        if isinstance(error, Exception):
            self.error = self.error or named(DecodingError, "The request failed", error)
        return isinstance(error, Exception)

    @functools.cached_property
    def guide(self) -> Guide | None:
        """Made late, so that a long queue takes little memory."""
        return make_guide(self._lm, self.query)

    @functools.cached_property
    def bans(self) -> Bans | None:
        return make_bans(self._lm, self.query)

    @functools.cached_property
    def constrained(self) -> bool:
        """Whether the host makes masks for its passes."""
        return self.query.constraint is not None or bool(self.query.banned_strings)

    @functools.cached_property
    def _transcript(self) -> Transcript:
        return Transcript(self.query)

    @functools.cached_property
    def _lookout(self) -> Transcript:
        """Finds stop strings in tokens that the transcript cannot be given yet, since closing may take them back."""
        return Transcript(self.query)

    @property
    def ended(self) -> bool:
        return self._status != Status.RUNNING or self.error is not None

    @property
    def new_tokens(self) -> int:
        return len(self._tokens)

    def tables(self, most: int) -> Tables | None:
        """Returns its constraint's tables, if it has whole ones of at most so many states. Any thread may call this."""
        query = self.query
        if query.constraint is None or not query.stop_tokens:
            return None
        vocabulary = query.constraint.vocabulary(query.tokenizer, self._lm.model.config.vocab_size)
        tables = query.constraint.tables(Wanted(vocabulary, query.stop_tokens, query.thought, most, whole=True))
        return None if isinstance(tables, str) else tables

    def state_in(self, tables: Tables) -> int:
        """Returns the state after its tokens, or -1 if those have left the tables."""
        count, state = self._place or (0, tables.start)
        self._place = len(self._tokens), tables.after(state, self._tokens[count:])
        return self._place[1]

    def take_cache(self) -> PromptCache | None:
        """Returns the cache in which to look for its prompt, or None after the first call."""
        cache, self._cache = self._cache, None
        return cache

    def new_request(self) -> NewRequest:
        """Returns what its row starts with. If that fails, the row starts with nothing and ends after this step."""
        with self.failing_alone():
            query, options, masks = self.query, self.query.options, [] if self._tokens else self._masks()
            return NewRequest(
                query.seed,
                options.sampling or Sampling(),
                options.scoring,
                query.stop_tokens,
                query.template or (),
                self._passes,
                np.bitwise_and.reduce(masks) if masks else None,
                options.top_logprobs,
                options.min_new_tokens,
                query.bias,
                self._scratch,
            )
        return NewRequest()

    def add_prompt_scores(self, scores: np.ndarray) -> None:
        """A query that asks for no new tokens ends with the last of them."""
        self._prompt_scores += Score.unpacked(scores, self.query.options.top_logprobs)
        wanted = len(self.query.tokens) - (self.query.scored_from or 0)
        if np.isnan(scores[:, 0]).any():
            self.error = DecodingError(
                f"The model's logits were not finite (NaN or infinity) in the prompt. {_DAMAGED}"
            )
        elif not self.query.limit and len(self._prompt_scores) == wanted:
            self._status, self._passes = Status.LENGTH, 1

    def add_routing(self, routing: np.ndarray) -> None:
        """Takes the experts of its text so far. Tokens that it had them for keep those that they were sampled with."""
        self._routing.append(routing[sum(map(len, self._routing)) :])

    def change_weights(self, lm: LanguageModel, version: int) -> None:
        """The slots that a block has revealed and not committed are the old weights' work, and go with them."""
        self._earlier_versions = self._versions(0, len(self._tokens))
        self._lm, self._version, self._scratch = lm, version, None
        if self._tokens or self._prompt_scores:
            self._notes.append(f"The engine's weights were changed after {len(self._tokens)} of the new tokens.")

    def charge(self, working: float, compiling: float, prefilling: bool) -> None:
        """Adds seconds to its costs. A prefill after a preemption counts as decoding."""
        total = self._prefill if prefilling and not self._tokens else self._decode
        total.working += working
        total.compiling += compiling

    def update(self, output: StepOutput) -> None:
        self._status, self._passes, self._scratch = output.status, output.passes, output.scratch
        self._tokens += output.tokens
        if self._scoring:
            self._scores += Score.unpacked(output.scores, self.query.options.top_logprobs)
        if self.bans:
            self.begun = self.bans.after(self.begun, output.tokens)
        self._commits += output.commits
        self._tally = list(map(operator.add, self._tally, output.tally))
        self._follow()

    def conclude(self, method: str, cached: int) -> None:
        """Tells the outcome. If the sequence has not ended, that is a cancelled result."""
        with self.failing_alone():
            outcome = self.error or self._result(method, cached)
        self.notify(self.error or outcome)

    def _follow(self) -> None:
        transcript, guide, streams = self._transcript, self.guide, self.streams()
        watched = guide is not None or streams or self.query.options.stop or self.ended
        if not watched and len(self._tokens) < len(transcript.tokens) + _READ_AT_ONCE:
            return
        if guide is not None:
            guide.follow(self._tokens)
            if self._status == Status.RUNNING and guide.cursor.accepting and not self.is_slow:
                self._end_if_forced(guide)
        if guide is None or not self.query.closes_in_time:
            transcript.read(self._tokens[len(transcript.tokens) :])
        elif streams and not self.ended:  # closing the text in time may take tokens back
            transcript.read(self._tokens[len(transcript.tokens) : guide.safe_length(self.query.limit)])
        if self.query.closes_in_time and self.query.options.stop:
            transcript = self._lookout
            transcript.read(self._tokens[len(transcript.tokens) :])
        if transcript.stopped:
            self._tokens, self._status = transcript.tokens, Status.STOP
            if self._commits[len(self._tokens) :]:  # The device has gone on, and those passes are not the text's.
                self._passes = min(self._passes, max(self._commits[: len(self._tokens)]))
        if self._status == Status.NON_FINITE:
            if guide is not None:
                guide.check_alive()
            place = f"at new token {len(self._tokens)}"
            if self._all_are_banned():
                raise AllBannedError(f"banned and logit_bias leave no token that may come {place}.")
            raise DecodingError(f"The model's logits were not finite (NaN or infinity) {place}. {_DAMAGED}")
        if streams and not self.ended:
            calls = self._streamed.calls_so_far(self.query, guide)
            self._tell_news(self._transcript.tokens, self._scores, calls)

    def _end_if_forced(self, guide: Guide) -> None:
        """Adds the end token if nothing else may follow.

        That takes no pass, so it is not done where the token is to be scored.
        """
        mask, query = guide.cursor.mask(), self.query
        if not query.stop_tokens and not mask.any():
            self._status = Status.STOP
        elif (token := only_token(mask)) is not None and not (query.options.scoring or query.bias):
            self._tokens, self._commits = [*self._tokens, token], [*self._commits, self._passes]
            self._status = Status.STOP
            guide.follow(self._tokens)

    def _all_are_banned(self) -> bool:
        allowed = np.ones(self._lm.model.config.vocab_size, bool)
        for mask in self._masks():
            allowed &= np.unpackbits(mask.view(np.uint8), count=len(allowed), bitorder="little") > 0
        allowed[[token for token, bias in self.query.bias.items() if bias == -np.inf]] = False
        return not allowed.any()

    def _masks(self) -> list[np.ndarray]:
        """Returns the masks for the next token."""
        return ([self.guide.cursor.mask()] if self.guide else []) + ([self.bans.mask(self.begun)] if self.bans else [])

    def _tell_news(self, tokens: list[int], scores: list[Score], calls: list[ToolCall]) -> None:
        """Tells what is new in the text, and in all that is certain so far of the rest."""
        if piece := self._streamed.news(self.query, self._transcript, tokens, scores, calls):
            versions = self._versions(self._streamed.tokens - len(piece.tokens), self._streamed.tokens)
            self.notify(dataclasses.replace(piece, weight_versions=versions))

    def _versions(self, start: int, end: int) -> list[int]:
        """Returns the version of the weights for each of these tokens."""
        earlier = self._earlier_versions[start:end]
        return earlier + [self._version] * (end - start - len(earlier))

    def _result(self, method: str, cached: int) -> Result:
        query, options, notes, tokens = self.query, self.query.options, self._notes, self._tokens
        if options.thinking is False and self._opened_a_thought():
            notes.append("The model opened a thought in spite of thinking=False, and it stands in the text.")
        whole = self._status == Status.STOP or query.template is not None
        reason = "cancelled" if not self.ended else "stop" if whole else "length"
        if reason == "length" and 0 < query.limit < options.max_new_tokens:
            notes.append(f"The model's context of {self._lm.model.config.max_model_len} tokens ended the output.")
        ending = Ending(reason, len(tokens))
        if self.guide is not None:
            ending = judge_ending(query, self.guide, self.bans, tokens, reason)
        kept, closing = ending.kept, list(ending.closing)
        too_early = ending.finish_reason == "stop" and kept - (tokens[-1] in query.stop_tokens) < options.min_new_tokens
        tokens = tokens[:kept] + closing
        of_closing = closing_logprobs(self._lm.model, self.adapter, query, tokens, len(closing))
        scores = [*self._scores[:kept], *(Score(x, []) for x in of_closing)]
        prompt = [] if query.scored_from is None else [Score(0.0, []), *self._prompt_scores]
        transcript = self._transcript
        transcript.read(tokens[len(transcript.tokens) : kept])
        written = len(transcript.text)  # by the model
        transcript.read(closing)
        transcript.finish()
        self._tell_news(tokens, scores, ending.tool_calls or [])
        if transcript.stopped and query.answer is not None:
            ending = cut_by_a_stop(ending, query.answer, transcript.text)
        notes += [*ending.notes, *["The text had to end before min_new_tokens."] * too_early]
        closing_text, spec = transcript.text[written:] if closing else "", self._lm.model.routing_spec
        return Result(
            text=transcript.text,
            reasoning=transcript.reasoning,
            tool_calls=ending.tool_calls,
            tokens=tokens,
            prompt_ids=query.tokens,
            finish_reason=ending.finish_reason,
            stop_string=transcript.stop_string,
            valid=ending.valid,
            closing_text=closing_text if query.closes_in_time else None,
            notes=notes,
            logprobs=[x.logprob for x in scores] if options.scoring else None,
            top_logprobs=[x.top for x in scores] if options.top_logprobs else None,
            prompt_logprobs=[x.logprob for x in prompt] if prompt else None,
            prompt_top_logprobs=[x.top for x in prompt] if prompt and options.top_logprobs else None,
            weight_versions=self._versions(0, len(tokens)),
            routing=spec and spec.joined(self._routing, len(query.tokens) + kept, len(query.tokens) + len(tokens) - 1),
            seed=query.seed,
            stats=self._stats(len(tokens), method, cached),
            commits=self._commits[:kept] + [0] * len(closing),
            spellings=transcript.spellings + [""] * (len(tokens) - len(transcript.tokens)),
            answer_start=transcript.answer_start,
        )

    def _opened_a_thought(self) -> bool:
        tokenizer, usual = self.query.tokenizer, usual_thought_of(self._lm, self.query.options)
        if tokenizer is None or usual is None or self.query.thought is not None:
            return False
        return usual.opening in spelled(tokenizer, usual, self._tokens)

    def _stats(self, new_tokens: int, method: str, cached: int) -> Stats:
        certified, fallbacks, share = self._tally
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
