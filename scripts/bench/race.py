"""Races pdecode, transformers and llama.cpp on the same prompts and threads, interleaved in one run."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import report
from peers import DTYPES, LlamaCpp, Run, Transformers

import pdecode
from pdecode.bench.methods import PROMPTS, Entrant, read_prompts
from pdecode.bench.steps import bandwidth_probe, bytes_per_pass
from pdecode.text.prompts import encode_prompt

LIMIT = 96
PLAIN, AUTOMATIC = "pdecode, autoregressive", "pdecode, automatic"


def ours(lm: pdecode.LanguageModel, **options: object) -> Callable[[list[int], int], Run]:
    entrant = Entrant(lm, max_new_tokens=LIMIT, **options)

    def run(prompt: list[int], limit: int) -> Run:
        result = entrant.run(prompt)
        return Run(result.tokens, 1, result.stats.prefill_seconds, result.stats.decode_seconds)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default=report.SMALL)
    parser.add_argument("--count", type=int, help="only the first prompts")
    parser.add_argument("--plot", help="a PNG file to write")
    args = parser.parse_args()
    report.print_machine()
    pdecode.enable_compilation_cache()
    lm, small = (pdecode.load(args.model, dtype="float32", weights=weights) for weights in ("auto", "int8"))
    prompts = [encode_prompt(lm, prompt, pdecode.Options()) for prompt in read_prompts(args.prompts)[: args.count]]
    with tempfile.TemporaryDirectory() as scratch:
        llama = {f"llama.cpp {kind}": LlamaCpp(lm, kind, Path(scratch)) for kind in ("F16", "Q8_0")}
    peer = functools.partial(Transformers, args.model)
    lookups = {dtype: peer(dtype, lookup=True) for dtype in DTYPES}
    trial = encode_prompt(lm, PROMPTS[4], pdecode.Options())  # a text to copy, so that lookup has drafts to check
    best = min(DTYPES, key=lambda dtype: min(lookups[dtype](trial, 24).decode_seconds for _ in range(2)))
    entrants = {
        PLAIN: ours(lm, method=pdecode.Autoregressive()),
        AUTOMATIC: ours(lm),
        "pdecode int8, autoregressive": ours(small, method=pdecode.Autoregressive()),
        "pdecode int8, automatic": ours(small),
        **llama,
        **{f"transformers {dtype}": peer(dtype) for dtype in DTYPES},
        f"transformers {best}, prompt lookup": lookups[best],
    }
    for entrant in entrants.values():
        entrant(encode_prompt(lm, "Say hello.", pdecode.Options()), 8)

    runs: dict[str, list[Run]] = {name: [] for name in entrants}
    probe, bandwidths, names = bandwidth_probe(), [], list(entrants)
    for turn, prompt in enumerate(prompts):
        bandwidths.append(probe())
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(entrants[name](prompt, LIMIT))

    rates = {n: sum(len(r.tokens) - r.first for r in rs) / sum(r.decode_seconds for r in rs) for n, rs in runs.items()}
    rows = [
        (
            name,
            f"{rates[name]:.1f}",
            f"{rates[AUTOMATIC] / rates[name]:.2f}x",
            round(sum(map(len, prompts)) / sum(run.prefill_seconds for run in own)),
            f"{sum(a.tokens == b.tokens for a, b in zip(own, runs[PLAIN]))}/{len(prompts)}",
        )
        for name, own in runs.items()
    ]
    report.print_table(["", "decode tokens/s", "automatic over it", "prefill tokens/s", "same tokens"], rows)
    bandwidth = statistics.median(bandwidths)
    print(
        f"Of {bandwidth / 1e9:.1f} GB/s, one token reaches {bytes_per_pass(lm.model) * rates[PLAIN] / bandwidth:.0%}."
    )
    print(f"The automatic choice was {pdecode.generate(lm, prompts[0], max_new_tokens=1).stats.method}.")
    if args.plot:
        picture, axes = report.figure()
        order = sorted(rates, key=rates.__getitem__)
        colours = [report.OURS if name.startswith("pdecode") else report.THEIRS for name in order]
        axes.bar_label(axes.barh(order, [rates[name] for name in order], color=colours), fmt="%.0f", padding=3)
        axes.set(xlabel="decode tokens per second", title=args.model.rpartition("/")[2])
        picture.savefig(args.plot)


if __name__ == "__main__":
    main()
