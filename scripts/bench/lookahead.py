"""Lookahead: its speed when it sizes itself, and what its window adds."""

from dataclasses import dataclass

from harness import EVERYDAY, Bench, benchmark, encoded, print_table

import pdecode
from pdecode.decoding.state import State
from pdecode.decoding.tree import Verdict


@dataclass(frozen=True)
class WithoutItsWindow(pdecode.Lookahead):
    """Its pool keeps only the prompt's n-grams."""

    def observe(self, state: State, verdict: Verdict) -> State:
        return state


WIDE = {
    "the prompt's n-grams alone": WithoutItsWindow(4, 5, 4),
    "with the paper's window": pdecode.Lookahead(4, 5, 4),
    "recycling": pdecode.Recycling(32),
    "recycling, with a window in 12 of its nodes": pdecode.Recycling(20, window=4),
    "recycling, with a window of 30 beside it": pdecode.Recycling(32, window=10),
}


@benchmark
def lookahead(bench: Bench) -> None:
    """On the everyday prompts and on those of --data, with nothing remembered between prompts."""
    lm, limit = bench.load(), bench.size(96, 8)
    sets = {"everyday": bench.some(EVERYDAY, 2)} | ({"--data": bench.prompts()} if bench.data else {})
    timed = {"plain": pdecode.Autoregressive(), "`Lookahead()`": pdecode.Lookahead()}
    for title, prompts in sets.items():
        methods = timed | bench.some(WIDE)
        stats: dict[str, list[pdecode.Stats]] = {name: [] for name in methods}
        for prompt in encoded(lm, prompts):
            cache = pdecode.PromptCache()  # It shortens the run. Only decoding is compared.
            for name, method in methods.items():
                stats[name].append(pdecode.generate(lm, prompt, method=method, max_new_tokens=limit, cache=cache).stats)
        rates = {
            name: sum(x.new_tokens - 1 for x in own) / sum(x.decode_seconds for x in own) for name, own in stats.items()
        }
        gains = {
            name: sum(x.new_tokens for x in own) / sum(x.forward_passes for x in own) for name, own in stats.items()
        }
        rows = [(name, gains[name], f"{rates[name] / rates['plain']:.2f}x") for name in methods]
        print_table([title, "tokens per pass", "over plain decoding"], rows)
