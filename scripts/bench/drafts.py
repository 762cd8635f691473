"""Races a learned draft against plain decoding, recycling, and the peers with the same draft. Nothing is remembered.

`drafts.py race PROMPTS --server LLAMA_SERVER` needs torch, gguf, and llama.cpp's server built for the processor.
`drafts.py noise PROMPTS` counts passes at temperature 0.8, and `drafts.py shipped PROMPTS` runs the shipped drafter.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import report
from peers import LlamaServer, Run, Transformers, write_gguf

import pdecode
from pdecode import Autoregressive, Recycling, Speculative
from pdecode.bench.methods import PROMPTS, read_prompts
from pdecode.text.prompts import encode_prompt

TARGET, SHIPPED = report.LARGEST, report.ROOT / "checkpoints" / "smollm2-135m-eagle3"
EVERYDAY = (
    *PROMPTS,
    "What should I cook tonight with eggs, rice and spinach?",
    "Why do cats purr?",
    "How do I get a red wine stain out of a cotton shirt?",
    "What is the difference between a virus and a bacterium?",
    "Write a four-line poem about the first snow.",
    "My laptop has become slow. What can I try?",
)

Entrant = Callable[[list[int], int], Run]


def ours(lm: pdecode.LanguageModel, **options: Any) -> Entrant:
    def run(prompt: list[int], limit: int) -> Run:
        result = pdecode.generate(lm, prompt, max_new_tokens=limit, seed=sum(prompt), **options)
        stats = result.stats
        return Run(result.tokens, 1, stats.prefill_seconds, stats.decode_seconds, stats.forward_passes)

    return run


def race(args: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[pdecode.LanguageModel, dict[str, Entrant]]:
    lm, small = pdecode.load(TARGET, dtype="float32", draft=report.SMALL), pdecode.load(report.SMALL, dtype="float32")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    write_gguf(lm.replace(model=lm.model.without_draft()), target := folder / "target.gguf")
    write_gguf(small, draft := folder / "draft.gguf")
    drafting = ["--spec-type", "draft-simple", "--model-draft", str(draft)]
    print(pdecode.generate(lm, "Hello", max_new_tokens=1).stats.method)
    return lm, {
        "pdecode, plain": ours(lm, method=Autoregressive()),
        "pdecode with the draft": ours(lm),
        "llama.cpp F16": stack.enter_context(LlamaServer(args.server, target)),
        "llama.cpp F16 with the draft": stack.enter_context(LlamaServer(args.server, target, *drafting)),
        f"transformers {args.torch} with the draft": Transformers(TARGET, args.torch, assistant=report.SMALL),
    }


def noise(args: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[pdecode.LanguageModel, dict[str, Entrant]]:
    """Read only its passes and decode rates: the second to run finds the prompt in the cache."""
    lm = pdecode.load(TARGET, dtype="float32", draft=report.SMALL)
    options = {"sampling": pdecode.Sampling(0.8), "cache": pdecode.PromptCache()}
    methods = {"with the noise": Speculative(args.width), "without it": Speculative(args.width, shared_noise=False)}
    return lm, {name: ours(lm, method=method, **options) for name, method in methods.items()}


def shipped(args: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[pdecode.LanguageModel, dict[str, Entrant]]:
    lm = pdecode.load(report.SMALL, dtype="float32", draft=SHIPPED)
    print(pdecode.generate(lm, "Hello", max_new_tokens=1).stats.method)
    methods = [Autoregressive(), *(kind(width) for width in (4, 8) for kind in (Recycling, Speculative))]
    return lm, {f"{type(m).__name__}({getattr(m, 'width', '')})": ours(lm, method=m) for m in methods}


def table(entrants: dict[str, Entrant], prompts: list[list[int]], limit: int) -> None:
    """The first entrant is the reference. They take turns, prompt by prompt."""
    runs, names = {name: list[Run]() for name in entrants}, list(entrants)
    for turn, prompt in enumerate(prompts):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(entrants[name](prompt, limit))

    def rate(own: list[Run]) -> float:
        return sum(len(run.tokens) - run.first for run in own) / sum(run.decode_seconds for run in own)

    rows = [
        (
            name,
            sum(len(run.tokens) for run in own) / sum(run.passes or len(run.tokens) for run in own),
            f"{rate(own):.1f}",
            f"{rate(own) / rate(runs[names[0]]):.2f}x",
            round(sum(map(len, prompts)) / sum(run.prefill_seconds for run in own)),
            f"{sum(a.tokens == b.tokens for a, b in zip(own, runs[names[0]]))}/{len(prompts)}",
        )
        for name, own in runs.items()
    ]
    report.print_table(
        ["", "tokens per pass", "decode tokens/s", "over the first", "prefill tokens/s", "same tokens"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["race", "noise", "shipped"])
    parser.add_argument("prompts")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--width", type=int, default=6)
    parser.add_argument("--server", default="llama-server")
    parser.add_argument("--torch", default="bfloat16", help="transformers' type")
    args = parser.parse_args()
    report.print_machine()
    pdecode.enable_compilation_cache()
    with contextlib.ExitStack() as stack:
        lm, entrants = {"race": race, "noise": noise, "shipped": shipped}[args.what](args, stack)
        for entrant in entrants.values():
            entrant(encode_prompt(lm, "Say hello.", pdecode.Options()), 8)
        for texts in (EVERYDAY, read_prompts(args.prompts)):
            table(entrants, [encode_prompt(lm, text, pdecode.Options()) for text in texts], args.limit)


if __name__ == "__main__":
    main()
