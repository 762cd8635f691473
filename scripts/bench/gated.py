"""Trains a gated adapter on bare prompts, and reports its tokens per pass on unseen ones.

`bench_gated.py PROMPTS OUT`
"""

import sys

import report

import pdecode
from pdecode.bench.methods import Entrant, compare, read_prompts

TRAINED, UNSEEN = 300, 20

if __name__ == "__main__":
    prompts, base = read_prompts(sys.argv[1]), pdecode.load(report.SMALL, dtype="float32")
    settings = {"steps": TRAINED, "answer_tokens": 64, "block_size": 4, "block_sizes": (4, 4), "all_masked": 1.0}
    lm = pdecode.train(base, [{"prompt": p} for p in prompts[:TRAINED]], sys.argv[2], validation=0, **settings).lm
    entrants = {
        "base model, autoregressive": Entrant(base, method=pdecode.Autoregressive(), max_new_tokens=64),
        "gated, verified": Entrant(lm, max_new_tokens=64),
        "gated, verified, 4 branches": Entrant(lm, method=pdecode.SetBlock(branches=4), max_new_tokens=64),
        "base model, recycling 8": Entrant(base, method=pdecode.Recycling(8), max_new_tokens=64),
    }
    rows = compare(entrants, prompts[-UNSEEN:])
    report.print_table(
        ["", "tokens per pass", "same tokens"], [(n, r["tokens_per_pass"], r["matched"]) for n, r in rows.items()]
    )
