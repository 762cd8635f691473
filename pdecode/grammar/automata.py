"""A terminal as an automaton over UTF-8 bytes, made deterministic as it is used.

Unless it is to be exact, large Unicode classes and large upper counts are widened. That is safe for holes and endings,
where it only has to accept at least what llguidance does.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.patterns import ENTRY, EXIT, Both, Chars, Concat, Either, Graph, Pattern, Repeat

DEAD = 0
MAX_STATES = 100_000
_MOST_COMBINED = 4_000  # states of an intersection
_MOST_RANGES = 24
_MOST_OPTIONAL = 64
_ASCII = ((0, 127),)
# Among texts of one length, plain ones make the better ending.
BYTE_ORDER = bytes(dict.fromkeys(b"a0123456789bcdefghijklmnopqrstuvwxyz" + bytes([*range(33, 127), 32, *range(256)])))
_RANK = {byte: rank for rank, byte in enumerate(BYTE_ORDER)}


def _utf8_sequences(low: int, high: int) -> Iterator[list[tuple[int, int]]]:
    """Splits a range of code points into parts whose encodings are a product of byte ranges."""
    cuts = [limit for limit in (0x7F, 0x7FF, 0xFFFF) if low <= limit < high]
    for tail in (0x3F, 0xFFF, 0x3FFFF) if high > 0x7F else ():
        if low | tail < high:
            cuts += [low | tail] if low & tail else [(high & ~tail) - 1] if high & tail != tail else []
    if cuts:
        yield from _utf8_sequences(low, cuts[0])
        yield from _utf8_sequences(cuts[0] + 1, high)
    else:
        yield list(zip(chr(low).encode(), chr(high).encode()))


class Automaton:
    def __init__(self, pattern: Pattern, exact: bool = False, most: int = MAX_STATES) -> None:
        self._exact, self._most = exact, most
        self._edges: list[list[tuple[int, int, int]]] = [[], []]  # lowest byte, highest byte, target
        self._jumps: list[list[int]] = [[], []]
        self._connect(pattern, ENTRY, EXIT)
        self._endings = self._shortest_endings()
        self._sets: list[frozenset[int]] = [frozenset()]
        self._numbers = {self._sets[DEAD]: DEAD}
        self._moves: list[dict[int, int]] = [{}]
        self._after_hole: dict[int, int] = {}
        self._ending: dict[int, bytes] = {}
        self.accepting = [False]
        self.start = self._state([ENTRY])

    @property
    def size(self) -> int:
        return len(self._edges)

    def step(self, state: int, byte: int) -> int:
        moves = self._moves[state]
        if byte not in moves:
            edges = (edge for node in self._sets[state] for edge in self._edges[node])
            moves[byte] = self._state(target for low, high, target in edges if low <= byte <= high)
        return moves[byte]

    def cuts(self, state: int) -> set[int]:
        """Returns the bytes at which the next state may differ from that for the byte before; and 256."""
        return {0, 256, *(cut for node in self._sets[state] for a, b, _ in self._edges[node] for cut in (a, b + 1))}

    def after_hole(self, state: int) -> int:
        """Returns the state after any text at all, the empty one included."""
        if state not in self._after_hole:
            self._after_hole[state] = self._state(self._sets[state], through_bytes=True)
        return self._after_hole[state]

    def ending(self, state: int) -> bytes:
        """Returns a shortest text that leads from a live state to a match."""
        if state not in self._ending:
            node, text = min(self._sets[state], key=lambda node: self._endings[node][0]), bytearray()
            while node != EXIT:
                _, byte, node = self._endings[node]
                text += byte
            self._ending[state] = bytes(text)
        return self._ending[state]

    def _state(self, nodes: Iterable[int], through_bytes: bool = False) -> int:
        reached, todo = set(), list(nodes)
        while todo:
            if (node := todo.pop()) not in reached and node in self._endings:
                reached.add(node)
                todo += self._jumps[node] + ([edge[2] for edge in self._edges[node]] if through_bytes else [])
        key = frozenset(node for node in reached if self._edges[node] or node == EXIT)
        if key not in self._numbers:
            self._numbers[key] = len(self._sets)
            self._sets.append(key)
            self._moves.append({})
            self.accepting.append(EXIT in key)
        return self._numbers[key]

    def _node(self) -> int:
        if len(self._edges) >= self._most:
            raise ConstraintError(f"A pattern is too large: it needs more than {self._most:,} states.")
        self._edges.append([])
        self._jumps.append([])
        return len(self._edges) - 1

    def _connect(self, pattern: Pattern, start: int, end: int) -> None:
        """Connects two nodes by Thompson's construction."""
        match pattern:
            case Chars(ranges):
                if len(ranges) > _MOST_RANGES and not self._exact:
                    ranges = patterns.intersect(ranges, _ASCII) + patterns.subtract(patterns.EVERYTHING, _ASCII)
                for *leading, last in (sequence for pair in ranges for sequence in _utf8_sequences(*pair)):
                    node = start
                    for low, high in leading:
                        self._edges[node].append((low, high, node := self._node()))
                    self._edges[node].append((*last, end))
            case Either(parts):
                for part in parts:
                    self._connect(part, start, end)
            case Concat(parts):
                for part in parts:
                    self._connect(part, start, start := self._node())
                self._jumps[start].append(end)
            case Repeat(part, least, most):
                for _ in range(least):
                    self._connect(part, start, start := self._node())
                if most is None or (most - least > _MOST_OPTIONAL and not self._exact):
                    self._jumps[start].append(start := self._node())
                    self._connect(part, start, start)
                else:
                    for _ in range(most - least):
                        self._jumps[start].append(end)
                        self._connect(part, start, start := self._node())
                self._jumps[start].append(end)
            case Graph(edges):
                nodes = defaultdict(self._node, {ENTRY: start, EXIT: end})
                for source, part, target in edges:
                    self._connect(part, nodes[source], nodes[target])
            case Both(parts, but):
                self._combine([Automaton(part, self._exact, self._most) for part in (but, *parts)], start, end)

    def _combine(self, automata: list["Automaton"], start: int, end: int) -> None:
        """Connects two nodes by the product construction. The first automaton must not accept, and the others must."""
        todo = [tuple(automaton.start for automaton in automata)]
        nodes = {todo[0]: self._node()}
        self._jumps[start].append(nodes[todo[0]])
        for states in todo:
            if len(todo) > _MOST_COMBINED:
                raise ConstraintError(f"Patterns and lengths together need more than {_MOST_COMBINED:,} states.")
            pairs = list(zip(automata, states))
            excluded, *accepted = (automaton.accepting[state] for automaton, state in pairs)
            self._jumps[nodes[states]] += [end] * (all(accepted) and not excluded)
            for low, high in itertools.pairwise(sorted(set().union(*(x.cuts(state) for x, state in pairs)))):
                if DEAD not in (moved := tuple(automaton.step(state, low) for automaton, state in pairs))[1:]:
                    if moved not in nodes:
                        nodes[moved] = self._node()
                        todo.append(moved)
                    self._edges[nodes[states]].append((low, high - 1, nodes[moved]))

    def _shortest_endings(self) -> dict[int, tuple[int, bytes, int]]:
        """Returns, for each node that can reach a match, the distance, and the first byte and node on the way."""
        sources: list[list[tuple[bytes, int]]] = [[] for _ in self._edges]
        for node, (edges, jumps) in enumerate(zip(self._edges, self._jumps)):
            for target in jumps:
                sources[target].append((b"", node))
            for low, high, target in edges:
                plainest = low if low == high else next(byte for byte in BYTE_ORDER if low <= byte <= high)
                sources[target].append((bytes([plainest]), node))
        endings: dict[int, tuple[int, bytes, int]] = {}
        queue = deque([(EXIT, (0, b"", EXIT))])
        while queue:
            node, ending = queue.popleft()
            if node not in endings:
                endings[node] = ending
                for byte, source in sorted(sources[node], key=lambda pair: [_RANK[b] for b in pair[0]]):
                    (queue.append if byte else queue.appendleft)((source, (ending[0] + len(byte), byte, node)))
        return endings
