"""Finds the beginning of a text that all of a shard's pools hold, and keeps states where later texts may need them.

A recurrent state serves only the exact text that it has read, so snapshots of it are taken along the way.
"""

from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import NamedTuple

from pdecode.engine.block_manager import NO_PAGE, BlockManager
from pdecode.engine.plans import KEPT_STATES, Copy, PrefillChunk, Sequence
from pdecode.engine.snapshots import Snapshots
from pdecode.models.cache.layout import CacheLayout, common_length

WORTH_A_SNAPSHOT = 16  # tokens, for which a chunk is cut short


class Hit(NamedTuple):
    length: int
    pages: list[list[int]]  # for each pool
    known: int  # the length that it would have if states could be cut back


def find(own_pools: Items[BlockManager], layout: CacheLayout, tokens: Items[int]) -> Hit:
    """Returns the longest beginning for which each pool holds all that the next token sees."""
    pools = list(enumerate(own_pools))
    states = {at: pool.within(tokens) for at, pool in pools if isinstance(pool, Snapshots)}
    found = {at: pool.find(tokens) for at, pool in pools if at not in states}
    length = known = min((length for length, _ in found.values()), default=len(tokens) * bool(states))
    while True:
        if states:
            length = max((n for n in set.intersection(*map(set, states.values())) if n <= length), default=0)
        seen = {at: range(layout.first_seen(at, length), layout.pages(length)) for at in found}
        if not (gaps := [index for at, span in seen.items() for index in span if found[at][1][index] == NO_PAGE]):
            break
        length = min(gaps) * layout.page_size
    pages = {at: [NO_PAGE] * span.start + found[at][1][span.start : span.stop] for at, span in seen.items()}
    pages |= {at: [own[length]] if length else [] for at, own in states.items()}
    return Hit(length, [pages[at] for at, _ in pools], known * bool(found))


def forks(sequence: Sequence, hit: Hit, others: Iterable[Sequence]) -> list[int]:
    """Returns the positions at which a sequence leaves the cached texts, and at which the `others` leave it."""
    kept = [hit.length]
    for fork in sorted({hit.known, *(common_length(sequence.key(), other.reusable) for other in others)}):
        kept += [fork] if fork >= kept[-1] + WORTH_A_SNAPSHOT else []
    return kept[1:]


def snapshot(pools: Items[BlockManager], chunk: PrefillChunk) -> list[Copy]:
    """Takes a snapshot at a fork, and whenever what is left of the prompt has halved, since texts tend to part near
    their end.
    """
    sequence, left = chunk.sequence, len(chunk.sequence.tokens) - chunk.sequence.cached
    halved = left.bit_length() < (left + chunk.size).bit_length()
    copies = []
    for at, pool in enumerate(pools if halved or sequence.cached in sequence.forks else ()):
        if isinstance(pool, Snapshots) and pool.free and sequence.cached not in pool.within(sequence.stored):
            copies.append(Copy(at, sequence.pages[at][0], pool.take()))
            pool.keep(sequence.stored, copies[-1].target)
            if sequence.cached in sequence.forks:
                pool.want(copies[-1].target)
    return copies


def known_pages(pools: Items[BlockManager], sequence: Sequence) -> tuple[list[list[int]], list[list[int]]]:
    """Returns the pages that hold a running sequence's cached text, with those behind its windows that are still there.

    Each comes with a mark: for a state, the tokens that it has read; otherwise 1, or 0 for a page that is gone.
    """
    pages, marks = [], []
    for pool, own in zip(pools, sequence.pages):
        if isinstance(pool, Snapshots):
            known = pool.within(sequence.stored) | ({sequence.cached: own[0]} if sequence.state_is_known else {})
            marks.append(sorted(known)[-KEPT_STATES:])
            pages.append([known[length] for length in marks[-1]])
        else:
            pages.append(pool.find(sequence.stored)[1])
            marks.append([int(page != NO_PAGE) for page in pages[-1]])
    return pages, marks


def adopt(
    pools: Items[BlockManager], layout: CacheLayout, tokens: Items[int], present: Items[Items[int]]
) -> list[list[int]] | None:
    """Returns the pages to fill with a kept text, whose marks from `known_pages` are `present`."""
    states = [own for own, pool in zip(present, layout.pools) if pool.recurrent]
    usable = set.intersection(*map(set, states)) if states else {len(tokens)}
    tokens = tokens[: max((length for length in usable if length <= len(tokens)), default=0)]

    def is_wanted(pool: int, index: int, mark: int) -> bool:
        if layout.pools[pool].recurrent:
            return mark == len(tokens)
        return bool(mark) and layout.first_seen(pool, len(tokens)) <= index < layout.pages(len(tokens))

    wanted = [[is_wanted(pool, *pair) for pair in enumerate(own)] for pool, own in enumerate(present)]
    if find(pools, layout, tokens).length >= len(tokens) or any(sum(x) > pool.free for x, pool in zip(wanted, pools)):
        return None
    pages = [[pool.take() if there else NO_PAGE for there in own] for own, pool in zip(wanted, pools)]
    for pool, own in zip(pools, pages):
        if isinstance(pool, Snapshots):
            pool.keep(tokens, max(own))
        else:
            pool.publish(tokens, own)
            pool.release(own)
    return pages
