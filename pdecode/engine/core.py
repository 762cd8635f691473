"""Joins the scheduler to the runner, and both to the requests' text. One thread drives it, a step at a time.

A step is scheduled and dispatched before the one before it is collected, so the host works while the device runs.
"""

import functools
import time
import weakref
from typing import Any

import numpy as np

from pdecode.checks import check_integer
from pdecode.clock import timed
from pdecode.decoding.method import Drafter
from pdecode.decoding.state import Status
from pdecode.engine.adapters import Adapters
from pdecode.engine.block_manager import NO_PAGE
from pdecode.engine.masks import StructuredOutputs
from pdecode.engine.metrics import Counters
from pdecode.engine.pace import Pace
from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState, make_bans, make_guide
from pdecode.engine.resources import Resources
from pdecode.engine.sizes import best_order
from pdecode.engine.step import Step
from pdecode.engine.tickets import Ticket
from pdecode.errors import CheckpointError, DecodingError, PdecodeError, SettingError, failures_named
from pdecode.head import CertifiedHead
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.reuse import Kept, PromptCache
from pdecode.skeleton import Answer
from pdecode.text.prompts import Prompt
from pdecode.text.query import Query, make_query
from pdecode.text.results import Listener

_EXAMPLES = weakref.WeakKeyDictionary[LanguageModel, PromptCache]()  # skeleton prompts' fixed text, between calls

Order = Query | Answer  # a request that has been checked


