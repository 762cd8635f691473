"""Joins the scheduler to the runner, and both to the requests' text. One thread drives it, a step at a time."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdecode.checks import check_integer
from pdecode.clock import timed
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter
from pdecode.engine import automatic, device_masks, host_masks, programs
from pdecode.engine.plans import Limits, Sequence
from pdecode.engine.programs import Sizes
from pdecode.engine.request_state import RequestState, make_bans, make_guide
from pdecode.engine.runner import Runner, StepOutput
from pdecode.engine.scheduler import Scheduler
from pdecode.engine.sizes import Sizer, best_order, ladder
from pdecode.errors import CheckpointError, DecodingError, PdecodeError, SettingError, failures_named
from pdecode.head import CertifiedHead
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.reuse import DraftMemory, Kept, PromptCache
from pdecode.skeleton import Answer
from pdecode.text.prompts import Prompt
from pdecode.text.query import Query, make_query
from pdecode.text.results import Listener

_EXAMPLES = weakref.WeakKeyDictionary[LanguageModel, PromptCache]()  # skeleton prompts' fixed text, between calls
_PASSES, _OPEN_PASSES = 256, 4  # in one call, during which neither Ctrl-C nor a new request is seen

Order = Query | Answer  # a request that has been checked
Served = tuple[list[Sequence], dict[Sequence, StepOutput]]


@dataclass(eq=False)
class Ticket:
    """A client's request. It is told pieces, and then a result or an error."""

    notify: Listener
    streams: bool = False  # whether each piece is wanted as soon as it exists
    sequences: list[Sequence] = field(default_factory=list)


