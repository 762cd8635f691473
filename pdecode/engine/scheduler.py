"""Decides which sequences run, in which rows and on which pages. It touches no device.

Sequences enter in order of arrival. When pages run out, the youngest is preempted: it gives up its pages and waits at
the front of the queue, and later prefills again whatever part of its text has not stayed in them.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence as Items

from pdecode.engine import prefix_cache
from pdecode.engine.block_manager import NO_PAGE, BlockManager
from pdecode.engine.plans import AHEAD, Chunks, Copy, Limits, PrefillChunk, Sequence
from pdecode.engine.snapshots import Snapshots
from pdecode.models.cache.layout import common_length

_WORTH_A_WAIT = 4  # tokens, which on a CPU cost about as much as one more chunk's reading of the weights


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self._layout = limits, limits.cache_layout
        self.waiting = OrderedDict[Sequence, None]()
        self.running: list[Sequence] = []  # oldest first
        kinds = [(Snapshots if x.recurrent else BlockManager, n) for x, n in zip(self._layout.pools, limits.pages)]
        self.pools = [[kind(n, self._layout.page_size) for kind, n in kinds] for _ in range(limits.shards)]
        self._rows_per_shard = limits.rows // limits.shards

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. Its text stays in the pages, for whoever comes next."""
        if sequence.row < 0:
            del self.waiting[sequence]
            return
        self._publish(sequence)
        for pool, pages in zip(self._pools_of(sequence), sequence.pages):
            if isinstance(pool, Snapshots):
                pool.keep([] if sequence.behind else sequence.stored, *pages)
            else:
                pool.release(pages)
        self.running.remove(sequence)
        sequence.row, sequence.decoding, sequence.cached, sequence.behind, sequence.pages = -1, False, 0, 0, []

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def preempt_all(self) -> None:
        for sequence in self.running[::-1]:
            self.preempt(sequence)

    def shard_of(self, sequence: Sequence) -> int:
        return sequence.row // self._rows_per_shard

    def upcoming(self) -> list[Sequence]:
        """Returns the waiting sequences for which there are rows."""
        return list(itertools.islice(self.waiting, self.limits.rows - len(self.running)))

    def next_chunks(self) -> Chunks:
        """Fills a chunk on each shard: first with the prompt that is partly prefilled, then with new ones."""
        chunks: Chunks = [[] for _ in self.pools]
        room = [self.limits.chunk] * len(chunks)

        def put(piece: PrefillChunk) -> None:
            shard = self.shard_of(piece.sequence)
            chunks[shard].append(piece)
            room[shard] -= -(-piece.size // self.limits.run) * self.limits.run
            if not piece.last or len(chunks[shard]) >= self.limits.pieces:
                room[shard] = 0

        for sequence in self.running:
            if not sequence.decoding:
                piece = self._piece(sequence, self.limits.chunk)
                if self._grow(sequence, sequence.cached + piece.size):
                    put(piece)
                else:
                    room[self.shard_of(sequence)] = 0
        for sequence in self.upcoming():
            free = [len(self._free_rows(shard)) * bool(room[shard]) for shard in range(len(room))]
            shards = [shard for shard, rows in enumerate(free) if rows]
            hits = {at: prefix_cache.find(self.pools[at], self._layout, sequence.reusable) for at in shards}
            for shard in sorted(hits, key=lambda shard: (-self._layout.pages(hits[shard].length), -free[shard])):
                if self._gains_by_waiting(sequence, hits[shard].length, chunks[shard]):
                    break
                if admitted := self._admit(sequence, shard, hits[shard], room[shard]):
                    put(admitted)
                    break
            else:
                break  # nobody overtakes a sequence that waits for pages
        return chunks

    def chunks_prefilled(self, chunks: Chunks) -> list[list[Copy]]:
        """Returns the copies that each shard must now make."""
        for sequence, count, last, _ in itertools.chain(*chunks):
            sequence.cached, sequence.decoding = sequence.cached + count, last
            if (scored := sequence.cached - sequence.scoring) > 0 and sequence.targets:
                sequence.targets, sequence.scoring = sequence.targets[scored:], sequence.cached
            self._publish(sequence)
            self._leave_behind(sequence)
        by_shard = zip(self.pools, chunks)
        return [[x for piece in pieces for x in prefix_cache.snapshot(pools, piece)] for pools, pieces in by_shard]

    def next_passes(self) -> dict[Sequence, int]:
        """Gives pages to the sequences that decode. Returns the length from which each has no room for a pass."""
        reach, pauses = self.limits.reach, {}
        for sequence in list(self.running):
            while sequence.decoding and not self._grow(sequence, len(sequence.tokens) + reach):
                others = [other for other in self.running if self.shard_of(other) == self.shard_of(sequence)]
                assert len(others) > 1, "a sequence that cannot fit alone must be refused"
                self.preempt(others[-1])
        for sequence in self.running:
            if sequence.decoding:
                wanted = len(sequence.tokens) + reach + AHEAD
                self._grow(sequence, wanted, spare=self._growing(self.shard_of(sequence)) - 1)
                room = min(wanted, self._room(sequence))
                pauses[sequence] = room - reach + 1 if room < sequence.end else sequence.end + 1
        return pauses

    def advance(self, sequence: Sequence, tokens: Items[int], cached: int, behind: int = 0) -> None:
        sequence.tokens += tokens
        sequence.cached, sequence.behind = cached, behind
        self._leave_behind(sequence)

    def adopt(self, tokens: Items[int], present: Items[Items[int]]) -> tuple[int, list[list[int]]] | None:
        """Makes room for a text whose pages were kept elsewhere. `present` is as `known_pages` gave it.

        Returns the shard, and the pages that the caller must fill; or None if that would gain nothing.
        """
        shard = max(range(len(self.pools)), key=lambda shard: len(self._free_rows(shard)))
        pages = prefix_cache.adopt(self.pools[shard], self._layout, tokens, present)
        return None if pages is None else (shard, pages)

    def known_pages(self, sequence: Sequence) -> tuple[list[list[int]], list[list[int]]]:
        self._publish(sequence)
        return prefix_cache.known_pages(self._pools_of(sequence), sequence)

    def _pools_of(self, sequence: Sequence) -> list[BlockManager]:
        return self.pools[self.shard_of(sequence)]

    def _free_rows(self, shard: int) -> set[int]:
        first = shard * self._rows_per_shard
        return set(range(first, first + self._rows_per_shard)) - {sequence.row for sequence in self.running}

    def _growing(self, shard: int) -> int:
        """Returns the sequences that may ask for another page."""
        own = (sequence for sequence in self.running if self.shard_of(sequence) == shard)
        return sum(self._room(sequence) < sequence.end for sequence in own)

    def _room(self, sequence: Sequence) -> int:
        """Returns the tokens for which it has pages."""
        paged = (len(own) for own, pool in zip(sequence.pages, self._layout.pools) if not pool.recurrent)
        return self._layout.page_size * min(paged, default=sequence.end)

    def _gains_by_waiting(self, sequence: Sequence, hit: int, chunk: list[PrefillChunk]) -> bool:
        """Returns whether this chunk writes pages that the sequence can share in the next."""
        shared = (common_length(piece.sequence.tokens, sequence.reusable) for piece in chunk if piece.size)
        worth = prefix_cache.WORTH_A_SNAPSHOT if self._layout.recurrent else _WORTH_A_WAIT
        return max(shared, default=0) >= hit + max(self.limits.run, worth)

    def _admit(self, sequence: Sequence, shard: int, hit: prefix_cache.Hit, room: int) -> PrefillChunk | None:
        """Admits a sequence if its whole prompt finds pages, and leaves one for each of the others."""
        pools, layout, spare = self.pools[shard], self._layout, self._growing(shard)
        whole_pages = hit.length // layout.page_size
        shared = [[] if pool.recurrent else own[:whole_pages] for own, pool in zip(hit.pages, layout.pools)]
        needed = layout.held(min(len(sequence.tokens) + self.limits.reach, sequence.end), self.limits.ahead)
        for pool, pages in zip(pools, shared):
            pool.hold(pages)
        pairs = zip(pools, shared, needed, layout.pools)
        if any(pool.free + len(own) - own.count(NO_PAGE) < n + spare * (not x.recurrent) for pool, own, n, x in pairs):
            for pool, pages in zip(pools, shared):
                pool.release(pages)
            return None
        del self.waiting[sequence]
        sequence.row, sequence.cached, sequence.pages = min(self._free_rows(shard)), hit.length, [*map(list, shared)]
        sequence.reused = min(hit.length, sequence.prompt_length if sequence.reused is None else sequence.reused)
        self.running.append(sequence)
        upcoming = itertools.islice(self.waiting, self.limits.rows)
        sequence.forks = prefix_cache.forks(sequence, hit, upcoming) if layout.recurrent else []
        for pool, pages in zip(pools, hit.pages):
            if isinstance(pool, Snapshots) and pages:
                pool.want(*pages)
        piece = self._piece(sequence, room)
        self._grow(sequence, hit.length + piece.size)
        # The page in which the hit ends is copied, since the sequence writes on in it. The source needs no holding:
        # copies are made in order, before the chunk writes anything.
        ends = enumerate(zip(hit.pages, sequence.pages, map(len, shared)))
        return piece._replace(copies=[Copy(pool, old[at], own[at]) for pool, (old, own, at) in ends if len(old) > at])

    def _piece(self, sequence: Sequence, room: int) -> PrefillChunk:
        """Returns a sequence's next chunk.

        One that resumes leaves out its newest token, which is the root of its next pass.
        """
        unread = len(sequence.tokens) - (len(sequence.tokens) > sequence.prompt_length) - sequence.cached
        unread *= self.limits.causal
        size = min(unread, room, *(fork - sequence.cached for fork in sequence.forks if fork > sequence.cached))
        return PrefillChunk(sequence, size, size == unread)

    def _grow(self, sequence: Sequence, tokens: int, spare: int = 0) -> bool:
        """Gives it pages for so many tokens, if that leaves `spare` ones free."""
        pools = list(zip(self._pools_of(sequence), sequence.pages, self._layout.listed(min(tokens, sequence.end))))
        if any(len(own) < wanted and pool.free < wanted - len(own) + spare for pool, own, wanted in pools):
            return False
        for pool, own, wanted in pools:
            own += [pool.take() for _ in range(wanted - len(own))]
        return True

    def _publish(self, sequence: Sequence) -> None:
        for pool, pages in zip(self._pools_of(sequence), sequence.pages if self.limits.causal else ()):
            if not isinstance(pool, Snapshots):
                pool.publish(sequence.stored, pages)

    def _leave_behind(self, sequence: Sequence) -> None:
        """Frees the pages that have dropped out of a window."""
        for index, (pool, pages) in enumerate(zip(self._pools_of(sequence), sequence.pages)):
            first = self._layout.first_seen(index, sequence.cached - sequence.behind)
            if first and pages[first - 1] != NO_PAGE:
                pool.publish(sequence.stored, pages)
                pool.release(pages[:first])
                pages[:first] = [NO_PAGE] * first
