"""The host's own costs: time outside the model, the wait for a first answer, and memory (on Linux)."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from harness import LARGER, SMALL, Bench, benchmark, print_table

import pdecode
from pdecode.bench.methods import peak_bytes, reset_peak
from pdecode.bench.models import shape_config
from pdecode.bench.steps import best_seconds
from pdecode.decoding.state import Status
from pdecode.engine.request_state import RequestState
from pdecode.engine.runner import Runner
from pdecode.engine.step import StepOutput
from pdecode.engine.tickets import Ticket
from pdecode.loading.stored import folders
from pdecode.loading.stored.identity import identity_of
from pdecode.models import Placement, abstract_model
from pdecode.skeleton.outline import Heading
from pdecode.text.query import make_query
from pdecode.text.results import Event

TRIVIAL = "import jax; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
NEWCOMER = "import sys, pdecode; pdecode.generate(pdecode.load(sys.argv[1]), 'Why do cats purr?', max_new_tokens=8)"


def stream_seconds(lm: pdecode.LanguageModel, count: int) -> float:
    """What the host does for a stream with a stop string, told of one token at each pass. No model runs."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text() + "潮汐 😀"
    tokens = np.resize(lm.tokenizer.encode(text), count).tolist()
    query = make_query(lm, "Go on.", pdecode.Options(max_new_tokens=count, stop="never said"))

    def stream() -> None:
        events: list[Event] = []
        progress = RequestState(lm, 0, query, events.append, Ticket(events.append, True))
        for passes, token in enumerate(tokens, 1):
            status = Status.LENGTH if passes == count else Status.RUNNING
            progress.update(StepOutput(status, passes, 0, [token], np.zeros((1, 1)), [passes], [0.0] * 3))
        progress.conclude("", 0)
        assert isinstance(events[-1], pdecode.Result) and len(events[-1].tokens) == count

    return best_seconds(stream)


@benchmark
def host(bench: Bench) -> None:
    """Turning a stream into text, checking a stored model, and hashing a model's weights."""
    lm = bench.load(dtype="auto")
    print_table(["tokens", "milliseconds"], [(n, 1e3 * stream_seconds(lm, n)) for n in bench.some((400, 4000))])
    with tempfile.TemporaryDirectory() as scratch:
        pdecode.save(lm, folder := Path(scratch, "model"))
        loading = best_seconds(lambda: pdecode.load(folder).model)
        checking = best_seconds(lambda: folders.verify(folder, "model"))
    added = f"{checking / (loading - checking):.1%}"
    print_table(["loading, seconds", "of which checking", "added"], [(loading, checking, added)])
    quantising = best_seconds(lambda: pdecode.load(lm.name, weights="int8").model)
    small = pdecode.load(lm.name, weights="int8").model
    full, narrow = best_seconds(lambda: identity_of(lm.model)), best_seconds(lambda: identity_of(small))
    print_table(["identity, seconds", "loading as int8", "of which hashing"], [(full, quantising, full + narrow)])


@benchmark
def first_call(bench: Bench, rounds: int = 5) -> None:
    """The life of a process that asks for eight tokens, beside one that runs a trivial program with JAX.

    The model must be downloaded already.
    """
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def seconds(script: str, cache: str) -> float:
        fresh = bench.size({"PDECODE_CACHE": str(bench.scratch / cache)}, {})
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script, bench.name()], env=environment | fresh, check=True)
        return time.perf_counter() - start

    scripts = bench.some({"trivial": TRIVIAL, "empty cache folder": NEWCOMER, "warm": NEWCOMER}, 2)
    runs = [[seconds(script, str(turn)) for script in scripts.values()] for turn in range(bench.size(rounds, 1))]
    medians = list(map(statistics.median, zip(*runs)))
    print_table(["", "seconds", "over the trivial one"], [(n, x, x / medians[0]) for n, x in zip(scripts, medians)])


def growth(run: Callable[[], Any]) -> float:
    """Returns the megabytes by which the peak rises above what the process held before."""
    reset_peak()
    before = peak_bytes()
    jax.block_until_ready(run())
    return (peak_bytes() - before) / 1e6


