"""This checkout against a commit, by turns and each in a process of its own, on the work that the engine is for."""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import report

import pdecode

try:
    from pdecode.clock import timed
except ImportError:  # where the release has it
    from pdecode.text.clock import timed

Outputs = list[list[int]]
FULL_LENGTH: dict[str, Any] = {"stop_tokens": [], "seed": 0}


class Cases:
    def __init__(self, prompts: list[str]) -> None:
        self.lm, self.prompts = pdecode.load(report.SMALL, dtype="float32"), prompts
        tokens = [self.lm.tokenizer.encode(prompt) for prompt in prompts]
        self.long = [own[:500] for own in tokens if len(own) >= 500]
        self.short = [prompt for prompt, own in zip(prompts, tokens) if len(own) <= 40]

    def samples(self) -> Outputs:
        """8 samples each of eight 500-token prompts, 32 new tokens"""
        options = {"n": 8, "sampling": pdecode.Sampling(1.0), "max_new_tokens": 32, **FULL_LENGTH}
        return [result.tokens for result in pdecode.generate_batch(self.lm, self.long[:8], **options)]

    def instructions(self) -> Outputs:
        """a job of 48 short questions after 500 tokens of instructions, 32 new tokens"""
        system = self.lm.tokenizer.decode(self.long[0])
        return self._job([{"prompt": p} for p in self.short[:48]], system=system, max_new_tokens=32, **FULL_LENGTH)

    def limits(self) -> Outputs:
        """a job of 48 short questions, with limits from 8 to 256"""
        limits = np.random.default_rng(0).permutation(np.linspace(8, 256, 48, dtype=int)).tolist()
        return self._job([{"prompt": p, "max_new_tokens": n} for p, n in zip(self.short, limits)], **FULL_LENGTH)

    def everything(self) -> Outputs:
        """all the prompts, up to 96 new tokens"""
        return [result.tokens for result in pdecode.generate_batch(self.lm, self.prompts, max_new_tokens=96)]

    def single(self) -> Outputs:
        """twelve of them, one at a time, up to 96 new tokens"""
        chosen = self.prompts[:: max(len(self.prompts) // 12, 1)]
        return [pdecode.generate(self.lm, prompt, max_new_tokens=96).tokens for prompt in chosen]

    def cache_bytes(self) -> int:
        """For one row of 4,000 tokens among fifteen of 100: the largest keys and values that are seen to exist."""
        prompts, largest = np.random.default_rng(0).integers(100, 40_000, (16, 4000)), 0
        prompts = [prompts[0].tolist(), *prompts[1:, :100].tolist()]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            work = threads.submit(pdecode.generate_batch, self.lm, prompts, max_new_tokens=16, **FULL_LENGTH)
            while not work.done():
                largest = max([largest, *(array.nbytes for array in jax.live_arrays() if array.ndim == 5)])
                time.sleep(0.02)
        return 2 * largest * bool(work.result())

    def _job(self, rows: list[dict[str, Any]], **options: Any) -> Outputs:
        with tempfile.TemporaryDirectory() as scratch:
            pdecode.run_batch(self.lm, rows, output := Path(scratch, "out.jsonl"), **options)
            return [record["tokens"] for record in sorted(pdecode.read_records(output), key=lambda r: r["row"])]


TIMED = ["samples", "instructions", "limits", "everything", "single"]


def measure(prompts: list[str], case: str) -> dict[str, Any]:
    pdecode.enable_compilation_cache()
    run: Callable[[], Any] = getattr(Cases(prompts), case)
    with timed() as lap:
        result = run()
    return {"result": result, "seconds": lap.working}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="JSON lines with a prompt each, some of 500 tokens and 48 of at most 40")
    parser.add_argument("--commit", default="098e1d3")
    parser.add_argument("--cases", nargs="+", default=[*TIMED, "cache_bytes"], choices=[*TIMED, "cache_bytes"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        prompts = [json.loads(line)["prompt"] for line in Path(args.prompts).read_text().split("\n") if line]
        print(json.dumps(measure(prompts, args.cases[0])))
        return

    def run(source: Any, case: str) -> dict[str, Any]:
        command = [sys.executable, __file__, args.prompts, "--here", "--cases", case]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}))

    report.print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=report.ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for case in (case for case in args.cases if case in TIMED):
            rounds = [(run(old, case), run(report.ROOT, case)) for _ in range(args.rounds)]
            rates = np.array([[sum(map(len, one["result"])) / one["seconds"] for one in pair] for pair in rounds])
            ratios, (theirs, ours) = rates[:, 1] / rates[:, 0], (one["result"] for one in rounds[0])
            ratio = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
            same = f"{sum(a == b for a, b in zip(theirs, ours))} of {len(ours)}"
            rows.append((getattr(Cases, case).__doc__, *np.median(rates, 0).tolist(), ratio, same))
            print(rows[-1], flush=True)
        report.print_table(["", f"{args.commit}, new tokens/s", "now", "Ratio", "Same tokens"], rows)
        if "cache_bytes" in args.cases:
            theirs, ours = (run(source, "cache_bytes")["result"] / 1e6 for source in (old, report.ROOT))
            report.print_table([f"{args.commit}, cache in MB", "now", "Share"], [(theirs, ours, ours / theirs)])


if __name__ == "__main__":
    main()
