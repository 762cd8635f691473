"""Printing. A terminal never receives a model's or a file's control characters; a pipe receives the text as it is."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from pdecode.text import trace
from pdecode.text.results import Piece, Result

_PANEL_WIDTH = 38


def note(text: str, end: str = "\n") -> None:
    print(trace.harmless(text), file=sys.stderr, end=end, flush=True)


def show(text: str, end: str = "") -> None:
    text = trace.harmless(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def show_stream(pieces: Iterable[Piece]) -> Result:
    """The answer goes to standard output and a thought to standard error. A terminal shows points side by side."""
    points: dict[int, str] = {}
    live = Live(console=Console(), transient=True, refresh_per_second=12)
    try:
        for piece in pieces:
            note(piece.reasoning, end="")
            if piece.point is None or not sys.stdout.isatty():
                show(piece.text)
                continue
            points[piece.point] = points.get(piece.point, "") + piece.preview
            live.update(Columns([Panel(Text(trace.harmless(points[n])), width=_PANEL_WIDTH) for n in sorted(points)]))
            live.start()
    finally:
        live.stop()
    assert piece.result is not None
    show(piece.result.text if points else "", end="\n")
    for call in piece.result.tool_calls or ():
        show(json.dumps(dataclasses.asdict(call)), end="\n")
    return piece.result


def show_trace(result: Result) -> None:
    console = Console(force_terminal=True, color_system="256", soft_wrap=True)
    console.print(trace.terminal(result.spellings, result.commits))


def show_stats(result: Result) -> None:
    stats = result.stats
    parts = [
        f"{stats.new_tokens} tokens in {stats.forward_passes} passes ({stats.tokens_per_pass:.2f} per pass)",
        f"prefill {stats.prefill_seconds:.2f} s",
        f"decode {stats.decode_seconds:.2f} s",
        f"compile {stats.compile_seconds:.1f} s",
        stats.method,
        f"finish: {result.finish_reason}" + {None: "", True: ", valid", False: ", not valid"}[result.valid],
        f"seed {result.seed}",
    ]
    if stats.head_fallback_rate is not None:
        parts.append(f"head: {stats.head_rows_share or 0:.3%} of rows, {stats.head_fallback_rate:.1%} fallbacks")
    note("\n".join([*result.notes, " | ".join(parts)]))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(trace.harmless(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
