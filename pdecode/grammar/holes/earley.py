"""Earley parsing, of finished text and of text with holes (EPIC, arXiv 2606.00722).

Both run one loop over the nodes of a lexeme graph. An item is a position and the node where its rule began. Waiting
items and finished spans are indexed by node and symbol, so the cycles that holes make do no harm. A node of finished
text never changes once built, so charts share their past and are kept from pass to pass for free.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pdecode.grammar.automata import DEAD
from pdecode.grammar.cfg import ROOT, Cfg
from pdecode.grammar.holes.lexer import LexemeGraph, Place


class Node:
    __slots__ = ("endings", "place", "waiting")

    def __init__(self, place: Place = (0, 0)) -> None:
        self.place = place
        self.waiting: dict[int, list[tuple[int, Node]]] = {}  # by the symbol that they need next
        self.endings: dict[int, bytes] = {}  # the cheapest, once a symbol that began here is whole


Item = tuple[int, Node, Node]  # a position, where its rule began, and where it stands now


class Chart(NamedTuple):
    """The parser's state after some finished text."""

    lexemes: tuple[tuple[int, int, Node], ...]  # under way: the terminal, its state and the node where it began
    complete: bool  # whether the text is in the language


def _deduce(cfg: Cfg, agenda: list[Item], lexemes_from: Callable[[Node, int], Iterable[Node]]) -> Iterator[Item]:
    """Yields each item once, as it is found."""
    seen: set[Item] = set()
    spans: defaultdict[tuple[Node, int], set[Node]] = defaultdict(set)
    while agenda:
        if (item := agenda.pop()) in seen:
            continue
        seen.add(item)
        yield item
        position, origin, here = item
        symbol = cfg.symbol[position]
        if symbol is None:
            ends = spans[origin, cfg.rule[position]]
            if here not in ends:
                ends.add(here)
                agenda += [(before + 1, start, here) for before, start in origin.waiting.get(cfg.rule[position], ())]
            continue
        if symbol not in here.waiting:
            here.waiting[symbol] = []
            if symbol >= 0:
                agenda += [(start, here, here) for start in cfg.starts[symbol]]
            else:
                spans[here, symbol].update(lexemes_from(here, ~symbol))
        here.waiting[symbol].append((position, origin))
        agenda += [(position + 1, origin, end) for end in spans[here, symbol]]


def _after(terminal: int, origin: Node, end: Node) -> list[Item]:
    return [(position + 1, start, end) for position, start in origin.waiting[~terminal]]


def _finishes(cfg: Cfg, position: int) -> bool:
    return cfg.rule[position] == ROOT and cfg.symbol[position] is None


def _open(cfg: Cfg, node: Node, agenda: list[Item]) -> Chart:
    """Returns the lexemes that can begin at a new node of finished text."""

    def empty_lexeme(node: Node, terminal: int) -> list[Node]:
        return [node] if cfg.terminals[terminal].accepting[cfg.terminals[terminal].start] else []

    complete = [_finishes(cfg, item[0]) for item in _deduce(cfg, agenda, empty_lexeme)]
    return Chart(tuple((~s, cfg.terminals[~s].start, node) for s in node.waiting if s < 0), any(complete))


def start(cfg: Cfg) -> Chart:
    node = Node()
    return _open(cfg, node, [(cfg.starts[ROOT][0], node, node)])


def advance(cfg: Cfg, chart: Chart, text: bytes) -> Chart | None:
    """Returns the chart after more text, or None if nothing in the language begins so.

    Every way to lex it is followed.
    """
    terminals = cfg.terminals
    for byte in text:
        lexemes = [
            (t, moved, node) for t, state, node in chart.lexemes if (moved := terminals[t].step(state, byte)) != DEAD
        ]
        if not lexemes:
            return None
        chart = Chart(tuple(lexemes), False)
        if ended := [(t, origin) for t, state, origin in lexemes if terminals[t].accepting[state]]:
            node = Node()
            opened = _open(cfg, node, [item for t, origin in ended for item in _after(t, origin, node)])
            chart = Chart(chart.lexemes + opened.lexemes, opened.complete)
    return chart


def completable(cfg: Cfg, chart: Chart, graph: LexemeGraph) -> bool:
    """Whether some filling of the graph's holes, after the chart's text, is in the language."""
    if not graph.stretches:
        return True
    nodes: dict[Place, Node] = {}

    def ends(terminal: int, state: int, place: Place) -> list[Node]:
        return [nodes.get(end) or nodes.setdefault(end, Node(end)) for end in graph.ends(terminal, state, place)]

    agenda = [i for t, state, origin in chart.lexemes for end in ends(t, state, (0, 0)) for i in _after(t, origin, end)]
    items = _deduce(cfg, agenda, lambda node, terminal: ends(terminal, cfg.terminals[terminal].start, node.place))
    # Every item can be finished, so one that gets into a last hole is as good as a full parse.
    return any(here.place == graph.end and (graph.open or _finishes(cfg, position)) for position, _, here in items)


def cheapest_ending(cfg: Cfg, chart: Chart) -> bytes:
    """Returns the first of the shortest texts that complete the chart's: Dijkstra's search down the parser's stacks.

    The nodes on the way remember their part of it, so a later search goes only as deep as the stacks have changed.
    """
    if chart.complete:
        return b""
    order, seen = itertools.count(), set()
    queue: list[tuple[int, bytes, int, Node, int, Any]] = []

    def reach(text: bytes, node: Node, symbol: int, trail: Any) -> None:
        if symbol in node.endings:
            text, symbol = text + node.endings[symbol], ROOT
        heapq.heappush(queue, (len(text), text, next(order), node, symbol, trail))

    for terminal, state, node in chart.lexemes:
        reach(cfg.terminals[terminal].ending(state), node, ~terminal, None)
    while True:
        size, text, _, node, symbol, trail = heapq.heappop(queue)
        if symbol == ROOT:
            break
        if (node, symbol) not in seen:
            seen.add((node, symbol))
            for position, origin in node.waiting[symbol]:
                reach(text + cfg.rest(position + 1), origin, cfg.rule[position], (node, symbol, size, trail))
    while trail:
        node, symbol, size, trail = trail
        node.endings[symbol] = text[size:]
    return text
