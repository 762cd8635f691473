"""Batch throughput against transformers' batched `generate`, and what refilling gains."""

import argparse
from collections.abc import Callable

import report
import torch
from peers import DTYPES, Transformers

import pdecode
from pdecode.bench.methods import read_prompts
from pdecode.clock import timed
from pdecode.text.prompts import encode_prompt

LIMIT, OUR_BATCH = 96, 16
Prompts = list[list[int]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--every", type=int, default=1, help="use one prompt in this many")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16, 32], help="transformers' batch sizes")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="transformers' type")
    args = parser.parse_args()
    report.print_machine()
    pdecode.enable_compilation_cache()
    lm, peer = pdecode.load(report.SMALL, dtype="float32"), Transformers(report.SMALL, args.dtype).model
    prompts = [encode_prompt(lm, p, pdecode.Options()) for p in read_prompts(args.prompts)[:: args.every]]
    end = lm.model.config.end_tokens[0]

    def theirs(prompts: Prompts, size: int) -> int:
        ordered, count = sorted(prompts, key=len), 0  # sorted, so that it pays for as little padding as it can
        for batch in (ordered[at : at + size] for at in range(0, len(ordered), size)):
            ids = torch.tensor([[-1] * (len(batch[-1]) - len(p)) + p for p in batch])
            new = peer.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), max_new_tokens=LIMIT, do_sample=False)
            count += sum([*row[:-1], end].index(end) + 1 for row in new[:, ids.shape[1] :].tolist())
        return count

    def ours(prompts: Prompts, size: int) -> int:
        """Refills within each call, so calls of one batch each are fixed batches."""
        calls = (prompts[at : at + size] for at in range(0, len(prompts), size))
        results = [
            r for call in calls for r in pdecode.generate_batch(lm, call, batch_size=OUR_BATCH, max_new_tokens=LIMIT)
        ]
        return sum(len(result.tokens) for result in results)

    def rate(run: Callable[[Prompts, int], int], size: int) -> float:
        with timed() as lap:  # leaves compilation out
            count = run(prompts, size)
        print(run.__name__, size, f"{count} tokens in {lap.working:.1f} s", flush=True)
        return count / lap.working

    entrants = {"pdecode": (ours, len(prompts)), "pdecode, fixed batches": (ours, OUR_BATCH)}
    entrants |= {f"transformers {args.dtype}, batch {size}": (theirs, size) for size in args.sizes}
    rates = {name: rate(*entrant) for name, entrant in entrants.items()}
    rows = [(name, own, f"{rates['pdecode'] / own:.2f}x") for name, own in rates.items()]
    report.print_table([f"{len(prompts)} prompts", "new tokens/s, prefill included", "pdecode over it"], rows)


if __name__ == "__main__":
    main()
