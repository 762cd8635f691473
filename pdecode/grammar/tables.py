"""A regular constraint as tables, which a device can follow with no host.

First comes an automaton over bytes. Our own exact grammar tells its states apart, and llguidance says which bytes each
allows. Then every token is walked through it, and tokens that no state tells apart become one class.

The tables are one vector. It begins with each token's class. A state is the place of a record, which holds the place of
its bitmask, the only token that it allows or -1, and then the next state for each class or -1.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdecode.errors import ConstraintError
from pdecode.grammar.automata import DEAD, Automaton
from pdecode.grammar.thought import Phase, Thought, turning_tokens
from pdecode.grammar.vocabulary import LOOKAHEAD, Vocabulary

MASK, ONLY, MOVES = range(3)  # the parts of a record
MOST_STATES, MOST_WORDS = 8192, 2**24
_MOVES_PER_STATE = 2**12  # on average, before tokens become classes
_AT_ONCE = 16  # states, whose tokens are walked together
_DIGITS = set(range(ord("0"), ord("9") + 2))  # llguidance may treat each digit otherwise than we do


class Wanted(NamedTuple):
    vocabulary: Vocabulary
    stops: tuple[int, ...]
    thought: Thought | None = None
    states: int = MOST_STATES  # at most
    whole: bool = False  # whether they must allow all that llguidance does


@dataclass(frozen=True, eq=False)
class Tables:
    words: np.ndarray
    start: int

    def after(self, state: int, tokens: Iterable[int]) -> int:
        """Returns the state after `tokens`, or -1 after one that the tables do not allow.

        A block may spell forced text otherwise than they would.
        """
        for token in tokens:
            state = -1 if state < 0 else int(self.words[state + MOVES + self.words[token]])
        return state


def bases_of(tables: Sequence[Tables]) -> dict[Tables, int]:
    """Returns where each begins, when they stand one after another."""
    return dict(zip(tables, itertools.accumulate((len(own.words) for own in tables), initial=0)))


class Bytes(NamedTuple):
    """An automaton over bytes, which starts in state 1."""

    moves: np.ndarray  # [S, 256]
    accepting: np.ndarray  # [S]

    def forced(self, state: int, counts: list[int]) -> bytes:
        text = bytearray()
        while counts[state] == 1 and not self.accepting[state] and len(text) < LOOKAHEAD:
            text.append(int(self.moves[state].argmax()))
            state = self.moves[state, text[-1]]
        return bytes(text)


def explore(automaton: Automaton, matcher: Any, wanted: Wanted) -> Bytes:
    """`matcher` is llguidance's, over single bytes."""

    def key(state: int, matcher: Any) -> tuple[int, bytes, bool]:
        allowed = bytes(32) if matcher.is_stopped() else matcher.compute_bitmask()[:32]
        return state, allowed, matcher.is_accepting()

    todo, rows, accepting = [(key(automaton.start, matcher), matcher)], [[DEAD] * 256], [False]
    numbers = {todo[0][0]: 1}
    while len(rows) <= len(todo):
        if len(todo) > wanted.states:
            raise ConstraintError(f"It needs more than {wanted.states:,} states.")
        (state, mask, accepts), matcher = todo[len(rows) - 1]
        bits, row = int.from_bytes(mask, "little"), [DEAD] * 256
        cuts = sorted(automaton.cuts(state) | _DIGITS)
        for low, high in itertools.pairwise(cuts):
            if not (span := bits >> low & (1 << high - low) - 1):
                continue
            if (moved := automaton.step(state, low)) == DEAD:
                if wanted.whole:
                    raise ConstraintError("llguidance allows more.")
                continue
            allowed, copy = [byte for byte in range(low, high) if span >> byte - low & 1], matcher.deep_copy()
            copy.consume_token(allowed[0])
            if (found := key(moved, copy)) not in numbers:
                numbers[found] = len(todo) + 1
                todo.append((found, copy))
            for byte in allowed:
                row[byte] = numbers[found]
        todo[len(rows) - 1] = (state, mask, accepts), None
        rows.append(row)
        accepting.append(accepts and automaton.accepting[state])
    return Bytes(np.array(rows, np.int32), np.array(accepting))


