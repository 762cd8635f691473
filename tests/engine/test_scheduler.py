"""The scheduler against a make-believe model, whose next token depends on every slot that it can see. No JAX runs."""

import random
import zlib

import pytest
from marks import long

from pdecode.engine.block_manager import NO_PAGE, BlockManager
from pdecode.engine.plans import Limits, Sequence
from pdecode.engine.scheduler import Scheduler
from pdecode.models import CacheLayout
from pdecode.models.cache.layout import PoolLayout

SIZE, LONGEST = 4, 70
STATE, WHOLE = PoolLayout(recurrent=True), PoolLayout()
NARROW, WIDE = PoolLayout(window=6), PoolLayout(window=9)


def key(text, position):
    """What a slot holds depends on the whole text up to it."""
    return zlib.crc32(bytes(text[: position + 1]))


def sight(pool, position):
    window = 2 if pool.recurrent else pool.window  # a state is the key of its last token
    return range(0 if window is None else max(position + 1 - window, 0), position)


def choose(seen, newest):
    return zlib.crc32(repr((seen, newest)).encode()) % 3


def solo(prompt, end, kinds):
    text = list(prompt)
    while len(text) < end:
        text.append(choose([[key(text, at) for at in sight(w, len(text) - 1)] for w in kinds], text[-1]))
    return text


