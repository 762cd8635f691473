"""Decides which sequences run, in which rows and on which pages. It touches no device.

Sequences enter in order of arrival. When pages run out, the youngest is set back: it gives up its pages and waits at
the front of the queue, and later reads again whatever part of its text has not stayed in them.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple

from pdecode.engine.pages import NO_PAGE, Pages, common_length
from pdecode.models.paging import Paging

AHEAD = 64  # tokens that a row may decode before it comes back for pages
_WORTH_A_WAIT = 4  # tokens, which on a CPU cost about as much as one more chunk's reading of the weights


class Limits(NamedTuple):
    paging: Paging
    pages: tuple[int, ...]  # of each pool, on each shard
    rows: int
    shards: int  # a row can use only its own shard's pages
    chunk: int  # the tokens of prompts that a shard reads at once
    pieces: int  # the most prompts among them
    run: int  # each takes a multiple of this
    reach: int  # the most tokens that a pass commits
    causal: bool = True  # otherwise no prompt is read, and no page is shared

    @property
    def ahead(self) -> int:
        """The tokens past its cache for which a sequence cannot do without pages."""
        return max(self.chunk, 2 * self.reach)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    end: int  # the length at which it must stop
    row: int = -1
    decoding: bool = False
    cached: int = 0
    pages: list[list[int]] = field(default_factory=list)  # for each pool
    reused: int | None = None  # the tokens of its prompt that were never computed for it
    behind: int = 0  # the last cached tokens, which a draft's pools lack

    @property
    def stored(self) -> list[int]:
        """The text that every pool holds."""
        return self.tokens[: self.cached - self.behind]


class Piece(NamedTuple):
    """A sequence's part in a chunk."""

    sequence: Sequence
    size: int
    last: bool  # whether decoding can start after it
    copies: Items[tuple[int, int]] = ()  # for each pool, a page to copy first and where to


