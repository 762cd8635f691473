"""What a reinforcement learning loop does: adapters side by side, and the turns of a conversation."""

import time
from typing import Any

import numpy as np
from harness import Bench, benchmark, encoded, print_table
from loras import with_a_lora

import pdecode


@benchmark
def adapters(bench: Bench, rows: int = 8, ranks: str = "8,16", limit: int = 96, rounds: int = 5) -> None:
    """A batch in which each row has its own LoRA on all linear layers, against one in which they share one.

    The ways take turns on the same prompts, with a salt so that none is cached. The first round is not counted.
    """
    lm, (rows, limit, rounds) = bench.load(), bench.size((rows, limit, rounds), (2, 4, 1))
    prompts = encoded(lm, (bench.prompts() * rows)[:rows])
    options: dict[str, Any] = {"max_new_tokens": limit, "stop_tokens": [], "sampling": pdecode.Sampling(1.0)}
    options["seeds"], table = range(rows), []

    def timed(engine: pdecode.Engine, names: Any, salt: str) -> tuple[float, list[list[int]]]:
        start = time.perf_counter()
        requests = engine.submit_many(prompts, adapter=names, cache_salt=salt, **options)
        tokens = [request.result().tokens for request in requests]
        return rows * limit / (time.perf_counter() - start), tokens

    for rank in bench.some([*map(int, ranks.split(","))]):
        adapted = {str(seed): with_a_lora(lm, seed, rank, spread=0.01) for seed in range(rows)}
        with (
            pdecode.Engine(lm, rows, max_loras=rows, max_lora_rank=rank) as engine,
            pdecode.Engine(adapted["0"], rows) as with_its_own,
            pdecode.Engine(lm, rows) as plain,
        ):
            for name, own in adapted.items():
                engine.add_adapter(name, own)
            ways = {
                "an adapter for each row": (engine, list(adapted)),
                "one adapter for all": (engine, "0"),
                "one that is the model's own": (with_its_own, None),
                "none": (plain, None),
            }
            runs = [{name: timed(*way, f"{name} {turn}") for name, way in ways.items()} for turn in range(rounds + 1)]
        alone = (
            pdecode.generate_batch(own, [prompt], **options | {"seeds": [seed]})[0].tokens
            for seed, (own, prompt) in enumerate(zip(adapted.values(), prompts))
        )
        same = sum(mixed == solo for mixed, solo in zip(runs[-1]["an adapter for each row"][1], alone))
        rates = {name: np.array([run[name][0] for run in runs[1:]]) for name in ways}
        for name, own_rates in rates.items():
            ratios = rates["an adapter for each row"] / own_rates
            spread = f"{np.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            table.append((rank, name, round(np.median(own_rates)), spread, f"{same}/{rows}" * ("each" in name)))
    print_table(["rank", f"{rows} rows with", "tokens/s", "the first over it", "same as alone"], table)


@benchmark
def conversation(bench: Bench, turns: int = 3) -> None:
    """A conversation with a tool's results: what each turn computes, and how its log-probabilities meet `score`'s."""
    lm, table = bench.load(), []
    talk = pdecode.Conversation(lm, bench.prompts()[0])
    for turn in range(turns):
        options = {"sampling": pdecode.Sampling(1.0), "seed": turn, "max_new_tokens": bench.size(48, 4)}
        known = len(talk.tokens)
        talk.append(*[{"role": "tool", "content": f"Page {turn} was not found."}] * (turn > 0))
        new = len(talk.tokens) - known if turn else known
        talk.append(result := pdecode.generate(lm, talk, **options))
        scores = np.asarray(pdecode.score(lm, *pdecode.encode(lm, [talk], width=512)))[0, : len(talk.tokens)]
        gap = np.abs(scores * talk.mask - talk.logprobs).max()
        table.append(
            (turn + 1, len(result.prompt_ids), new, len(result.prompt_ids) - result.stats.cached_tokens, f"{gap:.1e}")
        )
    print_table(["turn", "prompt", "appended", "computed", "largest difference from score"], table)
