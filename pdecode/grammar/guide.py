"""One row's constraint while it is decoded: where it stands, and how it could still be closed."""

import sys

from pdecode.errors import ConstraintError
from pdecode.grammar import earley
from pdecode.grammar.closing import find_ending
from pdecode.grammar.cursor import Cursor, Phase
from pdecode.grammar.earley import Chart
from pdecode.grammar.holes import HoleChecker


class Guide:
    def __init__(self, cursor: Cursor, checker: HoleChecker) -> None:
        self.cursor, self.checker = cursor, checker
        self._charts: list[Chart | None] = [earley.start(checker.cfg)]  # after each token; built only when needed
        self._safe = 0

    def follow(self, tokens: list[int]) -> None:
        """Catches up with the row's output."""
        cursor = self.cursor
        if not all(map(cursor.push, tokens[len(cursor.tokens) :])) or cursor.matcher.is_error():
            raise ConstraintError(f"The constraint failed after {len(cursor.tokens)} tokens: {self._cause()}")

    def check_alive(self) -> None:
        if not self.cursor.mask().any():
            raise ConstraintError(f"The constraint allows no token after {len(self.cursor.tokens)}: {self._cause()}")

    def _cause(self) -> str:
        return self.cursor.matcher.get_error().partition("\n")[0] or "the text cannot be continued."

    @property
    def exhausted(self) -> bool:
        """Whether the text is whole and cannot go on, for a model that has no end token to say so."""
        return not self.cursor.stops and self.cursor.accepting and not self.cursor.mask().any()

    def chart(self) -> Chart | None:
        """That of the committed text. The cursor must not be ahead of it."""
        cursor, charts = self.cursor, self._charts
        for at in range(len(charts) - 1, len(cursor.tokens)):
            text = cursor.vocabulary.texts[cursor.tokens[at]] if cursor.steps[at + 1][1] else b""
            charts.append(charts[-1] and earley.advance(self.checker.cfg, charts[-1], text))
        return charts[len(cursor.tokens)]

    def _ending(self, limit: int) -> list[int] | None:
        cursor, chart = self.cursor, self.chart()
        bridge = cursor.thought.way_out(cursor.tokens) if cursor.thought and cursor.phase is Phase.THINKING else []
        with cursor.trying(bridge):
            ending = chart and find_ending(self.checker.cfg, chart, cursor, limit - len(cursor.tokens))
            with cursor.trying(ending or []) as count:
                return bridge + ending if ending is not None and count == len(ending) and cursor.accepting else None

    def check_room(self, limit: int) -> None:
        if self._ending(limit) is None and (shortest := self._ending(sys.maxsize)) is not None:
            raise ConstraintError(
                f"The shortest valid output takes {len(shortest)} tokens, but the token limit is {limit}."
            )

    def safe_length(self, limit: int) -> int:
        """How many tokens are sure to stay, however the output is closed."""
        if self._ending(limit) is not None:
            self._safe = len(self.cursor.tokens)
        return self._safe

    def close(self, limit: int) -> tuple[int, list[int]] | None:
        """For an output that met the limit: the most tokens that can be kept, and the ending that then fits.

        It depends on the tokens alone, so every lossless method closes alike, and it costs nothing until it is needed.
        """
        for length in reversed(range(len(self.cursor.tokens) + 1)):
            self.cursor.back_to(length)
            if (ending := self._ending(limit)) is not None:
                return length, ending
        return None
