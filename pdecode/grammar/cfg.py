"""A context-free grammar whose terminals are regular. Schemas, Lark grammars and patterns all become one.

A symbol is a number: a rule from 0 up, and terminal t as ~t. A position is a place in an alternative, numbered so that
passing a symbol adds one.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pdecode.errors import ConstraintError
from pdecode.grammar.automata import DEAD, MAX_STATES, Automaton
from pdecode.grammar.patterns import ENTRY, EXIT, Both, Concat, Either, Graph, Pattern, Repeat, literal, to_rust

ROOT = 0
MAX_SYMBOLS = 50_000
MAX_DEPTH = 64
_MOST_STATES = 5 * MAX_STATES
_TRACKED = 64  # the bits in the parameter of one of llguidance's rules


class Unordered(NamedTuple):
    """Members in any order, with a separator between them. A named one comes at most once."""

    required: list[int]
    optional: list[int]
    free: list[int]  # each may come any number of times
    separator: int
    least: int = 0
    most: int | None = None


class Builder:
    def __init__(self, most: int = MAX_SYMBOLS, faithful: bool = False) -> None:
        self.rules: list[list[tuple[int, ...]]] = [[]]  # the alternatives of each; ROOT's is added by `finish`
        self.patterns: dict[Pattern, int] = {}
        self.wider: dict[Pattern, Pattern] = {}
        self.ignored: Pattern | None = None  # may stand, any number of times, before each terminal
        # Rules of which llguidance gets a stricter form than their alternatives, which only our own parser reads.
        self.embedded: dict[int, str] = {}
        self.unordered: dict[int, Unordered] = {}
        self.faithful = faithful  # whether llguidance can be counted on to accept its cheapest endings
        self.automaton = functools.cache(Automaton)
        self._size, self._most = 0, most

    def terminal(self, pattern: Pattern, wider: Pattern | None = None) -> int:
        """Our own parser reads the `wider` pattern in its place, which saves building a large automaton."""
        if wider is not None:
            self.wider[pattern] = wider
        return ~self.patterns.setdefault(pattern, len(self.patterns))

    def rule(self, *alternatives: tuple[int, ...]) -> int:
        self.rules.append([])
        for alternative in alternatives:
            self.add(len(self.rules) - 1, *alternative)
        return len(self.rules) - 1

    def add(self, rule: int, *symbols: int) -> None:
        self.spend(len(symbols) + 1)
        self.rules[rule].append(symbols)

    def embed(self, body: str, superset: int) -> int:
        """Returns a rule whose `body` is in llguidance's own syntax, such as `%json` and a schema."""
        self.embedded[rule := self.rule((superset,))] = body
        return rule

    def in_any_order(self, members: Unordered) -> int:
        one = self.rule(*zip([*members.required, *members.optional, *members.free]))
        rule = self.rule((), (one, self.repeat(self.rule((members.separator, one)), 0, None)))
        self.unordered[rule] = members
        return rule

    def spend(self, symbols: int) -> None:
        self._size += symbols
        if self._size > self._most:
            raise ConstraintError(f"The grammar is too large: written out, it has more than {self._most:,} symbols.")

    def repeat(self, symbol: int, least: int, most: int | None) -> int:
        self.spend(least)
        rest = self.rule(())
        if most is None:
            self.add(rest, rest, symbol)  # on the left, which costs an Earley parser nothing
        for _ in range(0 if most is None else most - least):
            rest = self.rule((), (symbol, rest))
        return self.rule((*[symbol] * least, rest))

    def finish(self, start: int) -> "Cfg":
        self.add(ROOT, start)
        return Cfg(self)

    def written_out(self, start: int) -> Pattern:
        """Returns one pattern for a grammar with nothing ignored, whose only recursion is that of `repeat`."""
        terminals, edges = list(self.patterns), list[tuple[int, Pattern, int]]()
        entries, todo = dict[tuple[int, int], int](), list[tuple[int, int, int, frozenset[int]]]()

        def new_node() -> int:
            self.spend(1)
            return self._size + EXIT

        def chain(source: int, symbols: tuple[int, ...], node: int, around: frozenset[int]) -> None:
            for symbol in reversed(symbols):
                if (symbol, node) not in entries:
                    if symbol in around:
                        raise ConstraintError("It is recursive.")
                    entries[symbol, node] = new_node()
                    todo.append((entries[symbol, node], symbol, node, around | {symbol}))
                node = entries[symbol, node]
            edges.append((source, literal(""), node))

        chain(ENTRY, (start,), EXIT, frozenset())
        for entry, symbol, end, around in todo:
            if symbol < 0:
                edges.append((entry, terminals[~symbol], end))
                continue
            if any(symbols[:1] == (symbol,) for symbols in self.rules[symbol]):
                edges.append((loop := new_node(), literal(""), end))
                end = loop
            for symbols in self.rules[symbol]:
                again = symbols[:1] == (symbol,)
                chain(end if again else entry, symbols[again:], end, around)
        return Graph(tuple(edges))