class Core:
    """If it is `open_ended`, a request joins those that run, and the sizes are chosen once.

    Otherwise requests are run in rounds, each with the sizes that suit it. Skeletons take several.
    """

    def __init__(
        self,
        lm: LanguageModel,
        options: Options,
        batch_size: int,
        cache_tokens: int | None = None,
        open_ended: bool = False,
        adapters: Adapters | None = None,
    ) -> None:
        """Of the `options`, it takes those that all rows share: the method, the head and the memory."""
        batch_size = check_integer("batch_size", batch_size, 1)
        self.lm, self.options, self.batch_size, self._open_ended = lm, options, batch_size, open_ended
        self.resources = Resources(lm, options, batch_size, cache_tokens, open_ended)
        self.method = self.resources.decoder.method
        self.check_head(lm)
        if options.cache is not None:
            options.cache.bind(lm)
        self.counters, self._pace, self._version = Counters(), Pace(open_ended), 0
        self.adapters = adapters or Adapters(lm, batch_size)
        self._structured = StructuredOutputs(open_ended)
        self._states: dict[Sequence, RequestState] = {}
        self._arrivals: dict[Sequence, None] = {}
        self._in_flight: list[Step] = []
        self._has_spoken = False

    @property
    def busy(self) -> bool:
        return bool(self._states)

    @property
    def scheduler(self) -> Any:
        return self.resources.scheduler

    @property
    def runner(self) -> Any:
        return self.resources.runner

    def accept(self, prompt: Prompt | Query, options: Options) -> Order:
        """Checks a request, and converts it to tokens and plain values. Any thread may call this."""
        with failures_named(DecodingError, "The request could not be prepared"):
            query = prompt if isinstance(prompt, Query) else make_query(self.lm, prompt, options)
            if options.cache is not None:
                options.cache.bind(self.lm)
            if options.adapter is not None:
                self.adapters.named(options.adapter)
            make_guide(self.lm, query)
            if make_bans(self.lm, query) and not isinstance(self.method, Drafter):
                raise SettingError(
                    "Banned strings cannot be combined with unverified blocks or diffusion, which fill in tokens in "
                    "any order. Ban token ids."
                )
            self.resources.check(query)
            if options.skeleton is None:
                return query
            examples = options.cache or (None if self._open_ended else _EXAMPLES.setdefault(self.lm, PromptCache()))
            return Answer(self.lm, prompt, query, examples, self.resources.check)

    def check_head(self, lm: LanguageModel) -> None:
        head = self.options.head
        if isinstance(head, CertifiedHead) and not np.array_equal(head.fingerprint, lm.head_fingerprint):
            raise CheckpointError("This certified head is stale: it was built for other weights. Build a new one.")

    def change_weights(self, lm: LanguageModel, version: int) -> None:
        """Forgets all that is cached. Sequences that were running are prefilled again, and go on."""
        self._read_routing(*self._states)
        self.lm, self._version = lm, version
        self.resources.change_weights(lm)
        for request in self._states.values():
            request.change_weights(lm, version)

    def sleep(self) -> None:
        """Frees the cache. Sequences that were running are prefilled again once the resources have been woken."""
        self.settle()
        self._read_routing(*self._states)
        self.resources.sleep()

    def start(self, order: Order, ticket: Ticket) -> None:
        try:
            with failures_named(DecodingError, "The request could not be started"):
                name = (order if isinstance(order, Query) else order.question).options.adapter
                ticket.adapter = None if name is None else self.adapters.named(name, ticket.adapter)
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
        self._arrivals, self._in_flight = dict.fromkeys(self._states), []
        self.resources.drop()
        if error:
            for request in failed:
                request.notify(error)

    def step(self) -> None:
        """Dispatches a step, collects the one before it, and ends the requests that are done."""
        streams = not self._open_ended and next(iter(self._states.values())).streams()
        waited = self.counters.waited_seconds
        # A bar would erase the line that a stream has begun.
        with timed(announces=not self._open_ended and not (streams and self._has_spoken)) as lap:
            if self._arrivals and (self._open_ended or len(self._arrivals) == len(self._states)):
                self._take_in()
            self._in_flight.append(step := self._begin())
            self._dispatch(step)
            *earlier, _ = self._in_flight
            self._collect(earlier)
        self._charge(step, max(lap.working - self.counters.waited_seconds + waited, 0), lap.compiling)
        self._in_flight = [step]
        self._retire(earlier)
        if not self._states:
            self._in_flight.pop().wait()

    def settle(self) -> None:
        """Collects the step that is still in flight, so that the device is idle and all its tokens are known."""
        steps, self._in_flight = self._in_flight, []
        self._collect(steps)
        self._retire(steps)

    def warm_up(self, context: int) -> None:
        """Makes room for full rows of `context` tokens, and runs each program once with nothing to do."""
        self.resources.bank_size = self.adapters.size
        self.resources.size_engine(context)
        self.runner.warm_up()
        for step in self.runner.idle_steps(scores=True):
            if self.runner.is_mixed(step.plan) or not step.plan.budget:
                self._structured.warm_up(self.runner, step)
        if self.method.causal:
            nowhere = [[NO_PAGE]] * len(self.runner.sizes.pages)
            self.runner.put_pages(self.runner.take_pages(0, nowhere), 0, nowhere)
        self.resources.hand_back_memory()

    def _ask(self, ticket: Ticket, query: Query, notify: Listener) -> None:
        sequence = ticket.add_sequence(query)
        self._states[sequence] = RequestState(self.lm, self._version, query, notify, ticket)
        self._arrivals[sequence] = None

    def _take_in(self) -> None:
        """Hands the arrivals to the scheduler, but for those that must wait for a slot for their adapter."""
        self.resources.bank_size = self.adapters.size
        adapters = {sequence: request.adapter for sequence, request in self._states.items() if request.adapter}
        waiting = self.adapters.deal_slots(adapters, in_turn=self._open_ended)
        arrivals = [sequence for sequence in self._arrivals if sequence not in waiting]
        queries = [self._states[sequence].query for sequence in arrivals]
        self.resources.prepare(queries)
        loops = (query.limit > 1 and not self._states[own].constrained for own, query in zip(arrivals, queries))
        if not self._open_ended and all(loops):
            self.runner.prepare_run()
        for index in range(len(arrivals)) if self._open_ended else best_order(queries):
            self.scheduler.add(arrivals[index])
        self._arrivals = {sequence: None for sequence in self._arrivals if sequence in waiting}

    def _begin(self) -> Step:
        """Schedules a step, after giving the prefix cache what the next prompts' `PromptCache`s hold of them."""
        for sequence in self.scheduler.upcoming():
            request, kept = self._states[sequence], None
            if cache := request.take_cache():
                with request.failing_alone():
                    kept, length = cache.find(self.lm, sequence.reusable, len(self.runner.sizes.pages))
            if kept and (room := self.scheduler.adopt(kept.tokens[:length], kept.present)):
                self.runner.put_pages(kept.pages, *room)
        self.runner.load_adapters([adapter and adapter.loras for adapter in self.adapters.slots])
        plan = self.scheduler.schedule()
        self.counters.steps += 1
        self.counters.preemptions += plan.preemptions
        own = [(chunk, self._states[chunk.sequence]) for chunk in plan.prefills]
        new = {chunk.sequence: request.new_request() for chunk, request in own if chunk.last and request.query.limit}
        return self.runner.begin(plan, new, any(request.query.options.top_logprobs for _, request in own))

    def _dispatch(self, step: Step) -> None:
        step.passes = self._pace.passes(step, (self._states[sequence] for sequence in step.slots))
        if constraints := self._structured.masks_for(self.runner, step, self._states):
            constraints.dispatch(self.runner, step, self._catch_up)
        else:
            self.runner.dispatch(step)

    def _catch_up(self) -> None:
        """Collects all that has been dispatched for the rows that decode. A step's own prefill is left to run."""
        self._collect(self._in_flight if self._in_flight[-1].decoded else self._in_flight[:-1])

    def _collect(self, steps: list[Step]) -> None:
        """Waits for what these steps have dispatched, and hands it to the scheduler and the requests."""
        for step in (step for step in steps if step.pending):
            start = time.perf_counter()
            step.wait()
            self.counters.waited_seconds += (waited := time.perf_counter() - start)
            self._charge(step, waited)
            for sequence, scores in step.collect_scores().items():
                if request := self._states.get(sequence):
                    with request.failing_alone():
                        request.add_prompt_scores(scores)
            for sequence, output in step.collect():
                goes_on = output.status == Status.RUNNING
                self.scheduler.advance(sequence, output.tokens, output.cached, output.behind, goes_on)
                if (request := self._states[sequence]).ended:
                    continue
                self._has_spoken, known = True, request.new_tokens
                with request.failing_alone():
                    request.update(output)
                self.counters.tokens += request.new_tokens - known

    def _retire(self, steps: list[Step]) -> None:
        """Takes leave of steps that have been collected, and finishes the sequences that have ended."""
        for done in steps:
            self._pace.observe(done)
            self.counters.passes += max(done.passes_run, bool(done.plan.budget))
        for sequence in [sequence for own in (*steps, *self._in_flight) for sequence in own.sequences]:
            if sequence in self._states and self._states[sequence].ended:
                self._finish(sequence)

    def _charge(self, step: Step, working: float, compiling: float = 0.0) -> None:
        step.seconds += working
        for sequence in step.sequences:
            if request := self._states.get(sequence):
                request.charge(working, compiling, prefilling=sequence not in step.plan.pauses)

    def _finish(self, sequence: Sequence) -> None:
        """Removes a sequence and reports its result. One that has not ended is cancelled."""
        request = self._states[sequence]
        if (cache := request.query.options.cache) is not None and sequence.cached and request.error is None:
            pages, present = self.scheduler.known_pages(sequence)
            with request.failing_alone():  # copying the pages leaves the device's state as it is
                taken = self.runner.take_pages(self.scheduler.shard_of(sequence), pages)
                cache.add(self.lm, Kept(sequence.stored, present, taken))
        self._read_routing(sequence)
        if len(self._states) == 1:
            self.resources.hand_back_memory()
        if sequence in self._arrivals:
            del self._arrivals[sequence]
        else:
            self.scheduler.remove(sequence)
        if sequence.reused is not None:
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.reused
        self._states.pop(sequence).conclude(repr(self.resources.decoder.method), sequence.reused or 0)

    def _read_routing(self, *sequences: Sequence) -> None:
        """Hands their requests the experts of their cached tokens, before those pages are given up."""
        for sequence in sequences if self.lm.model.routing_spec else ():
            if sequence.cached:
                with (request := self._states[sequence]).failing_alone():
                    routing = self.runner.read_routing(self.scheduler.shard_of(sequence), sequence.pages[0])
                    request.add_routing(routing[: min(sequence.cached, len(sequence.tokens) - 1)])
