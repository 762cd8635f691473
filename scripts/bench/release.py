"""This checkout against a commit, by turns and each in a process of its own, on the work that the engine is for."""

import argparse
import concurrent.futures
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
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

    def tasks(self) -> Outputs:
        """the same, with the rows taking turns among three sets of instructions"""
        systems = itertools.cycle(self.lm.tokenizer.decode(tokens) for tokens in self.long[:3])
        rows = [
            {"messages": [{"role": "system", "content": system}, {"role": "user", "content": prompt}]}
            for prompt, system in zip(self.short[:48], systems)
        ]
        return self._job(rows, max_new_tokens=32, **FULL_LENGTH)

    def limits(self) -> Outputs:
        """a job of 48 short questions, with limits from 8 to 256"""
        limits = np.random.default_rng(0).permutation(np.linspace(8, 256, 48, dtype=int)).tolist()
        return self._job([{"prompt": p, "max_new_tokens": n} for p, n in zip(self.short, limits)], **FULL_LENGTH)

    def everything(self) -> Outputs:
        """all the prompts, up to 96 new tokens"""
        return [result.tokens for result in pdecode.generate_batch(self.lm, self.prompts, max_new_tokens=96)]

    def single(self, part: int) -> Outputs:
        """twelve of them, one at a time, up to 96 new tokens"""
        return [pdecode.generate(self.lm, self.prompts[part * len(self.prompts) // 12], max_new_tokens=96).tokens]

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
            source, output = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
            source.write_text("".join(json.dumps(row) + "\n" for row in rows))
            pdecode.run_batch(self.lm, source, output, **options)
            return [record["tokens"] for record in sorted(pdecode.read_records(output), key=lambda r: r["row"])]


TIMED = {name: [()] for name in ("samples", "instructions", "tasks", "limits", "everything")}
TIMED["single"] = [(part,) for part in range(12)]  # type: ignore[misc]


def serve(path: str) -> None:
    """Runs the cases that it is sent, and answers with their results and their seconds apart from compiling."""
    pdecode.enable_compilation_cache()
    cases = Cases([json.loads(line)["prompt"] for line in Path(path).read_text().split("\n") if line])
    for name, arguments in map(json.loads, sys.stdin):
        with timed() as lap:
            result = getattr(cases, name)(*arguments)
        print(json.dumps([result, lap.working]), flush=True)


def ask(worker: Any, name: str, arguments: tuple = ()) -> Any:
    print(json.dumps([name, arguments]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(workers: list[Any], name: str, rounds: int) -> tuple[Any, ...]:
    rates = []
    for _ in range(rounds):
        parts = list(zip(*([ask(worker, name, part) for worker in workers] for part in TIMED[name])))
        theirs, ours = outputs = [[tokens for result, _ in own for tokens in result] for own in parts]
        rates.append([sum(map(len, texts)) / sum(seconds for _, seconds in own) for texts, own in zip(outputs, parts)])
    ratios = [new / old for old, new in rates]
    ratio = f"{np.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    same = f"{sum(a == b for a, b in zip(theirs, ours))} of {len(ours)}"
    return getattr(Cases, name).__doc__, *(round(rate) for rate in np.median(rates, 0)), ratio, same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="JSON lines with a prompt each: eight of 500 tokens, and 48 of at most 40")
    parser.add_argument("--commit", default="098e1d3")
    parser.add_argument("--cases", nargs="+", default=[*TIMED, "cache_bytes"], choices=[*TIMED, "cache_bytes"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.prompts)
    report.print_machine()
    with tempfile.TemporaryDirectory() as old, contextlib.ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=report.ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        command, pipes = [sys.executable, __file__, args.prompts, "--serve"], {"stdin": PIPE, "stdout": PIPE}
        workers = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": source}, text=True, **pipes))
            for source in (old, str(report.ROOT))
        ]
        for worker in workers:  # so that neither is still loading while the other is timed
            ask(worker, "single", (0,))
        rows = (compare(workers, name, args.rounds) for name in args.cases if name in TIMED)
        report.print_table(["New tokens/s", args.commit, "Now", "Ratio", "Same tokens"], rows)
        if "cache_bytes" in args.cases:
            theirs, ours = (ask(worker, "cache_bytes")[0] / 1e6 for worker in workers)
            report.print_table([f"Cache in MB, {args.commit}", "Now", "Share"], [(theirs, ours, ours / theirs)])


if __name__ == "__main__":
    main()
