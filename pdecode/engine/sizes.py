"""Chooses the sizes that an engine's programs are compiled for, and refuses what can never fit."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence

from pallas_kernels.launch import power_of_two, round_up
from pdecode import sharding
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape, bucket
from pdecode.engine.plans import AHEAD, KEPT_STATES, Limits
from pdecode.engine.programs import Sizes, longest_commit
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.models.cache.layout import common_length, with_snapshots
from pdecode.options import Options
from pdecode.text.query import Query

_STOP_TOKENS = 8  # are padded to a multiple of this, so that their number decides no program
_MOST_PIECES = 16
_WHOLE_QUESTION = 64  # tokens: a short one with its template, which a second chunk would read the weights again for
_FIRST_SIZES = 1024, 512  # the tokens of the longest text, and of the average one
_FAMILY = 128  # tokens in common, for which prompts are worth running one after another


def ladder(size: int) -> int:
    """Returns the next of 1, 2, 3, 4, 6, 8, 12, ..., so that few sizes are compiled and little is wasted."""
    power = power_of_two(size)
    return power * 3 // 4 if power >= 4 and size <= power * 3 // 4 else power


def _with_shared(queries: Sequence[Query]) -> list[tuple[int, int]]:
    """Returns the queries' indices in the order of their tokens, each with what it shares with the one before."""
    order = sorted(range(len(queries)), key=lambda index: queries[index].tokens)
    shared = (common_length(queries[a].tokens, queries[b].tokens) for a, b in itertools.pairwise(order))
    return list(zip(order, [0, *shared]))


def best_order(queries: Sequence[Query]) -> list[int]:
    """Orders long answers first, so that no row is left to finish alone, and prompts that share pages together."""
    families: list[list[int]] = []
    for index, shared in _with_shared(queries):
        if shared < _FAMILY:
            families.append([])
        families[-1].append(index)

    def urgency(index: int) -> tuple[int, int]:
        return -queries[index].limit, index

    families = [sorted(family, key=urgency) for family in families]
    return [index for family in sorted(families, key=lambda family: urgency(family[0])) for index in family]


def _pools(limits: Limits, text: int, whole: int, windows_whole: bool) -> tuple[int, ...]:
    """Returns the pages of each pool, where one with no window has `whole`.

    A `PromptCache` wants all of a text's pages.

    Beside its rows, a window's pool has room for one that prefills a chunk. A shared text's last pages survive there.
    """
    layout, rows = limits.cache_layout, limits.rows // limits.shards
    sizes = zip(layout.pools, layout.held(text, limits.reach + AHEAD), layout.held(text, limits.ahead + AHEAD))
    paged = (whole if x.window is None or windows_whole else min(whole, rows * a + b) for x, a, b in sizes)
    return tuple(with_snapshots(rows) if pool.recurrent else pages for pool, pages in zip(layout.pools, paged))


