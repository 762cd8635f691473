"""What int8 weights and bfloat16 arithmetic change, and the automatic choice in its worst case."""

import sys
import time

import jax
import numpy as np
import report

import pdecode
from pdecode.bench.methods import read_prompts
from pdecode.engine.reuse import common_length
from pdecode.models import Feed, Transformer
from pdecode.text.prompts import encode_prompt

WIDTH = 256


@jax.jit
def logprobs(model: Transformer, tokens: np.ndarray) -> jax.Array:
    return jax.nn.log_softmax(model.logits(model.forward(None, Feed.chain(tokens[None], np.zeros(1, np.int32)))[0][0]))


def main() -> None:
    report.print_machine()
    pdecode.enable_compilation_cache()
    lm = pdecode.load(report.SMALL, dtype="float32")
    encoded = [encode_prompt(lm, prompt, pdecode.Options()) for prompt in read_prompts(sys.argv[1])]
    prompts = [prompt for prompt in encoded if len(prompt) <= WIDTH - 96][:16]
    answers = pdecode.generate_batch(lm, prompts, max_new_tokens=96)

    others = {
        "int8": pdecode.load(report.SMALL, "float32", weights="int8"),
        "bfloat16": pdecode.load(report.SMALL, "bfloat16"),
    }
    rows = []
    for name, other in others.items():
        divergences, agreements = [], []
        for prompt, answer in zip(prompts, answers):
            text = np.pad(prompt + answer.tokens, (0, WIDTH - len(prompt) - len(answer.tokens)))
            span = slice(len(prompt) - 1, len(prompt) + len(answer.tokens) - 1)
            full, theirs = (np.asarray(logprobs(m.model, text))[span] for m in (lm, other))
            divergences += list((np.exp(full) * (full - theirs)).sum(1))
            agreements += list(full.argmax(1) == theirs.argmax(1))
        rows.append(
            (name, f"{other.weight_bytes / 1e6:.0f} MB", f"{np.mean(divergences):.4f}", f"{np.mean(agreements):.1%}")
        )
    print(f"{len(prompts)} prompts, {len(agreements)} positions; the full model takes {lm.weight_bytes / 1e6:.0f} MB")
    report.print_table(["", "weights", "KL from float32", "same top token"], rows)

    methods = (pdecode.Autoregressive(), pdecode.Recycling(8))
    pairs = [
        [pdecode.generate(others["bfloat16"], p, method=m, max_new_tokens=96).tokens for m in methods]
        for p in prompts[:6]
    ]
    shared = sum(common_length(*pair) for pair in pairs)
    print(
        f"bfloat16: recycling left plain decoding in {sum(a != b for a, b in pairs)} of 6 outputs, in {shared} tokens"
    )

    seconds = {None: 0.0, methods[0]: 0.0}
    for turn in range(3):
        for method in list(seconds)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            results = pdecode.generate_batch(
                lm, prompts, method=method, sampling=pdecode.Sampling(1.0), seed=turn, max_new_tokens=96
            )
            seconds[method] += (time.perf_counter() - start) * (turn > 0)
            chosen = results[0].stats.method if method is None else None
            if chosen and not turn:
                print(f"At batch {len(prompts)} the automatic choice is {chosen}")
    print(f"At temperature 1 it runs at {seconds[methods[0]] / seconds[None]:.2f}x of plain decoding")


if __name__ == "__main__":
    main()
