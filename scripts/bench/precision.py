"""What quantised weights and bfloat16 arithmetic change, beside llama.cpp's quantised weights."""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import report
from peers import LlamaCpp

import pdecode
from pdecode.bench.methods import read_prompts
from pdecode.engine.reuse import common_length
from pdecode.models import Feed, Transformer

WIDTH = 512


@jax.jit
def logits(model: Transformer, tokens: np.ndarray) -> jax.Array:
    return model.logits(model.forward(None, Feed.chain(tokens[None], np.zeros(1, np.int32)))[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help=f"those of {WIDTH} tokens or more are the text")
    parser.add_argument("--model", default=report.SMALL)
    parser.add_argument("--count", type=int, default=16, help="of texts")
    parser.add_argument("--recycling", action="store_true", help="also count the outputs that it changes in bfloat16")
    args = parser.parse_args()
    report.print_machine()
    pdecode.enable_compilation_cache()
    load, prompts = functools.partial(pdecode.load, args.model), read_prompts(args.prompts)
    ours = {"float32": load("float32")} | {kind: load("float32", weights=kind) for kind in ("int8", "int4")}
    ours |= {"bfloat16": load("bfloat16")} if args.recycling else {}
    lm = ours["float32"]
    texts = [np.array(ids[:WIDTH]) for ids in map(lm.tokenizer.encode, prompts) if len(ids) >= WIDTH][: args.count]
    entrants = {f"pdecode {name}": (m.weight_bytes, functools.partial(logits, m.model)) for name, m in ours.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("Q8_0", "Q4_0"):
            peer = LlamaCpp(lm, kind, Path(scratch), logits_all=True)
            entrants[f"llama.cpp {kind}"] = peer.bytes, peer.logits

    figures: dict[str, list[np.ndarray]] = {name: [] for name in entrants}
    for text in texts:
        found = {name: np.asarray(jax.nn.log_softmax(run(text)))[:-1] for name, (_, run) in entrants.items()}
        full = found["pdecode float32"]
        for name, own in found.items():
            losses, divergences = -own[range(WIDTH - 1), text[1:]], (np.exp(full) * (full - own)).sum(1)
            figures[name].append(np.mean([losses, divergences, own.argmax(1) == full.argmax(1)], 1))
    rows = []
    for name, own in figures.items():
        loss, divergence, same = np.mean(own, 0)
        rows.append(
            (name, f"{entrants[name][0] / 1e6:.0f} MB", f"{np.exp(loss):.3f}", f"{divergence:.4f}", f"{same:.1%}")
        )
    print(f"{args.model}, on {len(texts)} texts of {WIDTH} tokens")
    report.print_table(["", "weights", "perplexity", "KL from float32", "same top token"], rows)
    if args.recycling:
        methods, short = (pdecode.Autoregressive(), pdecode.Recycling(8)), [p for p in prompts if len(p) < 500][:6]
        pairs = [
            [pdecode.generate(ours["bfloat16"], p, method=m, max_new_tokens=96).tokens for m in methods] for p in short
        ]
        changed, shared = sum(a != b for a, b in pairs), sum(common_length(*pair) for pair in pairs)
        print(f"bfloat16: recycling left plain decoding in {changed} of {len(pairs)} outputs, in {shared} tokens")


if __name__ == "__main__":
    main()
