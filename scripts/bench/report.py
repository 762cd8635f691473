"""Tables and plots for the benchmark scripts."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

import pdecode

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROOT = Path(__file__).parents[2]
OURS, THEIRS = "#2a6fdb", "#9aa3ad"


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.machine()
    print(f"{processor}, {os.cpu_count()} cores; jax {jax.__version__}; {pdecode.kernels()}", flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """In Markdown, ready for the docs."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |")
    print(flush=True)


def figure(columns: int = 1) -> tuple[Any, Any]:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    with pyplot.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        return pyplot.subplots(1, columns, figsize=(4.5 + 2.5 * columns, 3.6), dpi=110, layout="constrained")
