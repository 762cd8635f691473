"""The hole checker against brute force, which shares no code with it."""

import itertools
import random
import re

import pytest

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.automata import Automaton
from pdecode.grammar.cfg import Builder
from pdecode.grammar.holes import earley
from pdecode.grammar.holes.checker import END, HoleChecker
from pdecode.grammar.holes.superset import Superset

TERMINALS = ["a", "b", "ab", "ba?", "a+", "b*", "[ab]b"]
LONGEST = 7
WORDS = ["".join(word) for size in range(LONGEST + 1) for word in itertools.product("ab", repeat=size)]


def random_grammar(rng):
    """Ambiguous, left-recursive and empty rules all turn up."""
    symbols = [0, 1, 2, *rng.sample(TERMINALS, 3)]
    return [[tuple(rng.choices(symbols, k=rng.randint(0, 3))) for _ in range(rng.randint(1, 3))] for _ in range(3)]


def build(rules):
    builder = Builder()
    numbers = [builder.rule() for _ in rules]
    for number, alternatives in zip(numbers, rules):
        for symbols in alternatives:
            builder.add(
                number, *(numbers[s] if isinstance(s, int) else builder.terminal(patterns.parse(s)) for s in symbols)
            )
    return builder.finish(numbers[0])


def derive(rules, of_terminal, join, unit):
    """The least fixed point of the rules over sets."""
    sets = {terminal: of_terminal(terminal) for terminal in TERMINALS} | {rule: set() for rule in range(3)}
    while True:
        before = sum(map(len, sets.values()))
        for rule, alternatives in enumerate(rules):
            for symbols in alternatives:
                found = unit
                for symbol in symbols:
                    found = join(found, sets[symbol])
                sets[rule] |= found
        if sum(map(len, sets.values())) == before:
            return sets[0]


def short_texts(rules):
    def join(left, right):
        return {a + b for a in left for b in right if len(a + b) <= LONGEST}

    return derive(rules, lambda terminal: {word for word in WORDS if re.fullmatch(terminal, word)}, join, {""})


def fits_at_any_length(rules, shape):
    """Which places of `shape`, a text with * for holes, each symbol can lead from and to."""

    def moves(start, word):
        places = {start}
        for char in [*word, None]:
            places |= {at + 1 for at in places if shape[at : at + 1] == "*"}
            if char:
                places = {at + (shape[at] != "*") for at in places if shape[at : at + 1] in (char, "*")}
        return places

    def spans(terminal):
        words = [word for word in WORDS if re.fullmatch(terminal, word)]
        return {(start, end) for start in range(len(shape) + 1) for word in words for end in moves(start, word)}

    def join(left, right):
        return {(a, d) for a, b in left for c, d in right if b == c}

    return (0, len(shape)) in derive(rules, spans, join, {(a, b) for a in range(len(shape) + 1) for b in moves(a, "")})


@pytest.mark.parametrize("seed", range(4))
def test_random_canvases(seed):
    rng, verdicts = random.Random(seed), []
    for _ in range(40):
        rules = random_grammar(rng)
        texts = short_texts(rules)
        try:
            cfg = build(rules)
        except ConstraintError:
            assert not texts
            continue
        checker, start = HoleChecker(cfg), earley.start(cfg)
        for _ in range(25):
            canvas = [*rng.choices([b"a", b"b", b"ab", None, None], k=rng.randint(0, 4)), *[END] * (rng.random() < 0.6)]
            shape = "".join("*" if cell is None else "" if cell == END else cell.decode() for cell in canvas)
            shape = re.sub(r"\*+", "*", shape + "*" * (END not in canvas))
            verdicts.append(checker.completable(start, canvas))
            if any(re.fullmatch(shape.replace("*", ".*"), text) for text in texts):
                assert verdicts[-1], (rules, canvas)
            assert verdicts[-1] == fits_at_any_length(rules, shape), (rules, canvas)
            assert checker.completable(start, canvas, Superset(cfg).admits) or not verdicts[-1]
        for prefix in WORDS[:15]:
            chart, endings = earley.advance(cfg, start, prefix.encode()), [t for t in texts if t.startswith(prefix)]
            if endings:
                cheapest = prefix + earley.cheapest_ending(cfg, chart).decode()
                assert cheapest in texts and len(cheapest) == min(map(len, endings))
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_selection_keeps_the_surest_of_those_that_clash():
    cfg = build([[("a", 0, "b"), ("ba?",)], [], []])  # the superset forgets that the two ends must balance
    checker, start = HoleChecker(cfg), earley.start(cfg)
    canvas = [None, None, None, None, END]
    assert checker.select(start, canvas, {0: b"a", 3: b"b", 1: b"b", 2: b"b"}) == [0, 3, 1]
    assert checker.select(start, canvas, {3: b"a", 0: b"a", 1: b"c"}) == [3]


def test_a_hole_inside_a_character():
    builder = Builder()
    cfg = builder.finish(builder.terminal(patterns.parse("x[😀-😂é]+y")))
    checker, start, face = HoleChecker(cfg), earley.start(cfg), "😁".encode()
    assert checker.completable(start, [b"x" + face[:1], None, face[3:] + b"y", END])
    assert not checker.completable(start, [b"x" + face[:1], None, b"\xbfy", END])


@pytest.mark.parametrize("seed", range(3))
def test_automata_agree_with_re_on_random_ranges(seed):
    rng = random.Random(seed)
    edges = [
        0,
        0x7F,
        0x7FF,
        0xFFF,
        0xD7FF,
        0xE000,
        0xFFFF,
        0x3FFFF,
        0x10FFFF,
        *(rng.randrange(0x11000) for _ in range(9)),
    ]
    points = sorted(
        {p for edge in edges for p in range(edge - 2, edge + 3) if 0 <= p <= 0x10FFFF and not 0xD800 <= p < 0xE000}
    )
    for _ in range(20):
        low, high = sorted(rng.sample(points, 2))
        automaton = Automaton(patterns.Chars(patterns.intersect(((low, high),), patterns.EVERYTHING)))
        for point in points:
            state = automaton.start
            for byte in chr(point).encode():
                state = automaton.step(state, byte)
            assert automaton.accepting[state] == (low <= point <= high)