class Core:
    """If it is `open_ended`, a request joins those that run, and the sizes only grow.

    Otherwise requests are run in rounds, each with the sizes that suit it. Skeletons take several.
    """

    def __init__(
        self,
        lm: LanguageModel,
        options: Options,
        batch_size: int,
        cache_tokens: int | None = None,
        open_ended: bool = False,
    ) -> None:
        """Of the `options`, it takes those that all rows share: the method, the head and the memory."""
        batch_size = check_integer("batch_size", batch_size, 1)
        self.lm, self.options, self.batch_size, self._open_ended = lm, options, batch_size, open_ended
        self._sizer = Sizer(lm, options, cache_tokens, open_ended)
        self._most_rows = self._sizer.whole_shards(batch_size)
        self.method = self._sizer.decoder(self._most_rows if open_ended else 1).method
        self.check_head(lm)
        if options.cache is not None:
            options.cache.bind(lm)
        self._least = self._sizer.for_context(self._most_rows) if open_ended else None  # to start from, or again
        self._memory = options.memory or DraftMemory()
        self._states: dict[Sequence, RequestState] = {}
        self._arrivals: dict[Sequence, None] = {}
        self.scheduler: Any = None
        self.runner: Any = None
        self._decoder: Decoder | None = None  # the runner's, before anything was added to it
        self._has_prefilled = self._has_spoken = False

    @property
    def busy(self) -> bool:
        return bool(self._states)

    def accept(self, prompt: Prompt | Query, options: Options) -> Order:
        """Checks a request, and converts it to tokens and plain values. Any thread may call this."""
        with failures_named(DecodingError, "The request could not be prepared"):
            return self._checked(prompt, options)

    def _checked(self, prompt: Prompt | Query, options: Options) -> Order:
        query = prompt if isinstance(prompt, Query) else make_query(self.lm, prompt, options)
        if options.cache is not None:
            options.cache.bind(self.lm)
        make_guide(self.lm, query)
        if make_bans(self.lm, query) and not isinstance(self.method, Drafter):
            raise SettingError(
                "Banned strings cannot be combined with unverified blocks or diffusion, which fill in tokens in any "
                "order. Ban token ids."
            )
        check = functools.partial(self._sizer.check, sizes=self._least)
        check(query)
        if options.skeleton is None:
            return query
        examples = options.cache or (None if self._open_ended else _EXAMPLES.setdefault(self.lm, PromptCache()))
        return Answer(self.lm, prompt, query, examples, check)

    def check_head(self, lm: LanguageModel) -> None:
        head = self.options.head
        if isinstance(head, CertifiedHead) and not np.array_equal(head.fingerprint, lm.head_fingerprint):
            raise CheckpointError("This certified head is stale: it was built for other weights. Build a new one.")

    def change_weights(self, lm: LanguageModel) -> None:
        """Forgets all that is cached. Sequences that were running are prefilled again, and go on."""
        self.lm, self._sizer = lm, self._sizer.for_weights(lm)
        if self._decoder is not None and self.runner is not None:
            self._schedule_anew(self.scheduler.limits)
            rows = self.runner.sizes.rows
            self._decoder = Decoder.assemble(lm.pinned, self._decoder.method, self.options.head, rows)
            self.runner.use(automatic.with_its_head(lm, self.options, self._decoder, rows))
        for request in self._states.values():
            request.change_weights(lm)

    def start(self, order: Order, ticket: Ticket) -> None:
        try:
            with failures_named(DecodingError, "The request could not be started"):
                if isinstance(order, Query):
                    self._ask(ticket, order, ticket.notify)
                else:
                    order.start(functools.partial(self._ask, ticket), ticket.notify)
        except PdecodeError as error:
            ticket.notify(error)

    def cancel(self, ticket: Ticket | None = None) -> None:
        """Cancels one request, or all."""
        for sequence in list(self._states if ticket is None else ticket.sequences):
            if sequence in self._states:
                self._finish(sequence)

    def fail(self, error: PdecodeError | None) -> None:
        """Recovers from an exception in a step, which leaves the device's state unknown.

        The requests that were running get the error, or all if none was. With no error, all are dropped in silence.
        """
        running = self.scheduler.running if self.scheduler and error else []
        failed = [self._states.pop(sequence) for sequence in list(running or self._states)]
        self._arrivals, self.scheduler, self.runner = dict.fromkeys(self._states), None, None
        if error:
            for request in failed:
                request.notify(error)

    def step(self) -> None:
        """Prefills one chunk of prompts, or decodes for a while.

        Where somebody may be waiting for the next token, the two take turns. Otherwise rows are filled first.
        """
        streams = not self._open_ended and any(p.watches for p in itertools.islice(self._states.values(), 1))
        # A bar would erase the line that a stream has begun. So for a stream all is compiled before its first piece.
        with timed(announces=not self._open_ended and not (streams and self._has_spoken)) as lap:
            if self._arrivals and (self._open_ended or len(self._arrivals) == len(self._states)):
                if not self._take_in():
                    return
                if streams and lap.announced and not any(p.constrained for p in self._states.values()):
                    self.runner.run({}, 0)  # no row has started, so none is stopped
            decodes = self._open_ended and self._has_prefilled and any(s.decoding for s in self.scheduler.running)
            prefilled = None if decodes else self._prefill()
            served, outputs = prefilled or self._decode(hurried=decodes)
        self._has_prefilled, self._has_spoken = prefilled is not None, self._has_spoken or bool(outputs)
        for sequence in served:
            self._states[sequence].charge(lap, prefilling=self._has_prefilled)
        self._take(outputs)
        for sequence in served:
            if self._states[sequence].ended:
                self._finish(sequence)

    def warm_up(self, context: int) -> None:
        """Sizes the engine for full rows of `context` tokens, and runs each program once with nothing to do."""
        least = self._sizer.for_context(self._most_rows, context, self.runner.sizes if self.runner else self._least)
        self._grow(self._states, least)
        self.scheduler.preempt_all()
        runner, nothing = self.runner, [[]] * len(self.scheduler.pools)  # type: ignore[var-annotated]
        runner.prefill(nothing, {})
        runner.run({}, 0)
        host_masks.warm_up(runner)
        if on_device := device_masks.for_batch(runner, {}, {}):
            runner.run({}, 0, on_device)
        if runner.decoder.method.causal:
            runner.copy_pages(nothing)
            runner.put_pages(runner.take_pages(0, []), 0, [])
        self._hand_back_memory()
        self._least = least

    def _ask(self, ticket: Ticket, query: Query, notify: Listener) -> None:
        tokens = query.tokens[: None if query.limit else -1]  # a last token that is only scored needs no prefill
        sequence = Sequence(tokens, len(tokens), len(tokens) + query.limit)
        if query.scored_from is not None:
            sequence.targets, sequence.scoring = query.tokens[query.scored_from :], query.scored_from - 1
        self._states[sequence] = RequestState(self.lm, query, notify, lambda: ticket.streams)
        self._arrivals[sequence] = None
        ticket.sequences.append(sequence)

    def _queries(self, sequences: Iterable[Sequence]) -> list[Query]:
        return [self._states[sequence].query for sequence in sequences]

    def _take_in(self) -> bool:
        """Hands the arrivals to the scheduler. Returns False if it failed some instead, which ends the step."""
        arrivals = list(self._arrivals)
        if not self._open_ended:
            queries = self._queries(arrivals)
            self._size_round(queries)
            arrivals = [arrivals[index] for index in best_order(queries)]
        elif not self._grow_for(arrivals):
            return False
        for sequence in arrivals:
            self.scheduler.add(sequence)
        self._arrivals = {}
        return True

    def _grow_for(self, arrivals: list[Sequence]) -> bool:
        """Returns whether there is room now. If growing fails, so do the arrivals that asked for larger sizes."""
        running, least = (self.scheduler.running, self.runner.sizes) if self.runner else ((), self._least)
        try:
            with failures_named(DecodingError, "The engine could not grow for this request"):
                self._grow([*arrivals, *running], least)
        except PdecodeError as error:
            if not (large := [x for x in arrivals if not self._sizer.holds(least, self._states[x].query)]):
                raise
            for sequence in large:
                self._states[sequence].error = error
                self._finish(sequence)
            if self.runner is None:  # the old pages are gone, so the others arrive again and are prefilled anew
                self._arrivals, self.scheduler = dict.fromkeys(self._states), None
            return False
        return True

    def _grow(self, foremost: Iterable[Sequence], least: Sizes | None) -> None:
        """If the `foremost` need more than there is, the new sizes are those for all."""
        fit = functools.partial(self._sizer.fit, rows=self._most_rows, least=least)
        if self.runner is None or not self.runner.sizes.covers(fit(self._queries(foremost))):
            sizes = fit(self._queries(self._states))
            self._resize(sizes, self._sizer.decoder(sizes.rows))

    def _size_round(self, queries: list[Query]) -> None:
        most = max(self.batch_size, ladder(max(query.abreast for query in queries)))
        sizes = self._sizer.fit(queries, self._sizer.whole_shards(min(ladder(len(queries)), most)))
        decoder = self._sizer.decoder(sizes.rows)
        # Larger sizes than needed are kept, to save compiling; but a larger canvas would slow every pass.
        if self.runner and decoder.method.causal and self.runner.sizes.covers(sizes):
            sizes = self.runner.sizes
        self._resize(sizes, decoder)

    def _resize(self, sizes: Sizes, decoder: Decoder) -> None:
        if self.runner is not None:
            if self.runner.sizes == sizes and self._decoder is decoder:
                return
            self._memory.tables[_memory_key(self.runner.decoder)] = self.runner.state.memory
        self._schedule_anew(limits := self._sizer.limits(sizes))
        self.runner = None  # the old pages go before the new ones come
        if (memory := self._memory.tables.get(_memory_key(decoder))) is None:
            memory = automatic.first_memory(self.lm, decoder)
        self._decoder, decoder = decoder, automatic.with_its_head(self.lm, self.options, decoder, sizes.rows)
        self.runner = Runner(decoder, sizes, limits, memory)

    def _schedule_anew(self, limits: Limits) -> None:
        """Starts a new scheduler, with empty pages and every sequence waiting in its order."""
        if old := self.scheduler:
            old.preempt_all()
        self.scheduler = Scheduler(limits)
        for sequence in old.waiting if old else ():
            self.scheduler.add(sequence)

    def _prefill(self) -> Served | None:
        for sequence in self.scheduler.upcoming():
            request, kept = self._states[sequence], None
            if cache := request.take_cache():
                with request.failing_alone():
                    kept, length = cache.find(self.lm, sequence.reusable, len(self.runner.sizes.pages))
            if kept and (room := self.scheduler.adopt(kept.tokens[:length], kept.present)):
                self.runner.put_pages(kept.pages, *room)
        chunks = self.scheduler.next_chunks()
        if not (pieces := list(itertools.chain(*chunks))):
            return None
        own = {piece.sequence: self._states[piece.sequence] for piece in pieces}
        requests = {s: own[s].new_request() for s, _, last, _ in pieces if last and own[s].query.limit}
        outputs, scores = self.runner.prefill(chunks, requests, any(own[s].query.options.top_logprobs for s in own))
        for sequence, _, last, _ in pieces:
            if sequence in scores:
                with own[sequence].failing_alone():
                    own[sequence].add_prompt_scores(scores[sequence], last)
        if any(snapshots := self.scheduler.chunks_prefilled(chunks)):
            self.runner.copy_pages(snapshots)
        return list(own), outputs

    def _decode(self, hurried: bool) -> Served:
        pauses = self.scheduler.next_passes()
        own, on_device = {sequence: self._states[sequence] for sequence in pauses}, None
        if (
            any(x.constrained for x in own.values())
            and (on_device := device_masks.for_batch(self.runner, own, pauses)) is None
        ):
            return list(pauses), host_masks.step(self.runner, own, pauses)
        watched = hurried or any(request.watches for request in own.values())
        passes = 1 if watched else _OPEN_PASSES if self._open_ended else _PASSES
        outputs, opened = self.runner.run(pauses, passes, on_device)
        if opened is not None:
            self._take(outputs)
            outputs = host_masks.step(self.runner, {s: x for s, x in own.items() if not x.ended}, pauses, opened)
        return list(pauses), outputs

    def _take(self, outputs: dict[Sequence, StepOutput]) -> None:
        for sequence, output in outputs.items():
            self.scheduler.advance(sequence, output.tokens, output.cached, output.behind)
            if (request := self._states[sequence]).error is None:
                with request.failing_alone():
                    request.update(output)

    def _finish(self, sequence: Sequence) -> None:
        """Removes a sequence and reports its result. One that has not ended is cancelled."""
        request = self._states[sequence]
        if (cache := request.query.options.cache) is not None and sequence.cached and request.error is None:
            pages, present = self.scheduler.known_pages(sequence)
            with request.failing_alone():  # copying the pages leaves the device's state as it is
                taken = self.runner.take_pages(self.scheduler.shard_of(sequence), pages)
                cache.add(self.lm, Kept(sequence.stored, present, taken))
        if len(self._states) == 1:
            self._hand_back_memory()
        if sequence in self._arrivals:
            del self._arrivals[sequence]
        else:
            self.scheduler.remove(sequence)
        method = self.runner.decoder.method if self.runner else self.method
        self._states.pop(sequence).conclude(repr(method), sequence.reused or 0)

    def _hand_back_memory(self) -> None:
        """Copies the drafter's memory to the caller, since the runner's own is donated to its next program."""
        if self.options.memory is not None and self.runner is not None:
            self._memory.tables[_memory_key(self.runner.decoder)] = programs.copy_of(self.runner.state.memory)


def _memory_key(decoder: Decoder) -> Any:
    """Two decoders share a memory if it has the same form for both. A method's settings may change that form."""
    return type(decoder.method), programs.memory_form(decoder), decoder.model.config.vocab_size, decoder.model.mesh
