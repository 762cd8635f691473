"""Which of a pass's proposals can be committed together: EPIC's relaxed compatible-subset selection."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from pdecode.grammar.cfg import Cfg
from pdecode.grammar.holes import earley
from pdecode.grammar.holes.earley import Chart
from pdecode.grammar.holes.lexer import LexemeGraph, Lexer
from pdecode.grammar.holes.superset import Superset

END: Literal["end"] = "end"
Cell = bytes | Literal["end"] | None  # a slot of a canvas: text, the end of the output, or a hole
Test = Callable[[Chart, LexemeGraph], bool]


class HoleChecker:
    """A run of holes stands for any text of any length. Without an END, more text may follow the canvas."""

    def __init__(self, cfg: Cfg, memoised: bool = True) -> None:
        self.cfg, self._lexer, self._superset = cfg, Lexer(cfg.terminals, memoised), Superset(cfg)

    def exact(self, chart: Chart, graph: LexemeGraph) -> bool:
        return earley.completable(self.cfg, chart, graph)

    def completable(self, chart: Chart, canvas: Sequence[Cell], test: Test | None = None) -> bool:
        ended = END in canvas
        cells = canvas[: canvas.index(END)] if ended else [*canvas, None]
        runs = [None if hole else b"".join(run) for hole, run in itertools.groupby(cells, lambda c: c is None)]  # type: ignore[arg-type]
        after = earley.advance(self.cfg, chart, runs.pop(0) or b"") if runs and runs[0] is not None else chart
        if after is None or not runs:
            return after is not None and after.complete
        return (test or self.exact)(after, LexemeGraph(self._lexer, [run for run in runs if run], not runs[-1]))

    def select(self, chart: Chart, canvas: Sequence[Cell], proposals: dict[int, Cell]) -> list[int]:
        """Returns the slots whose `proposals`, given surest first, fit the canvas and each other."""

        def fitting(slots: list[int], test: Test) -> list[int]:
            def fits(chosen: list[int]) -> bool:
                return self.completable(chart, [proposals[i] if i in chosen else c for i, c in enumerate(canvas)], test)

            return halving([], slots, fits)

        return fitting(fitting(list(proposals), self._superset.admits), self.exact)


def halving(kept: list[int], slots: list[int], fits: Callable[[list[int]], bool]) -> list[int]:
    if not slots or fits(kept + slots):
        return kept + slots
    if len(slots) == 1:
        return kept
    middle = len(slots) // 2
    return halving(halving(kept, slots[:middle], fits), slots[middle:], fits)