def loading(bench: Bench, name: str) -> str:
    # The runtime's own memory: JAX, the kernels, transformers and a tokenizer.
    from transformers import AutoTokenizer

    runtime, loaded = [pdecode.load, pdecode.kernels(), AutoTokenizer.from_pretrained(name), jax.numpy.zeros(1)], []
    grown = growth(lambda: loaded.append(pdecode.load(name)) or runtime.clear())
    return f"{grown:.0f} MB, {grown * 1e6 / loaded[0].weight_bytes:.2f}x the weights"


def prefill(bench: Bench, tokens: str) -> str:
    lm = bench.load(dtype="auto")
    options: dict[str, Any] = {"method": pdecode.Autoregressive(), "max_new_tokens": 1}
    pdecode.generate(lm, [5], **options)  # the compiler's own memory
    return (
        f"{growth(lambda: pdecode.generate(lm, [5 + at % 200 for at in range(int(tokens))], **options).tokens):.0f} MB"
    )


def index(bench: Bench, bound: str) -> str:
    config = shape_config("qwen3-8b").replace(vocab_size=bench.size(150_000, 256), windows=(), ropes=(), tied=True)
    rows = np.random.default_rng(0).standard_normal((1000, config.hidden_size), np.float32).astype(jax.numpy.bfloat16)
    plan = abstract_model(config, Placement(weights="bfloat16"))
    model = jax.block_until_ready(
        jax.tree.map(lambda x: jax.device_put(np.resize(rows, x.shape).astype(x.dtype)), plan)
    )
    reset_peak()
    jax.block_until_ready(pdecode.certified_head(model, bound, measure=False))
    share = peak_bytes() / (4 * config.vocab_size * config.hidden_size)
    return f"{peak_bytes() / 1e6:.0f} MB in all, {share:.2f}x the matrix in float32"


def batch(bench: Bench, rows: str) -> str:
    import tiny

    with tempfile.TemporaryDirectory() as scratch:
        lm, source = pdecode.load(tiny.write(Path(scratch, "model"), "llama")), Path(scratch, "in.jsonl")
        with source.open("w") as file:
            file.writelines(json.dumps({"prompt": f"row {row}"}) + "\n" for row in range(int(rows)))
        pdecode.run_batch(lm, source, Path(scratch, "out.jsonl"), method=pdecode.Autoregressive(), max_new_tokens=2)
    return f"{peak_bytes() / 1e6:.0f} MB in all"


def skeleton(bench: Bench, points: str) -> str:
    """The outline is dictated, so that it has this many points."""
    lm, titles = bench.load(LARGER, dtype="auto"), [Heading(f"Habit number {n}") for n in range(int(points))]
    with (
        mock.patch("pdecode.skeleton.answer.parse_outline", return_value=titles),
        mock.patch.object(Runner, "begin", autospec=True, side_effect=Runner.begin) as begin,
    ):
        options: dict[str, Any] = {"skeleton": pdecode.Skeleton("always"), "max_new_tokens": bench.size(1100, 40)}
        pdecode.generate(lm, "How can I sleep better?", method=pdecode.Autoregressive(), **options)
    runner = begin.call_args.args[0]
    return f"{runner.limits.cache_layout.size(runner.sizes.pages) / 1e6:.0f} MB of pages for {runner.sizes.rows} rows"


@benchmark
def memory(bench: Bench, case: str = "", size: str = "") -> None:
    """Peak memory of loading, prefill, building an index and batch jobs, and a skeleton's cache.

    Each case runs in a process of its own. `--case loading --size NAME` runs just that one.
    """
    cases = {loading: (SMALL, "openai-community/gpt2"), prefill: ("800", "8000"), index: ("int8",)}
    cases |= {batch: ("10000", "100000"), skeleton: ("3", "10")}
    for run, sizes in cases.items():
        if case == run.__name__ or bench.toy:
            own = size or {loading: bench.name(), index: "int8"}.get(run, "3")
            print(run.__name__, own, run(bench, own), sep=" | ", flush=True)
        for own in () if case or bench.toy else sizes:
            command = [sys.executable, Path(__file__).parent, "memory", "--case", run.__name__, "--size", own]
            subprocess.run(command, check=True)
