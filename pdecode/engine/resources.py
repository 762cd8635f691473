"""Makes the scheduler and the runner, for sizes that suit the work, and makes them anew when those must change."""

from collections.abc import Sequence
from typing import Any

from pdecode.decoding.loop import Decoder, Shape
from pdecode.engine import automatic, programs
from pdecode.engine.extras import SHORT_CALL, Extras, When
from pdecode.engine.plans import Limits
from pdecode.engine.programs import Sizes
from pdecode.engine.runner import Runner
from pdecode.engine.scheduler import Scheduler
from pdecode.engine.sizes import Sizer, ladder
from pdecode.loading.language_model import LanguageModel
from pdecode.models.bank import BankSize
from pdecode.options import Options
from pdecode.reuse import DraftMemory
from pdecode.text.query import Query


class Resources:
    """An `open_ended` engine's sizes are chosen once. A call's are chosen for each round of requests.

    Attributes:
        scheduler: It is None until there is work, as is the `runner`.
        bank_size: The room for adapters that the runner is to have.
        decoder: The widest of the runner's, before anything was added to it.
    """

    def __init__(
        self, lm: LanguageModel, options: Options, batch_size: int, cache_tokens: int | None, open_ended: bool
    ) -> None:
        self.bank_size: BankSize | None = None
        self._lm, self._options, self._batch_size, self._open_ended = lm, options, batch_size, open_ended
        self._sizer, self._memory = Sizer(lm, options, cache_tokens, open_ended), options.memory or DraftMemory()
        self._sizes: Any = self._sizer.for_engine(self._sizer.whole_shards(batch_size)) if open_ended else None
        self.decoder, self.extras, self._asked = self._sizer.decoder(1), Extras(), 0
        self.scheduler: Any = None
        self.runner: Any = None

    @property
    def cache_tokens(self) -> int:
        """The size of an engine's largest pool of keys and values, over all shards."""
        limits = self._sizer.limits(self._sizes)
        paged = (pages for pages, pool in zip(limits.pages, limits.cache_layout.pools) if not pool.recurrent)
        return limits.shards * limits.cache_layout.page_size * max(paged, default=0)

    @property
    def longest_text(self) -> int:
        return self._sizer.longest_text(self._sizes)

    def check(self, query: Query) -> None:
        """Refuses a query that could not fit even alone. Any thread may call this."""
        self._sizer.check(query, self._sizes)

    def prepare(self, queries: Sequence[Query]) -> None:
        """Makes ready for the requests that have just arrived. An engine compiles for any load at its first."""
        if not self._open_ended:
            self._size_round(queries)
        elif not self.decoder.method.causal:
            self.size_engine(canvas=Shape(*map(max, zip(self._sizes.shape, *map(self._sizer.shape, queries)))))
        elif not self.runner or self.runner.bank_size != self.bank_size:
            self.size_engine()
            self.runner.warm_up()

    def size_engine(self, context: int | None = None, canvas: Shape | None = None) -> None:
        """Sets an engine up. It grows if rows of that `context` or that `canvas` need more than it has."""
        if context or canvas not in (None, self._sizes.shape):
            canvas = canvas or (None if self.decoder.method.causal else self._sizes.shape)
            wanted = self._sizer.for_engine(self._sizes.rows, context, canvas)
            self._sizes = self._sizes if self._sizes.covers(wanted) else wanted
        self._resize(self._sizes, self.decoder)

    def change_weights(self, lm: LanguageModel) -> None:
        """Forgets all that is cached. Sequences that were running wait, in their order."""
        self._lm, self._sizer = lm, self._sizer.for_weights(lm)
        self.decoder = Decoder.assemble(lm.pinned, self.decoder.method, self._options.head, 1)
        if self.runner is not None:
            self._schedule_anew(limits := self.runner.limits)
            self.runner.use(
                automatic.decoders_for(lm, self._options, self.decoder, limits, self._open_ended, self.extras)
            )

    def sleep(self) -> None:
        """Frees the cache. Sequences that were running wait, in their order."""
        if self.runner is not None:
            self._schedule_anew(self.runner.limits)
            self.runner.sleep()

    def wake(self) -> None:
        if self.runner is not None:
            self.runner.wake()

    def hand_back_memory(self) -> None:
        """Copies the drafter's memory to the caller, since the runner's own is donated to its next program."""
        if self._options.memory is not None and self.runner is not None:
            self._memory.tables[_memory_key(self.decoder)] = programs.copy_of(self.runner.state.memory)

    def drop(self) -> None:
        self.scheduler = self.runner = None

    def _size_round(self, queries: Sequence[Query]) -> None:
        self._plan_extras(queries)
        most = max(self._batch_size, ladder(max(query.abreast for query in queries)))
        sizes = self._sizer.for_call(queries, self._sizer.whole_shards(min(ladder(len(queries)), most)))
        decoder = self._sizer.decoder(sizes.rows)
        # Larger sizes than needed are kept, to save compiling; but a larger canvas would slow every pass.
        if self.runner and decoder.method.causal and self.runner.sizes.covers(sizes):
            sizes = self.runner.sizes
        self._resize(sizes, decoder)

    def _plan_extras(self, queries: Sequence[Query]) -> None:
        """A later round takes the real parts in place of their stand-ins. So does a memory that the caller keeps."""
        self._asked += sum(query.limit for query in queries)
        self.extras.wait()
        if self.extras.has_stand_ins:
            self.extras.has_stand_ins, self.runner = False, None
        model, lineage = self._lm.model, self._lm.lineage
        # On an accelerator both might not fit, and the collectives of two threads could deadlock.
        can_overlap = model.device.platform == "cpu" and not model.mesh
        if self._options.memory is not None:
            self.extras.when = When.NOW
        elif self._asked <= SHORT_CALL:
            self.extras.when = When.LATER
        else:  # A later call has little to compile meanwhile, and would only be slowed.
            self.extras.when = When.BESIDE if can_overlap and not lineage.has_been_called else When.NOW
        lineage.has_been_called = True

    def _resize(self, sizes: Sizes, decoder: Decoder) -> None:
        if self.runner is not None:
            if (self.runner.sizes, self.runner.bank_size) == (sizes, self.bank_size) and self.decoder is decoder:
                return
            self._memory.tables[_memory_key(self.decoder)] = self.runner.state.memory
        self._schedule_anew(limits := self._sizer.limits(sizes))
        self.runner, self.decoder = None, decoder  # The old pages go before the new ones come.
        if (memory := self._memory.tables.get(_memory_key(decoder))) is None:
            memory = automatic.first_memory(self._lm, decoder, self.extras)
        decoders = automatic.decoders_for(self._lm, self._options, decoder, limits, self._open_ended, self.extras)
        self.runner = Runner(decoders, sizes, limits, memory, self.bank_size)

    def _schedule_anew(self, limits: Limits) -> None:
        """Starts a new scheduler, with empty pages and every sequence waiting in its order."""
        if old := self.scheduler:
            old.preempt_all()
        self.scheduler = Scheduler(limits)
        for sequence in old.waiting if old else ():
            self.scheduler.add(sequence)


def _memory_key(decoder: Decoder) -> Any:
    """Two decoders share a memory if it has the same form for both. A method's settings may change that form."""
    return type(decoder.method), programs.memory_form(decoder), decoder.model.config.vocab_size, decoder.model.mesh
