"""A regular superset of a grammar: the grammar with its stack forgotten, so a rule may return to any of its callers.

It rejects most incompatible proposals for far less than a parse. A set of positions is the bits of an integer.
"""

import functools
from collections import defaultdict

from pdecode.grammar.cfg import ROOT, Cfg
from pdecode.grammar.holes.earley import Chart
from pdecode.grammar.holes.lexer import LexemeGraph, Place

_CACHE_ENTRIES = 2**14


class Superset:
    def __init__(self, cfg: Cfg) -> None:
        self._cfg = cfg
        self._final = 1 << len(cfg.symbol)
        self._before: defaultdict[int, list[int]] = defaultdict(list)  # the positions before each symbol
        for position, symbol in enumerate(cfg.symbol):
            if symbol is not None:
                self._before[symbol].append(position)
        self._follow = functools.cache(self._reachable)
        self._moves = functools.lru_cache(_CACHE_ENTRIES)(self._moves_from)

    def _reachable(self, start: int) -> int:
        """Returns the positions before a terminal that `start` leads to without reading anything."""
        cfg, bits, seen, todo = self._cfg, 0, set(), [start]
        while todo:
            if (position := todo.pop()) in seen:
                continue
            seen.add(position)
            symbol = cfg.symbol[position]
            if symbol is None:
                bits |= self._final if cfg.rule[position] == ROOT else 0
                todo += [caller + 1 for caller in self._before[cfg.rule[position]]]
            elif symbol >= 0:
                todo += cfg.starts[symbol]
            else:
                bits |= 1 << position
        return bits

    def _moves_from(self, bits: int) -> dict[int, int]:
        moves: defaultdict[int, int] = defaultdict(int)
        bits &= self._final - 1
        while bits:
            position = bits.bit_length() - 1
            moves[~(self._cfg.symbol[position] or 0)] |= self._follow(position + 1)
            bits ^= 1 << position
        return moves

    def admits(self, chart: Chart, graph: LexemeGraph) -> bool:
        """Returns False only if no filling of the graph's holes is in the language."""
        if not graph.stretches:
            return True
        reached: defaultdict[Place, int] = defaultdict(int)
        todo: defaultdict[Place, int] = defaultdict(int)
        for terminal, state, origin in chart.lexemes:
            for end in graph.ends(terminal, state, (0, 0)):
                for position, _ in origin.waiting[~terminal]:
                    todo[end] |= self._follow(position + 1)
        while todo:
            place = max(todo)  # the furthest first, since one way through is enough
            new = todo.pop(place) & ~reached[place]
            reached[place] |= new
            if place == graph.end and (graph.open or new & self._final):
                return True
            for terminal, after in self._moves(new).items():
                for end in graph.ends(terminal, self._cfg.terminals[terminal].start, place):
                    if after & ~reached[end]:
                        todo[end] |= after
        return False
