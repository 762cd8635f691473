"""Lets the device follow the rows' constraints by itself, where all of them have small tables."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pdecode import sharding
from pdecode.decoding import widths
from pdecode.decoding.device_masks import FREE, DeviceMasks
from pdecode.decoding.method import Drafter
from pdecode.engine.masks.host import HostMasks
from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState
from pdecode.engine.runner import Runner
from pdecode.engine.step import Step
from pdecode.grammar.tables import Tables, bases_of

_MOST_CONSTRAINTS = 4  # where each row has its own, building tables would take longer than the host's masks
_MOST_STATES = 2048
_MOVES = 2**21  # words of room, beside a mask for each of those states


class TableBuilder:
    """Finds requests their tables. An engine's are built `in_background`, and the host makes masks meanwhile."""

    def __init__(self, in_background: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "pdecode-tables") if in_background else None
        self._builds = weakref.WeakKeyDictionary[RequestState, Future[Tables | None]]()
        self._last: Future[Any] | None = None

    def start(self, requests: Collection[RequestState]) -> bool:
        """Returns whether `tables` will now answer for all these requests without holding anybody up.

        Nothing is queued behind a build, since its request might have ended by its turn. A call's stream builds none.
        """
        if self._thread is None:
            return not any(request.streams() for request in requests)
        if self._last is None or self._last.done():
            for request in (request for request in requests if request not in self._builds):
                self._last = self._builds[request] = self._thread.submit(request.tables, _MOST_STATES)
        return all(request in self._builds and self._builds[request].done() for request in requests)

    def tables(self, request: RequestState) -> Tables | None:
        return request.tables(_MOST_STATES) if self._thread is None else self._builds[request].result()


@dataclass(frozen=True)
class DeviceTables:
    """Each place is a constraint's tables, the state in them, and the length of the text for which that holds."""

    requests: Mapping[Sequence, RequestState]
    places: Mapping[Sequence, tuple[Tables, int, int]]
    words: jax.Array
    bases: Mapping[Tables, int]

    @staticmethod
    def of(runner: Runner, requests: Mapping[Sequence, RequestState], builder: TableBuilder) -> "DeviceTables | None":
        """Returns None where the host must make the masks."""
        model, method = runner.decoders.widest.model, runner.decoders.widest.method
        if not method.autoregressive or any(own.query.banned_strings for own in requests.values()):
            return None
        if len({own.query.constraint for own in requests.values()}) > _MOST_CONSTRAINTS:
            return None
        if not builder.start(requests.values()):
            return None
        places = {}
        for sequence, own in requests.items():
            with own.failing_alone():  # a request that fails here is left free, and ends after this step
                if (tables := builder.tables(own)) is None or (state := own.state_in(tables)) < 0:
                    return None
                places[sequence] = tables, state, len(sequence.tokens)
        distinct = tuple(sorted({tables for tables, *_ in places.values()}, key=id))
        size = _MOST_STATES * -(-model.config.vocab_size // 32) + _MOVES
        if sum(len(tables.words) for tables in distinct) > size:
            return None
        home = model.anchor.sharding
        home = NamedSharding(home.mesh, PartitionSpec()) if isinstance(home, NamedSharding) else home
        return DeviceTables(requests, places, _on_the_device(distinct, size, home), bases_of(distinct))

    def dispatch(self, runner: Runner, step: Step, catch_up: Callable[[], None]) -> None:
        """The device follows the tokens that the host has not seen yet. A block may still need the host's review."""
        alone = len(self.requests) == len(step.slots)
        depth = runner.limits.reach + widths.MOST_FORCED if alone else runner.spare_tokens(step.rows)
        columns = np.zeros((5, step.rows), np.int32)
        columns[0] = FREE
        for sequence, (tables, state, length) in self.places.items():
            columns[:, step.slots[sequence]] = self.bases[tables], state, runner.room(step, sequence), depth, length
        masks = DeviceMasks(self.words, *columns[:-1]), columns[-1]
        if isinstance(step.decoder.method, Drafter):
            return runner.run(step, *masks)
        if opened := runner.run_blocks(step, *masks):
            HostMasks(self.requests, edits=True).close_block(runner, step, *opened, catch_up)


@functools.lru_cache(maxsize=2)
def _on_the_device(distinct: tuple[Tables, ...], size: int, home: Any) -> jax.Array:
    """The size is fixed, so that no constraint compiles anything."""
    words = np.zeros(size, np.int32)
    for tables, base in bases_of(distinct).items():
        words[base : base + len(tables.words)] = tables.words
    return sharding.place(words, home)