class Sizer:
    def __init__(
        self, lm: LanguageModel, options: Options, cache_tokens: int | None = None, open_ended: bool = False
    ) -> None:
        self._model, self._cache_tokens, self._open_ended = lm.model, cache_tokens, open_ended
        self.for_weights = functools.partial(Sizer, options=options, cache_tokens=cache_tokens, open_ended=open_ended)
        self.decoder = functools.cache(lambda rows: Decoder.assemble(lm.pinned, options.method, options.head, rows))
        self._footprint = functools.cache(lambda rows: Footprint.of(self.decoder(rows), weights=lm.weight_bytes))
        self._limits = functools.cache(self._find_limits)

    def whole_shards(self, rows: int) -> int:
        return 1 if rows == 1 else round_up(rows, sharding.axis_size(self._model.mesh, "data"))

    def shape(self, query: Query) -> Shape:
        return Shape.fitting(self.decoder(1).method, len(query.tokens), query.limit)

    def limits(self, sizes: Sizes) -> Limits:
        return self._limits(sizes.rows, sizes.shape)._replace(pages=sizes.pages)

    def _find_limits(self, rows: int, shape: Shape) -> Limits:
        """Returns all the limits but the number of pages."""
        decoder, shards = self.decoder(rows), sharding.row_shards(self._model.mesh, rows)
        model, own, reach = decoder.model, rows // shards, longest_commit(decoder, rows, shape)
        device, kernel = model.device, model.skips_padding
        room, chunk = power_of_two(shape.text * own), device.chunk_size(1)
        if not self._open_ended:
            chunk = max(chunk, min(device.largest_chunk(kernel), max(room // 8, _WHOLE_QUESTION)))
        chunk = min(chunk, room)
        run = chunk if own == 1 else device.run_size(kernel)
        pieces = min(own, chunk // run, _MOST_PIECES)
        return Limits(decoder.cache_layout, (), rows, shards, chunk, pieces, run, reach, decoder.method.causal)

    def check(self, query: Query, sizes: Sizes | None) -> None:
        """Refuses a query that would not fit even alone. A cache of a fixed size comes with its `sizes`."""
        if self._cache_tokens is None or sizes is None:
            return self._footprint(1).check(1, self.shape(query))
        limits, tokens = self._limits(sizes.rows, sizes.shape), len(query.tokens) + query.limit
        layout, room = limits.cache_layout, self._room(limits)
        if (needed := max(layout.held(tokens, limits.ahead), default=0)) > room:
            shared = f", of which each of {limits.shards} shards has a part" if limits.shards > 1 else ""
            raise SettingError(
                f"This request can never fit: its {len(query.tokens)} prompt tokens and {query.limit} new ones need a "
                f"cache of {needed * layout.page_size} tokens, and the engine has cache_tokens={self._cache_tokens}"
                f"{shared}. Raise cache_tokens, or lower max_new_tokens."
            )
        if not self.holds(sizes, query):
            self.fit([query], sizes.rows, sizes)  # which refuses if longer rows leave no memory for that cache

    def holds(self, sizes: Sizes | None, query: Query) -> bool:
        """Returns whether rows of these sizes have room for the query's text and its stop tokens."""
        if sizes is None or len(query.stop_tokens) >= sizes.stop_tokens:
            return False
        return all(own >= wanted for own, wanted in zip(sizes.shape, self.shape(query)))

    def for_context(self, rows: int, context: int | None = None, least: Sizes | None = None) -> Sizes:
        """Returns sizes for rows that each hold `context` tokens.

        The default is a modest start, since growing means compiling.
        """
        decoder, alone = self.decoder(rows), self._footprint(1)
        text, each = (context, context) if context else _FIRST_SIZES if decoder.method.causal else (1, 1)
        text, each = (min(tokens, self._model.config.max_model_len) for tokens in (text, each))
        shape = Shape.fitting(decoder.method, 0, text)
        alone.check(1, shape, None if self._cache_tokens is None else ())
        pages = decoder.cache_layout.pages(each) * (rows // sharding.row_shards(self._model.mesh, rows))
        if least is not None:
            shape, pages = Shape(*map(max, shape, least.shape)), max([pages, *least.pages])
        return self.fit([], rows, Sizes(rows, shape, least.stop_tokens if least else 0, (pages,)))

    def fit(self, queries: Sequence[Query], rows: int, least: Sizes | None = None) -> Sizes:
        """Returns sizes for up to `rows` of the queries at a time.

        Nothing becomes smaller than `least`, unless memory is short.
        """
        shapes = [*map(self.shape, queries), *([least.shape] if least else [])]
        shape = Shape(*map(max, zip(*shapes)))
        stops = max((len(query.stop_tokens) for query in queries), default=0) // _STOP_TOKENS * _STOP_TOKENS
        stops = max(stops + _STOP_TOKENS, least.stop_tokens if least else 0)
        longest = max((len(query.tokens) + query.limit for query in queries), default=shape.text)
        kept = max((query.options.cache.entries for query in queries if query.options.cache), default=0)
        # An engine's pools serve all its requests, so one request's PromptCache does not get to enlarge them.
        windows_whole = bool(kept) and not self._open_ended
        while True:
            limits, footprint = self._limits(rows, shape), self._footprint(rows)
            layout, own = limits.cache_layout, rows // limits.shards
            pools = functools.partial(_pools, limits, shape.text, windows_whole=windows_whole)
            if self._cache_tokens is not None:
                footprint.check(rows, shape, pools(self._room(limits)))
                return Sizes(rows, shape, stops, pools(self._room(limits)))
            wanted = layout.pages(min(self._demand(queries, own), own * shape.text))
            wanted = max(wanted, *(least.pages if least else ()), layout.pages(shape.text))
            device = footprint.model.device
            memory = device.memory or math.inf
            room = memory - sum(footprint.parts(rows, shape, ()).values())
            room -= kept * layout.size([KEPT_STATES if x.recurrent else layout.pages(shape.text) for x in layout.pools])
            room = min(room, device.cache_allowance + layout.size(pools(0)))  # states cannot be fewer
            needed = max(layout.held(longest, limits.ahead), default=0)
            whole = bisect.bisect(range(1, wanted + 1), room, key=lambda whole: layout.size(pools(whole)))
            sizes = Sizes(rows, shape, stops, pools(max(whole, needed)))
            if rows == 1 or sum(footprint.parts(rows, shape, sizes.pages).values()) <= memory:
                return sizes
            rows = self.whole_shards(rows // 2) if self.whole_shards(rows // 2) < rows else 1

    def _room(self, limits: Limits) -> int:
        assert self._cache_tokens is not None
        return limits.cache_layout.pages(-(-self._cache_tokens // limits.shards))

    def _demand(self, queries: Sequence[Query], rows: int) -> int:
        """Returns about the most tokens that so many of the queries hold at once. What they share counts once."""
        shares = self.decoder(1).method.causal
        own = (len(queries[i].tokens) - shares * shared + queries[i].limit for i, shared in _with_shared(queries))
        return ladder(sum(sorted([*map(bucket, own), *[bucket(1)] * rows])[-rows:]))
