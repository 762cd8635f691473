"""Lexing text with holes. A stretch of text may begin or end inside a lexeme, and a lexeme may span holes.

The readings form a graph. Its nodes are places in the stretches, and a hole is a node that loops on every lexeme.
"""

import functools
from collections.abc import Sequence

from pdecode.grammar.automata import DEAD, Automaton

Place = tuple[int, int]  # a stretch and a byte offset; offset 0 is the hole before it

_CACHE_ENTRIES = 2**16


class Lexer:
    """Remembers the readings of each stretch: from pass to pass, and from test to test, most stay the same."""

    def __init__(self, terminals: Sequence[Automaton], memoised: bool = True) -> None:
        self.terminals = terminals
        self.read = functools.lru_cache(_CACHE_ENTRIES if memoised else 0)(self._read)

    def _read(self, terminal: int, state: int, text: bytes) -> tuple[tuple[int, ...], int]:
        """Returns the lengths at which the terminal can end, and its state after the whole text."""
        automaton, lengths = self.terminals[terminal], []
        for length, byte in enumerate(text, 1):
            if (state := automaton.step(state, byte)) == DEAD:
                break
            if automaton.accepting[state]:
                lengths.append(length)
        return tuple(lengths), state


class LexemeGraph:
    """A hole, a stretch, a hole, a stretch and so on; then, if `open`, a last hole. Edges are found on demand."""

    def __init__(self, lexer: Lexer, stretches: Sequence[bytes], open: bool) -> None:
        self.lexer, self.stretches, self.open = lexer, stretches, open
        self.end: Place = (len(stretches), 0)

    def ends(self, terminal: int, state: int, place: Place) -> list[Place]:
        """Returns where a lexeme that is in `state` at `place` can end."""
        automaton, (index, offset) = self.lexer.terminals[terminal], place
        ends = [place] if automaton.accepting[state] else []
        for text in self.stretches[index:]:
            if offset == 0:
                state = automaton.after_hole(state)
                ends.append((index, 0))
            lengths, state = self.lexer.read(terminal, state, text[offset:])
            ends += [(index, offset + n) if offset + n < len(text) else (index + 1, 0) for n in lengths]
            if state == DEAD:
                return ends
            index, offset = index + 1, 0
        return [*ends, self.end] if self.open else ends
