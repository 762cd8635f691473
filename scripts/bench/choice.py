"""The automatic choice over plain decoding, where drafting has least to gain: in batches, and at temperature 1."""

import argparse
import itertools

import report
from race import EVERYDAY

import pdecode

TURNS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMALL)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--draft")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 2, 4, 8])
    args = parser.parse_args()
    report.print_machine()
    pdecode.enable_compilation_cache()
    lm, rows = pdecode.load(args.model, "float32", weights=args.weights, draft=args.draft), []
    methods, prompts = (None, pdecode.Autoregressive()), itertools.cycle(EVERYDAY)
    for batch, temperature in itertools.product(args.batch, (0.0, 1.0)):
        seconds, runs = dict.fromkeys(methods, 0.0), dict.fromkeys(methods, ())
        options = {"sampling": pdecode.Sampling(temperature), "max_new_tokens": 80, "batch_size": batch}
        for turn in range(max(TURNS, 8 // batch)):
            own = list(itertools.islice(prompts, batch))
            for method in methods[:: 1 if turn % 2 else -1]:
                results = pdecode.generate_batch(lm, own, method=method, seed=turn, **options)
                seconds[method] += max(result.stats.decode_seconds for result in results)
                runs[method] += tuple(result.stats for result in results)
        gained = sum(stats.new_tokens for stats in runs[None]) / sum(stats.forward_passes for stats in runs[None])
        rows.append((batch, temperature, runs[None][0].method, gained, f"{seconds[methods[1]] / seconds[None]:.2f}x"))
    report.print_table(["batch", "temperature", "choice", "tokens per pass", "over plain decoding"], rows)


if __name__ == "__main__":
    main()
