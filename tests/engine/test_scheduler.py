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
    """Carries out the plans on slots of its own, and knows nothing of a text but through its pages."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.limits, self.rng, self.slots = scheduler, scheduler.limits, rng, {}
        self.computed = 0

    def place(self, sequence, pool, position):
        position *= self.limits.cache_layout.pools[pool] != STATE
        page = sequence.pages[pool][position // SIZE]
        assert 0 <= page < self.limits.pages[pool]
        return self.scheduler.shard_of(sequence), pool, page, position % SIZE

    def feed(self, sequence, text, position):
        """Caches a token, and returns the one that would follow."""
        kinds = list(enumerate(self.limits.cache_layout.pools))
        seen = [[self.slots.get(self.place(sequence, pool, at)) for at in sight(w, position)] for pool, w in kinds]
        assert seen == [[key(text, at) for at in sight(w, position)] for _, w in kinds]
        self.slots |= {self.place(sequence, pool, position): key(text, position) for pool, _ in kinds}
        return choose(seen, text[position])

    def copy(self, shard, copies):
        for pool, old, new in copies:
            self.slots |= {(shard, pool, new, at): self.slots.get((shard, pool, old, at)) for at in range(SIZE)}

    def read(self):
        chunks, firsts = self.scheduler.next_chunks(), {}
        for shard, chunk in enumerate(chunks):
            assert len(chunk) <= self.limits.pieces
            assert sum(-(-piece.size // self.limits.run) * self.limits.run for piece in chunk) <= self.limits.chunk
            self.copy(shard, [copy for piece in chunk for copy in piece.copies])
            for sequence, size, last, _ in chunk:
                tokens = [self.feed(sequence, sequence.tokens, sequence.cached + at) for at in range(size)]
                self.computed += size
                if last and len(sequence.tokens) == sequence.prompt_length:
                    firsts[sequence] = tokens[-1:]
        for shard, copies in enumerate(self.scheduler.chunks_prefilled(chunks)):
            self.copy(shard, copies)
        for sequence, tokens in firsts.items():
            self.gain(sequence, tokens)

    def decode(self):
        for sequence, pause in self.scheduler.next_passes().items():
            text = list(sequence.tokens)
            assert len(text) < pause
            for _ in range(self.rng.choice([1, 1, 3, 100])):
                for _ in range(self.rng.randint(1, self.limits.reach) * (len(text) < pause)):
                    text += [self.feed(sequence, text, len(text) - 1)] if len(text) < sequence.end else []
            self.gain(sequence, text[len(sequence.tokens) :])

    def gain(self, sequence, tokens):
        self.scheduler.advance(sequence, tokens, len(sequence.tokens) + len(tokens) - 1)
        if len(sequence.tokens) == sequence.end:
            self.scheduler.remove(sequence)

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.read()
            self.decode()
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
    limits = Limits(
        cache_layout,
        (),
        shards * rng.randint(1, 5),
        shards,
        8,
        rng.randint(1, 4),
        rng.choice([1, 2]),
        rng.randint(1, 5),
    )
    return limits._replace(pages=tuple(n + rng.choice([0, 0, 3, 40]) for n in cache_layout.held(LONGEST, limits.ahead)))


def submit(scheduler, prompt, end):
    scheduler.add(sequence := Sequence(list(prompt), len(prompt), end))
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
        for action in rng.choices(["submit", "read", "decode", "cancel", "preempt"], [4, 8, 6, 1, 1], k=120):
            live = [*scheduler.running, *scheduler.waiting]
            if action == "submit":
                begun = rng.choice(all_of_them).tokens[: rng.randint(0, 50)] if all_of_them else []
                prompt = begun + rng.choices(range(3), k=rng.choice([0, 1, 5, 15])) or [0]
                all_of_them.append(submit(scheduler, prompt, rng.randint(len(prompt) + 1, LONGEST)))
            elif action == "cancel" and live:
                cancelled.add(victim := rng.choice(live))
                scheduler.remove(victim)
            elif action == "preempt" and scheduler.running:
                preempt(scheduler, rng.choice(scheduler.running))
            elif action in ("read", "decode"):
                getattr(machine, action)()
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
    scheduler = Scheduler(Limits(CacheLayout(SIZE, kinds), (pages,) * len(kinds), 8, 1, 8, 8, 1, 1))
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
    assert [(piece.size, piece.last) for piece in scheduler.next_chunks()[0]] == [(3, True), (2, True), (3, False)]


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
