"""The CPU's kernels against llama.cpp's, under the loads where arithmetic counts: a batch, and a long context."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

from harness import LARGER, Bench, benchmark, print_table
from peers import LlamaCpp, LlamaCppBatch

import pdecode

Racer = Callable[[list[list[int]], int], tuple[float, float]]
OURS = {  # For each of llama.cpp's types, these are the settings that it is compared with.
    "F16": {"float32": {}, "bfloat16": {"dtype": "bfloat16"}},
    "Q8_0": {"int8": {"weights": "int8"}},
    "Q4_0": {"int4": {"weights": "int4"}},
}


def ours(lm: pdecode.LanguageModel, prompts: list[list[int]], limit: int) -> tuple[float, float]:
    """Returns the seconds of the prefill, which include the host's set-up, and those of the later tokens."""
    options = {"max_new_tokens": limit, "min_new_tokens": limit, "batch_size": len(prompts)}
    start = time.perf_counter()
    stats = [x.stats for x in pdecode.generate_batch(lm, prompts, method=pdecode.Autoregressive(), **options)]
    seconds, decoding = time.perf_counter() - start, max(own.decode_seconds for own in stats)
    return seconds - max(own.compile_seconds for own in stats) - decoding, decoding


def rates(racers: list[Racer], prompts: list[list[int]], limit: int, rounds: int) -> list[list[float]]:
    """Returns each racer's median tokens a second, in prefill and in decoding. They take turns."""
    counts = sum(map(len, prompts)), len(prompts) * (limit - 1)
    runs = [[racer(prompts, limit) for racer in racers] for _ in range(rounds)]
    return [[count / statistics.median(x) for count, x in zip(counts, zip(*own))] for own in zip(*runs)]


@benchmark
def loads(bench: Bench, kinds: str = "F16,Q8_0,Q4_0", rounds: int = 3, limit: int = 48) -> None:
    """Prefill and plain decoding of 16 rows of 100 tokens, and of one row of 3,000, which are cut from the prompts.

    llama.cpp runs with and without its flash attention, and the faster counts.
    """
    full, rows = bench.load(LARGER), []
    text = itertools.cycle(token for prompt in bench.prompts() for token in full.tokenizer.encode(prompt))
    for kind in bench.some(kinds.split(",")):
        models = {name: bench.load(LARGER, **settings) for name, settings in bench.some(OURS[kind]).items()}
        peer = None if bench.toy else LlamaCpp(full, kind, bench.scratch)
        for count, length in bench.size(((16, 100), (1, 3000)), ((2, 8),)):
            prompts = [list(itertools.islice(text, length)) for _ in range(count)]
            racers: list[Racer] = [functools.partial(ours, lm) for lm in models.values()]
            racers += [LlamaCppBatch(peer, count, length + limit, flash) for flash in (True, False) if peer]
            found = rates(racers, prompts, limit, bench.size(rounds, 1))
            theirs = [max(each) for each in zip(*found[len(models) :] or found)]
            for name, own in zip(models, found):
                cells = [f"{x:.0f}, {other:.0f}: {x / other:.2f}x" for x, other in zip(own, theirs)]
                rows.append((f"{name}, {kind}", f"{count} x {length}", *cells))
    print_table(["ours, theirs", "prompts", "prefill tokens/s", "decode tokens/s"], rows)