Chunks = list[list[Piece]]  # for each shard


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self._paging = limits, limits.paging
        self.waiting = OrderedDict[Sequence, None]()
        self.running: list[Sequence] = []  # oldest first
        self.pools = [[Pages(n, limits.paging.page_size) for n in limits.pages] for _ in range(limits.shards)]
        self._rows_per_shard = limits.rows // limits.shards

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Its text stays in the pages, for whoever comes next."""
        if sequence.row < 0:
            del self.waiting[sequence]
            return
        self._publish(sequence)
        for pool, pages in zip(self._pools_of(sequence), sequence.pages):
            pool.release(pages)
        self.running.remove(sequence)
        sequence.row, sequence.decoding, sequence.cached, sequence.behind, sequence.pages = -1, False, 0, 0, []

    def set_back(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def shard_of(self, sequence: Sequence) -> int:
        return sequence.row // self._rows_per_shard

    def upcoming(self) -> list[Sequence]:
        """Those of the waiting for which there are rows."""
        return list(itertools.islice(self.waiting, self.limits.rows - len(self.running)))

    def next_chunks(self) -> Chunks:
        """Fills a chunk on each shard: first with the prompt that is partly read, then with new ones."""
        chunks: Chunks = [[] for _ in self.pools]
        room = [self.limits.chunk] * len(chunks)

        def put(piece: Piece) -> None:
            shard = self.shard_of(piece.sequence)
            chunks[shard].append(piece)
            room[shard] -= -(-piece.size // self.limits.run) * self.limits.run
            room[shard] *= len(chunks[shard]) < self.limits.pieces

        for sequence in self.running:
            if not sequence.decoding:
                piece = self._piece(sequence, self.limits.chunk)
                if self._grow(sequence, sequence.cached + piece.size):
                    put(piece)
                else:
                    room[self.shard_of(sequence)] = 0
        for sequence in self.upcoming():
            free = [len(self._free_rows(shard)) * bool(room[shard]) for shard in range(len(room))]
            hits = {shard: self._hit(shard, sequence.tokens[:-1]) for shard, rows in enumerate(free) if rows}
            for shard in sorted(hits, key=lambda shard: (-self._paging.pages(hits[shard][0]), -free[shard])):
                if self._gains_by_waiting(sequence, hits[shard][0], chunks[shard]):
                    break
                if admitted := self._admit(sequence, shard, *hits[shard], room[shard]):
                    put(admitted)
                    break
            else:
                break  # nobody overtakes a sequence that waits for pages
        return chunks

    def chunks_read(self, chunks: Chunks) -> None:
        for sequence, count, last, _ in itertools.chain(*chunks):
            sequence.cached, sequence.decoding = sequence.cached + count, last
            self._publish(sequence)
            self._leave_behind(sequence)

    def next_passes(self) -> dict[Sequence, int]:
        """Gives pages to the sequences that decode. Returns the length from which each has no room for a pass."""
        reach, pauses = self.limits.reach, {}
        for sequence in list(self.running):
            while sequence.decoding and not self._grow(sequence, len(sequence.tokens) + reach):
                others = [other for other in self.running if self.shard_of(other) == self.shard_of(sequence)]
                assert len(others) > 1, "a sequence that cannot fit alone must be refused"
                self.set_back(others[-1])
        for sequence in self.running:
            if sequence.decoding:
                wanted = len(sequence.tokens) + reach + AHEAD
                self._grow(sequence, wanted, spare=self._growing(self.shard_of(sequence)) - 1)
                room = min([wanted, *(len(pages) * self._paging.page_size for pages in sequence.pages)])
                pauses[sequence] = room - reach + 1 if room < sequence.end else sequence.end + 1
        return pauses

    def advance(self, sequence: Sequence, tokens: Items[int], cached: int, behind: int = 0) -> None:
        sequence.tokens += tokens
        sequence.cached, sequence.behind = cached, behind
        self._leave_behind(sequence)

    def adopt(self, tokens: Items[int], present: Items[Items[bool]]) -> tuple[int, list[list[int]]] | None:
        """Makes room for a text whose pages were kept elsewhere, of which some are `present` for each pool.

        Returns the shard, and the pages that the caller must fill; or None if that would gain nothing.
        """
        shard = max(range(len(self.pools)), key=lambda shard: len(self._free_rows(shard)))
        pools, count = self.pools[shard], self._paging.pages(len(tokens))
        wanted = [
            [there and index >= self._paging.first_seen(pool, len(tokens)) for index, there in enumerate(own[:count])]
            for pool, own in enumerate(present)
        ]
        if self._hit(shard, tokens)[0] >= len(tokens) or any(sum(own) > pool.free for own, pool in zip(wanted, pools)):
            return None
        pages = [[pool.take() if there else NO_PAGE for there in own] for own, pool in zip(wanted, pools)]
        for pool, own in zip(pools, pages):
            pool.publish(tokens, own)
            pool.release(own)
        return shard, pages

    def known_pages(self, sequence: Sequence) -> list[list[int]]:
        """Those that hold a running sequence's cached text, with the ones behind its windows that are still there."""
        self._publish(sequence)
        return [pool.find(sequence.stored)[1] for pool in self._pools_of(sequence)]

    def _pools_of(self, sequence: Sequence) -> list[Pages]:
        return self.pools[self.shard_of(sequence)]

    def _free_rows(self, shard: int) -> set[int]:
        first = shard * self._rows_per_shard
        return set(range(first, first + self._rows_per_shard)) - {sequence.row for sequence in self.running}

    def _growing(self, shard: int) -> int:
        """The sequences that may ask for another page."""
        own = (sequence for sequence in self.running if self.shard_of(sequence) == shard)
        return sum(any(len(pages) < self._paging.pages(s.end) for pages in s.pages) for s in own)

    def _hit(self, shard: int, tokens: Items[int]) -> tuple[int, list[list[int]]]:
        """The longest beginning for which each pool holds all that the next token sees, and those pages."""
        found, paging = [pool.find(tokens) for pool in self.pools[shard]], self._paging
        length = min((length for length, _ in found), default=0)
        while True:
            seen = [range(paging.first_seen(pool, length), paging.pages(length)) for pool in range(len(found))]
            gaps = [index for (_, pages), span in zip(found, seen) for index in span if pages[index] == NO_PAGE]
            if not gaps:
                return length, [[NO_PAGE] * s.start + pages[s.start : s.stop] for (_, pages), s in zip(found, seen)]
            length = min(gaps) * paging.page_size

    def _gains_by_waiting(self, sequence: Sequence, hit: int, chunk: list[Piece]) -> bool:
        """Whether this chunk writes pages that the sequence can share in the next."""
        shared = (common_length(piece.sequence.tokens, sequence.tokens[:-1]) for piece in chunk if piece.size)
        return max(shared, default=0) >= hit + max(self.limits.run, _WORTH_A_WAIT)

    def _admit(self, sequence: Sequence, shard: int, hit: int, found: list[list[int]], room: int) -> Piece | None:
        """Only if its whole prompt finds pages, and leaves one for each of the others."""
        pools, whole = self.pools[shard], hit // self._paging.page_size
        shared = [pages[:whole] for pages in found]
        needed = self._paging.held(min(len(sequence.tokens) + self.limits.reach, sequence.end), self.limits.ahead)
        for pool, pages in zip(pools, shared):
            pool.hold(pages)
        spare = self._growing(shard)
        if any(pool.free + whole - own.count(NO_PAGE) < n + spare for pool, own, n in zip(pools, shared, needed)):
            for pool, pages in zip(pools, shared):
                pool.release(pages)
            return None
        del self.waiting[sequence]
        sequence.row, sequence.cached, sequence.pages = min(self._free_rows(shard)), hit, shared
        sequence.reused = min(hit, sequence.prompt_length if sequence.reused is None else sequence.reused)
        self.running.append(sequence)
        piece = self._piece(sequence, room)
        self._grow(sequence, hit + piece.size)
        # The page in which the hit ends is copied, since the sequence writes on in it. The source needs no holding:
        # copies are made in order, before the chunk writes anything.
        copies = [(old[whole], own[whole]) for old, own in zip(found, sequence.pages) if len(old) > whole]
        return piece._replace(copies=copies)

    def _piece(self, sequence: Sequence, room: int) -> Piece:
        """One that resumes leaves out its newest token, which is the root of its next pass."""
        unread = len(sequence.tokens) - (len(sequence.tokens) > sequence.prompt_length) - sequence.cached
        unread *= self.limits.causal
        return Piece(sequence, min(unread, room), unread <= room)

    def _grow(self, sequence: Sequence, tokens: int, spare: int = 0) -> bool:
        """Gives it pages for so many tokens, if that leaves `spare` ones free."""
        wanted, pools = self._paging.pages(min(tokens, sequence.end)), self._pools_of(sequence)
        if any(len(own) < wanted and pool.free < wanted - len(own) + spare for pool, own in zip(pools, sequence.pages)):
            return False
        for pool, own in zip(pools, sequence.pages):
            own += [pool.take() for _ in range(wanted - len(own))]
        return True

    def _publish(self, sequence: Sequence) -> None:
        for pool, pages in zip(self._pools_of(sequence), sequence.pages if self.limits.causal else ()):
            pool.publish(sequence.stored, pages)

    def _leave_behind(self, sequence: Sequence) -> None:
        """Frees the pages that have dropped out of a window."""
        for index, (pool, pages) in enumerate(zip(self._pools_of(sequence), sequence.pages)):
            first = self._paging.first_seen(index, sequence.cached - sequence.behind)
            if first and pages[first - 1] != NO_PAGE:
                pool.publish(sequence.stored, pages)
                pool.release(pages[:first])
                pages[:first] = [NO_PAGE] * first