class Cfg:
    def __init__(self, built: Builder) -> None:
        self._built, self.faithful = built, built.faithful
        skip = () if built.ignored is None else (Repeat(built.ignored, 0, None),)
        self.terminals: list[Automaton] = []
        states = 0
        for pattern in (built.wider.get(pattern, pattern) for pattern in built.patterns):
            self.terminals.append(built.automaton(Concat((*skip, pattern)) if skip else pattern))
            if (states := states + self.terminals[-1].size) > _MOST_STATES:
                raise ConstraintError(f"The grammar is too large: its patterns need more than {_MOST_STATES:,} states.")
        self._shortest = self._shortest_texts()
        if ROOT not in self._shortest:
            raise ConstraintError("No text at all satisfies this constraint.")

        # Alternatives that can never end are left out, so every parse under way can be finished.
        self.symbol: list[int | None] = []  # after each position; None at the end of an alternative
        self.rule: list[int] = []  # that each position belongs to
        self.starts: list[list[int]] = [[] for _ in built.rules]
        for rule, alternatives in enumerate(built.rules):
            for symbols in alternatives:
                if all(symbol in self._shortest for symbol in symbols):
                    self.starts[rule].append(len(self.symbol))
                    self.symbol += [*symbols, None]
                    self.rule += [rule] * (len(symbols) + 1)
        self._rests: dict[int, bytes] = {}

    def rest(self, position: int) -> bytes:
        """Returns a shortest text for what follows a position in its alternative."""
        if position not in self._rests:
            symbols = self.symbol[position : self.symbol.index(None, position)]
            self._rests[position] = b"".join(self._shortest[symbol] for symbol in symbols if symbol is not None)
        return self._rests[position]

    def _shortest_texts(self) -> dict[int, bytes]:
        """Finds each symbol's shortest text, by Knuth's generalisation of Dijkstra's algorithm.

        Symbols that derive no text are absent.
        """
        ready = [
            (len(t.ending(t.start)), ~i, t.ending(t.start)) for i, t in enumerate(self.terminals) if t.start != DEAD
        ]
        users = defaultdict(list)
        for rule, alternatives in enumerate(self._built.rules):
            for symbols in alternatives:
                ready += [] if symbols else [(0, rule, b"")]
                unknown = set(symbols)
                for symbol in unknown:
                    users[symbol].append((rule, symbols, unknown))
        heapq.heapify(ready)
        shortest: dict[int, bytes] = {}
        while ready:
            _, symbol, text = heapq.heappop(ready)
            if symbol in shortest:
                continue
            shortest[symbol] = text
            for rule, symbols, unknown in users[symbol]:
                unknown.discard(symbol)
                if not unknown:
                    if (size := sum(len(shortest[part]) for part in symbols)) > MAX_STATES:
                        raise ConstraintError(
                            f"The grammar is too large: a rule needs over {MAX_STATES:,} bytes of text."
                        )
                    heapq.heappush(ready, (size, rule, b"".join(shortest[part] for part in symbols)))
        return shortest

    def to_llguidance(self) -> str:
        """Returns the same language in llguidance's dialect of Lark."""

        def alternative(position: int) -> str:
            symbols = self.symbol[position : self.symbol.index(None, position)]
            return " ".join(_name(symbol) for symbol in symbols if symbol is not None) or '""'

        def terminal(pattern: Pattern) -> str:
            both = pattern if isinstance(pattern, Both) else Both((pattern,))
            excluded = [] if both.but == Either(()) else [f"~/{to_rust(both.but)}/"]
            return " & ".join([*(f"/{to_rust(part)}/" for part in both.parts), *excluded])

        rules = {rule: " | ".join(map(alternative, starts)) for rule, starts in enumerate(self.starts) if starts}
        rules |= self._built.embedded
        derives_text, unordered = self._shortest.__contains__, self._built.unordered.items()
        with_names = {rule: x for rule, x in unordered if any(map(derives_text, x.required + x.optional))}
        rules |= {rule: f"first{rule}::0" for rule in with_names}
        lines = [f"start: r{ROOT}", *(f"r{rule}: {body}" for rule, body in rules.items())]
        for rule, members in with_names.items():
            lines += _parametric_rules(rule, members, derives_text)
        lines += [f"T{number}: {terminal(pattern)}" for pattern, number in self._built.patterns.items()]
        lines += [] if self._built.ignored is None else [f"%ignore /{to_rust(self._built.ignored)}/"]
        return "\n".join(lines)


def _name(symbol: int) -> str:
    return f"r{symbol}" if symbol >= 0 else f"T{~symbol}"


def _parametric_rules(rule: int, members: Unordered, derives_text: Callable[[int], bool]) -> Iterator[str]:
    """Yields the rules for the first member and for the others. A bit of their parameter says that one has come.

    Members past the last bit may repeat or be missing, and counts hold only where all have a bit.
    """
    named = [*members.required, *filter(derives_text, members.optional)]
    tracked, untracked = named[:_TRACKED], [*named[_TRACKED:], *filter(derives_text, members.free)]
    required = min(len(members.required), _TRACKED)
    complete = f"is_ones([0:{required}])" if required else "true"
    if members.least > required and not untracked:
        complete = f"and({complete}, bit_count_ge(_, {min(members.least, _TRACKED)}))"
    for name, separator in (("first", ""), ("rest", _name(members.separator))):
        ways = [f'"" %if {complete}', *(f"{separator} {_name(member)} rest{rule}::_" for member in untracked)]
        for bit, member in enumerate(tracked):
            condition = f"bit_clear({bit})"
            if bit >= required and members.most is not None and members.most < len(tracked):
                room = max(members.most - required, 0)
                condition = f"and({condition}, bit_count_lt([{required}:{_TRACKED}], {room}))"
            if derives_text(member):
                ways.append(f"{separator} {_name(member)} rest{rule}::set_bit({bit}) %if {condition}")
        yield f"{name}{rule}::_: {' | '.join(ways)}"
