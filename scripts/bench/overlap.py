"""Whether the host keeps out of the device's way, and one request out of another's."""

import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from harness import Bench, benchmark, print_table

import pdecode

FULL_LENGTH: dict[str, Any] = {"stop_tokens": [], "seed": 0}


def by_turns(entrants: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Returns each entrant's median seconds. They take turns, after one round in which they compile."""
    seconds: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, run in entrants.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def short_pass_model(bench: Bench) -> pdecode.LanguageModel:
    """Returns a random Llama of 2 layers of width 64, with a real vocabulary. Its pass is as short as a GPU's."""
    import tiny
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(bench.name())
    folder = tiny.write(bench.scratch / "short", "llama", tokenizer=False, vocab_size=max(len(tokenizer), tiny.VOCAB))
    tokenizer.save_pretrained(folder)
    return pdecode.load(folder)


@benchmark
def streams(bench: Bench, rows: int = 32, tokens: int = 256, rounds: int = 7, plain: bool = False) -> None:
    """An engine's streams, a batch and pure `decode`, on a model whose pass is as short as an accelerator's."""
    lm, rows, tokens = short_pass_model(bench), bench.size(rows, 2), bench.size(tokens, 4)
    method, rng = pdecode.Autoregressive() if plain or bench.toy else None, np.random.default_rng(0)
    options: dict[str, Any] = {"max_new_tokens": tokens, "stop_tokens": [], "method": method}

    def prompts() -> np.ndarray:
        """They are new each time, so that an engine finds none of them in its cache."""
        return rng.integers(4, lm.model.config.vocab_size, (rows, 16))

    def pure() -> None:
        jax.block_until_ready(pdecode.decode(lm, prompts(), np.full(rows, 16), logprobs=False, **options))

    def read_by_threads() -> None:
        list(threads.map(lambda prompt: list(engine.submit(prompt, **options).stream()), prompts().tolist()))

    def read_in_turn() -> None:
        opened = [engine.submit(prompt, **options).stream() for prompt in prompts().tolist()]
        list(map(list, opened))

    with pdecode.Engine(lm, rows, method=method) as engine, ThreadPoolExecutor(rows) as threads:
        entrants = {
            "decode": pure,
            "generate_batch": lambda: pdecode.generate_batch(lm, prompts().tolist(), batch_size=rows, **options),
            "streams, read in turn": read_in_turn,
            "streams, a thread for each": read_by_threads,
        }
        seconds = by_turns(entrants, bench.size(rounds, 1))
    table = [
        (n, round(rows * tokens / x), seconds["decode"] / x, seconds["generate_batch"] / x) for n, x in seconds.items()
    ]
    print_table(["", "tokens/s", "over decode", "over generate_batch"], table)


@benchmark
def lone_request(bench: Bench, rows: int = 32, rounds: int = 3) -> None:
    """One request at a time in a large engine, beside `generate`."""
    lm, prompts, options = bench.load(), bench.prompts(), {"max_new_tokens": bench.size(96, 4), **FULL_LENGTH}
    seconds: dict[str, list[float]] = {"generate": [], "Engine": []}
    for _ in range(bench.size(rounds, 1)):
        # An engine would remember the prompts and its answers, so each round has a new one. Both learn as they go.
        memory = pdecode.DraftMemory()
        with pdecode.Engine(lm, bench.size(rows, 2)) as engine:
            entrants = {
                "generate": lambda prompt, memory=memory: pdecode.generate(lm, prompt, memory=memory, **options),
                "Engine": lambda prompt: engine.submit(prompt, **options).result(),
            }
            for name, run in entrants.items():
                run("Name a river.")
                seconds[name].append(0)
            for prompt in prompts:
                for name, run in entrants.items():
                    start = time.perf_counter()
                    compiling = run(prompt).stats.compile_seconds
                    seconds[name][-1] += time.perf_counter() - start - compiling
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    total = len(prompts) * options["max_new_tokens"]
    print_table(["", "tokens/s", "ratio"], [(n, total / x, medians["generate"] / x) for n, x in medians.items()])
