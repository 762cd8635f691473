"""Plans the engines for a list of requests: how many slots, which rows share them, and what prefix they share."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.launch import power_of_two, round_up
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape, bucket
from pdecode.errors import CheckpointError
from pdecode.head import CertifiedHead
from pdecode.loading.language_model import LanguageModel
from pdecode.models import Prefix, sharding
from pdecode.models.memory import cache_bytes
from pdecode.text import programs
from pdecode.text.clock import Lap, timed
from pdecode.text.engine import Engine, Setup, with_times
from pdecode.text.options import Options
from pdecode.text.requests import Request, to_arrays
from pdecode.text.results import Result
from pdecode.text.reuse import DraftMemory, PromptCache, common_length
from pdecode.text.slot import Event

_SHORTEST_PREFIX = 16  # tokens worth sharing


def shared_length(requests: Sequence[Request]) -> int:
    """Of the beginning that all have. Each keeps its last token, which gives the first logits."""
    return min(common_length(requests[0].tokens, request.tokens[:-1]) for request in requests)


@dataclasses.dataclass
class Scheduler:
    """Serves any number of lists of requests, and carries what it learns from one to the next."""

    lm: LanguageModel
    options: Options  # what all rows share: the method, the head, the cache and the memory
    batch_size: int
    streams: bool = False

    def __post_init__(self) -> None:
        head = self.options.head
        self.decoder(1)
        if isinstance(head, CertifiedHead) and not np.array_equal(head.fingerprint, self.lm.head_fingerprint):
            raise CheckpointError("This certified head is stale: it was built for other weights. Build a new one.")
        if self.options.cache is not None:
            self.options.cache.bind(self.lm.model)
        self.memory = self.options.memory or DraftMemory()
        self._prefixes = PromptCache(1)

    def decoder(self, slots: int) -> Decoder:
        return Decoder.assemble(self.lm.model, self.options.method, self.options.head, slots)

    def slots_for(self, rows: int) -> int:
        """1, 2, 3, 4, 6, 8, 12, ... so that few sizes are compiled and few slots idle; whole shards of `data`."""
        size = power_of_two(rows)
        size = size * 3 // 4 if size >= 4 and rows <= size * 3 // 4 else size
        return 1 if rows == 1 else round_up(size, sharding.axis_size(self.lm.model.mesh, "data"))

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[Any, Event]]:
        for group, slots in self._groups(requests):
            prefix, lap = None, Lap()
            shared = shared_length(group)
            if (
                len(group) > 1
                and shared >= _SHORTEST_PREFIX
                and self.options.cache is None
                and self.lm.model.config.causal
            ):
                with timed() as lap:
                    prefix = self.read_prefix(
                        [dataclasses.replace(group[0], tokens=group[0].tokens[:shared])], self._prefixes
                    )
                group = [dataclasses.replace(request, prefix_length=shared) for request in group]
            setup = Setup(slots, self.memory, streams=self.streams, prefix=prefix, cache=self.options.cache)
            for tag, event in Engine(self.lm, self.decoder(slots), group, setup).run():
                if isinstance(event, Result):
                    event, lap = with_times(event, lap, Lap()), Lap()  # the first row to end bears the prefix
                yield tag, event

    def read_prefix(self, texts: Sequence[Request], cache: PromptCache) -> Prefix:
        """Prefills the `tokens` of each request, starting from what `cache` holds of them."""
        model, rows = self.lm.model.located(), power_of_two(len(texts))
        capacity = bucket(max(len(text.tokens) for text in texts))
        stored = programs.new_cache(model, capacity, *np.zeros((2, rows), np.int32))
        for row, text in enumerate(texts):
            found, length = cache.find(text.tokens)
            stored = stored if found is None else programs.preload(stored, row, found, length)
        stored = programs.read(
            model, to_arrays(texts, rows, Shape(capacity, 1, capacity), len(texts[0].stop_tokens)), stored
        )
        cache.add(texts[0].tokens, programs.extract(stored, 0))
        return jax.block_until_ready(Prefix(stored.keys, stored.values))

    def _groups(self, requests: Sequence[Request]) -> Iterator[tuple[list[Request], int]]:
        """Rows so long that a full batch of them would not fit run apart, in fewer slots."""
        if len(requests) < 2:
            yield from (([request], 1) for request in requests)
            return
        decoder = self.decoder(1)
        model, footprint = decoder.model, Footprint.of(decoder, weights=self.lm.weight_bytes)
        # Beside the batch lie the prompt cache's texts, or a shared prefix and its copy for the next window.
        shared = bucket(shared_length(requests))
        entries = self.options.cache and self.options.cache.entries

        @functools.cache
        def slots_that_fit(shape: Shape) -> int:
            kept = cache_bytes(model, 1, entries * shape.cache if entries else 2 * shared)
            largest = footprint.largest_batch(shape, kept)
            slots = self.batch_size if largest is None else max(min(self.batch_size, largest), 1)
            while slots > 1 and cache_bytes(model, slots, shape.cache) > model.device.cache_allowance:
                slots //= 2
            return slots

        groups: dict[int, list[Request]] = {}
        for request in requests:
            shape = Shape.fitting(decoder.method, len(request.tokens), request.limit)
            groups.setdefault(slots_that_fit(shape), []).append(request)
        for slots, group in sorted(groups.items(), reverse=True):
            whole = slots if slots == 1 else round_up(slots, sharding.axis_size(model.mesh, "data"))
            yield group, min(self.slots_for(len(group)), whole)
