"""One row's constraint while it is decoded: where it stands, and how it could still be closed."""

import functools
import itertools
import sys
from typing import Protocol

from pdecode.errors import ConstraintError
from pdecode.grammar.cfg import Cfg
from pdecode.grammar.closing import find_ending
from pdecode.grammar.cursor import Cursor
from pdecode.grammar.holes import earley
from pdecode.grammar.holes.checker import HoleChecker
from pdecode.grammar.holes.earley import Chart
from pdecode.grammar.vocabulary import Speller

_DETOUR = 16  # tokens that an ending may need beyond the cheapest, as when a free key spells a name that is taken


class Parsers(Protocol):
    """Each is built when it is first asked for."""

    @property
    def cfg(self) -> Cfg: ...
    @property
    def checker(self) -> HoleChecker: ...


class Guide:
    def __init__(self, cursor: Cursor, parsers: Parsers) -> None:
        self.cursor, self.parsers, self._speller, self._safe = cursor, parsers, Speller(cursor.vocabulary), 0

    @functools.cached_property
    def _charts(self) -> list[Chart | None]:
        """After each token."""
        return [earley.start(self.parsers.cfg)]

    def follow(self, tokens: list[int]) -> None:
        """Catches up with the row's output."""
        cursor = self.cursor
        cursor.back_to(len(tokens))
        if not all(map(cursor.push, tokens[len(cursor.tokens) :])) or cursor.matcher.is_error():
            raise ConstraintError(f"The constraint failed after {len(cursor.tokens)} tokens: {self._cause()}")

    def check_alive(self) -> None:
        if not self.cursor.mask().any():
            raise ConstraintError(f"The constraint allows no token after {len(self.cursor.tokens)}: {self._cause()}")

    def _cause(self) -> str:
        return self.cursor.matcher.get_error().partition("\n")[0] or "the text cannot be continued."

    def chart(self) -> Chart | None:
        """Returns the Earley chart of the committed text. The cursor must not be ahead of it."""
        cursor, charts = self.cursor, self._charts
        for at in range(len(charts) - 1, len(cursor.tokens)):
            charts.append(charts[-1] and earley.advance(self.parsers.cfg, charts[-1], cursor.text(at, at + 1)))
        return charts[len(cursor.tokens)]

    def _bridge(self) -> list[int]:
        """Returns the tokens that end an open thought."""
        thought, tokens = self.cursor.thought, list[int]()
        for is_text, part in itertools.groupby(self.cursor.way_to_the_answer(), str.isascii):
            if is_text:
                tokens += Speller(self.cursor.vocabulary).spell("".join(part).encode())
            elif thought:
                tokens += [mark for character in part if (mark := thought.token_of(character)) is not None]
        return tokens

    def ending(self, limit: int = sys.maxsize) -> list[int] | None:
        cursor, chart, bridge = self.cursor, self.chart(), self._bridge()
        with cursor.trying(bridge):
            room = limit - len(cursor.tokens)
            ending = chart and find_ending(self.parsers.cfg, chart, cursor, self._speller, room)
            with cursor.trying(ending or []) as count:
                return bridge + ending if ending is not None and count == len(ending) and cursor.accepting else None

    def safe_length(self, limit: int) -> int:
        """How many tokens are sure to stay, however the output is closed.

        With a faithful grammar and ample room the ending is only counted, which takes no longer if it is long.
        """
        cfg, chart, length = self.parsers.cfg, self.chart(), len(self.cursor.tokens)
        room = limit - length - len(self._bridge()) - _DETOUR
        ample = cfg.faithful and chart is not None and self._speller.count(earley.cheapest_ending(cfg, chart)) <= room
        if ample or self.ending(limit) is not None:
            self._safe = length
        return self._safe

    def close(self, limit: int) -> tuple[int, list[int]] | None:
        """Returns the most tokens that can be kept of an output that met the limit, and the ending that then fits.

        It depends on the tokens alone, so every lossless method closes alike, and it costs nothing until it is needed.
        """
        for length in reversed(range(self._safe, len(self.cursor.tokens) + 1)):
            self.cursor.back_to(length)
            if (ending := self.ending(limit)) is not None:
                return length, ending
        return None