class _Trie:
    """Of a vocabulary. A node's children stand together, and tokens with the same bytes are siblings."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        inner = {text[:size] for text in vocabulary.tokens for size in range(len(text))} - vocabulary.tokens.keys()
        nodes = [(len(x), x, token) for token, x in vocabulary.texts.items()] + [(len(x), x, -1) for x in inner]
        nodes.sort()
        places = {text: at for at, (_, text, _) in enumerate(nodes)}
        parents = np.array([places[text[:-1]] for _, text, _ in nodes[1:]])
        self.counts = np.bincount(parents, minlength=len(nodes))
        self.firsts = 1 + np.cumsum(self.counts) - self.counts
        self.bytes = np.array([0, *(text[-1] for _, text, _ in nodes[1:])], np.int32)
        self.tokens = np.array([token for *_, token in nodes], np.int32)

    def walk(self, moves: np.ndarray, origins: np.ndarray) -> Iterable[np.ndarray]:
        """Yields [3, n] for each length of token: a state, a token that it allows, and the next state."""
        nodes, states = np.zeros_like(origins), origins
        while len(nodes):
            counts = self.counts[nodes]
            nodes = np.repeat(self.firsts[nodes] - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            states = moves.ravel()[np.repeat(states * 256, counts) + self.bytes[nodes]]
            alive = np.flatnonzero(states)
            origins, nodes, states = np.repeat(origins, counts)[alive], nodes[alive], states[alive]
            yield np.stack([origins, self.tokens[nodes], states]).compress(self.tokens[nodes] >= 0, 1)


_trie_of = functools.lru_cache(maxsize=2)(_Trie)


def tabulate(automaton: Bytes, wanted: Wanted) -> Tables:
    """Returns the same masks as a `Cursor` gives. State 0 is the one after an end token."""
    vocabulary, stops, thought, most, _ = wanted
    count, width, ends = len(automaton.moves), vocabulary.width, np.array(list(stops), np.int32)
    moves, start = _by_token(automaton, vocabulary, most), 1
    finals = np.flatnonzero(automaton.accepting)
    moves = moves.compress(~np.isin(moves[1], ends), 1)
    moves = np.concatenate([moves, _moves(finals[:, None], ends, 0)], 1)
    if thought is not None:
        added = _of_thought(thought, wanted, automaton, moves)
        moves, start, count = np.concatenate([moves, *added], 1), count, count + len(added)
    states, tokens, targets = moves

    signatures = np.zeros(width, np.uint64)
    salts = np.random.default_rng(0).integers(0, 2**64, (2, count), np.uint64)
    np.add.at(signatures, tokens, salts[0, states] * salts[1, targets])
    classes = np.unique(signatures, return_inverse=True)[1]
    size = MOVES + int(classes.max()) + 1
    if width + count * (size + vocabulary.words) > MOST_WORDS:
        raise ConstraintError(f"Its tables would take more than {MOST_WORDS // 2**18} MB.")

    masks, records = np.zeros((count, vocabulary.words), np.uint32), np.full((count, size), -1, np.int32)
    np.add.at(masks.ravel(), states * vocabulary.words + (tokens >> 5), np.uint32(1) << (tokens & 31).astype(np.uint32))
    records[states, MOVES + classes[tokens]] = width + targets * size
    alone = np.bincount(states, minlength=count)[states] == 1
    records[states[alone], ONLY] = tokens[alone]
    distinct: dict[bytes, int] = {}
    numbers = np.array([distinct.setdefault(mask.tobytes(), len(distinct)) for mask in masks])
    records[:, MASK] = width + records.size + numbers * vocabulary.words
    words = np.concatenate([classes.astype(np.int32), records.ravel(), np.frombuffer(b"".join(distinct), np.int32)])
    return Tables(words, width + start * size)


def _moves(states: Any, tokens: Any, targets: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(states, tokens, targets)).reshape(3, -1).astype(np.int32)


def _by_token(automaton: Bytes, vocabulary: Vocabulary, most: int) -> np.ndarray:
    """Returns the moves by token, under the rule of `Cursor` for forced text."""
    count, found, total = len(automaton.moves), [], 0
    longest, counts = np.zeros(count, int), np.count_nonzero(automaton.moves, 1)
    narrow, wide = np.flatnonzero(counts <= _AT_ONCE), np.flatnonzero(counts > _AT_ONCE)
    for origins in (narrow, *np.split(wide, range(_AT_ONCE, len(wide), _AT_ONCE))):
        for length, moves in enumerate(_trie_of(vocabulary).walk(automaton.moves, origins.astype(np.int32)), 1):
            longest[moves[0]] = length
            found.append(moves)
            if (total := total + moves.shape[1]) > most * _MOVES_PER_STATE:
                raise ConstraintError(f"Its states allow more than {most * _MOVES_PER_STATE:,} tokens in all.")
    forced, listed = np.full(count, -1), counts.tolist()
    for state in np.flatnonzero(counts == 1).tolist():
        text = automaton.forced(state, listed)
        if text and longest[state] <= len(text) and (first := vocabulary.first_token(text)) is not None:
            forced[state] = first
    moves = np.concatenate(found, 1)
    return moves.compress((forced[moves[0]] < 0) | (forced[moves[0]] == moves[1]), 1)


def _of_thought(thought: Thought, wanted: Wanted, automaton: Bytes, moves: np.ndarray) -> list[np.ndarray]:
    """Returns the moves of each state before the answer. These states follow the automaton's, the start first."""
    places, added = [(thought.first_phase, "")], []

    def state_of(phase: Phase, held: str) -> int:
        if (phase, held) not in places:
            places.append((phase, held))
        return len(automaton.moves) + places.index((phase, held))

    def after(answer: str) -> int:
        state = 1
        for character in answer:
            state = automaton.moves[state, ord(character)] if ord(character) < 256 else DEAD
        return state

    for phase, held in places:
        targets = np.full(wanted.vocabulary.width, -1)
        if (forced := thought.forced_after(held)) is not None:
            targets[forced] = 1
        else:
            if phase is Phase.THINKING:
                targets[:] = state_of(phase, "")
            else:
                _, tokens, following = moves.compress(moves[0] == after(held), 1)
                targets[tokens] = following
            for token, reading in turning_tokens(thought, wanted.vocabulary, phase, held).items():
                answers = reading.phase is Phase.ANSWERING
                targets[token] = (after(reading.answer) or -1) if answers else state_of(reading.phase, reading.held)
            targets[list(wanted.stops)] = 0 if phase is Phase.UNDECIDED and automaton.accepting[after(held)] else -1
        allowed = np.flatnonzero(targets >= 0)
        added.append(_moves(state_of(phase, held), allowed, targets[allowed]))
    return added