class Machine:
    """Carries out the plans as a device would. It knows a text only from the plans, and is a step ahead of the host."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.limits, self.rng = scheduler, scheduler.limits, rng
        self.slots, self.tables, self.texts, self.cached, self.in_flight, self.computed = {}, {}, {}, {}, [], 0

    def place(self, row, pool, position):
        position *= self.limits.cache_layout.pools[pool] != STATE
        page = self.tables[pool, row, position // SIZE]
        assert 0 <= page < self.limits.pages[pool]
        return row // (self.limits.rows // self.limits.shards), pool, page, position % SIZE

    def feed(self, row):
        """Caches a row's next token, and returns the one that would follow."""
        kinds, text, position = list(enumerate(self.limits.cache_layout.pools)), self.texts[row], self.cached[row]
        seen = [[self.slots.get(self.place(row, pool, at)) for at in sight(w, position)] for pool, w in kinds]
        assert seen == [[key(text, at) for at in sight(w, position)] for _, w in kinds]
        self.slots |= {self.place(row, pool, position): key(text, position) for pool, _ in kinds}
        self.cached[row] += 1
        return choose(seen, text[position])

    def copy(self, by_shard):
        for shard, copies in enumerate(by_shard):
            for pool, old, new in copies:
                self.slots |= {(shard, pool, new, at): self.slots.get((shard, pool, old, at)) for at in range(SIZE)}

    def step(self):
        plan, earlier, self.in_flight = self.scheduler.schedule(), self.in_flight, []
        self.tables |= plan.new_pages
        for sequence, cached in plan.admitted.items():
            self.texts[sequence.row], self.cached[sequence.row] = list(sequence.tokens), cached
        self.copy(plan.copies)
        for chunks in plan.chunks:
            assert len(chunks) <= self.limits.pieces and not (
                chunks and plan.pauses and not self.limits.beside_decoding
            )
            assert sum(-(-chunk.size // self.limits.run) * self.limits.run for chunk in chunks) <= plan.budget
        for sequence, size, last, *_ in plan.prefills:
            tokens, self.computed = [self.feed(sequence.row) for _ in range(size)], self.computed + size
            if last and len(sequence.tokens) == sequence.prompt_length:
                self.texts[sequence.row] += tokens[-1:]
                self.report(sequence, tokens[-1:], False)
        self.copy(plan.snapshots)
        for sequence, pause in plan.pauses.items():
            start = len(text := self.texts[sequence.row])
            for _ in range(self.rng.choice([1, 1, 3, 100])):
                for _ in range(self.rng.randint(1, self.limits.reach) * (len(text) < pause)):
                    text += [self.feed(sequence.row)] if len(text) < sequence.end else []
            self.report(sequence, text[start:], True)
        self.collect(earlier)

    def report(self, sequence, tokens, decodes):
        sequence.in_flight += decodes
        self.in_flight.append((sequence, sequence.tenure, tokens, self.cached[sequence.row], decodes))

    def collect(self, reports):
        for sequence, tenure, tokens, cached, decodes in reports:
            if sequence.tenure == tenure:
                sequence.in_flight -= decodes
                self.scheduler.advance(sequence, tokens, cached, 0, len(sequence.tokens) + len(tokens) < sequence.end)
                if len(sequence.tokens) == sequence.end:
                    self.scheduler.remove(sequence)

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.step()
        pytest.fail("the scheduler is stuck")


def make_limits(rng):
    cache_layout, shards = (
        CacheLayout(
            SIZE,
            rng.choice(
                [(WHOLE,), (WHOLE,), (WHOLE, NARROW), (WIDE,), (STATE, WHOLE), (STATE, NARROW, STATE), (STATE,)]
            ),
        ),
        rng.choice([1, 1, 2]),
    )
    sizes = rng.choice([(8,), (4, 8)]), rng.randint(1, 4), rng.choice([1, 2]), rng.randint(1, 5), rng.choice([0, 4, 8])
    limits = Limits(cache_layout, (), shards * rng.randint(1, 5), shards, *sizes)
    return limits._replace(pages=tuple(n + rng.choice([0, 0, 3, 40]) for n in cache_layout.held(LONGEST, limits.ahead)))


def submit(scheduler, prompt, end, priority=0, salt=None):
    scheduler.add(sequence := Sequence(list(prompt), len(prompt), end, priority, salt))
    return sequence


@pytest.mark.parametrize("seeds", [range(80), *long(range(80, 160), range(160, 240), range(240, 320))], ids=str)
def test_any_order_of_submits_cancels_and_shortages_gives_solo_tokens_and_frees_every_page(seeds, monkeypatch):
    preempt, shortages = Scheduler.preempt, []
    monkeypatch.setattr(Scheduler, "preempt", lambda *args: (shortages.append(1), preempt(*args)))
    monkeypatch.setattr("pdecode.engine.prefix_cache.WORTH_A_SNAPSHOT", 3)
    for seed in seeds:
        rng = random.Random(seed)
        scheduler = Scheduler(make_limits(rng))
        machine, all_of_them, cancelled = Machine(scheduler, rng), [], set()
        for action in rng.choices(["submit", "step", "cancel", "preempt"], [4, 12, 1, 1], k=120):
            live = [*scheduler.running, *scheduler.waiting]
            if action == "submit":
                begun = rng.choice(all_of_them).tokens[: rng.randint(0, 50)] if all_of_them else []
                prompt = begun + rng.choices(range(3), k=rng.choice([0, 1, 5, 15])) or [0]
                end, salt = rng.randint(len(prompt) + 1, LONGEST), rng.choice([None, None, 100 + prompt[0]])
                all_of_them.append(submit(scheduler, prompt, end, rng.choice([0, 0, 1, -1]), salt))
            elif action == "cancel" and live:
                cancelled.add(victim := rng.choice(live))
                scheduler.remove(victim)
            elif action == "preempt" and scheduler.running:
                preempt(scheduler, rng.choice(scheduler.running))
            elif action == "step":
                machine.step()
            assert len({sequence.row for sequence in scheduler.running}) == len(scheduler.running)
        machine.drain()
        for sequence in all_of_them:
            expected = solo(
                sequence.tokens[: sequence.prompt_length], sequence.end, scheduler.limits.cache_layout.pools
            )
            assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in cancelled else expected), seed
        assert all(tuple(pool.free for pool in pools) == scheduler.limits.pages for pools in scheduler.pools), seed
    assert len(shortages) > 20


def roomy(kinds=(WHOLE,), pages=200):
    scheduler = Scheduler(Limits(CacheLayout(SIZE, kinds), (pages,) * len(kinds), 8, 1, (8,), 8, 1, 1))
    return scheduler, Machine(scheduler, random.Random(0))


def test_samples_read_their_prompt_once():
    (scheduler, machine), prompt = roomy(), random.Random(1).choices(range(3), k=50)
    samples = [submit(scheduler, prompt, 55) for _ in range(8)]
    machine.drain()
    assert all(sample.reused >= 48 for sample in samples[1:])  # waiting a chunk for a token would not pay
    assert machine.computed == sum(50 - sample.reused for sample in samples)


def test_a_state_is_kept_where_prompts_part_and_where_they_were_seen_to():
    (scheduler, machine), system = roomy((STATE, WHOLE)), random.Random(1).choices(range(3), k=43)
    later = []
    for first in range(3, 6):
        later.append(submit(scheduler, system + [first] * 40, 90))
        machine.drain()
    together = [submit(scheduler, [7, *system, first], 50) for first in range(3)]
    machine.drain()
    assert [x.reused for x in later] == [0, 24, 43] and [x.reused for x in together] == [0, 44, 44]


def test_short_prompts_share_a_chunk():
    scheduler, _ = roomy()
    for first, length in enumerate([3, 2, 9]):
        submit(scheduler, [first] * length, 20)
    assert [(piece.size, piece.last) for piece in scheduler.schedule().prefills] == [(3, True), (2, True), (3, False)]


@pytest.mark.parametrize("arrivals, tokens", [(1, 8), (2, 8), (3, 32)])
def test_prompts_get_small_chunks_while_most_rows_decode(arrivals, tokens):
    scheduler = Scheduler(Limits(CacheLayout(SIZE, (WHOLE,)), (200,), 8, 1, (32,), 8, 1, 1, beside_decoding=8))
    for first in range(2):
        submit(scheduler, [first], 20)
    scheduler.schedule()
    for first in range(arrivals):
        submit(scheduler, [2 + first] * 40, 60)
    plan = scheduler.schedule()
    assert sum(chunk.size for chunk in plan.prefills) == tokens and len(plan.pauses) == 2


def test_a_budget_is_taken_only_if_the_prompts_fill_half_of_it():
    def budgets(length):
        scheduler = Scheduler(Limits(CacheLayout(SIZE, (WHOLE,)), (200,), 1, 1, (8, 32, 128), 1, 1, 1))
        sequence = submit(scheduler, [1] * length, length + 1)
        return [scheduler.schedule().budget for _ in iter(lambda: sequence.cached, length)]

    assert [budgets(length) for length in (5, 12, 20, 40, 100, 150)] == [[8], [8, 8], [32], [32, 8], [128], [128, 32]]


def test_the_lower_priority_starts_first_and_the_higher_is_preempted():
    scheduler, machine = roomy(pages=12)
    late, urgent = submit(scheduler, [1] * 8, 40, priority=1), submit(scheduler, [2] * 8, 40)
    machine.step()
    assert scheduler.running == [urgent]
    while len(urgent.tokens) < 40:
        machine.step()
        scheduler.running.sort(key=lambda sequence: sequence is urgent)  # so that age alone would spare the other
    assert late.tenure > 0 and urgent.tenure == 1


def test_a_window_holds_only_its_own_pages():
    scheduler, machine = roomy((NARROW,), pages=5)
    sequence = submit(scheduler, [1] * 100, 200)
    machine.drain()
    assert sequence.tokens == solo([1] * 100, 200, (NARROW,)) and machine.computed == 100


def test_the_page_unused_for_longest_is_taken_first_and_a_text_loses_its_end_first():
    pages = BlockManager(4, 2)
    for text in ([1, 2, 3, 4], [5, 6, 7, 8]):
        own = [pages.take(), pages.take()]
        pages.publish(text, own)
        pages.release(own)
    pages.take()
    assert [pages.find(text)[0] for text in ([1, 2, 3, 4], [5, 6, 7, 9], [9])] == [2, 3, 0]
    assert NO_PAGE not in pages.find([5, 6, 7])[1]
