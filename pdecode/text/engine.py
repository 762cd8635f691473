"""Runs requests through a fixed number of slots, refilling each as its row ends."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.state import Status
from pdecode.errors import PdecodeError
from pdecode.loading.language_model import LanguageModel
from pdecode.models import Cache, Prefix, sharding
from pdecode.text import guided, programs
from pdecode.text.clock import Lap, timed
from pdecode.text.programs import Fixed, Report
from pdecode.text.requests import Request, stop_slots, to_arrays
from pdecode.text.results import Result
from pdecode.text.reuse import DraftMemory, PromptCache
from pdecode.text.slot import Event, Slot

_PASSES_PER_CALL = 256  # Python handles Ctrl-C only between calls


@dataclass(frozen=True)
class Setup:
    slots: int
    memory: DraftMemory
    together: bool = False  # prefill all slots in one batch; otherwise one row at a time, which wastes no padding
    streams: bool = False
    prefix: Prefix | None = None
    cache: PromptCache | None = None


class Engine:
    def __init__(self, lm: LanguageModel, decoder: Decoder, requests: Sequence[Request], setup: Setup) -> None:
        model = lm.model
        self._lm, self._fixed, self._setup = lm, Fixed(decoder, setup.prefix), setup
        self._waiting, self._stops = deque(requests), stop_slots(requests)
        shapes = [Shape.fitting(decoder.method, len(r.tokens), r.limit, r.prefix_length) for r in requests]
        self.shape = Shape(*map(max, zip(*shapes)))
        self._group = setup.slots if setup.together else min(sharding.axis_size(model.mesh, "data"), setup.slots)
        self._slots: list[Slot | None] = [None] * setup.slots
        self._state: Any = None
        self._memory_key = (type(decoder.method), model.config.vocab, model.mesh)
        Footprint.of(decoder, setup.together, lm.weight_bytes).check(setup.slots, self.shape)

    def run(self) -> Iterator[tuple[Any, Event]]:
        """Yields each request's tag with its pieces, if it streams, and then with its result or its error."""
        while self._waiting or any(self._slots):
            events: list[tuple[Any, Event]] = []
            admitting = bool(self._waiting) and self._slots.count(None) >= min(self._group, len(self._waiting))
            with timed() as lap:
                charged, report = self._admit(events) if admitting else self._advance()
                ended = [] if report is None else self._collect(jax.device_get(report), events)
            for slot in charged:
                total = slot.prefill if admitting else slot.decode
                total.working += lap.working
                total.compiling += lap.compiling
            if not self._waiting and not any(self._slots) and self._state is not None:
                self._setup.memory.tables[self._memory_key] = self._state.memory
            yield from events
            yield from ((slot.request.tag, _with_times(slot)) for slot in ended)

    def _admit(self, events: list[tuple[Any, Event]]) -> tuple[list[Slot], Report | None]:
        decoder, slots = self._fixed.decoder, list[Slot]()
        while self._waiting and len(slots) < self._group:
            request = self._waiting.popleft()
            try:
                slots.append(Slot(self._lm, request, repr(decoder.method), self._setup.streams))
            except PdecodeError as error:
                events.append((request.tag, error))
        if not slots:
            return [], None

        if self._state is None:
            memory = programs.own_memory(decoder.model, decoder.method, self._setup.memory.tables.get(self._memory_key))
        else:
            memory = self._state.memory
        prompts = to_arrays([slot.request for slot in slots], self._group, self.shape, self._stops)
        allowed = guided.first_masks([slot.guide for slot in slots], self._group, decoder)
        new, report = programs.begin(self._fixed, prompts, self._new_cache(slots), memory, self.shape.outputs, allowed)

        places = [place for place, slot in enumerate(self._slots) if slot is None][: len(slots)]
        for place, slot in zip(places, slots):
            self._slots[place] = slot
        if (
            self._group == len(self._slots)
            and places == list(range(len(slots)))
            and sum(map(bool, self._slots)) == len(slots)
        ):
            self._state = new
            return slots, report
        memory, new = new.memory, new.replace(memory=())
        state = programs.vacant(self._fixed, new, len(self._slots)) if self._state is None else self._state
        targets = np.array(places + [len(self._slots)] * (self._group - len(places)), np.int32)
        state, report = programs.insert(self._fixed, state.replace(memory=()), new, targets)
        self._state = state.replace(memory=memory)
        return slots, report

    def _new_cache(self, slots: list[Slot]) -> Cache:
        shared = np.zeros((2, self._group), np.int32)
        shared[:, : len(slots)] = np.transpose(
            [(slot.request.prefix_length, slot.request.prefix_text) for slot in slots]
        )
        cache = programs.new_cache(self._lm.model, self.shape.cache, *shared)
        for row, slot in enumerate(slots if self._setup.cache else []):
            assert self._setup.cache is not None
            stored, slot.cached = self._setup.cache.find(slot.request.tokens[:-1])  # the last token gives the logits
            cache = cache if stored is None else programs.preload(cache, row, stored, slot.cached)
        return cache

    def _advance(self) -> tuple[list[Slot], Report]:
        active = [slot for slot in self._slots if slot]
        if any(slot.guide for slot in active):
            self._state, report = guided.step(
                self._fixed, self._state, [slot.guide if slot else None for slot in self._slots]
            )
        else:
            passes = 1 if any(slot.watches for slot in active) else _PASSES_PER_CALL
            self._state, report = programs.run(self._fixed, self._state, passes, len(self._slots) > 1)
        return active, report

    def _collect(self, report: Report, events: list[tuple[Any, Event]]) -> list[Slot]:
        ended, halted = [], np.zeros(len(self._slots), bool)
        for row, slot in enumerate(self._slots):
            if slot is None:
                continue
            events += [(slot.request.tag, event) for event in slot.update(report, row)]
            if slot.outcome is None:
                continue
            ended.append(slot)
            self._slots[row], halted[row] = None, report.status[row] == Status.RUNNING
            if self._setup.cache is not None and isinstance(slot.outcome, Result):
                text = slot.request.tokens + report.tokens[row].tolist()
                self._setup.cache.add(text[: report.cached[row]], programs.extract(self._state.cache, row))
        if halted.any() and (self._waiting or any(self._slots)):
            self._state = programs.halt(self._fixed, self._state, halted)
        return ended


def _with_times(slot: Slot) -> Event:
    assert slot.outcome is not None
    if not isinstance(slot.outcome, Result):
        return slot.outcome
    return with_times(slot.outcome, slot.prefill, slot.decode)


def with_times(result: Result, prefill: Lap, decode: Lap) -> Result:
    """The result with these times added to its own."""
    stats = dataclasses.replace(
        result.stats,
        prefill_seconds=result.stats.prefill_seconds + prefill.working,
        decode_seconds=result.stats.decode_seconds + decode.working,
        compile_seconds=result.stats.compile_seconds + prefill.compiling + decode.compiling,
    )
    return dataclasses.replace(result, stats=stats)
