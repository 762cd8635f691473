"""Chooses the sizes that an engine's programs are compiled for, and refuses what can never fit."""

import bisect
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from pallas_kernels.launch import power_of_two, round_up
from pdecode import sharding
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape, bucket
from pdecode.decoding.methods.choice import follows_load, narrowed_for
from pdecode.engine.plans import AHEAD, KEPT_STATES, Limits
from pdecode.engine.programs import Sizes, longest_commit
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.models.cache.layout import common_length, with_snapshots
from pdecode.options import Options
from pdecode.text.query import Query

_MOST_PIECES, _MOST_PIECES_IF_WIDE = 16, 64
_DEFAULT_SHARE = 0.5  # of the memory that the weights leave, for a cache whose size was not given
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
    """A call's sizes follow its work. An `open_ended` engine's are chosen once, for any request that may come."""

    def __init__(
        self, lm: LanguageModel, options: Options, cache_tokens: int | None = None, open_ended: bool = False
    ) -> None:
        self._model, self._cache_tokens, self._open_ended = lm.model, cache_tokens, open_ended
        self.for_weights = functools.partial(Sizer, options=options, cache_tokens=cache_tokens, open_ended=open_ended)
        self._decoder = functools.cache(lambda rows: Decoder.assemble(lm.pinned, options.method, options.head, rows))
        self._footprint = functools.cache(self._find_footprint)
        self._automatic, self._weight_bytes = follows_load(options.method), lm.weight_bytes
        self._limits = functools.cache(self._find_limits)

    def decoder(self, rows: int) -> Decoder:
        """Returns the widest decoder of so many rows. An engine's is that of a lone request."""
        return self._decoder(1 if self._open_ended else rows)

    def whole_shards(self, rows: int) -> int:
        return 1 if rows == 1 else round_up(rows, sharding.axis_size(self._model.mesh, "data"))

    def shape(self, query: Query) -> Shape:
        return Shape.fitting(self.decoder(1).method, len(query.tokens), query.limit)

    def limits(self, sizes: Sizes) -> Limits:
        return self._limits(sizes.rows, sizes.shape)._replace(pages=sizes.pages)

    def check(self, query: Query, sizes: Sizes | None) -> None:
        """Refuses a query that would not fit even alone. An engine passes its `sizes`."""
        if sizes is None:
            return self._footprint(1).check(1, self.shape(query))
        if not self.decoder(1).method.causal:
            sizes = self.for_engine(sizes.rows, canvas=self.shape(query))
        need = f"This request can never fit: its {len(query.tokens)} prompt tokens and {query.limit} new ones need"
        self._check_room(sizes, len(query.tokens) + query.limit, need, "lower max_new_tokens")

    def longest_text(self, sizes: Sizes) -> int:
        """Returns the most tokens of a prompt and its output that `check` lets an engine of these sizes take."""
        limits, context = self.limits(sizes), self._model.config.max_model_len

        def is_too_long(tokens: int) -> bool:
            return any(map(operator.gt, limits.cache_layout.held(tokens, limits.ahead), sizes.pages))

        return bisect.bisect(range(1, context + 1), False, key=is_too_long) if limits.causal else context

    def for_engine(self, rows: int, context: int | None = None, canvas: Shape | None = None) -> Sizes:
        """Returns an engine's sizes, with fewer rows if memory is short.

        Args:
            rows: Its batch size.
            context: The tokens that each row should have in the cache, in place of the default.
            canvas: Under full attention every place of a row is paid for, so such rows are only as long as this.
        """
        method, layout, longest = self.decoder(1).method, self.decoder(1).cache_layout, self._model.config.max_model_len
        context = context and min(context, longest)
        shape = Shape.fitting(method, 0, longest if method.causal else context or 1)
        shape = shape if canvas is None else Shape(*map(max, shape, canvas))
        each = min(max(context or 0, self._model.device.cache_tokens_per_row), shape.text)

        def with_rows(rows: int) -> Sizes:
            limits = self._limits(rows, shape)
            pools = functools.partial(_pools, limits, shape.text, windows_whole=False)
            if self._cache_tokens is not None:
                pages = layout.pages(-(-self._cache_tokens // limits.shards))
            else:
                wanted = max(rows // limits.shards * layout.pages(each), layout.pages(shape.text))
                least = layout.pages(context or 1 if method.causal else shape.text)
                pages = max(self._most_pages(wanted, pools, _DEFAULT_SHARE * self._free_memory(rows, shape)), least)
            if method.causal and any(pool.window is None and not pool.recurrent for pool in layout.pools):
                return Sizes(rows, Shape.fitting(method, 0, min(pages * layout.page_size, longest)), pools(pages))
            return Sizes(rows, shape, pools(pages))

        sizes = with_rows(rows) if self._cache_tokens is not None else self._fitting(with_rows, rows)
        self._footprint(sizes.rows).check(*sizes)
        if context:
            self._check_room(sizes, context, f"A context of {context} tokens needs", "give a shorter one")
        return sizes

    def for_call(self, queries: Sequence[Query], rows: int) -> Sizes:
        """Returns sizes for up to `rows` of the queries at a time."""
        shape = Shape(*map(max, zip(*map(self.shape, queries))))
        longest = max(len(query.tokens) + query.limit for query in queries)
        kept = max((query.options.cache.entries for query in queries if query.options.cache), default=0)

        def with_rows(rows: int) -> Sizes:
            limits = self._limits(rows, shape)
            layout, own = limits.cache_layout, rows // limits.shards
            pools = functools.partial(_pools, limits, shape.text, windows_whole=bool(kept))
            wanted = layout.pages(max(min(self._demand(queries, own), own * shape.text), shape.text))
            entry = layout.size([KEPT_STATES if x.recurrent else layout.pages(shape.text) for x in layout.pools])
            pages = self._most_pages(wanted, pools, self._free_memory(rows, shape) - kept * entry, rows)
            return Sizes(rows, shape, pools(max([pages, *layout.held(longest, limits.ahead)])))

        return self._fitting(with_rows, rows)

    def _find_footprint(self, rows: int) -> Footprint:
        decoder = self.decoder(rows)
        if self._open_ended and self._automatic:  # Its trees are narrower when all rows are busy.
            decoder = decoder.replace(method=narrowed_for(decoder.method, decoder.model, -(-rows // 2)))
        return dataclasses.replace(Footprint.of(decoder, weights=self._weight_bytes), open_ended=self._open_ended)

    def _find_limits(self, rows: int, shape: Shape) -> Limits:
        """Returns all the limits but the number of pages."""
        decoder, shards = self.decoder(rows), sharding.row_shards(self._model.mesh, rows)
        model, method, own = decoder.model, decoder.method, rows // shards
        device, kernel = model.device, model.skips_padding
        budgets = self._footprint(rows).prefill_budgets(own, shape)
        run = min(device.run_size(kernel), budgets[0])
        pieces = min(own, budgets[-1] // run, _MOST_PIECES_IF_WIDE if device.wide else _MOST_PIECES)
        # In a call only the total time matters, and a CPU gains nothing by decoding beside a prefill.
        mixes = rows > 1 and (self._open_ended or device.wide)
        beside = round_up(int(min(device.prefill_beside_decoding(own), budgets[-1])), run) * mixes
        of_method = longest_commit(decoder, rows, shape), beside, method.causal, method.autoregressive
        return Limits(decoder.cache_layout, (), rows, shards, budgets, pieces, run, *of_method)

    def _check_room(self, sizes: Sizes, tokens: int, need: str, remedy: str) -> None:
        limits = self.limits(sizes)
        layout, size = limits.cache_layout, limits.cache_layout.page_size
        for needed, pages in zip(layout.held(tokens, limits.ahead), sizes.pages):
            if needed > pages:
                shared = f", of which each of {limits.shards} shards has a part" if limits.shards > 1 else ""
                raise SettingError(
                    f"{need} a cache of {needed * size} tokens, and the engine has "
                    f"cache_tokens={self._cache_tokens or limits.shards * pages * size}{shared}. "
                    f"Raise cache_tokens, or {remedy}."
                )

    def _free_memory(self, rows: int, shape: Shape) -> float:
        """Returns the bytes of a device that are left for the cache."""
        return (self._model.device.memory or math.inf) - sum(self._footprint(rows).parts(rows, shape, ()).values())

    def _most_pages(self, wanted: int, pools: Callable[[int], Sequence[int]], room: float, rows: int = 1) -> int:
        """Returns up to `wanted` pages, whose `pools` fit in so many bytes and in the device's allowance."""
        size = self.decoder(rows).cache_layout.size
        room = min(room, self._model.device.cache_allowance + size(pools(0)))  # states cannot be fewer
        return bisect.bisect(range(1, wanted + 1), room, key=lambda pages: size(pools(pages)))

    def _fitting(self, with_rows: Callable[[int], Sizes], rows: int) -> Sizes:
        """Halves the rows until their sizes fit in memory."""
        memory = self._model.device.memory or math.inf
        while True:
            sizes = with_rows(rows)
            if rows == 1 or sum(self._footprint(rows).parts(*sizes).values()) <= memory:
                return sizes
            rows = self.whole_shards(rows // 2) if self.whole_shards(rows // 2) < rows else 1

    def _demand(self, queries: Sequence[Query], rows: int) -> int:
        """Returns about the most tokens that so many of the queries hold at once. What they share counts once."""
        shares = self.decoder(1).method.causal
        own = (len(queries[i].tokens) - shares * shared + queries[i].limit for i, shared in _with_shared(queries))
        return ladder(sum(sorted([*map(bucket, own), *[bucket(1)] * rows])[-rows:]))
