"""Decides which sequences run in a step, in which rows and on which pages. It touches no device.

Sequences enter by priority, and then in order of arrival. When pages run out, the last of them is preempted: it gives
up its pages and waits in front of its peers, and later prefills again whatever part of its text has not stayed in them.

A step is planned before the last one's tokens are known. So a prefill counts as done once it is planned, and a row that
decodes gets pages for two steps and a length at which the device pauses it. The device runs steps in order, so a page
may be handed on while an earlier step still uses it.
"""

from collections.abc import Sequence as Items

from pdecode.engine import prefix_cache
from pdecode.engine.block_manager import NO_PAGE, BlockManager
from pdecode.engine.plans import AHEAD, Copy, Limits, Plan, PrefillChunk, Sequence
from pdecode.engine.snapshots import Snapshots
from pdecode.engine.waiting import Waiting
from pdecode.models.cache.layout import common_length

_WORTH_A_WAIT = 4  # tokens, which on a CPU cost about as much as one more chunk's reading of the weights


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self._layout = limits, limits.cache_layout
        self.waiting = Waiting()
        self.running: list[Sequence] = []  # oldest first
        kinds = [(Snapshots if x.recurrent else BlockManager, n) for x, n in zip(self._layout.pools, limits.pages)]
        self.pools = [[kind(n, self._layout.page_size) for kind, n in kinds] for _ in range(limits.shards)]
        self._rows_per_shard = limits.rows // limits.shards
        self._has_windows = any(pool.window for pool in self._layout.pools)
        self._plan = Plan.empty(limits.shards)  # the one that is being made

    def schedule(self) -> Plan:
        """Plans the next step."""
        plan = self._plan = Plan.empty(self.limits.shards)
        self._find_pages_for_a_pass()
        decoding = [sequence for sequence in self.running if sequence.decoding]
        # Small chunks spare the rows that decode, at the cost of those that do not yet. The larger group has its way.
        unstarted = len(self.running) - len(decoding) + len(self.upcoming())
        self._plan_prefill(self.limits.beside_decoding if len(decoding) >= unstarted else 0)
        if self.limits.beside_decoding or not plan.budget:
            spare = [self._growing(shard) - 1 for shard in range(self.limits.shards)]
            plan.pauses = {sequence: self._pause(sequence, spare[self.shard_of(sequence)]) for sequence in decoding}
        for pools, chunks in zip(self.pools, plan.chunks):
            for chunk in chunks:
                self._count_as_prefilled(chunk)
            plan.snapshots.append([copy for chunk in chunks for copy in prefix_cache.snapshot(pools, chunk)])
        return plan

    def advance(
        self, sequence: Sequence, tokens: Items[int], cached: int, behind: int = 0, goes_on: bool = True
    ) -> None:
        """Takes in what a step has given. If the row no longer `goes_on`, the steps in flight leave it as it is."""
        sequence.tokens += tokens
        sequence.cached, sequence.behind, sequence.decoding = cached, behind, sequence.decoding and goes_on
        if self._has_windows:
            self._leave_behind(sequence)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. Its text stays in the pages, for whoever comes next."""
        if sequence.row < 0:
            return self.waiting.remove(sequence)
        self._publish(sequence)
        for pool, pages in zip(self._pools_of(sequence), sequence.pages):
            if isinstance(pool, Snapshots):
                pool.keep(sequence.stored if sequence.state_is_known else [], *pages)
            else:
                pool.release(pages)
        self.running.remove(sequence)
        sequence.row, sequence.pages, sequence.tenure = -1, [], sequence.tenure + 1
        sequence.prefilling = sequence.decoding = False
        sequence.cached = sequence.room = sequence.behind = sequence.in_flight = 0

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, in_front=True)

    def preempt_all(self) -> None:
        for sequence in self.running[::-1]:
            self.preempt(sequence)

    def shard_of(self, sequence: Sequence) -> int:
        return sequence.row // self._rows_per_shard

    def upcoming(self) -> list[Sequence]:
        """Returns the waiting sequences for which there are rows."""
        return self.waiting.first(self.limits.rows - len(self.running))

    def usage(self) -> float:
        """Returns the share of the pages that running sequences hold, in the pool where that is highest."""
        by_pool = zip(zip(*self.pools), self.limits.pages)
        return max((1 - sum(x.free for x in own) / (len(own) * pages) for own, pages in by_pool), default=0.0)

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

    def _find_pages_for_a_pass(self) -> None:
        """Gives every sequence that decodes the pages for one more pass, and preempts others where there are none."""
        for sequence in list(self.running):
            while sequence.decoding and not self._grow(sequence, len(sequence.tokens) + self.limits.reach):
                others = [other for other in self.running if self.shard_of(other) == self.shard_of(sequence)]
                assert len(others) > 1, "a sequence that cannot fit alone must be refused"
                self.preempt(max(reversed(others), key=lambda other: other.priority))
                self._plan.preemptions += 1

    def _pause(self, sequence: Sequence, spare: int) -> int:
        """Gives it pages for two steps or for one, if that leaves `spare` ones. Returns where it must pause."""
        reach = self.limits.reach
        for steps in (2, 1):
            if self._grow(sequence, len(sequence.tokens) + reach + steps * AHEAD, spare):
                break
        return sequence.room - reach + 1 if sequence.room < sequence.end else sequence.end + 1

    def _plan_prefill(self, most: int) -> None:
        """Fills each shard's chunk, up to `most` tokens unless that is 0: first with a prompt that has begun."""
        plan, budgets = self._plan, self.limits.budgets
        begun, upcoming = [sequence for sequence in self.running if sequence.prefilling], self.upcoming()
        if not begun and not upcoming:
            return
        # Padding is paid for, so two steps of a small budget are better than a large one that is mostly empty.
        pending = sum(len(sequence.tokens) - sequence.cached for sequence in (*begun, *upcoming)) / len(plan.chunks)
        size = min(next((budget for budget in budgets if 2 * budget >= pending), budgets[-1]), most or budgets[-1])
        used, is_open = [0] * len(plan.chunks), [True] * len(plan.chunks)

        def put(chunk: PrefillChunk) -> None:
            shard = self.shard_of(chunk.sequence)
            plan.chunks[shard].append(chunk)
            used[shard] += -(-chunk.size // self.limits.run) * self.limits.run
            is_open[shard] = chunk.last and used[shard] < size and len(plan.chunks[shard]) < self.limits.pieces
            plan.budget = max(plan.budget, next(budget for budget in budgets if budget >= used[shard]))

        for sequence in begun:
            chunk = self._next_chunk(sequence, size)
            if self._grow(sequence, sequence.cached + chunk.size):
                put(chunk)
            else:
                is_open[self.shard_of(sequence)] = False
        for sequence in upcoming:
            free = {shard: len(self._free_rows(shard)) for shard in range(len(used)) if is_open[shard]}
            hits = {at: prefix_cache.find(self.pools[at], self._layout, sequence.reusable) for at in free if free[at]}
            for shard in sorted(hits, key=lambda shard: (-self._layout.pages(hits[shard].length), -free[shard])):
                if self._gains_by_waiting(sequence, hits[shard].length, plan.chunks[shard]):
                    break
                if admitted := self._admit(sequence, shard, hits[shard], size - used[shard]):
                    put(admitted)
                    break
            else:
                break  # nobody overtakes a sequence that waits for pages

    def _count_as_prefilled(self, chunk: PrefillChunk) -> None:
        sequence = chunk.sequence
        first_tokens = self.limits.autoregressive and len(sequence.tokens) == sequence.prompt_length
        sequence.cached, sequence.prefilling = sequence.cached + chunk.size, not chunk.last
        sequence.decoding = chunk.last and len(sequence.tokens) + first_tokens < sequence.end
        if chunk.targets:
            sequence.targets, sequence.scoring = sequence.targets[len(chunk.targets) :], sequence.cached
        self._publish(sequence)
        self._leave_behind(sequence)

    def _pools_of(self, sequence: Sequence) -> list[BlockManager]:
        return self.pools[self.shard_of(sequence)]

    def _free_rows(self, shard: int) -> set[int]:
        first = shard * self._rows_per_shard
        return set(range(first, first + self._rows_per_shard)) - {sequence.row for sequence in self.running}

    def _growing(self, shard: int) -> int:
        """Returns the sequences that may ask for another page."""
        own = (sequence for sequence in self.running if self.shard_of(sequence) == shard)
        return sum(sequence.room < sequence.end for sequence in own)

    def _gains_by_waiting(self, sequence: Sequence, hit: int, chunks: list[PrefillChunk]) -> bool:
        """Returns whether these chunks write pages that the sequence can share in the next step."""
        shared = (common_length(chunk.sequence.key(), sequence.reusable) for chunk in chunks if chunk.size)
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
        self.waiting.remove(sequence)
        sequence.row, sequence.cached, sequence.pages = min(self._free_rows(shard)), hit.length, [[] for _ in pools]
        sequence.reused = min(hit.length, sequence.prompt_length if sequence.reused is None else sequence.reused)
        self.running.append(sequence)
        self._plan.admitted[sequence] = hit.length
        for index, pages in enumerate(shared):
            self._append(sequence, index, pages)
        if layout.recurrent:
            sequence.forks = prefix_cache.forks(sequence, hit, self.waiting.first(self.limits.rows))
        for pool, pages in zip(pools, hit.pages):
            if isinstance(pool, Snapshots) and pages:
                pool.want(*pages)
        chunk = self._next_chunk(sequence, room)
        self._grow(sequence, hit.length + chunk.size)
        # The page in which the hit ends is copied, since the sequence writes on in it. The source needs no holding:
        # copies are made in order, before the step writes anything.
        ends = enumerate(zip(hit.pages, sequence.pages, map(len, shared)))
        self._plan.copies[shard] += [Copy(pool, old[at], own[at]) for pool, (old, own, at) in ends if len(old) > at]
        return chunk

    def _next_chunk(self, sequence: Sequence, room: int) -> PrefillChunk:
        """One that resumes leaves out its newest token, which is the root of its next pass."""
        unread = len(sequence.tokens) - (len(sequence.tokens) > sequence.prompt_length) - sequence.cached
        unread *= self.limits.causal
        size = min(unread, room, *(fork - sequence.cached for fork in sequence.forks if fork > sequence.cached))
        first_scored = sequence.scoring - sequence.cached
        return PrefillChunk(
            sequence, size, size == unread, first_scored, sequence.targets[: max(size - first_scored, 0)]
        )

    def _grow(self, sequence: Sequence, tokens: int, spare: int = 0) -> bool:
        """Gives it pages for so many tokens, if that leaves `spare` ones free."""
        if (tokens := min(tokens, sequence.end)) <= sequence.room > 0:
            return True
        pools, wanted = self._pools_of(sequence), self._layout.listed(tokens)
        missing = {pool: n - len(own) for pool, (own, n) in enumerate(zip(sequence.pages, wanted)) if n > len(own)}
        if any(pools[pool].free < count + spare for pool, count in missing.items()):
            return False
        for pool, count in missing.items():
            self._append(sequence, pool, [pools[pool].take() for _ in range(count)])
        paged = (len(own) for own, pool in zip(sequence.pages, self._layout.pools) if not pool.recurrent)
        sequence.room = self._layout.page_size * min(paged, default=sequence.end)
        return True

    def _append(self, sequence: Sequence, pool: int, pages: Items[int]) -> None:
        for page in pages:
            self._plan.new_pages[pool, sequence.row, len(sequence.pages[pool])] = page
            sequence.pages[pool].append(page)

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
