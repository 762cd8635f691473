"""What all benchmarks share: their command line, models, prompts and tables.

A benchmark is a function under `@benchmark`. Its first argument is a `Bench`, and its others become flags.
"""

import argparse
import importlib
import inspect
import itertools
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax

import pdecode
from pdecode.bench.methods import read_prompts

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROOT = Path(__file__).parents[2]
OURS, THEIRS = "#2a6fdb", "#9aa3ad"
EVERYDAY = (  # Nothing was tuned on these.
    "How long should I boil an egg?",
    "What is the difference between weather and climate?",
    "Write a thank-you note to a neighbour who watered my plants.",
    "Give me some ideas for a rainy Sunday with two children.",
    "How do I read a text file line by line in Python?",
    "Why do cats purr?",
    "I have 3 boxes of 12 apples and give away 7. How many are left?",
    "What should I see on a first visit to Rome?",
    "Explain what a mortgage is.",
    "How can I start running without getting injured?",
)
_MODULES = (
    "speed",
    "head",
    "lookahead",
    "loads",
    "interfaces",
    "quality",
    "constraints",
    "holes",
    "host",
    "engine",
    "serving",
    "rollouts",
    "overlap",
    "pipelines",
    "formats",
)
_BENCHMARKS: dict[str, Callable[..., None]] = {}

T = TypeVar("T")
sys.path += [str(ROOT / "tests"), str(ROOT / "scripts" / "recipes")]


@dataclass(frozen=True)
class Bench:
    """The settings that every benchmark has.

    Attributes:
        scratch: An empty folder, which is removed afterwards.
        model: Takes the place of the benchmark's own model.
        data: The file or folder that the benchmark reads, which for most is one of prompts.
        toy: Runs it on a tiny random model and few inputs, and without llama.cpp. Its figures then mean nothing.
    """

    scratch: Path
    model: str | None = None
    data: Path | None = None
    toy: bool = False

    def name(self, usual: str = SMALL) -> str:
        if self.model or not self.toy:
            return self.model or usual
        import tiny

        folder = self.scratch / "model"
        return str(folder if folder.exists() else tiny.write(folder, "llama", max_position_embeddings=8192))

    def load(self, usual: str = SMALL, **options: Any) -> pdecode.LanguageModel:
        return pdecode.load(self.name(usual), **{"dtype": "float32", **options})

    def adapted(self, adapter: str) -> pdecode.LanguageModel:
        """Returns the model with a shipped block adapter. A toy's has learned nothing."""
        if not self.toy:
            return self.load(adapter=pdecode.shipped(adapter))
        from pdecode.training.blocks import split_model

        model, trained = split_model((lm := self.load()).model, pdecode.Training(rank=1))
        return lm.replace(model=pdecode.models.with_arrays(model, trained))

    def size(self, full: T, toy: T) -> T:
        return toy if self.toy else full

    def some(self, cases: Any, kept: int = 1) -> Any:
        """Returns a sequence or a dict whole, or for a toy only its first few."""
        return type(cases)(list(cases.items() if isinstance(cases, dict) else cases)[:kept]) if self.toy else cases

    def prompts(self) -> list[Any]:
        """Returns the prompts of `--data`, or else the everyday ones."""
        return read_prompts(str(self.data)) if self.data else list(self.some(EVERYDAY, 2))

    def given(self, what: str) -> Path:
        if self.data is None:
            raise SystemExit(f"This benchmark needs --data: {what}.")
        return self.data


def benchmark(function: Callable[..., None]) -> Callable[..., None]:
    _BENCHMARKS[function.__name__.replace("_", "-")] = function
    return function


def benchmarks() -> dict[str, Callable[..., None]]:
    for name in _MODULES:
        importlib.import_module(name)
    return _BENCHMARKS


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python scripts/bench", description="pdecode's benchmarks")
    commands = parser.add_subparsers(dest="benchmark", required=True, metavar="NAME")
    for name, function in benchmarks().items():
        about = inspect.getdoc(function) or ""
        own = commands.add_parser(name, help=about.partition("\n")[0].replace("%", "%%"), description=about)
        own.add_argument("--model", help="a model in place of the usual one")
        own.add_argument("--data", type=Path, help="what it reads; for most, a file of prompts")
        own.add_argument("--toy", action="store_true", help="only check that it runs")
        for flag, parameter in list(inspect.signature(function).parameters.items())[1:]:
            kind: Any = {"action": "store_true"} if parameter.default is False else {"type": type(parameter.default)}
            own.add_argument(f"--{flag.replace('_', '-')}", default=parameter.default, **kind)
    flags = vars(parser.parse_args(arguments))
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), *(flags.pop(name) for name in ("model", "data", "toy")))
        _BENCHMARKS[flags.pop("benchmark")](bench, **flags)


def encoded(lm: pdecode.LanguageModel, prompts: Iterable[Any]) -> list[list[int]]:
    return [pdecode.encode(lm, [prompt])[0][0].tolist() for prompt in prompts]


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.machine()
    print(f"{processor}, {os.cpu_count()} cores; jax {jax.__version__}; {pdecode.kernels()}", flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints Markdown, ready for the docs. Each row appears as soon as it has been measured."""
    for row in itertools.chain([headings, ["---"] * len(headings)], rows):
        print("| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |", flush=True)
    print(flush=True)


def figure(columns: int = 1) -> tuple[Any, Any]:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    with pyplot.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        return pyplot.subplots(1, columns, figsize=(4.5 + 2.5 * columns, 3.6), dpi=110, layout="constrained")
